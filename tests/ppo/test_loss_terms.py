"""What a user's loss term can read, train and log."""

import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import export
import jaxrl
from jaxrl import UsageError, maddpg, ppo
from jaxrl.addons import LossTerm
from jaxrl.losses import masked_mean
from tests.support.agents import TINY, ReturnHead, assert_close, assert_identical, cartpole, drifting, step

pytestmark = pytest.mark.heavy

KEY = jax.random.key(0)


class Reader(LossTerm):
    """It adds nothing, and logs what it was given."""

    def loss(self, policy, minibatch, distribution, prepared):
        rows, old = minibatch.valid, minibatch.old_distribution
        assert minibatch.log_prob.shape[:-1] == minibatch.old_log_prob.shape == minibatch.advantages.shape == rows.shape
        rebuilt = policy.model.distribution(policy.params, minibatch.embedding, minibatch.mask)
        read = {
            "sampled_kl": abs(minibatch.old_log_prob - distribution.log_prob(minibatch.sample)),
            "kl": old.kl_divergence(distribution),
            "old_error": abs(old.log_prob(minibatch.sample) - minibatch.old_log_prob),
            "embedding_error": abs(rebuilt.log_prob(minibatch.sample) - distribution.log_prob(minibatch.sample)),
            "advantage_error": abs(minibatch.returns - minibatch.old_values - minibatch.advantages),
            "advantage_square": minibatch.advantages**2,
        }
        return 0.0, {name: masked_mean(values, rows) for name, values in read.items()}


@pytest.mark.parametrize("memory_size", [0, 4])
def test_the_kl_against_the_policy_that_acted_is_zero_until_the_weights_move(memory_size):
    network, sizes = jaxrl.Network(hidden=(8,), memory_size=memory_size), {"num_envs": 4, "rollout_length": 8}
    agent = ppo.standard("CueRecall", **sizes, network=network, addons={"read": Reader()}, normalize_advantages=False)
    still, moving = (step(agent.replace(learning_rate=rate), jaxrl.init(agent, KEY))[1] for rate in (0.0, 0.05))
    for name in ("read/sampled_kl", "read/kl"):
        assert abs(still[name]) < 1e-6 and moving[name] > 1e-3
    for name in ("read/old_error", "read/embedding_error", "read/advantage_error", "read/loss"):
        assert moving[name] < 1e-6


def test_the_policy_that_acted_has_the_statistics_that_it_acted_with():
    settings = {"num_envs": 2, "rollout_length": 8, "network": TINY, "normalize_observations": True}
    agent = ppo.mlagents("Pendulum-v1", **settings, addons={"read": Reader()}, learning_rate=0.0)
    metrics = step(agent, jaxrl.init(agent, KEY))[1]
    assert metrics["read/old_error"] < 1e-6 < 1e-3 < metrics["read/sampled_kl"]
    assert metrics["read/advantage_square"] == pytest.approx(1, abs=1e-4)


def traced(term, **settings):
    agent = drifting(addons={"own": term}, **settings)
    with jax.numpy_rank_promotion("allow"):
        step.eval_shape(agent, jax.eval_shape(jaxrl.init, agent, KEY))


def test_subtracting_log_probabilities_by_column_from_joint_ones_is_warned_of_and_pairing_on_purpose_is_not():
    class Trapped(LossTerm):
        def loss(self, policy, minibatch, distribution, prepared):
            return (minibatch.log_prob - distribution.log_prob(minibatch.sample)).mean()

    class Pairwise(LossTerm):
        def loss(self, policy, minibatch, distribution, prepared):
            return abs(minibatch.returns[..., None] - minibatch.returns[..., None, :]).mean()

    with pytest.warns(UserWarning, match=r"'own' combines arrays of shapes \(1, 8\) and \(1, 8, 1\).*old_log_prob"):
        traced(Trapped())
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        traced(Pairwise())


def test_a_head_and_the_body_below_it_take_the_gradient_step_of_the_term():
    settings = {"num_epochs": 1, "num_minibatches": 1, "optimizer": optax.sgd, "learning_rate": 0.1}
    settings |= {"max_grad_norm": None, "normalize_observations": False, "gamma": 0.0}
    plain, agent = drifting(**settings), drifting(**settings, addons={"head": ReturnHead()})
    state, rollout = jaxrl.collect(agent, jaxrl.init(agent, KEY))

    def loss(layer, head):
        hidden = jnp.tanh(rollout.obs @ layer["kernel"] + layer["bias"][None, None])
        return jnp.mean(((hidden @ head["kernel"])[..., 0] + head["bias"][0] - rollout.reward) ** 2)

    start = state.params["actor"]["dense_0"], state.addons["head"]["params"]
    value, (of_body, of_head) = jax.value_and_grad(loss, (0, 1))(*start)
    without = jaxrl.update(plain, jaxrl.init(plain, KEY), rollout)[0].params
    after, metrics = jaxrl.update(agent, state, rollout)
    assert metrics["head/loss"] == pytest.approx(float(value), rel=1e-5)
    assert min(abs(of_body["kernel"]).max(), abs(of_head["kernel"]).max()) > 1e-2
    assert_close(after.addons["head"]["params"], jax.tree.map(lambda x, g: x - 0.1 * g, start[1], of_head))
    expected = jax.tree.map(lambda x, g: x - 0.1 * g, without["actor"]["dense_0"], of_body)
    assert_close(after.params, without | {"actor": {"dense_0": expected}})


@pytest.mark.parametrize("build", [ppo.standard, ppo.mushroom])
def test_a_terms_parameters_learn_beside_its_state(build):
    class Mean(LossTerm):
        def init(self, key, model, num_envs):
            return {"params": jnp.zeros(()), "rollouts": jnp.zeros((), int)}

        def prepare(self, state, model, rollout):
            return state | {"rollouts": state["rollouts"] + 1}, None

        def loss(self, policy, minibatch, distribution, prepared, params):
            return (params["params"] - params["rollouts"]) ** 2

    settings = {"num_epochs": 10, "num_minibatches": 4, "optimizer": optax.sgd, "learning_rate": 0.2}
    agent = build("CartPole-v1", num_envs=2, rollout_length=8, network=TINY, addons={"mean": Mean()}, **settings)
    state = jaxrl.init(agent.replace(max_grad_norm=None), KEY)
    for count in (1, 2):
        state, _ = step(agent.replace(max_grad_norm=None), state)
        assert state.addons["mean"] == {"params": pytest.approx(count, abs=1e-4), "rollouts": count}


def test_a_run_with_a_head_resumes_exactly_and_exports_with_its_optimiser(tmp_path):
    agent = cartpole(learning_rate=1e-2, addons={"head": ReturnHead()}, target="mushroom")
    jaxrl.train(agent, 32, out=tmp_path, progress=False)
    run = jaxrl.train(agent, 64, out=tmp_path, resume=True, progress=False)
    assert_identical(run.state, jaxrl.train(agent, 64, progress=False).state)
    assert run.policy.params.keys() == {"actor", "action", "critic", "value"}
    export.save(run, tmp_path / "agent.msh", "mushroom")
    obs = np.float32(np.random.default_rng(0).normal(size=(20, 4)))
    assert_close(export.load(tmp_path / "agent.msh").value(obs), run.policy.value(obs), 1e-4)


def test_flax_parameters_that_nothing_trains_are_warned_of():
    class Forgetful(LossTerm):
        def init(self, key, model, num_envs):
            return nn.Dense(1).init(key, jnp.zeros(2))

        def prepare(self, state, model, rollout):
            return state, nn.Dense(1).apply(state, rollout.obs)

        def loss(self, policy, minibatch, distribution, prepared):
            return prepared.mean()

    with pytest.warns(UserWarning, match="'own' makes in init are never trained.*add the argument `params`"):
        traced(Forgetful())


def term(**methods):
    return type("Term", (LossTerm,), methods)()


@pytest.mark.parametrize(
    ("methods", "words"),
    [
        ({"loss": lambda *_: (0.0, {"kl": jnp.zeros(3)})}, r"the metric 'kl', which has shape \(3,\)"),
        ({"loss": lambda *_: (0.0, 1.0)}, r"is a tuple; return a scalar, or \(scalar, dict of scalars\)"),
        ({"loss": lambda a, b, c, d, e, params: 0.0}, "takes params, but its init returns no arrays"),
        ({"loss": lambda a, b, c, d, e, params: 0.0, "init": lambda *_: (1.0, 2)}, "returns float32 and int32"),
        ({"loss": lambda *_: 0.0, "prepare": lambda *_: ((), jnp.zeros((4, 4)))}, r"prepares has shape \(4, 4\)"),
    ],
)
def test_a_term_of_the_wrong_form_is_refused(methods, words):
    with pytest.raises(UsageError, match=words):
        traced(term(**methods))


@pytest.mark.parametrize("shared", [False, True])
def test_maddpg_logs_a_terms_metrics_and_refuses_its_parameters(shared):
    width = term(loss=lambda _, policy, minibatch, *rest: (0.0, {"width": minibatch.embedding.shape[-1]}))
    sizes = {"num_envs": 2, "rollout_length": 4, "buffer_size": 16, "batch_size": 4, "update_period": 8}
    agent = maddpg.standard("Miscoordination", **sizes, network=TINY, shared=shared, addons={"own": width})
    assert step(agent, jaxrl.init(agent, KEY))[1]["own/width"] == 8
    with pytest.raises(UsageError, match="has parameters of its own, which MADDPG does not train"):
        maddpg.standard("Miscoordination", addons={"own": ReturnHead()})
