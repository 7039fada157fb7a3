"""Episode ends through every adapter: final observations, time limits, filler steps, masks and the episode log."""

import functools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import jaxrl
from jaxrl import advantages, ppo
from jaxrl.envs import registry
from jaxrl.envs.jax import batched
from tests.support.envs import Clock


class JaxClock(jaxrl.Env):
    terminates: bool = False
    observation_space, action_space = Clock.observation_space, Clock.action_space
    max_episode_steps = 3

    def reset(self, key):
        return 0, jnp.zeros(1)

    def step(self, key, time, action):
        return time + 1, jnp.reshape(time + 1, 1), jnp.where(time == 0, 10, 1), self.terminates & (time == 2), False

    def action_mask(self, time):
        return jnp.arange(3) == time


def host_env(adapter, make, count=2):
    if adapter in ("in_process", "subprocesses"):
        return jaxrl.envs.make(make, subprocesses=adapter == "subprocesses")
    return jaxrl.envs.make(SyncVectorEnv([make] * count, autoreset_mode=AutoresetMode[adapter]))


MODES = ["NEXT_STEP", "SAME_STEP", "DISABLED"]
HOST = ["in_process", *MODES]


@functools.cache
def agent_for(adapter):
    env = JaxClock() if adapter == "jax" else host_env(adapter, functools.partial(Clock, (10, 1, 1)))
    sizes = {"num_envs": 2, "rollout_length": 2, "num_minibatches": 1, "num_epochs": 1}
    network = jaxrl.Network(hidden=(), initializer="torch")
    return ppo.standard(env, **sizes, normalize_observations=True, normalize_rewards=True, network=network)


@functools.cache
def trained(adapter):
    """Four episodes of the rewards 10, 1, 1 in each of two envs, in rollouts of two steps that they cross."""
    agent = agent_for(adapter)
    learner = agent if agent.source.is_traceable else agent_for("in_process")  # One update serves all host envs.
    state, rollouts, logs = jaxrl.init(learner, jax.random.key(0)), [], []
    while int(state.steps) < 24:
        state, rollout = jaxrl.collect(agent, state)
        state, metrics = jaxrl.update(learner, state, rollout)
        rollouts.append(rollout.replace(restarted=None))
        logs.append(metrics)
    if not agent.source.is_traceable:
        agent.env.close()
    return state, jax.tree.map(lambda *parts: np.concatenate(parts), *rollouts), jax.device_get(logs)


EVERY = ["jax", *HOST, "subprocesses"]


@pytest.mark.parametrize("adapter", EVERY)
def test_every_adapter_gives_the_same_real_transitions(adapter):
    _, rollout, _ = trained(adapter)
    real = jax.tree.map(lambda column: column[:, 1][rollout.valid[:, 1]], rollout)
    assert real.obs.ravel().tolist() == real.action.tolist() == [0, 1, 2] * 4
    assert real.next_obs.ravel().tolist() == [1, 2, 3] * 4
    assert real.reward.tolist() == [10, 1, 1] * 4
    assert real.mask.tolist() == np.eye(3, dtype=bool).tolist() * 4
    assert real.truncated.tolist() == [False, False, True] * 4 and not rollout.terminated.any()
    assert rollout.valid.all() == (adapter != "NEXT_STEP")


@pytest.mark.parametrize("adapter", EVERY)
def test_every_episode_is_logged_with_its_first_reward_and_its_whole_length(adapter):
    logs = [log for log in trained(adapter)[2] if log["episodes"]]
    assert [(log["episodes"], log["episode_return"], log["episode_length"]) for log in logs] == [(2, 12, 3)] * 4


@pytest.mark.parametrize("adapter", EVERY)
def test_filler_reaches_no_count_and_no_statistic(adapter):
    state = trained(adapter)[0]
    observations, returns = state.normalizers[0], state.reward_scaler.normalizer
    assert int(state.steps) == int(observations.count) == int(returns.count) == 24
    np.testing.assert_allclose(observations.mean, [1.0], rtol=1e-5)
    np.testing.assert_allclose(returns.mean, np.mean([10, 10 * 0.99 + 1, (10 * 0.99 + 1) * 0.99 + 1]), rtol=1e-5)


def steps_of(env, actions):
    session = env.open(2)
    session.reset(0)
    return [session.step(action) for action in actions]


@pytest.mark.parametrize("adapter", ["jax", *HOST])
def test_a_time_limit_bootstraps_from_the_final_observation(adapter):
    first = jax.tree.map(lambda column: column[:3], trained(adapter)[1])
    values, next_values = first.obs[..., 0], first.next_obs[..., 0]
    _, targets = advantages.gae(
        np.zeros((3, 2), np.float32), values, next_values, first.terminated, first.truncated, 0.5, 1.0
    )
    np.testing.assert_allclose(targets[2], [1.5, 1.5])


@pytest.mark.parametrize("adapter", HOST)
def test_an_episode_that_ends_both_ways_keeps_both_flags(adapter):
    env = host_env(adapter, functools.partial(Clock, terminates=True))
    outcome = steps_of(env, [np.full(2, time) for time in range(3)])[-1][1]
    assert outcome.terminated.all() and outcome.truncated.all()


def test_a_jax_episode_that_terminates_at_its_time_limit_keeps_both_flags():
    env, key = JaxClock(terminates=True), jax.random.key(0)
    spec = registry.describe(env)
    episode, flags = batched.start(env, spec, key), []
    for time in range(3):
        episode, outcome = batched.advance(env, spec, key, episode, time)
        flags.append((outcome.terminated, outcome.truncated))
    assert flags == [(False, False), (False, False), (True, True)]


@pytest.mark.parametrize("adapter", HOST)
def test_pendulum_on_the_host_is_truncated_at_step_200(adapter):
    steps = steps_of(host_env(adapter, lambda: gymnasium.make("Pendulum-v1")), np.zeros((202, 2, 1)))
    assert np.flatnonzero([outcome.truncated.all() for _, outcome, _ in steps]).tolist() == [199]
    assert not any(outcome.terminated.any() for _, outcome, _ in steps)


def test_pendulum_in_jax_is_truncated_at_step_200():
    agent = ppo.standard("Pendulum-v1", num_envs=1, rollout_length=404, network=jaxrl.Network((), initializer="torch"))
    _, rollout = jaxrl.collect(agent, jaxrl.init(agent, jax.random.key(0)))
    assert np.flatnonzero(rollout.truncated).tolist() == [199, 399] and not rollout.terminated.any()
    follows = np.all(np.asarray(rollout.obs)[1:, 0] == np.asarray(rollout.next_obs)[:-1, 0], axis=-1)
    assert np.flatnonzero(~follows).tolist() == [199, 399]


@pytest.mark.parametrize("mode", MODES)
def test_envs_of_a_vector_env_end_at_their_own_times(mode):
    makers = [functools.partial(Clock, (1,) * length) for length in (2, 5)]
    session = jaxrl.envs.make(SyncVectorEnv(makers, autoreset_mode=AutoresetMode[mode])).open(2)
    view, seen = session.reset(0), [[], []]
    for _ in range(12):
        obs, (view, outcome, valid) = view.obs, session.step(view.mask.argmax(1))
        for env in np.flatnonzero(valid):
            seen[env].append((obs[env, 0], outcome.next_obs[env, 0], outcome.truncated[env]))
    for length, found in zip((2, 5), seen, strict=True):
        assert found[:7] == ([(time, time + 1, time + 1 == length) for time in range(length)] * 4)[:7]


def test_gymnasiums_native_vector_env_gives_only_real_transitions():
    session = jaxrl.envs.make(gymnasium.make_vec("CartPole-v1", 3)).open(3)
    session.reset(0)
    steps = [session.step(np.ones(3, int)) for _ in range(40)]
    rewards, valid = np.array([outcome.reward for _, outcome, _ in steps]), np.array([step[2] for step in steps])
    assert (~valid).any() and (rewards == valid).all()


@pytest.mark.parametrize("adapter", ["in_process", "SAME_STEP"])
def test_a_mask_that_only_step_gives_is_refused(adapter):
    class Late(Clock):
        def reset(self, **_):
            return super().reset()[0], {}

    with pytest.raises(jaxrl.UsageError, match="in step but not in reset"):
        steps_of(host_env(adapter, Late), [np.zeros(2, int)])


def test_a_host_mask_of_the_wrong_width_is_refused_at_set_up():
    class Narrow(Clock):
        def info(self):
            return {"action_mask": [1, 1]}

    with pytest.raises(jaxrl.UsageError, match="has 2 entries, but its discrete actions have 3"):
        ppo.standard(Narrow)


def test_a_host_observation_of_another_shape_than_its_space_is_refused():
    class Liar(Clock):
        observation_space = gymnasium.spaces.Box(0, 100, (2,))

    with pytest.raises(jaxrl.UsageError, match=r"observation of Liar has shape \(1,\), but \(2,\) is needed"):
        steps_of(jaxrl.envs.make(Liar), [])


def test_an_env_with_the_old_gym_step_is_refused():
    class Old(Clock):
        def step(self, action):
            return self.obs, 0.0, False, {}

    with pytest.raises(jaxrl.UsageError, match="terminated, truncated, info"):
        steps_of(jaxrl.envs.make(Old), [np.zeros(2, int)])
