"""PPO finds the known answers of the probe tasks."""

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl import ppo
from jaxrl.envs import probes
from jaxrl.schedules import Linear

UPDATES = 300


def trained(env, hidden=(16,), **settings):
    sizes = {"num_envs": 16, "rollout_length": 8, "num_minibatches": 1, "num_epochs": 4}
    network = jaxrl.Network(hidden, initializer="torch")
    rate = Linear(0.02, horizon=UPDATES * 128)
    agent = ppo.standard(
        env, **sizes, gamma=0.9, learning_rate=rate, entropy_coefficient=0.0, network=network, **settings
    )
    state = jaxrl.init(agent, jax.random.key(0))
    for _ in range(UPDATES):
        state, _ = jaxrl.step(agent, state)
    return agent.policy(state)


def test_a_time_limit_does_not_end_the_return():
    probe = probes.ConstantReward(max_episode_steps=5)
    answers = probe.answers(0.9)
    np.testing.assert_allclose(answers.value, 10, rtol=1e-6)
    np.testing.assert_allclose(trained(probe, normalize_rewards=True).value(answers.obs), 10, atol=0.2)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("probe", "values", "actions"),
    [
        (probes.ObservedReward(), [-1, 1], [0, 0]),
        (probes.DelayedReward(), [0.81, 0.9, 1], [0, 0, 0]),
        (probes.MatchingChoice(), [1, 1], [0, 1]),
        (probes.MaskedChoice(), [1, 2], [1, 2]),
        (probes.MatchingNumber(), [0, 0], [[0], [2]]),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, probes.Probe) else "",
)
def test_ppo_finds_the_values_and_the_actions(probe, values, actions):
    answers, policy = probe.answers(0.9), trained(probe)
    np.testing.assert_allclose(answers.value, values, rtol=1e-6)
    np.testing.assert_array_equal(answers.action, actions)
    np.testing.assert_allclose(policy.value(answers.obs), values, atol=0.02)
    np.testing.assert_allclose(policy.act(answers.obs, mask=answers.mask)[0], actions, atol=0.05)
