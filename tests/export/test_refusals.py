"""What `save` and `to_torch` refuse, and how they say so."""

import math
import os
import sys

import flax.linen as nn
import jax
import numpy as np
import pytest
from gymnasium import spaces as gym

import export
from export import description
from jaxrl import UsageError, ppo
from tests.support.exports import HYBRID, IMAGE, VECTOR, make_policy, make_team


def refused(tmp_path, source, name="policy.pt", *arguments, **settings):
    """The message, once it is known to be one line and to have left nothing behind."""
    with pytest.raises(UsageError) as error:
        export.save(source, tmp_path / name, *arguments, **settings)
    assert "\n" not in str(error.value)
    assert not list(tmp_path.iterdir())
    return str(error.value)


@pytest.mark.parametrize(
    ("target", "settings", "difference"),
    [
        ("mlagents", {"activation": "tanh"}, "activation='tanh' (it has 'swish')"),
        ("mlagents", {"hidden": (6, 4)}, "hidden=(6, 4)"),
        ("mlagents", {"critic_hidden": (4,)}, "critic_hidden=(4,)"),
        ("mlagents", {"layer_norm": True}, "layer_norm=True"),
        ("mlagents", {"std": "none"}, "std='none'"),
        ("mlagents", {"std": "state"}, "action_range=None with std='state'"),
        ("mlagents", {"obs": IMAGE, "encoder": "small"}, "the image encoder small"),
        ("mlagents", {"action": gym.Box(-np.inf, np.inf, (2,))}, "unbounded actions"),
        ("mlagents", {"action": gym.Discrete(3, start=1)}, "do not count from zero"),
        ("mlagents", {"action": gym.Box(0, 9, (2,), np.int32)}, "whole-number actions"),
        ("mlagents-legacy", {"action": HYBRID}, "hybrid actions"),
        ("mlagents-legacy", {"obs": IMAGE, "encoder": "fully_connected"}, "the image encoder fully_connected"),
    ],
)
def test_a_policy_that_the_target_cannot_hold_is_refused_with_the_difference(target, settings, difference, tmp_path):
    policy = make_policy(**{"activation": "swish"} | settings)
    message = refused(tmp_path, policy, "policy.pt", target)
    assert difference in message
    assert "target='torch'" in message
    with pytest.raises(UsageError, match="cannot hold"):
        export.to_torch(policy, target)


def test_a_builder_picks_a_network_for_its_target_or_refuses_before_training():
    assert ppo.standard("Pendulum-v1", target="mlagents").network.activation == "swish"
    with pytest.raises(UsageError, match="cannot hold layer_norm=True"):
        ppo.standard("Pendulum-v1", target="mlagents", network=make_policy(layer_norm=True).model.network)


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        (["policy.pt", "mlagent"], {}, "did you mean 'mlagents'?"),
        (["policy.bin"], {}, "use .pt (torchscript), .pt2 (pt2), .onnx (onnx), .pth (checkpoint)"),
        (["policy.pt", "torch", "script"], {}, "did you mean 'torchscript'?"),
        (["policy.pt", "mlagents", "pt2"], {}, "Only the torch target has format='pt2'"),
        (["policy.zip"], {}, "The torch target writes no .zip file; give target='sb3'"),
        (["policy.msh"], {}, "give target='mushroom'"),
        (["policy.pt"], {"tolerance": -1}, "tolerance=-1 must be at least 0"),
        (["policy.pt"], {"tolerance": math.nan}, "tolerance=nan must be a finite number"),
        (["policy.pt"], {"masked": True}, "only for .pt2"),
        (["policy.pt"], {"observations": np.zeros((3, 4))}, "observations has shape (3, 4)"),
        (["policy.pt"], {"observations": np.zeros(5)}, "must be one batch"),
        (["policy.pt"], {"observations": np.full((1, 5), np.nan)}, "observations hold a NaN"),
        (["policy.pt"], {"observations": "obs.npy"}, "observations must be arrays of numbers"),
        ([""], {}, "is a folder; name the file"),
    ],
)
def test_a_bad_argument_is_named(arguments, settings, message, tmp_path):
    assert message in refused(tmp_path, make_policy(activation="swish"), *arguments, **settings)


def test_what_is_not_one_finite_built_in_policy_is_refused(tmp_path):
    policy = make_policy()
    assert "Cannot export a dict" in refused(tmp_path, policy.params)
    assert "a batch of 2 policies" in refused(tmp_path, jax.tree.map(lambda x: np.stack([x, x]), policy))
    assert "Dense is your own flax module" in refused(tmp_path, make_policy(body=nn.Dense(3)), "policy.pt", "mlagents")
    assert "export policy['agent_0']" in refused(tmp_path, make_team(), "policy.pt", "mlagents")
    policy.params["actor"]["dense_1"]["bias"][0] = np.nan
    assert "['dense_1']['bias'] holds a NaN" in refused(tmp_path, policy)


def test_a_space_that_torchscript_has_no_type_for_is_refused_with_the_formats_that_do(tmp_path):
    mixed = gym.Dict(a=VECTOR, b=gym.Tuple([VECTOR]))
    assert "export to .pt2 or .onnx" in refused(tmp_path, make_policy(gym.Dict(a=VECTOR, b=mixed)))


def test_a_file_in_place_of_the_folder_is_named(tmp_path):
    (tmp_path / "taken").write_text("")
    with pytest.raises(UsageError, match="taken is not a folder"):
        export.save(make_policy(), tmp_path / "taken" / "policy.pt")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="It needs a named pipe.")
def test_a_pipe_or_a_device_is_not_replaced_by_a_file(tmp_path):
    os.mkfifo(tmp_path / "pipe.onnx")
    with pytest.raises(UsageError, match="pipe.onnx is not a regular file"):
        export.save(make_policy(), tmp_path / "pipe.onnx")
    assert (tmp_path / "pipe.onnx").is_fifo()


def test_a_checkpoint_that_could_not_be_loaded_is_refused_by_its_own_name_and_leaves_no_folder(tmp_path, monkeypatch):
    monkeypatch.setitem(description.LIMITS, "layers", 1)
    message = refused(tmp_path, make_policy(), "new/policy.pth")
    assert "policy.pth was not written, since export.load would refuse it: it has 2 layers" in message


@pytest.mark.parametrize("package", ["torch", "onnx", "onnxruntime"])
def test_a_missing_package_names_the_extra(package, tmp_path, monkeypatch):
    policy = make_policy()
    monkeypatch.setitem(sys.modules, package, None)
    assert f"needs {package}; install jaxrl-bridge with its export extra" in refused(tmp_path, policy)
    for call, argument in [(export.to_torch, policy), (export.load, __file__)]:
        with pytest.raises(UsageError, match="its export extra"):
            call(argument)
