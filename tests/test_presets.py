"""The shipped presets, and the benchmark that measures them."""

import json

import jax
import numpy as np
import pytest

import jaxrl
from benchmarks import learning, learning_report
from benchmarks.learning_tasks import TASKS
from jaxrl import presets
from jaxrl.cli import train

BUILT_IN = [env_id for env_id in TASKS if env_id in jaxrl.envs.registry.BUILT_IN]


@pytest.mark.parametrize("env_id", BUILT_IN)
def test_python_and_the_command_build_the_same_preset(env_id):
    agent, steps = presets.load("ppo", env_id)
    plan = train.plan(train.Request(env=env_id))
    assert (steps, jax.tree.flatten(agent)) == (plan.steps, jax.tree.flatten(plan.agent))


@pytest.mark.parametrize("env_id", [env_id for env_id in TASKS if env_id not in BUILT_IN])
def test_the_settings_of_a_preset_for_an_optional_env_are_valid(env_id, monkeypatch):
    settings = presets.find("ppo", env_id)
    monkeypatch.setattr(presets, "find", lambda *_: settings)
    agent = presets.load("ppo", "Pendulum-v1").agent
    assert agent.num_envs % agent.num_minibatches == agent.rollout_length % agent.num_minibatches == 0


def test_a_target_brings_its_own_network_in_python_and_in_the_command():
    expected = jaxrl.ppo.standard("Pendulum-v1", target="mushroom").network
    assert presets.load("ppo", "Pendulum-v1", target="mushroom").agent.network == expected
    assert train.plan(train.Request("Pendulum-v1", assignments=("target=mushroom",))).agent.network == expected


def test_a_missing_preset_is_refused_with_the_nearest():
    with pytest.raises(jaxrl.UsageError, match="no maddpg preset for 'simple_spred'; did you mean 'simple_spread'"):
        presets.load("maddpg", "simple_spred")


def test_the_interquartile_mean_drops_a_quarter_at_each_end():
    assert learning_report.interquartile_mean([-100, 1, 2, 6, 100])[0] == 3
    # Each of the three seeds fills a whole resample 1 time in 27, which is more than 2.5%.
    np.testing.assert_allclose(learning_report.interquartile_mean([[0, 5], [3, 5], [9, 5]]), [[4, 5], [0, 5], [9, 5]])


@pytest.mark.heavy
def test_the_benchmark_scores_the_file_and_measures_nothing_twice(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(TASKS, "CartPole-v1", TASKS["CartPole-v1"]._replace(seeds=1, episodes=3))
    command = ["CartPole-v1", "--steps", "1024", "--out", str(tmp_path)]
    learning.main(command)
    first, folder = capsys.readouterr().out, tmp_path / "CartPole-v1" / "seed-0"
    returns = jaxrl.evaluate(jaxrl.load(folder / "run").policy, "gymnasium:CartPole-v1", episodes=3)
    assert json.loads((folder / "result.json").read_text())["returns"] == returns.tolist()
    assert f"**{returns.mean():.1f}**" in first and (tmp_path / "curves.png").read_bytes()[1:4] == b"PNG"

    monkeypatch.setattr(jaxrl, "train", None)
    learning.main(command)
    assert capsys.readouterr().out == first
    with pytest.raises(SystemExit):
        learning.main([*command, "--steps", "2048"])
    assert "other settings" in capsys.readouterr().err
