"""The five built-in classic tasks, step by step against Gymnasium's own."""

import gymnasium
import jax
import numpy as np
import pytest
from scipy import stats

from jaxrl import envs
from jaxrl.envs.jax.classic import CartPole


def pump(obs):
    return np.sign(obs[1]) if obs[1] else 1.0


# Controllers that reach what random play does not: goals, walls and speed limits.
CONTROLLERS = {
    "CartPole-v1": lambda obs: int(obs[2] + 0.3 * obs[3] > 0.03),
    "Acrobot-v1": lambda obs: 2 * int(obs[5] > 0),
    "MountainCar-v0": lambda obs: int(pump(obs)) + 1,
    "MountainCarContinuous-v0": lambda obs: np.float32([1.5 * pump(obs)]),
    "Pendulum-v1": lambda obs: np.float32([3.0 if obs[2] >= 0 else -3.0]),
}


def transitions(env_id, **options):
    """Gymnasium's state, action, observation, reward and termination, as columns."""
    env, rows = gymnasium.make(env_id, disable_env_checker=True, **options), []
    env.action_space.seed(0)
    for seed in range(6):
        obs, ended = env.reset(seed=seed)[0], False
        while not ended:
            state = np.float32(env.unwrapped.state)
            env.unwrapped.state = np.float64(state)
            action = CONTROLLERS[env_id](obs) if seed else env.action_space.sample()
            obs, reward, terminated, truncated, _ = env.step(action)
            rows.append((state, action, obs, reward, terminated))
            ended = terminated or truncated
    return [np.array(column) for column in zip(*rows, strict=True)]


def assert_same_steps(env, state, action, obs, reward, terminated):
    step = jax.jit(jax.vmap(lambda state, action: env.step(jax.random.key(0), state, action)))
    _, our_obs, our_reward, our_terminated, our_truncated = step(state, action)
    np.testing.assert_allclose(our_obs, obs, atol=2e-5, rtol=1e-5)
    np.testing.assert_allclose(our_reward, reward, atol=2e-5, rtol=1e-5)
    np.testing.assert_array_equal(our_terminated, terminated)
    assert not np.any(our_truncated)


@pytest.mark.parametrize("env_id", CONTROLLERS)
def test_each_step_equals_gymnasiums(env_id):
    columns = state, _, obs, _, terminated = transitions(env_id)
    assert_same_steps(envs.make(env_id), *columns)
    reached = {
        "CartPole-v1": lambda: (abs(obs[:, 0]) > 2.4).any() and (abs(obs[:, 2]) > 0.21).any(),
        "Pendulum-v1": lambda: (abs(obs[:, 2]) == 8).any() and (abs(state[:, 0]) > np.pi).any(),
        "Acrobot-v1": terminated.any,
    }.get(env_id, lambda: terminated.any() and np.isclose(obs[:, 0], -1.2).any())
    assert reached(), "the comparison has not met this task's limits"


def test_a_parameter_acts_as_gymnasiums_does():
    assert_same_steps(envs.make("Pendulum-v1", gravity=3.7), *transitions("Pendulum-v1", g=3.7))


@pytest.mark.parametrize("env_id", CONTROLLERS)
def test_spaces_time_limits_and_first_observations_equal_gymnasiums(env_id):
    ours, theirs = envs.make(env_id), gymnasium.make(env_id)
    assert ours.observation_space == theirs.observation_space
    assert ours.action_space == theirs.action_space
    assert ours.max_episode_steps == theirs.spec.max_episode_steps
    our_obs = np.asarray(jax.jit(jax.vmap(ours.reset))(jax.random.split(jax.random.key(0), 1000))[1])
    their_obs = np.array([theirs.reset(seed=seed)[0] for seed in range(1000)])
    assert stats.ks_2samp(our_obs, their_obs).pvalue.min() > 1e-4


def test_a_float_option_that_was_given_as_a_whole_number_still_takes_a_fraction():
    assert envs.make(CartPole(gravity=10), gravity=3.7).gravity == 3.7
