"""A Unity game as the env of any agent."""

import collections

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl import UsageError, ppo, td3, unity
from tests.support import unity_game
from tests.support.unity_game import behavior

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("local_game")]

SIMPLE = ["--game", "simple", "--continuous", "1", "--discrete", "0", "--agents", "8"]


def episodes_in(log):
    """The rewards of each whole episode in the game's own log. That of an episode's first report is not earned."""
    running, finished = collections.defaultdict(list), []
    for event in unity_game.events(log, "report", "reset"):
        if event["event"] == "reset":
            running.clear()
            continue
        running[event["id"]].append(event["reward"])
        if event["done"]:
            finished.append(tuple(np.float32(running.pop(event["id"])[1:])))
    return finished


def test_the_columns_of_rollouts_hold_the_episodes_that_the_game_played():
    game = behavior("A", obs=["2"], continuous=1, agents=4, episode=[2, 9], period=3, vanish=0.3, interrupt=0.3)
    with unity.connect("build", env_args=[game, "--log", "log"], num_agents=8, seed=0) as env:
        agent = ppo.standard(env, rollout_length=8, num_minibatches=1)
        state, rollouts = jaxrl.init(agent, jax.random.key(0)), []
        for _ in range(8):
            state, rollout = jaxrl.collect(agent, state)
            rollouts.append(rollout)
    assert [rollout.restarted.any() for rollout in rollouts] == [True] + [False] * 7
    reward, ended, valid = (
        np.concatenate([getattr(x, name) for x in rollouts]).T for name in ("reward", "ended", "valid")
    )
    columns = (
        np.split(x[kept], np.flatnonzero(y[kept]) + 1)[:-1] for x, y, kept in zip(reward, ended, valid, strict=True)
    )
    found = [tuple(episode) for column in columns for episode in column]
    assert len(found) > 20 and sorted(found) == sorted(filter(None, episodes_in("log")))


@pytest.mark.parametrize(
    ("builder", "settings", "steps"),
    [
        (ppo.standard, {"rollout_length": 32, "learning_rate": 3e-3}, 10_000),
        (td3.standard, {"network": jaxrl.Network(hidden=(32,)), "learning_starts": 200, "batch_size": 32}, 3000),
    ],
)
def test_any_algorithm_trains_in_it_and_its_run_is_stored(builder, settings, steps):
    with unity.connect("build", env_args=SIMPLE, seed=0) as env:
        run = jaxrl.train(builder(env, **settings), steps, out="run", progress=False)
        assert jaxrl.evaluate(jaxrl.load("run").policy, env).mean() > 0.9
    assert run.metrics["episode_return"][-1] > 0.8


@pytest.mark.parametrize("builder", [ppo.mushroom, ppo.multiagent])
def test_the_other_recipes_get_the_log_probabilities_of_the_policy_that_acted(builder):
    game = behavior("A", branches=[3, 2] if builder is ppo.multiagent else [3], masks=True, period=3, agents=8)
    with unity.connect("build", env_args=[game]) as env:
        agent = builder(env, rollout_length=16, learning_rate=0.0)
        assert agent.num_envs == 8
        _, metrics = jaxrl.step(agent, jaxrl.init(agent, jax.random.key(0)))
    assert max(value for name, value in metrics.items() if "approx_kl" in name) < 1e-9


def test_what_one_env_cannot_be_is_refused_or_named():
    with pytest.raises(UsageError, match="A, B.*jaxrl.unity.train"):
        unity.connect("build", env_args=[behavior(name, continuous=1) for name in "AB"])
    with pytest.raises(TypeError, match="no setting 'run_id'"):
        unity.connect("build", run_id="first")
    with unity.connect("build", env_args=SIMPLE, num_agents=2) as env:
        agent = ppo.standard(env, rollout_length=4)
        with pytest.warns(UserWarning, match="more than 2 agents at once"):
            jaxrl.collect(agent, jaxrl.init(agent, jax.random.key(0)))
        with pytest.raises(UsageError, match="sends no video"):
            jaxrl.evaluate(agent.policy(jaxrl.init(agent, jax.random.key(0))), env, video="a.gif")
