"""A setting that a parity test does not account for fails that test, and one that it uses changes the result.

These tests change cases of the bundled recording, whichever recording the others read.
"""

import copy
import dataclasses
import functools

import pytest

from tests.parity import test_mlagents_export as mlagents_export
from tests.parity import test_mlagents_learning as mlagents_learning
from tests.parity import test_mlagents_maths as mlagents_maths
from tests.parity import test_mushroom_learning as mushroom_learning
from tests.support.parity.cases import BUNDLED, all_cases
from tests.support.parity.settings import Settings


def bundled(name):
    (case,) = (case for case in all_cases(BUNDLED) if case.name == name)
    return case


def changed(name, setting, value):
    """The case `name` with `value` at the dotted `setting`."""
    record = copy.deepcopy(bundled(name).record)
    *sections, last = setting.split(".")
    functools.reduce(lambda section, key: section.setdefault(key, {}), sections, record)[last] = value
    return dataclasses.replace(bundled(name), record=record)


@pytest.mark.parametrize("value", [1, None, {}])
@pytest.mark.parametrize("setting", ["novel", "config.novel", "config.linear.novel", "config.novel.deeper"])
def test_an_unknown_setting_fails_the_test_by_name(setting, value):
    with pytest.raises(AssertionError, match=f"neither uses nor ignores: {setting}(\n|$)"):
        mushroom_learning.test_schedules_are_read_from_one(changed("schedules", setting, value))


def test_an_unknown_setting_among_ignored_ones_fails_the_test(tmp_path):
    setting = "config.trainer.hyperparameters.novel"
    case = changed("checkpoint_continuous", setting, 1)
    with pytest.raises(AssertionError, match=f"neither uses nor ignores: {setting}(\n|$)"):
        mlagents_export.test_the_exported_actor_has_the_recorded_keys_and_outputs(case, tmp_path=tmp_path)


def test_what_was_read_before_the_test_does_not_count():
    case = changed("schedules", "config.novel", 1)
    assert case.config["novel"] == 1
    with pytest.raises(AssertionError, match="config.novel"):
        mushroom_learning.test_schedules_are_read_from_one(case)


def test_a_test_whose_results_differ_names_the_unread_settings_too():
    case = changed("schedules", "config.novel", 1)
    case.record["config"]["exponential"]["exp"] += 0.1
    with pytest.raises(AssertionError, match="(?s)Not equal to tolerance.*before this failure: config.novel"):
        mushroom_learning.test_schedules_are_read_from_one(case)


def test_a_size_that_is_not_the_arrays_fails():
    with pytest.raises(AssertionError, match=r"config.shape is \[16, 4\]"):
        mlagents_maths.test_policy_loss(changed("policy_loss", "config.shape", [16, 4]))


@pytest.mark.parametrize(
    ("setting", "value"), [("trainer_type", "sac"), ("hyperparameters.learning_rate_schedule", "cosine")]
)
def test_a_value_that_is_not_supported_fails(setting, value):
    case = changed("ppo_continuous", f"config.trainer.{setting}", value)
    with pytest.raises(AssertionError, match=f"config.trainer.{setting} is '{value}'"):
        mlagents_learning.test_ragged_trajectories_through_the_parts_of_an_update(case)


def test_a_constant_schedule_does_not_match_the_recording_of_a_linear_one():
    case = changed("ppo_continuous", "config.trainer.hyperparameters.learning_rate_schedule", "constant")
    with pytest.raises(AssertionError, match="ppo_continuous: (Learning Rate|Epsilon|Beta)"):
        mlagents_learning.test_ragged_trajectories_through_the_parts_of_an_update(case)


def test_a_shared_critic_does_not_match_the_recording_of_a_separate_one():
    case = changed("ppo_continuous", "config.trainer.hyperparameters.shared_critic", True)
    with pytest.raises(ValueError, match="value_heads"):
        mlagents_learning.test_ragged_trajectories_through_the_parts_of_an_update(case)


def test_beta_and_epsilon_follow_the_learning_rates_schedule_unless_they_have_their_own():
    given = Settings({"learning_rate_schedule": "constant", "epsilon_schedule": "linear"})
    assert mlagents_learning.coefficients_of(given) == {"learning_rate": 3e-4, "entropy_coefficient": 5e-3}


def test_only_fetching_requiring_or_ignoring_a_value_reads_it():
    settings = Settings({"fetched": 1, "required": [2], "ignored": 3, "asked": 4, "section": {"inner": 5}})
    assert settings["fetched"] == 1 and "asked" in settings and list(settings["section"]) == ["inner"]
    settings.require(required=(2,), absent=0)
    settings.ignore("ignored", "section", because="a section's name does not cover what is in it")
    assert settings.unread() == ["asked", "section.inner"]
