"""What a wrapper or an env's `info` holds of the truth is logged, or a warning says what is lost."""

import warnings

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import export
import jaxrl
from jaxrl import Network, ppo
from tests.support import command
from tests.support.ordinary_envs import Showing

SIZES = {"rollout_length": 6, "num_epochs": 1, "num_minibatches": 1, "network": Network(hidden=(4,))}


class Game(Showing):
    """Pays 4.95 at each of 4 steps, and is won in every second episode."""

    def __init__(self):
        super().__init__(pay=lambda action: 4.95)
        self.episodes = 0

    def info(self):
        self.episodes += self.time == 4
        return {"is_success": self.time == 4 and self.episodes % 2 == 0}


def clipped():
    return wrappers.ClipReward(wrappers.RecordEpisodeStatistics(Game()), 0, 1)


def vector_wrapped():
    statistics = wrappers.vector.RecordEpisodeStatistics(SyncVectorEnv([Game] * 2))
    return wrappers.vector.ClipReward(statistics, 0, 1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: clipped,
        pytest.param(lambda: jaxrl.envs.make(clipped, subprocesses=True), marks=pytest.mark.heavy),
        lambda: SyncVectorEnv([clipped] * 2, autoreset_mode="SameStep"),
        lambda: SyncVectorEnv([clipped] * 2, autoreset_mode="Disabled"),
        vector_wrapped,
    ],
    ids=["in process", "subprocesses", "same step", "disabled", "vector wrappers"],
)
def test_the_games_score_and_success_reach_the_metrics_of_a_step(make):
    with warnings.catch_warnings(action="error"):
        agent = ppo.standard(make(), num_envs=2, **SIZES | {"rollout_length": 10})
    _, metrics = jaxrl.step(agent, jaxrl.init(agent, jax.random.key(0)))
    agent.source.close()
    assert (metrics["episode_return"], metrics["env/is_success"]) == (4, 0.5)
    assert metrics["env/score"] == pytest.approx(19.8)


class Lives(gymnasium.Wrapper):
    """Ends an episode every 4 steps, as at a lost life, while the game under it goes on for 12."""

    def __init__(self):
        super().__init__(wrappers.RecordEpisodeStatistics(Showing(length=12)))
        self.last = None

    def reset(self, *, seed=None, options=None):
        return (self.last, {}) if self.last is not None else self.env.reset(seed=seed)

    def step(self, action):
        obs, reward, _, truncated, info = self.env.step(action)
        self.last = None if truncated else obs
        return obs, reward, self.unwrapped.time % 4 == 0, False, info


def test_a_score_that_comes_only_now_and_then_is_logged_when_it_does(tmp_path):
    agent = ppo.standard(Lives, num_envs=2, **SIZES)
    run = jaxrl.train(agent, 36, out=tmp_path, log_every=12, progress=False)
    np.testing.assert_array_equal(run.metrics["env/score"], [np.nan, 12, np.nan])
    assert run.metrics["episode_return"].tolist() == [4, 4, 4]
    assert "env/score" in (tmp_path / "metrics.csv").read_text().splitlines()[0]
    runs = jaxrl.sweep(agent, 48, [0, 1], log_every=48, progress=False)
    assert runs.metrics["env/score"].tolist() == [[12], [12]]


class Reach(jaxrl.Env):
    """Reports how far it got, in episodes of 2 and 3 steps by turns of a coin."""

    observation_space, action_space = Box(0, 9, (1,)), Discrete(2)

    def reset(self, key):
        return (jnp.zeros(1), 2 + jax.random.bernoulli(key)), jnp.zeros(1)

    def step(self, key, state, action):
        position, goal = state
        return (position + 1, goal), position + 1, 0.0, position[0] + 1 == goal, False

    def episode_metrics(self, state):
        return {"distance": state[0][0], "is_success": state[1] == 3}


def test_a_jax_env_reports_metrics_of_its_own_and_trains_by_its_name_in_the_command(tmp_path):
    arguments = "train", f"{__name__}:Reach", *command.TINY, "--out", tmp_path, "--log-every", 64
    command.succeed(*arguments, "--steps", 96)
    command.succeed(*arguments, "--steps", 192, "--resume")
    metrics = jaxrl.load(tmp_path).metrics
    assert metrics["env/distance"] == pytest.approx(metrics["episode_length"])
    assert metrics["env/is_success"] == pytest.approx(metrics["episode_length"] - 2, abs=1e-6)
    assert metrics["steps"][-1] == 192
    assert "did you mean 'Reach'" in command.refusal("train", f"{__name__}:Raech")


def test_a_gymnasium_class_or_a_function_in_a_module_is_an_env_too():
    assert jaxrl.envs.make(f"{__name__}:Game").spec.name == jaxrl.envs.make(f"{__name__}:clipped").spec.name == "Game"


def normalized():
    return wrappers.NormalizeObservation(Showing(Box(999, 1001, (2,))))


LOST = "statistics stay inside it: they are lost to evaluation.*exported file.*normalize_observations=True"


def test_the_statistics_of_normalize_observation_are_named_wherever_they_are_lost(tmp_path):
    with pytest.warns(UserWarning, match=LOST):
        agent = ppo.standard(normalized, **SIZES)
    run = jaxrl.Run(agent, jaxrl.init(agent, jax.random.key(0)))
    with pytest.warns(UserWarning, match=LOST):
        jaxrl.evaluate(run.policy, normalized, 1)
    with pytest.warns(UserWarning, match=LOST):
        export.save(run, tmp_path / "policy.onnx")


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    "make",
    [
        lambda: SyncVectorEnv([normalized]),
        lambda: AsyncVectorEnv([normalized], context="forkserver"),
        lambda: wrappers.vector.NormalizeObservation(SyncVectorEnv([Showing])),
    ],
)
def test_a_normalizer_is_found_in_and_around_a_vector_env(make):
    env = make()
    with pytest.warns(UserWarning, match=LOST):
        ppo.standard(env, **SIZES)
    env.close()


def test_clip_action_is_named_where_it_hides_bounds_that_matter():
    with pytest.warns(UserWarning, match="ClipAction declares the actions of Showing unbounded"):
        ppo.standard(lambda: wrappers.ClipAction(Showing(acted=Box(15, 30))))
    with warnings.catch_warnings(action="error"):
        ppo.standard(lambda: wrappers.ClipAction(Showing(acted=Box(-2, 2))))


def test_changed_rewards_are_named_where_they_hide_the_score():
    with pytest.warns(UserWarning, match="put RecordEpisodeStatistics inside NormalizeReward, or use normalize_rew"):
        ppo.standard(lambda: wrappers.RecordEpisodeStatistics(wrappers.NormalizeReward(Game())))
    agent = ppo.standard(clipped, **SIZES)
    with pytest.warns(UserWarning, match="evaluate on the env without ClipReward"):
        jaxrl.evaluate(agent.policy(jaxrl.init(agent, jax.random.key(0))), clipped, 1)
