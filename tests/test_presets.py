"""The shipped presets, and the benchmark that measures them."""

import json

import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Tuple

import export
import jaxrl
from benchmarks import learning, learning_report
from benchmarks.learning_tasks import TASKS
from jaxrl import presets
from jaxrl.cli import train
from tests.support.simulators import Steady, simulated

VECTOR, CHOICE = Box(-1, 1, (4,)), Discrete(2)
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


def unseen(monkeypatch, observation_space=VECTOR, action_space=CHOICE):
    class Unseen(Steady):
        def reset(self, *, seed=None, options=None):
            return observation_space.sample(), {}

    Unseen.observation_space, Unseen.action_space = observation_space, action_space
    return simulated(monkeypatch, Unseen)


@pytest.mark.filterwarnings("error:.*has no effect")
@pytest.mark.parametrize(
    ("observation_space", "action_space", "kind"),
    [
        (VECTOR, CHOICE, "discrete actions"),
        (Discrete(5), CHOICE, "discrete actions"),
        (VECTOR, VECTOR, "continuous control"),
        (VECTOR, Tuple([CHOICE, VECTOR]), "continuous control"),
        (Box(0, 255, (4, 36, 36), np.uint8), VECTOR, "pixels"),
        (Dict({"frame": Box(0, 255, (20, 20), np.uint8), "speed": VECTOR}), CHOICE, "pixels"),
    ],
)
def test_an_env_without_a_preset_gets_the_one_for_its_kind(monkeypatch, capsys, observation_space, action_space, kind):
    env_id = unseen(monkeypatch, observation_space, action_space)
    plan, (agent, steps) = train.plan(train.Request(env_id)), presets.load("ppo", env_id)
    assert f"Using the ppo preset for {kind};" in plan.notices[0] and f"the one for {kind}." in capsys.readouterr().err
    assert jax.tree.flatten(agent) == jax.tree.flatten(plan.agent)
    assert steps == plan.steps == train.DEFAULT_STEPS and isinstance(agent.learning_rate, float)
    plain = train.plan(train.Request(env_id, no_preset=True)).agent
    assert jax.tree.flatten(plain) == jax.tree.flatten(jaxrl.ppo.standard(env_id)) != jax.tree.flatten(agent)


@pytest.mark.parametrize("action_space", [CHOICE, VECTOR])
@pytest.mark.parametrize(
    "settings",
    [
        "num_envs=1",
        "num_envs=7",
        "num_envs=3 num_minibatches=3",
        "num_envs=5 num_minibatches=128",
        "rollout_length=5",
        "network.memory_size=8",
        "network.memory_size=8 sequence_length=50 num_minibatches=12",
        "target=pytorchrl",
    ],
)
def test_a_preset_for_a_kind_takes_the_settings_that_the_defaults_take(monkeypatch, action_space, settings):
    monkeypatch.setattr(train.limits, "check_memory", lambda *_: None)  # It traces, which takes a second.
    request = train.Request(unseen(monkeypatch, VECTOR, action_space), assignments=tuple(settings.split()))
    plain, tuned = (train.plan(request._replace(no_preset=flag)).agent for flag in (True, False))
    assert tuned.normalize_rewards and (tuned.num_envs, tuned.network) == (plain.num_envs, plain.network)


def test_more_envs_make_the_rollout_of_a_preset_for_a_kind_shorter(monkeypatch):
    env_id = unseen(monkeypatch, VECTOR, VECTOR)
    lengths = [presets.load("ppo", env_id, num_envs=count).agent.rollout_length for count in (1, 4, 16, 256)]
    assert lengths == [2048, 512, 128, 128]


def test_a_preset_for_a_kind_adds_no_normaliser_to_a_trained_policy(monkeypatch):
    env_id = unseen(monkeypatch)
    source = jaxrl.ppo.standard(env_id, network=jaxrl.Network(hidden=(8,), memory_size=4))
    policy = jax.eval_shape(source.first_policy, jax.random.key(0))
    agent = presets.load("ppo", env_id, init_from=policy).agent
    assert not agent.normalize_observations and agent.network.memory_size == 4


def test_a_preset_for_a_kind_normalises_numbers_but_not_bytes(monkeypatch):
    for space, expected in [(VECTOR, "unclipped"), (Box(0, 255, (128,), np.uint8), False)]:
        assert presets.load("ppo", unseen(monkeypatch, space)).agent.normalize_observations == expected


def test_a_run_with_a_preset_for_its_kind_fits_the_targets_that_a_plain_run_fits(monkeypatch, tmp_path):
    agent = presets.load("ppo", unseen(monkeypatch, VECTOR, VECTOR)).agent
    (normalizer,) = (policy := jax.eval_shape(agent.first_policy, jax.random.key(0))).normalizers
    assert normalizer.clip == np.inf
    for target in ("mushroom", "pytorchrl"):
        export.api.check(policy, tmp_path / "policy.onnx", target)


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
