"""Agents that leave an episode early or join it late, in JAX and in PettingZoo."""

import functools

import jax
import numpy as np
import pytest
from pettingzoo.test import parallel_api_test

import jaxrl
from jaxrl import UsageError, maddpg, ppo
from jaxrl.core import stepping
from jaxrl.envs.host import pettingzoo
from jaxrl.envs.host.infos import PRESENCE
from jaxrl.ppo import team_experience
from tests.support.agents import TINY, assert_identical, step
from tests.support.crews import Minefield, Shifts

KEY = jax.random.key(0)


@functools.cache
def after_one_episode(**options):
    """The agent, its state and its metrics. All share one program, in which nothing is learned before the last row."""
    sizes = {"num_envs": 1, "rollout_length": 10, "num_minibatches": 1, "num_epochs": 1}
    network = jaxrl.Network(hidden=(8,), memory_size=4)
    agent = ppo.multiagent(
        Shifts(**options), shared=False, network=network, normalize_observations=True, normalize_rewards=True, **sizes
    )
    return agent, *jax.device_get(step(agent, jaxrl.init(agent, KEY)))


@pytest.mark.parametrize("padding", [1e6, np.nan])
def test_the_padding_of_a_dead_agent_changes_nothing(padding):
    (_, state, metrics), (_, expected, expected_metrics) = after_one_episode(padding=padding), after_one_episode()
    assert_identical((state.groups, state.episodes, metrics), (expected.groups, expected.episodes, expected_metrics))
    assert not state.fault.found


def test_an_agent_that_dies_on_step_3_gives_3_samples():
    _, state, _ = after_one_episode()
    dead, alive = state.groups
    assert [int(own.normalizers[0].count) for own in (dead, alive)] == [3, 10]
    assert [int(own.reward_scaler.normalizer.count) for own in (dead, alive)] == [3, 10]
    assert [own.normalizers[0].mean[0] for own in (dead, alive)] == pytest.approx([1, 104.5])
    assert int(state.steps) == 10


def test_an_agent_that_joins_late_starts_with_an_empty_memory():
    """Acting and learning then see the same policy, whatever it was shown before."""
    _, state, metrics = after_one_episode(joins=4.0, leaves=99.0, padding=50.0)
    assert_identical(state.groups, after_one_episode(joins=4.0, leaves=99.0)[1].groups)
    assert int(state.groups[0].normalizers[0].count) == 6
    assert metrics["approx_kl"] == pytest.approx(0, abs=1e-7)


def test_the_fatal_step_ends_the_return_and_a_time_limit_does_not():
    """Agent b dies at row 1. It is back for the next episode, in which it is cut off at row 3."""
    agent = ppo.multiagent(Shifts(), num_envs=1, rollout_length=5, num_minibatches=1, network=TINY)
    both, obs = np.ones(5, bool), dict.fromkeys("ab", np.zeros((5, 1, 1), np.float32))
    present, next_present = (np.stack([own, both], -1)[:, None] != 0 for own in ([1, 1, 0, 1, 0], [1, 0, 0, 1, 0]))
    action, ended = dict.fromkeys("ab", np.zeros((5, 1), np.int32)), np.arange(5)[:, None] == 2
    rollout = jaxrl.Rollout(obs, action, np.ones((5, 1, 2)), obs, ended & False, ended, valid=both[:, None])
    split = functools.partial(team_experience.rollouts_by_group, agent.groups, [agent.model])
    (own,) = jax.jit(split)(rollout.replace(present=present, next_present=next_present))
    assert own.valid.T.tolist() == [[1, 1, 0, 1, 0], [1] * 5]
    assert (own.terminated & own.valid).T.tolist() == [[0, 1, 0, 0, 0], [0] * 5]
    assert (own.truncated & own.valid & ~own.terminated).T.tolist() == [[0, 0, 0, 1, 0], [0, 0, 1, 0, 0]]


def test_evaluation_counts_only_what_an_agent_earns_while_it_is_there():
    agent, state, _ = after_one_episode()
    policy = agent.policy(state)
    scores = [jaxrl.evaluate(policy, Shifts(joins=2.0, leaves=5.0, padding=x), episodes=1) for x in (0.0, 1e6)]
    assert scores[0] == scores[1] and 13 <= scores[0][0] <= 39


def test_maddpg_refuses_a_jax_env_whose_agents_may_leave():
    agent = maddpg.standard(Shifts(), network=jaxrl.Network(hidden=(8,), action_mask=False), buffer_size=1024)
    with pytest.raises(UsageError, match=r"Shifts has agents_present.*ppo.multiagent"):
        jax.eval_shape(jaxrl.step, agent, stepping.state_shapes(agent))


def test_a_pettingzoo_episode_lasts_until_its_last_agent_has_left():
    parallel_api_test(Minefield())
    env = pettingzoo.adapted(Minefield())
    env.reset(seed=0)
    rows = []
    for mistaken in ([0], [], [1], [2]):
        safe = [env.env.safe.get(name, 0) for name in env.agents]
        _, reward, *flags, info = env.step({x: (safe[k] - (k in mistaken)) % 3 for k, x in enumerate(env.agents)})
        rows.append((reward.tolist(), *info[PRESENCE].tolist(), flags))
    assert rows == [
        ([0, 1, 0], [1, 1, 0], [0, 1, 0], [0, 0]),
        ([0, 1, 0], [0, 1, 0], [0, 1, 1], [0, 0]),
        ([0, 0, 1], [0, 1, 1], [0, 0, 1], [0, 0]),
        ([0, 0, 0], [0, 0, 1], [0, 0, 0], [1, 0]),
    ]


@pytest.mark.parametrize(
    ("dropped", "message"), [(1, "walker_0 acted and got no reward"), (2, "walker_0 is gone without being terminated")]
)
def test_an_env_that_hides_how_an_agent_left_is_refused(dropped, message):
    class Careless(Minefield):
        def step(self, actions):
            results = super().step(actions)
            del results[dropped]["walker_0"]
            return results

    env = pettingzoo.adapted(Careless())
    obs, _ = env.reset(seed=0)
    with pytest.raises(UsageError, match=message):
        env.step({name: (seen - 2) % 3 for name, seen in obs.items()})


@pytest.mark.heavy
def test_walkers_that_leave_early_learn_to_stay():
    """A perfect team earns 6 + 6 + 4. The env itself asserts that masks are obeyed and that only the living act."""
    network = jaxrl.Network(hidden=(16,), memory_size=8)
    agent = ppo.multiagent(Minefield, num_envs=4, rollout_length=16, learning_rate=1e-2, network=network)
    run = jaxrl.train(agent, 4096, progress=False, log_every=64)
    assert run.metrics["episode_return"][0] < 6
    assert jaxrl.evaluate(run.policy, Minefield, episodes=10).tolist() == [16] * 10
