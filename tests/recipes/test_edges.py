"""Corners of the recipes: a saturated squash, ML-Agents' defaults and its time horizon."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrl
from jaxrl import ppo, schedules, spaces
from tests.support.parity.harness import StandIn, choices

KEY = jax.random.key(0)


def test_a_squashed_action_of_exactly_one_has_a_finite_loss_and_a_first_ratio_of_one():
    env, network = StandIn(spaces.Box((1,)), spaces.Box((2,), low=(-1.0,), high=(1.0,))), jaxrl.Network((), squash=True)
    agent = ppo.standard(env, num_envs=1, rollout_length=4, num_epochs=1, num_minibatches=1, network=network)
    state = jax.tree.map(np.array, jaxrl.init(agent, KEY))
    state.params["action"]["mean"]["bias"][:] = [20, -20]
    state, rollout = jaxrl.collect(agent, state)
    assert_allclose(rollout.action[:, 0], [[1, -1]] * 4, atol=1e-6)
    state, metrics = jaxrl.update(agent, state, rollout.replace(reward=np.arange(4.0)[:, None]))
    assert not state.fault.found
    assert metrics["grad_norm"] > 0
    assert abs(metrics["approx_kl"]) < 1e-7
    assert metrics["clip_fraction"] == 0


def test_the_mlagents_schedules_end_at_the_originals_floors():
    agent = ppo.mlagents("CartPole-v1").with_horizon(1000)
    for step, expected in [(0, [3e-4, 0.2, 5e-3]), (2000, [1e-10, 0.1, 1e-5])]:
        now = schedules.evaluate(agent, step)
        assert_allclose([now.learning_rate, now.clip_range, now.entropy_coefficient], expected, rtol=1e-6)


@pytest.mark.parametrize(("batch_size", "sequences"), [(20, 2), (3, 1), (1024, 8)])
def test_an_mlagents_minibatch_is_rounded_down_to_whole_sequences(batch_size, sequences):
    sizes = {"num_envs": 2, "rollout_length": 32, "sequence_length": 8, "batch_size": batch_size}
    assert ppo.mlagents("CartPole-v1", network=jaxrl.Network(memory_size=2), **sizes).minibatch_size(32) == sequences


def test_the_time_horizon_is_counted_from_the_start_of_each_episode():
    """Rewards of 1 and values of 0, so that each return counts the steps until its trajectory is cut."""
    settings = {"num_envs": 1, "rollout_length": 9, "gamma": 1.0, "gae_lambda": 1.0, "network": jaxrl.Network(())}
    agent = ppo.mlagents(StandIn(spaces.Box((1,)), choices(2)), time_horizon=3, **settings)
    state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), jax.eval_shape(jaxrl.init, agent, KEY))
    obs, ended = np.zeros((9, 1, 1), np.float32), np.arange(9)[:, None] == 3
    steps = jaxrl.Rollout(obs, None, 1 + obs[..., 0], obs, ended, ended, valid=np.ones((9, 1), bool), log_prob=obs)
    _, batch, _ = jax.jit(type(agent).estimate)(agent, state, steps)
    assert_allclose(batch.returns.ravel(), [3, 2, 1, 1, 3, 2, 1, 2, 1])
