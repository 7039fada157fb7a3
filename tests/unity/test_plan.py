"""The trainer file and the flags of `jaxrl unity`. Release 1.1 of ML-Agents says what they mean."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import yaml

from jaxrl import UsageError
from jaxrl.cli import unity as command
from jaxrl.unity import plan, results
from jaxrl.unity.curriculum import Curriculum
from tests.support.command import call, refusal
from tests.support.originals import import_mlagents

FILE = """
behaviors:
  Walker: {trainer_type: ppo, max_steps: 5e4, even_checkpoints: true, keep_checkpoints: 4}
  Crawler:
    trainer_type: sac
    hyperparameters: {steps_per_update: 2.5, init_entcoef: 0.5, buffer_init_steps: 100}
    network_settings: {memory: {sequence_length: 12}}
    reward_signals: {extrinsic: {}, curiosity: {strength: 0.1}}
env_settings: {env_path: game, num_envs: 2, seed: 7, env_args: [--level, 007]}
engine_settings: {time_scale: 5, no_graphics: true}
checkpoint_settings: {run_id: "007"}
environment_parameters:
  mass: 2
  wind: {sampler_type: gaussian, sampler_parameters: {mean: -1, seed: 3}}
  wall:
    curriculum:
      - name: Low
        value: {sampler_type: multirangeuniform, sampler_parameters: {intervals: [[0, 1], [4, 5]]}}
        completion_criteria: {behavior: Walker, threshold: 0.4, min_lesson_length: 5}
      - name: Middle
        value: {sampler_type: uniform, sampler_parameters: {max_value: 3}}
        completion_criteria: {behavior: Crawler, measure: progress, threshold: 0.5, require_reset: true}
      - {name: High, value: 8}
  gap:
    curriculum:
      - {name: Narrow, value: 0, completion_criteria: {behavior: Walker, threshold: 0.9, signal_smoothing: false}}
      - {name: Wide, value: 1}
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def planned(*flags, text=FILE):
    """The plan that the command makes."""
    Path("a.yaml").write_text(text)
    made = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(command, "train", lambda config, **given: made.append(plan.make(config, given)))
        result = call("unity", "a.yaml", *flags)
    assert result.status == 0, result.err
    return made[0]


def read_by_mlagents(document):
    import_mlagents()
    from mlagents.trainers import settings

    try:
        return settings.RunOptions.from_dict(document)
    finally:
        settings.TrainerSettings.default_override = None  # Reading a file sets it for good.


def test_the_command_has_every_flag_of_mlagents_learn_with_its_default():
    import_mlagents()
    from mlagents.trainers.cli_utils import parser

    from jaxrl.cli import _unity

    theirs = {flag for action in parser._actions for flag in action.option_strings} - {"-h", "--help"}
    assert {flag for option in _unity.params for flag in option.opts} - {"trainer_file"} == theirs
    ours = planned("--seed", "3", text="behaviors: {A: {}}").configuration({})
    defaults = read_by_mlagents({"env_settings": {"seed": 3}}).as_dict()
    for name in ("env_settings", "engine_settings", "checkpoint_settings", "torch_settings"):
        assert ours[name] == {key: value for key, value in defaults[name].items() if "_model" not in key}


def test_flags_override_the_file_and_all_after_env_args_is_the_builds():
    flags = ["--num-envs", "3", "--time-scale=1.5", "--seed", "-1", "--load", "--env-args", "--resume", "-x", "5e3"]
    found = planned(*flags)
    assert (found.game.num_envs, found.game.engine.time_scale, found.game.no_graphics) == (3, 1.5, True)
    assert (found.game.env_args, found.resume, found.folder) == (("--resume", "-x", "5e3"), True, Path("results/007"))
    assert 0 <= found.game.seed < 10_000
    assert planned().game.env_args == ("--level", "007")


@pytest.mark.parametrize(
    ("settings", "flags", "resumes"),
    [
        ("resume: true", ["--initialize-from", "old"], False),
        ("initialize_from: old", ["--resume"], True),
        ("resume: true, initialize_from: old", [], True),
        ("", ["--resume", "--initialize-from", "old"], True),
    ],
)
def test_between_resume_and_initialize_from_a_flag_wins_and_else_resume(settings, flags, resumes):
    Path("results/old").mkdir(parents=True)
    found = planned(*flags, text=f"behaviors: {{A: {{}}}}\ncheckpoint_settings: {{{settings}}}")
    assert (found.resume, found.behavior("A").start) == (
        resumes,
        None if resumes else Path("results/old/A/checkpoint.pt"),
    )


def test_our_configuration_means_to_mlagents_what_the_file_does_and_reads_back_the_same():
    found = planned()
    text = yaml.safe_dump(found.configuration({}), sort_keys=False)
    ours, theirs = (read_by_mlagents(yaml.safe_load(each)) for each in (text, FILE))
    for name, expected in theirs.behaviors.items():
        assert ours.behaviors[name] == expected
        own = found.behavior(name)
        assert (own.checkpoint_interval, own.summary_freq) == (expected.checkpoint_interval, expected.summary_freq)
    assert planned(text=text).configuration({}) == found.configuration({})
    spelt_out = planned(text=yaml.dump(theirs.as_dict(), sort_keys=False))
    assert spelt_out.parameters == found.parameters
    assert all(spelt_out.behavior(name).layer == found.behavior(name).layer for name in theirs.behaviors)


def test_sac_takes_its_settings_from_the_file():
    layer = planned().behavior("Crawler").layer
    expected = {"update_period": 5, "gradient_steps": 2, "initial_temperature": 0.5, "learning_starts": 100}
    expected |= {"batch_size": 128, "buffer_size": 50_000, "tau": 0.005, "learning_rate": 3e-4, "rollout_length": 36}
    assert {name: layer[name] for name in expected} == expected


def test_lessons_and_seeds_go_as_in_mlagents():
    options = read_by_mlagents(yaml.safe_load(FILE))
    from collections import deque

    from mlagents.trainers.environment_parameter_manager import EnvironmentParameterManager

    theirs, ours = EnvironmentParameterManager(options.environment_parameters, 7), Curriculum(planned().parameters, {})
    returns = {name: deque(maxlen=theirs.get_minimum_reward_buffer_size(name)) for name in options.behaviors}
    generator, seen = np.random.default_rng(0), set()
    for step in range(200):
        if generator.random() < 0.5:
            returns["Walker"].appendleft(episode_return := step / 100 + generator.normal(0, 0.3))
            ours.record("Walker", episode_return)
        expected = theirs.update_lessons(*(dict.fromkeys(returns, x) for x in (step, 200)), returns)
        if expected[0]:
            returns["Walker"].clear()
        advance = ours.advance(dict.fromkeys(returns, step / 200))
        assert (bool(advance.parameters), advance.needs_reset) == expected
        assert ours.lessons == theirs.get_current_lesson_number()
        for name, sampler in theirs.get_current_samplers().items():
            seed, *values = (np.ravel(x) for x in vars(sampler).values())
            assert ours.samplers()[name][1:] == (tuple(itertools.chain(*values)), seed[0])
        seen.add(expected)
    assert len(seen) == 3 and ours.lessons == {"mass": 0, "wind": 0, "wall": 2, "gap": 1}


def lesson(criteria):
    return f"{{curriculum: [{{name: One, value: 0, completion_criteria: {criteria}}}, {{name: Two, value: 1}}]}}"


def with_parameter(text):
    return f"behaviors: {{A: {{}}}}\nenvironment_parameters: {{mass: {text}}}"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("behaviors: {A: {}, B: {trainer_type: poca}}", "a.yaml: B has trainer_type 'poca' (MA-POCA)"),
        ("behaviors: {A: {trainer_type: poca, self_play: {}}}", "both without self_play"),
        ("default_settings: {self_play: {window: 10}}", "uses self_play"),
        ("default_settings: {trainer_type: ppo}\nbehaviors: {A: {trainer_type: sac}}", "same trainer_type"),
        ("behaviors: {A: {trainer_type: sac, hyperparameters: {beta: 1}}}", "has no setting 'beta'"),
        ("behaviors: {A: {trainer_type: sac, hyperparameters: {steps_per_update: 0}}}", "steps_per_update=0"),
        ("behaviors: {A: {summary_freq: 10.000}}", "write it like 10000"),
        ("behaviors: {A: {behavioral_cloning: {demo_path: a.demo}}}", "a.demo, which does not exist"),
        ("gamma: 0.99", "not an ML-Agents trainer file"),
        ("behaviors: {A: {}}\nenv_settings: {env_args: --level 2}", "must be a list"),
        ("behaviors: {A: {}}\ncheckpoint_settings: {initialize_from: old}", "no run results/old"),
        ("behaviors: {A: {}}\ncheckpoint_settings: {resume: true}", "no checkpoint in results/ppo"),
        ("behaviors: {A: {}}\ntorch_settings: {device: abacus}", "no device 'abacus'"),
        (with_parameter("heavy"), "environment_parameters.mass: value='heavy'"),
        (with_parameter("'1,5'"), "write a number with a point"),
        (with_parameter("{sampler_type: uniforn}"), "did you mean 'uniform'"),
        (with_parameter("{sampler_type: uniform, sampler_parameters: {min_value: 2}}"), "from 2 to 1 is empty"),
        (with_parameter("{sampler_type: multirangeuniform, sampler_parameters: {intervals: [1, 2]}}"), "list pairs"),
        (with_parameter(lesson("null")), "One is not the last lesson"),
        (with_parameter(lesson("{behavior: A, measure: progress, threshold: 50}")), "at most 1"),
        (with_parameter(lesson("{behavior: B}")), "'B', which is not listed"),
    ],
)
def test_what_is_wrong_or_missing_is_refused_before_a_game_starts(text, words):
    Path("a.yaml").write_text(text)
    assert words in refusal("unity", "a.yaml")
    assert not Path("results").exists()


@pytest.mark.parametrize("name", ["../A", "/A", "a/b", "a\\b", "C:A", "..", "", "a\nb", "run_logs", "é" * 101])
def test_a_name_that_is_no_plain_folder_is_refused(name):
    results.check_name("My Behavior_3.b")
    with pytest.raises(UsageError, match="cannot name a folder"):
        results.check_name(name)
