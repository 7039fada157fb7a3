"""PettingZoo parallel envs on the host."""

import functools

import jax
import numpy as np
import pytest
from gymnasium import spaces
from mpe2 import simple_speaker_listener_v4, simple_spread_v4
from pettingzoo import ParallelEnv

import jaxrl
from jaxrl import UsageError, maddpg
from jaxrl.envs.host import pettingzoo
from jaxrl.experience import Collector
from jaxrl.maddpg.exploration import NoisyActor
from tests.support.teams import SMALL, flat, policy_of


class Scripted(ParallelEnv):
    """Agent k sees 10·time + k and earns k + 1. It is terminated at `leaves[k]`, and all are truncated at 3."""

    metadata = {"name": "scripted"}
    possible_agents = (1, 0)

    def __init__(self, leaves=(9, 9), masked=False):
        self.leaves, self.info = leaves, {"action_mask": np.array([1, 0])} if masked else {}

    def observation_space(self, agent):
        return spaces.Box(0, 99, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, list(self.possible_agents)
        return self._each(lambda k: np.float32([k])), self._each(lambda k: self.info)

    def step(self, actions):
        assert set(actions) == set(self.agents)
        self.time += 1
        obs, rewards = self._each(lambda k: np.float32([10 * self.time + k])), self._each(lambda k: k + 1)
        flags = self._each(lambda k: self.time >= self.leaves[k]), self._each(lambda k: self.time >= 3)
        return obs, rewards, *flags, self._each(lambda k: self.info)

    def _each(self, value):
        return {k: value(k) for k in self.agents}


@pytest.mark.parametrize(("leaves", "expected"), [((9, 9), (0, 1)), ((3, 3), (1, 0)), ((3, 9), (0, 1))])
def test_an_episode_is_terminated_only_if_it_is_for_all(leaves, expected):
    env = pettingzoo.adapted(Scripted(leaves))
    env.reset()
    assert [env.step({"0": 0, "1": 0})[2:4] for _ in range(3)] == [(0, 0), (0, 0), expected]


def test_an_agent_that_leaves_early_is_named_with_the_way_out():
    agent = maddpg.standard(functools.partial(Scripted, leaves=(1, 9)), **SMALL, num_envs=1, rollout_length=3)
    actor = NoisyActor(agent.env_spec.team, policy_of(agent).policies, np.float32(0))
    with pytest.raises(UsageError, match=r"0 missed a part of an episode of scripted.*ppo.multiagent.*black_death"):
        agent.source.collect(actor, Collector(np.zeros(2, np.uint32), None, None), (3, 1))


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (simple_spread_v4.env, "turn-based"),
        (simple_spread_v4.env(), "turn-based"),
        ("pettingzoo:classic.tictactoe_v3", "turn-based"),
        (simple_spread_v4.parallel_env(), "one live env"),
        ("pettingzoo:no_such_env_v0", "Unknown env"),
        ("pettingzoo:../x", "Unknown env"),
        (functools.partial(Scripted, masked=True), "action masks"),
    ],
    ids=["aec callable", "aec", "aec id", "live", "unknown", "path", "masked"],
)
def test_what_cannot_be_played_is_refused_at_set_up(env, message):
    with pytest.raises(UsageError, match=message):
        maddpg.standard(env)


def test_a_policy_for_the_jax_env_scores_in_mpe2_as_in_a_plain_loop():
    policy, original = policy_of(maddpg.standard("simple_speaker_listener")), simple_speaker_listener_v4.parallel_env()
    (obs, _), total = original.reset(seed=7), 0
    while original.agents:
        actions, _ = policy.act({name: value[None] for name, value in obs.items()})
        obs, rewards, *_ = original.step({name: action[0] for name, action in actions.items()})
        total += sum(rewards.values())
    scores = jaxrl.evaluate(policy, "pettingzoo:simple_speaker_listener_v4", episodes=1, seed=7)
    assert scores == pytest.approx([total], rel=1e-5)


def test_a_host_env_trains_and_its_replay_holds_true_transitions():
    settings = {"num_envs": 2, "rollout_length": 4, "update_period": 4, "shared": True, "permutations": 2}
    agent = maddpg.standard(Scripted, **SMALL | settings)
    run = jaxrl.train(agent, 24, progress=False)
    rows, learners = jax.device_get((run.state.replay.rows, run.state.learners))
    times = np.tile(np.repeat([0, 10, 20], 2), 4)
    for k in (0, 1):
        assert rows.obs[str(k)][:24, 0].tolist() == (times + k).tolist()
        assert rows.next_obs[str(k)][:24, 0].tolist() == (times + 10 + k).tolist()
    assert rows.truncated[:24].tolist() == (times == 20).tolist() and not rows.terminated.any()
    assert [run.metrics[f"episode_return/{name}"][-1] for name in ("agent/0", "agent/1", "team")] == [3, 6, 9]
    assert int(run.state.rounds) == 6 and len(learners.actors) == len(learners.critics) == 1
    assert (flat(run.policy["0"].params) == flat(run.policy["1"].params)).all()
