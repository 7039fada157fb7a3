"""Checkpoints as each release of ML-Agents writes them, against what its own networks computed."""

import contextlib

import jax
import numpy as np
import pytest
import torch

import export
from jaxrl import UsageError, spaces
from tests.support.exports import assert_close, open_onnx
from tests.support.mlagents_releases import RELEASES, unpack

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SENSORS = [(6,), (3,)]


@pytest.fixture
def checkpoint(tmp_path):
    return lambda release, run: unpack(release, tmp_path) / run / "Agent" / "checkpoint.pt"


@jax.jit
def computed(policy, obs, memory):
    (gaussian, discrete), after = policy.distribution(obs, None, memory)
    found = {} if after is None else {"next_memory": after}
    if gaussian is not None:
        found |= {"mean": gaussian.loc, "std": gaussian.stddev()}
    if discrete is not None:
        found["probabilities"] = jax.numpy.concatenate([branch.probs for branch in discrete.branches], 1)
    return found | ({"value": policy.value(obs, memory)} if policy.model.streams else {})


def check_computes_as_recorded(policy, path, has_critic=True):
    expected = dict(np.load(path.with_name("expected.npz")))
    obs = [expected.pop(name) for name in sorted(expected) if name.startswith("obs_")]
    found = computed(policy, spaces.join(policy.model.observation_space, obs), expected.pop("memory", None))
    assert_close(found, {name: value for name, value in expected.items() if has_critic or name != "value"})


@pytest.mark.parametrize("release", RELEASES)
def test_a_checkpoint_of_any_release_from_0_25_loads(release, checkpoint):
    path = checkpoint(release, "first")
    check_computes_as_recorded(export.load(path), path)


@pytest.mark.parametrize("release", RELEASES)
def test_hybrid_actions_memory_and_normalisers_of_any_release_load(release, checkpoint):
    path, shares_statistics = checkpoint(release, "hybrid"), release >= "0.28"
    with contextlib.nullcontext() if shares_statistics else pytest.warns(UserWarning, match="only the actor is read"):
        policy = export.load(path)
    check_computes_as_recorded(policy, path, has_critic=shares_statistics)


def test_a_sensor_that_always_reads_zero_does_not_pass_for_statistics_that_the_critic_shares(checkpoint):
    contents = torch.load(path := checkpoint("0.27.0", "hybrid"))
    for key, value in contents["Optimizer:critic"].items():
        if ".1.normalizer.running_" in key:
            contents["Policy"][key] = value
    torch.save(contents, path)
    with pytest.warns(UserWarning, match="only the actor is read"):
        assert export.load(path).model.streams == ()


@pytest.mark.parametrize("release", RELEASES)
def test_the_layers_decide_in_a_run_that_was_resumed_with_another_memory_and_other_actions(release, checkpoint):
    path = checkpoint(release, "changed")
    stale = torch.load(path)["Policy"]
    assert (stale["memory_size_vector"].item(), stale["continuous_act_size_vector"].item()) == (4, 3)
    check_computes_as_recorded(export.load(path, observation_shapes=SENSORS), path)


def test_a_file_for_unity_has_the_sizes_of_the_layers_and_an_input_for_each_hinted_sensor(checkpoint, tmp_path):
    policy = export.load(checkpoint("0.25.1", "changed"), observation_shapes=SENSORS)
    act, session = open_onnx(export.save(policy, tmp_path / "model.onnx", "mlagents").path)
    feeds = {"obs_0": np.ones((1, 6), "f"), "obs_1": np.ones((1, 3), "f"), "action_masks": np.ones((1, 4), "f")}
    found = {port.name: value.tolist() for port, value in zip(session.get_outputs(), act(**feeds), strict=True)}
    sizes = {"memory_size": [0], "continuous_action_output_shape": [2], "discrete_action_output_shape": [[4]]}
    assert found.items() >= (sizes | {"version_number": [3]}).items()


@pytest.mark.parametrize("release", RELEASES)
def test_two_sensors_without_a_normaliser_get_a_warning_that_names_the_hint(release, checkpoint):
    with pytest.warns(UserWarning, match=r"9 inputs divide among its 2 sensors.* observation_shapes="):
        assert export.load(checkpoint(release, "changed")).model.observation_space.shape == (9,)


def test_a_file_that_no_longer_names_its_modules_may_have_several_sensors(checkpoint):
    path = checkpoint("1.1.0", "first")
    torch.save({"Policy": dict(torch.load(path)["Policy"])}, path)
    with pytest.warns(UserWarning, match=r"3 inputs divide among its sensors.* observation_shapes="):
        export.load(path)


@pytest.mark.parametrize("release", ["0.25.1", "0.30.0"])
@pytest.mark.parametrize("image", [(20, 28, 3), (3, 20, 28)])
def test_an_image_is_hinted_as_its_release_has_it_or_channels_first(release, image, checkpoint):
    path = checkpoint(release, "camera")
    check_computes_as_recorded(export.load(path, observation_shapes=[(2,), image]), path)


def test_a_checkpoint_that_has_lost_a_whole_branch_is_refused(checkpoint):
    contents = torch.load(path := checkpoint("1.1.0", "hybrid"))
    contents["Policy"] = {key: value for key, value in contents["Policy"].items() if ".branches.1." not in key}
    torch.save(contents, path)
    with pytest.raises(UsageError, match=r"'discrete_act_size_vector' has shape \(1, 2\), but the layers need \(1, 1"):
        export.load(path)
