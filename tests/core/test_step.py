import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import jaxrl
from jaxrl import ppo
from jaxrl._base.counter import Counter
from jaxrl.core import stepping
from jaxrl.experience import RewardScaler
from jaxrl.ppo import estimation
from jaxrl.schedules import Linear
from tests.support import agents as toys
from tests.support.agents import Drift, assert_close, assert_identical, drifting, step

KEY = jax.random.key(0)


def test_three_steps_a_changed_rate_and_a_restored_checkpoint_trace_once(tmp_path):
    traces = []

    @jax.jit
    def counted(agent, state):
        traces.append(1)
        return jaxrl.step(agent, state)

    agent = ppo.standard("CartPole-v1", network=toys.TINY)
    state = jaxrl.init(agent, KEY)
    for _ in range(3):
        state, _ = counted(agent, state)
    for changed in (agent.replace(learning_rate=1e-3), ppo.standard("CartPole-v1", network=toys.TINY, gamma=1)):
        counted(changed, state)
    jaxrl.Run(agent, state).save(tmp_path)
    run = jaxrl.load(tmp_path)
    assert_identical(counted(run.agent, run.state), counted(agent, state))
    assert len(traces) == 1


def test_a_step_is_collect_and_then_update():
    agent = drifting()
    state = jaxrl.init(agent, KEY)
    assert_close(jaxrl.update(agent, *jaxrl.collect(agent, state)), step(agent, state))


def test_the_metrics_have_their_documented_names():
    metrics = step(drifting(), jaxrl.init(drifting(), KEY))[1]
    assert set(metrics) == {
        *("episode_return", "episode_length", "episodes", "policy_loss", "value_loss", "entropy", "approx_kl"),
        *("clip_fraction", "explained_variance", "grad_norm", "learning_rate"),
    }
    assert {(value.shape, value.dtype.name) for value in metrics.values()} == {((), "float32")}


def test_a_rollout_filled_by_hand_teaches_the_same():
    agent = drifting()
    state, full = jaxrl.collect(agent, jaxrl.init(agent, KEY))
    fields = [full.obs, full.action, full.reward, full.next_obs, full.terminated, full.truncated]
    by_hand = jaxrl.Rollout(*map(np.asarray, fields))
    assert_close(jaxrl.update(agent, state, by_hand), jaxrl.update(agent, state, full))
    with pytest.raises(jaxrl.UsageError, match=r"rollout.reward has shape \(8, 2, 1\)"):
        jaxrl.update(agent, state, by_hand.replace(reward=by_hand.reward[..., None]))


def test_one_update_is_a_gradient_step_on_the_textbook_loss():
    """The expected step is worked out here from the equations, with a network written out by hand."""
    settings = {"num_epochs": 1, "num_minibatches": 1, "gamma": 0.9, "gae_lambda": 0.8, "entropy_coefficient": 0.1}
    agent = drifting(**settings, optimizer=optax.sgd, learning_rate=0.5, normalize_observations=False)
    state, rollout = jaxrl.collect(agent, jaxrl.init(agent, KEY))

    def outputs(body, head, obs):
        hidden = jnp.tanh(obs @ body["dense_0"]["kernel"] + body["dense_0"]["bias"][None, None])
        return hidden @ head["kernel"] + head["bias"][None, None]

    def value(params, obs):
        return outputs(params["critic"], params["value"], obs)[..., 0]

    values = np.asarray(value(state.params, rollout.obs))
    deltas = np.asarray(rollout.reward + 0.9 * value(state.params, rollout.next_obs) - values)
    advantages = np.array([sum(0.72**k * deltas[t + k] for k in range(8 - t)) for t in range(8)])
    standardized = (advantages - advantages.mean()) / advantages.std()

    def loss(params):
        log_probs = jax.nn.log_softmax(outputs(params["actor"], params["action"]["logits"], rollout.obs))
        chosen = jnp.where(rollout.action == 1, log_probs[..., 1], log_probs[..., 0])
        entropy = -(jnp.exp(log_probs) * log_probs).sum(-1).mean()
        error = ((value(params, rollout.obs) - values - advantages) ** 2).mean()
        return -(chosen * standardized).mean() - 0.1 * entropy + 0.5 * error

    grads = jax.jit(jax.grad(loss))(state.params)
    norm = float(jnp.linalg.norm(ravel_pytree(grads)[0]))
    after, metrics = jaxrl.update(agent, state, rollout)
    assert norm > 0.5
    assert metrics["grad_norm"] == pytest.approx(norm, rel=1e-5)
    assert metrics["value_loss"] == pytest.approx((advantages**2).mean(), rel=1e-5)
    assert metrics["explained_variance"] == pytest.approx(1 - advantages.var() / (advantages + values).var(), abs=1e-4)
    assert_close(after.params, jax.tree.map(lambda p, g: p - 0.5 * g * 0.5 / norm, state.params, grads), 1e-6)


def test_the_ratio_is_one_before_any_gradient_step_while_the_statistics_move():
    agent = drifting(learning_rate=0.0)
    state = jaxrl.init(agent, KEY)
    state = state.replace(params=jax.tree.map(lambda x: x * 30, state.params))
    for updates in (1, 2, 3):
        state, metrics = step(agent, state)
        assert metrics["approx_kl"] < 1e-6
        assert metrics["clip_fraction"] == 0
        assert state.normalizers[0].mean[0] == pytest.approx((8 * updates - 1) / 2)


def test_the_kl_stop_ends_an_update_early():
    def gradient_steps(target_kl):
        agent = drifting(learning_rate=0.1, target_kl=target_kl)
        return int(step(agent, jaxrl.init(agent, KEY))[0].phases["policy"].steps)

    assert (gradient_steps(1e9), gradient_steps(1e-5)) == (4, 1)


def test_noise_differs_between_updates_envs_and_seeds():
    agent = drifting()
    noise, keys = [], []
    for seed in range(3):
        state = jaxrl.init(agent, jax.random.key(seed))
        for _ in range(3):
            state, rollout = jaxrl.collect(agent, state)
            state = jaxrl.update(agent, state, rollout)[0]
            noise += rollout.next_obs[..., 1].ravel().tolist()
            keys += [tuple(key.tolist()) for key in (state.key, state.collector.key)]
    assert len(set(noise)) == len(noise) == 144
    assert len(set(keys)) == len(keys)


def test_the_step_count_and_the_schedules_go_on_past_two_to_the_31(tmp_path):
    agent = toys.cartpole(learning_rate=Linear(1.0, horizon=2**33))
    for start in (2**31 - 10, 2**32 - 10):
        jaxrl.Run(agent, jaxrl.init(agent, KEY).replace(steps=Counter.of(start))).save(tmp_path, overwrite=True)
        run = jaxrl.train(agent, start + 64, out=tmp_path, resume=True, log_every=32, progress=False)
        assert run.metrics["steps"].tolist() == [start + 32, start + 64]
        assert run.metrics["learning_rate"] == pytest.approx(1 - start / 2**33)
        assert jaxrl.load(tmp_path).steps == start + 64
        assert (tmp_path / "metrics.csv").read_text().splitlines()[-1].startswith(f"{start + 64},")


@pytest.mark.parametrize("flag", ["terminated", "truncated"])
def test_the_return_that_scales_rewards_is_cleared_at_either_kind_of_ending(flag):
    never = jnp.zeros((2, 1), bool)
    flags = {"terminated": never, "truncated": never, flag: never.at[0].set(True)}
    rollout = jaxrl.Rollout(None, None, jnp.array([[100.0], [0.0]]), None, **flags, valid=~never)
    scaler = RewardScaler.create(1).update(rollout, 0.9)
    assert (scaler.discounted[0], scaler.normalizer.mean, scaler.normalizer.variance) == (0, 50, 2500)


def test_a_module_of_your_own_trains():
    class Body(nn.Module):
        @nn.compact
        def __call__(self, obs):
            return nn.relu(nn.Dense(5)(obs))

    agent = drifting(network=Body())
    before = jaxrl.init(agent, KEY)
    kernels = [s.params["actor"]["custom"]["Dense_0"]["kernel"] for s in (before, step(agent, before)[0])]
    assert kernels[0].shape == (2, 5)
    assert np.abs(kernels[1] - kernels[0]).max() > 1e-4


@pytest.mark.parametrize("algorithm", toys.ALGORITHMS)
def test_a_step_lowers_for_gpu_and_tpu_without_the_host(algorithm, monkeypatch):
    # Another size, since the trace of the shared agent may have taken the paths that are meant for a CPU.
    agent = toys.every_algorithm()[algorithm].replace(rollout_length=16)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    exported = jax.export.export(step, platforms=["cuda", "tpu"])(agent, stepping.state_shapes(agent))
    assert "stablehlo.while" in exported.mlir_module()
    assert not re.search("callback|infeed|outfeed|stablehlo.send", exported.mlir_module())


@pytest.mark.parametrize(
    ("precision", "sign"), [("float32", "HIGHEST"), ("tf32", r"\[HIGH,"), ("bfloat16", "lhs_precision_type = bf16")]
)
def test_every_product_has_the_chosen_precision_and_the_weights_stay_float32(precision, sign):
    agent = drifting(Drift(), precision=precision)
    traced = step.trace(agent, stepping.state_shapes(agent))
    products = re.findall(r"stablehlo.dot_general.*", traced.lower(lowering_platforms=("cuda",)).as_text())
    assert products
    assert all(re.search(sign, product) for product in products)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(traced.out_info[0].params)} == {"float32"}


def test_bfloat16_products_run_and_stay_near_float32():
    state = jaxrl.init(drifting(), KEY)
    coarse, fine = (step(drifting(precision=name), state)[1]["value_loss"] for name in ("bfloat16", "float32"))
    assert coarse == pytest.approx(float(fine), rel=0.05)


def test_next_values_are_the_critics_wherever_the_next_row_does_not_go_on():
    random, agent = np.random.default_rng(0), drifting()
    policy = agent.policy(jaxrl.init(agent, KEY))
    obs, others = np.float32(random.normal(size=(2, 8, 2, 2)))
    next_obs = np.where(random.random((8, 2, 2)) < 0.3, others, np.roll(obs, -1, 0))
    flags = np.zeros((8, 2), bool)
    rollout = jaxrl.Rollout(obs, None, None, next_obs, flags, flags)
    values = jax.jit(estimation.evaluate_critic)(policy, rollout, None, ~flags)
    np.testing.assert_allclose(values.next.ravel(), policy.value(next_obs.reshape(-1, 2)), atol=1e-6)
