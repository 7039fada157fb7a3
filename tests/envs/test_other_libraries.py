"""Real envs of SuperSuit, Stable-Baselines3, PettingZoo and the Arcade Learning Environment."""

import ale_py
import gymnasium
import jax
import numpy as np
import pettingzoo.utils
import pytest
from gymnasium import wrappers
from mpe2 import simple_spread_v4
from pettingzoo.classic.connect_four import connect_four
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize
from supersuit import concat_vec_envs_v1, pettingzoo_env_to_vec_env_v1

import export
import jaxrl
from jaxrl import Network, ppo
from tests.support.envs import Clock
from tests.support.exports import reopen
from tests.support.ordinary_envs import Turns

SIZES = {"num_epochs": 1, "num_minibatches": 1, "network": Network(hidden=(8,))}


def collected(env, length):
    agent = ppo.standard(env, rollout_length=length, **SIZES)
    return jaxrl.collect(agent, jaxrl.init(agent, jax.random.key(0)))[1]


def spread(base_class):
    agents = pettingzoo_env_to_vec_env_v1(simple_spread_v4.parallel_env(max_cycles=5))
    return concat_vec_envs_v1(agents, 2, base_class=base_class)


@pytest.mark.parametrize("base_class", ["gymnasium", "stable_baselines3"])
def test_supersuits_vector_env_gives_the_transitions_of_the_env_under_it(base_class):
    rollout = collected(spread(base_class), 7)
    assert rollout.valid.all()
    assert not rollout.terminated.any()
    assert (rollout.truncated == (np.arange(7) == 4)[:, None]).all()
    # The velocity and the position of an agent: a step moves it by a tenth of the velocity that it had.
    velocity, position = rollout.obs[..., :2], rollout.obs[..., 2:4]
    np.testing.assert_allclose(rollout.next_obs[..., 2:4], position + 0.1 * velocity, atol=1e-5)
    assert not velocity[5].any()


def test_supersuits_vector_env_trains():
    run = jaxrl.train(ppo.standard(spread("gymnasium"), rollout_length=10, **SIZES), 60, progress=False)
    assert (run.metrics["episode_length"][-1], run.metrics["episodes"].sum()) == (5, 12)
    with pytest.raises(ValueError, match="no longer tell a time limit from a true end"):
        ppo.standard(VecMonitor(spread("stable_baselines3")))


@pytest.mark.parametrize("terminates", [False, True])
def test_a_vector_env_of_stable_baselines3_gives_its_endings_masks_and_scores(terminates):
    env = VecMonitor(DummyVecEnv([lambda: Clock((1, 2, 3), terminates, not terminates)] * 2))
    rollout = collected(env, 6)  # A clock refuses an action that is forbidden.
    assert rollout.next_obs[:, 0, 0].tolist() == [1, 2, 3, 1, 2, 3]
    assert rollout.terminated[:, 1].tolist() == [False, False, terminates] * 2
    assert rollout.truncated[:, 1].tolist() == [False, False, not terminates] * 2
    assert rollout.episode_metrics["score"][2].tolist() == [6, 6]


def test_the_masks_of_sb3_contrib_are_obeyed_and_vec_normalize_is_named():
    def make():
        return Monitor(ActionMasker(Turns("nowhere"), Turns.allowed))

    assert (collected(make, 8).reward == 1).all()
    with pytest.warns(UserWarning, match="VecNormalize.*normalize_observations=True"):
        assert (collected(VecNormalize(DummyVecEnv([make] * 2), norm_reward=False), 8).reward == 1).all()


class OnePlayer(pettingzoo.utils.BaseWrapper, gymnasium.Env):
    """Connect Four for one policy that plays both sides, in the manner of PettingZoo's tutorial for sb3-contrib.

    Like that one, it has its spaces only after a reset, and gives the mask by a method. With `keeps_mask` it shows
    the whole observation instead, as the tutorials for RLlib and Tianshou do.
    """

    def __init__(self, keeps_mask=False):
        super().__init__(connect_four.env())
        self.keeps_mask = keeps_mask

    def reset(self, seed=None, options=None):
        self.env.reset(seed, options)
        whole, self.action_space = self.env.observation_space("player_0"), self.env.action_space("player_0")
        self.observation_space = whole if self.keeps_mask else whole["observation"]
        return self.seen(), {}

    def step(self, action):
        player = self.agent_selection
        assert self.action_mask()[action], f"column {action} is full"
        self.env.step(action)
        return self.seen(), self._cumulative_rewards[player], self.terminations[player], self.truncations[player], {}

    def seen(self):
        whole = self.env.observe(self.agent_selection)
        return whole if self.keeps_mask else whole["observation"]

    def action_mask(self):
        return self.env.observe(self.agent_selection)["action_mask"]


@pytest.mark.heavy
@pytest.mark.parametrize("keeps_mask", [False, True])
def test_connect_four_takes_no_forbidden_action_in_training_evaluation_or_the_exported_file(keeps_mask, tmp_path):
    def make():
        return OnePlayer(keeps_mask)

    run = jaxrl.train(ppo.standard(make, num_envs=4, rollout_length=128, **SIZES), 1024, progress=False)
    # This policy would always take the first column, which is full after six moves.
    params = jax.tree.map(np.array, run.policy.params)
    params["action"]["logits"]["bias"][0] = 100
    stubborn = run.policy.replace(params=params)
    assert len(jaxrl.evaluate(stubborn, make, 3)) == 3
    for name in ("policy.pt", "policy.onnx"):
        act, env, moves = reopen(stubborn, export.save(stubborn, tmp_path / name).path), make(), []
        obs, ended = env.reset()[0], False
        while not ended:
            mask = None if keeps_mask else env.action_mask()[None]
            moves.append(int(act(jax.tree.map(lambda x: x[None], obs), mask)[0][0]))
            obs, _, ended, _, _ = env.step(moves[-1])
        assert moves[:6] == [0] * 6 and len(moves) > 6


def breakout():
    gymnasium.register_envs(ale_py)
    game = wrappers.AtariPreprocessing(gymnasium.make("ALE/Breakout-v5", frameskip=1))
    return wrappers.FrameStackObservation(wrappers.ClipReward(wrappers.RecordEpisodeStatistics(game), 0, 0.5), 4)


@pytest.mark.heavy
def test_breakout_trains_with_convolutions_over_84_by_84_logs_its_score_and_exports(tmp_path):
    run = jaxrl.train(ppo.standard(breakout, num_envs=2, num_epochs=1), 2048, log_every=2048, progress=False)
    encoder = run.policy.params["actor"]["encoder_0"]
    assert (encoder["conv_0"]["kernel"].shape, encoder["dense"]["kernel"].shape) == ((8, 8, 4, 32), (7, 7, 64, 64))
    assert run.metrics["env/score"][-1] >= 2 * run.metrics["episode_return"][-1] > 0  # A brick pays 1 or more.
    with breakout() as env:
        frames = np.array([env.reset(seed=0)[0], *(env.step(1)[0] for _ in range(8))])
    for name in ("policy.pt", "policy.onnx"):
        act = reopen(run.policy, export.save(run, tmp_path / name, observations=frames).path)
        assert act(frames)[0].tolist() == run.policy.act(frames)[0].tolist()
