"""Files of Stable-Baselines3 that cannot be read as they are, and policies that its stock classes cannot hold."""

import base64
import functools
import io
import json
import os
import pickle
import zipfile

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from sb3_contrib import RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecNormalize

import export
from export.formats import pickle_writer
from jaxrl import UsageError
from tests.support.policies import random_policy
from tests.support.sb3 import assert_same_behaviour, saved_agent, vec_env

VECTOR, CHOICE, UNIT = Box(0, 1, (3,)), Discrete(3), Box(-1, 1, (2,))
FRAME = Box(0, 255, (36, 36, 3), np.uint8)


class ImportedExtractor(FlattenExtractor):
    pass


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With a PPO agent that was trained under VecNormalize."""
    saved_agent(folder := tmp_path_factory.mktemp("sb3"), PPO, VECTOR, CHOICE, normalize={})
    return folder


def refusal(path, **hints):
    with pytest.raises(UsageError) as error:
        export.load(path, **hints)
    return str(error.value)


def edited(source, path, change):
    """The zip `source` at `path`, after `change(data, state_dict)`."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(path, "w") as new:
        data, state = json.loads(old.read("data")), torch.load(io.BytesIO(old.read("policy.pth")))
        change(data, state)
        new.writestr("data", json.dumps(data))
        torch.save(state, file := io.BytesIO())
        new.writestr("policy.pth", file.getvalue())
    return path


def test_a_missing_normaliser_is_asked_for(folder, tmp_path):
    assert "normalizer='vecnormalize.pkl', or normalizer=False" in refusal(folder / "model.zip")
    assert export.load(folder / "model.zip", normalizer=False).normalizers == (None,)
    saved_agent(tmp_path, SAC, VECTOR, UNIT, normalize={})
    assert "trained under VecNormalize" in refusal(tmp_path / "model.zip")


def test_an_off_policy_zip_that_cannot_tell_of_its_normaliser_warns(tmp_path):
    saved_agent(tmp_path, SAC, Box(-99, 99, (3,)), UNIT, normalize={})
    with pytest.warns(UserWarning, match="does not show whether .* VecNormalize"):
        export.load(tmp_path / "model.zip")


@pytest.mark.parametrize(
    ("observed", "words"),
    [(Box(0, 1, (4,)), "statistics of shape (4,) for obs"), (Dict(v=VECTOR), "statistics for obs.v")],
)
def test_another_agents_normaliser_is_refused(observed, words, folder, tmp_path):
    VecNormalize(vec_env(observed, CHOICE)).save(tmp_path / "other.pkl")
    message = refusal(folder / "model.zip", normalizer=tmp_path / "other.pkl")
    assert "other.pkl" in message and words in message and "(3,)" in message


def test_what_is_no_normaliser_is_refused(folder, tmp_path):
    whole = (folder / "vecnormalize.pkl").read_bytes()
    for data, words in [(whole[:-40], "is damaged"), (b"", "is damaged"), (pickle.dumps({}), "holds a dict")]:
        (tmp_path / "file").write_bytes(data)
        assert words in refusal(folder / "model.zip", normalizer=tmp_path / "file")
    assert "No such file" in refusal(folder / "model.zip", normalizer=tmp_path / "absent.pkl")
    assert "not a pickle" in refusal(folder / "model.zip", normalizer=folder / "model.zip")
    assert "normalizer=True must be the file" in refusal(folder / "model.zip", normalizer=True)


def test_a_normalised_image_is_refused(tmp_path):
    _, hints = saved_agent(tmp_path, PPO, Box(0, 255, (2, 3, 3), np.uint8), CHOICE, normalize={})
    assert "normalises the image obs pixel by pixel" in refusal(tmp_path / "model.zip", **hints)


def test_a_class_of_the_users_is_refused_by_name(tmp_path):
    class LocalPolicy(ActorCriticPolicy):  # Its code is in the zip, as that of a class in a script is.
        def forward(self, *arguments):
            return super().forward(*arguments)

    for options, words in [
        ({"policy": LocalPolicy}, "policy class is __main__.LocalPolicy"),
        ({"features_extractor_class": ImportedExtractor}, "ImportedExtractor"),
        ({"activation_fn": torch.nn.Hardtanh}, "Hardtanh"),
        ({"activation_fn": functools.partial(torch.nn.LeakyReLU, 0.2)}, "activation_fn is a functools.partial"),
        ({"activation_fn": lambda: torch.nn.ReLU()}, "activation_fn is a function"),
    ]:
        saved_agent(tmp_path, PPO, VECTOR, CHOICE, **options)
        assert words in (message := refusal(tmp_path / "model.zip")) and "export.from_torch" in message


def test_what_no_network_expresses_is_refused(tmp_path):
    for agent, words in [
        (DQN("MlpPolicy", vec_env(VECTOR, CHOICE), buffer_size=4), "stable_baselines3.dqn.policies.DQNPolicy"),
        (PPO("MlpPolicy", vec_env(VECTOR, Discrete(3, start=-1))), "action_space does not count from zero"),
        (
            RecurrentPPO("MlpLstmPolicy", vec_env(VECTOR, CHOICE), policy_kwargs={"lstm_kwargs": {"bias": False}}),
            "lstm_kwargs set bias",
        ),
    ]:
        agent.save(tmp_path / "model.zip")
        assert words in refusal(tmp_path / "model.zip")


def test_a_squash_that_older_releases_did_not_apply_is_refused(tmp_path):
    agent = PPO("MlpPolicy", vec_env(VECTOR, UNIT))
    agent.policy_kwargs = {"squash_output": True}  # Today's constructor refuses it without gSDE.
    agent.save(tmp_path / "model.zip")
    assert "squash_output=True without use_sde" in refusal(tmp_path / "model.zip")


def test_code_that_has_no_part_in_acting_is_passed_over(tmp_path):
    class LocalAdam(torch.optim.Adam):
        pass

    env = VecNormalize(vec_env(VECTOR, CHOICE))
    env.reset_infos = [{"names": np.array(["a", "b"]), "things": np.array([{}, None]), "call": os.getcwd}]
    agent = PPO("MlpPolicy", env, lambda left: 1e-3 * left, policy_kwargs={"optimizer_class": LocalAdam})
    agent.save(tmp_path / "model.zip")
    env.save(tmp_path / "vecnormalize.pkl")
    assert_same_behaviour(export.load(tmp_path / "model.zip", normalizer=tmp_path / "vecnormalize.pkl"), agent, VECTOR)


@pytest.mark.parametrize("entry", ["policy_class", "policy_kwargs", "observation_space", "action_space", "normalizer"])
def test_a_call_in_a_pickle_is_not_made(entry, folder, tmp_path):
    call, hint = pickle_writer.dumps(pickle_writer.Call("os.mkdir", (str(tmp_path / "made"),))), False
    stored = {entry: {":serialized:": base64.b64encode(call).decode()}}
    if entry == "normalizer":
        (hint := tmp_path / "call.pkl").write_bytes(call)
    path = edited(folder / "model.zip", tmp_path / "model.zip", lambda data, _: data.update(stored))
    assert "os.mkdir" in refusal(path, normalizer=hint)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda state: state.update({"aux_head.weight": torch.ones(2)}), "'aux_head.weight' belongs to no layer"),
        (lambda state: state.update({"action_net.gain": torch.ones(2)}), "'action_net.gain' belongs to no layer"),
        (lambda state: state.update({"log_std": torch.ones(2)}), "'log_std' belongs to no layer"),
        (lambda state: state.pop("value_net.bias"), "'value_net.bias' is missing"),
        (lambda state: state.update({"action_net.bias": torch.ones(4)}), "'action_net.bias' has shape (4,)"),
        (lambda state: state["value_net.weight"].fill_(np.nan), "'value_net.weight' holds a NaN"),
    ],
)
def test_no_weight_is_dropped_or_made_up(change, words, folder, tmp_path):
    path = edited(folder / "model.zip", tmp_path / "model.zip", lambda _, state: change(state))
    assert words in refusal(path, normalizer=False)


def test_a_space_past_the_limit_is_refused_before_it_is_built(folder, tmp_path):
    huge = pickle_writer.dumps(pickle_writer.Call("gymnasium.spaces.Box", (0, 1, (2**20, 2**20), "float32")))
    stored = {"observation_space": {":serialized:": base64.b64encode(huge).decode()}}
    path = edited(folder / "model.zip", tmp_path / "model.zip", lambda data, _: data.update(stored))
    assert "numbers in its spaces, and the limit is" in refusal(path, normalizer=False)


CNN = {"encoder": "nature_cnn", "encoder_activation": "relu"}


@pytest.mark.parametrize(
    ("observed", "acted", "network", "words"),
    [
        (Tuple([VECTOR]), CHOICE, {}, "a Tuple or a nested Dict"),
        (Dict(a=Box(0, 1, ())), CHOICE, {}, "a Box without an axis"),
        (VECTOR, Dict(a=CHOICE), {}, "actions in a Dict"),
        (Discrete(3, start=1), CHOICE, {}, "count from zero"),
        (VECTOR, MultiDiscrete([[2, 2]]), {}, "along one axis"),
        (VECTOR, UNIT, {"squash": True}, "squash=True"),
        (VECTOR, CHOICE, {"memory_size": 4}, "memory_first=False"),
        (VECTOR, CHOICE, {"memory_size": 4, "memory_first": True, "memory_cell": "gru"}, "memory_cell='gru'"),
        (FRAME, CHOICE, {}, "encoder_activation='leaky_relu'"),
        (FRAME, CHOICE, CNN | {"critic_hidden": (3,)}, "encoders of two widths"),
        (Box(0, 1, (36, 36, 3)), CHOICE, CNN, "float32 read as 'hwc'"),
        (Dict(a=FRAME), CHOICE, {"image_layout": "flat"}, "obs.a .* read as 'flat'"),
        (Dict({"a.b": VECTOR}), CHOICE, {}, "'a.b' is not a valid name"),
    ],
)
def test_a_policy_that_no_stock_class_holds_is_refused(observed, acted, network, words, tmp_path):
    with pytest.raises(UsageError, match=words):
        export.save(random_policy(observed, acted, streams=("extrinsic",), **network), tmp_path / "a.zip", "sb3")
    assert not list(tmp_path.iterdir())


def test_a_mask_that_recurrent_ppo_cannot_take_is_warned_of():
    policy = random_policy(VECTOR, CHOICE, memory_size=4, memory_first=True, action_mask="env.action_masks")
    with pytest.warns(UserWarning, match="RecurrentPPO takes none"):
        export.to_torch(policy, "sb3")


def test_statistics_left_by_an_earlier_export_get_a_warning(folder, tmp_path):
    (tmp_path / "a_vecnormalize.pkl").write_bytes(b"old")
    with pytest.warns(UserWarning, match="a_vecnormalize.pkl belongs to an earlier a.zip") as caught:
        report = export.save(export.load(folder / "model.zip", normalizer=False), tmp_path / "a.zip", "sb3")
    assert (report.companions, caught[0].filename) == ((), __file__)
    assert (tmp_path / "a_vecnormalize.pkl").read_bytes() == b"old"


def test_neither_file_is_replaced_unless_both_can_be(folder, tmp_path):
    policy = export.load(folder / "model.zip", normalizer=folder / "vecnormalize.pkl")
    (tmp_path / "a.zip").write_bytes(b"old")
    (tmp_path / "a_vecnormalize.pkl").mkdir()
    with pytest.raises(UsageError, match="a_vecnormalize.pkl"):
        export.save(policy, tmp_path / "a.zip", "sb3")
    assert (tmp_path / "a.zip").read_bytes() == b"old" and len(list(tmp_path.iterdir())) == 2
