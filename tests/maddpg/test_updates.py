"""Which way the gradients point, with critics whose formula is known."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxrl import MultiAgentPolicy, Network, Rollout, maddpg
from jaxrl._base import records
from jaxrl.addons import AttractionKL, RepulsionKL
from jaxrl.core.train_state import TrainState, TrainStates
from jaxrl.experience import rollout, transitions
from jaxrl.maddpg.imitation import REWARD_SHAPES
from jaxrl.maddpg.updates import Draws
from tests.support.teams import Aim, Clock, policy_of

LINEAR = {"network": Network(hidden=()), "optimizer": optax.sgd(1.0), "max_grad_norm": None, "output_penalty": 0.0}


def constant(policy, bias):
    """`policy`, giving `bias` whatever it sees."""
    (head,) = policy.params["action"]
    layer = {"kernel": np.zeros((1, np.size(bias)), np.float32), "bias": np.float32(bias).reshape(-1)}
    return policy.replace(params={"actor": {}, "action": {head: layer}})


def with_critics(agent, formula):
    """`agent` with `formula(index, obs, actions)` for its critics."""

    class Known(type(agent)):
        def q_networks(self):
            return [lambda _, *inputs, k=k: formula(k, *inputs) for k in range(len(self.critics))]

    return Known(**records.fields(agent))


@jax.jit
def one_step(agent, biases, rows):
    """How far each actor's bias moves, and the metrics, in one plain gradient step of size 1."""
    blank = agent.env_spec.team.split(policy_of(agent.replace(shared=False)))[0]
    head, size = next(iter(blank.params["action"])), biases.shape[1]
    params = [{"actor": {}, "action": {head: {"kernel": jnp.zeros((1, size)), "bias": bias}}} for bias in biases]
    actors = tuple(TrainState(own, own, agent.actor_optimizer.init(own), (None,)) for own in params)
    critics = (TrainState(jnp.zeros(1), jnp.zeros(1), agent.critic_optimizer.init(jnp.zeros(1))),) * len(actors)
    draws = Draws(None, [jnp.zeros((len(rows.reward), sum(model.branches))) for model in agent.models])
    arguments = agent.env_spec.team, agent.models, rows
    batch, steps = transitions.by_agent(*arguments), transitions.minibatches(*arguments)
    after, metrics = agent.minibatch_step()(TrainStates(actors, critics), batch, draws, steps)
    return jnp.stack([actor.params["action"][head]["bias"] for actor in after.actors]) - biases, metrics


def rows_for(agent, count=1, **fields):
    blank = jax.eval_shape(lambda: rollout.blank(agent.env_spec))
    return jax.tree.map(lambda leaf: np.zeros((count, *leaf.shape), leaf.dtype), blank).replace(**fields)


def test_an_actor_answers_its_team_mates_current_policy_and_sends_it_no_gradient():
    agent = maddpg.standard(Clock(count=2), **LINEAR)
    agent = with_critics(agent, lambda index, obs, actions: (index == 0) * (actions[0] * actions[1])[:, 0])
    stored = dict.fromkeys(agent.env_spec.team.names, np.float32([[-0.5]]))
    moves, _ = one_step(agent, np.float32([[0.3], [np.arctanh(0.5)]]), rows_for(agent, action=stored))
    np.testing.assert_allclose(moves, [[0.5 / np.cosh(0.3) ** 2], [0]], atol=1e-6)


def test_only_a_termination_stops_the_bootstrap_from_the_next_observation():
    agent = with_critics(maddpg.standard(Aim(), gamma=0.5, **LINEAR), lambda index, obs, actions: obs[0][0][:, 0])
    obs, flags = np.full((4, 1), 2, np.float32), np.array([[0, 0, 1, 1], [0, 1, 0, 1]], bool)
    rows = Rollout(obs, 0 * obs, np.zeros(4, np.float32), obs + 1, *flags)
    assert one_step(agent, np.zeros((1, 1), np.float32), rows)[1]["q_target"][0].tolist() == [1.5, 1.5, 0, 0]


def test_an_unsquashed_actor_is_drawn_back_inside_the_bounds():
    agent = maddpg.standard(Aim(), **LINEAR | {"network": Network(hidden=(), squash=False)})
    agent = with_critics(agent, lambda index, obs, actions: 0 * actions[0][:, 0])
    moves = [one_step(agent, np.float32([[bias]]), rows_for(agent))[0].item() for bias in (1.5, 2.25, -3)]
    assert moves == [0, -0.5, 2]


def test_a_ddpg_critic_sees_only_its_own_agent():
    agent = maddpg.standard("simple_tag", critics={"agent": "ddpg", "adversary_1": "ddpg"})
    shapes = [jax.eval_shape(agent.q_networks()[k].init, jax.random.key(0)) for k in range(4)]
    assert [own["body"]["dense_0"]["kernel"].shape[0] for own in shapes] == [82, 16 + 5, 82, 14 + 5]


def indifferent(env, **settings):
    agent = maddpg.standard(env, **LINEAR | settings)
    return with_critics(agent, lambda index, obs, actions: 0 * actions[0][:, 0])


@functools.cache
def blank(discrete):
    return policy_of(maddpg.standard(Clock(discrete=discrete), **LINEAR))["a"]


@pytest.mark.parametrize(("term", "sign"), [(AttractionKL, 1), (RepulsionKL, -1)])
def test_a_kl_term_moves_the_logits_of_the_agents_that_it_names(term, sign):
    prior = np.float32([0.7, 0.2, 0.1])
    behavior = MultiAgentPolicy(("a",), (constant(blank(True), np.log(prior)),))
    agent = indifferent(Clock(discrete=True, count=2), addons={"kl": term([behavior], coefficient=2.0)})
    moves, metrics = one_step(agent, np.zeros((2, 3), np.float32), rows_for(agent))
    np.testing.assert_allclose(moves, [[0] * 3, sign * 2 * (prior - 1 / 3)], atol=1e-6)
    np.testing.assert_allclose(metrics["kl/loss"], [sign * 2 * (prior * np.log(3 * prior)).sum()], rtol=1e-5)


@pytest.mark.parametrize(("term", "sign"), [(AttractionKL, 1), (RepulsionKL, -1)])
def test_a_shared_continuous_actor_meets_each_slots_behaviour_in_turn(term, sign):
    priors, expected = (0.5, -0.2), 0.0
    behavior = MultiAgentPolicy(("c", "a"), tuple(constant(blank(False), np.arctanh(own)) for own in priors))
    agent = indifferent(Clock(count=2), shared=True, addons={"kl": term([behavior])})
    for prior in priors:
        expected += sign * (prior - np.tanh(expected)) / np.cosh(expected) ** 2
    assert one_step(agent, np.zeros((1, 1), np.float32), rows_for(agent))[0].item() == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize(("shape", "signs"), [("signed", [-1, 1]), ("negative", [-1, -1]), ("positive", [1, 1])])
def test_each_imitation_reward_has_its_documented_sign_and_bound(shape, signs):
    reward = np.asarray(REWARD_SHAPES[shape](np.float32([-3, 3, -1e30, 1e30])))
    assert np.sign(reward[:2]).tolist() == signs and abs(reward).max() == pytest.approx(6.91, abs=0.005)
