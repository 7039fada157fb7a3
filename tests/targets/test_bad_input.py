"""Policies that a target cannot hold, and files that are not what they should be."""

import copy
import io
import os
import pickle
import warnings
import zipfile

import jax
import numpy as np
import pytest
import torch
from gymnasium import spaces as gym

import export
from export.formats import archive
from jaxrl import UsageError
from tests.support.exports import HYBRID, IMAGE, UNIT, make_policy, make_team
from tests.support.parity.cases import ROOT
from tests.support.samples import HINTS, SUFFIXES, entries, sample, without_description, zipped

RELU = {"activation": "relu"}
NETWORK = "policy.mushroom/_mu.mushroom/_impl.mushroom/model.mushroom/network.torch"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """For each target, our file and the same without its description."""
    found = {}
    for target, suffix in SUFFIXES.items():
        path = tmp_path_factory.mktemp(target) / f"policy.{suffix}"
        export.save(sample(target), path, target)
        found[target] = path, without_description(path)
    return found


def load_bytes(data, tmp_path, **hints):
    (tmp_path / "file").write_bytes(data)
    return export.load(tmp_path / "file", **hints)


def same(first, second):
    return jax.tree.structure(first) == jax.tree.structure(second) and all(
        map(np.array_equal, jax.tree.leaves(first), jax.tree.leaves(second))
    )


def check_message(error):
    assert str(error).startswith("Cannot load ") and "\n" not in str(error) and len(str(error)) < 600


@pytest.mark.parametrize(
    ("target", "settings", "difference"),
    [
        ("mushroom", {"squash": True}, "squash=True"),
        ("mushroom", {"std": "state"}, "std='state'"),
        ("mushroom", {"memory_size": 4}, "memory_size=4"),
        ("mushroom", {"action": HYBRID}, "hybrid"),
        ("mushroom", {"action": gym.Discrete(3, start=1)}, "count from zero"),
        ("pytorchrl", {"obs": IMAGE}, "observations"),
        ("pytorchrl", {"activation": "swish"}, "activation='swish'"),
        ("pytorchrl", {"clip": 10.0}, "clips at ±10"),
        ("pytorchrl", {"action": gym.MultiDiscrete([2, 2])}, "2 discrete branches"),
        ("pytorchrl", {"critic_hidden": (3,)}, "critic_hidden"),
        ("pytorchrl", {"action": gym.Box(-np.inf, np.inf, (2,))}, "unbounded"),
        ("policies", {}, "activation='tanh'"),
        ("policies", {**RELU, "hidden": (6, 5)}, "hidden="),
        ("policies", {**RELU, "layer_norm": True}, "layer_norm"),
        ("policies", {**RELU, "squash": True}, "bounds"),
        ("policies", {**RELU, "action": gym.Discrete(2)}, "discrete"),
        ("maddpg", RELU, "std='free'"),
        ("maddpg", {**RELU, "action": gym.Discrete(2), "hidden": (6,)}, "hidden="),
    ],
)
def test_a_policy_that_the_target_cannot_hold_is_refused_with_the_way_out(target, settings, difference, tmp_path):
    with pytest.raises(UsageError, match=f"{target} target cannot hold .*{difference}.*target='torch'"):
        export.save(make_policy(**settings), tmp_path / f"policy.{SUFFIXES[target]}", target)
    assert not list(tmp_path.iterdir())


def test_a_team_a_log_std_out_of_range_and_a_wrong_suffix_are_refused(tmp_path):
    with pytest.raises(UsageError, match="one agent.*target='maddpg'"):
        export.to_torch(make_team(), "pytorchrl")
    policy = make_policy(action=UNIT, **RELU)
    policy.params["action"]["log_std"][0] = 2.5
    with pytest.raises(UsageError, match="log σ.*target='torch'"):
        export.to_torch(policy, "policies")
    with pytest.raises(UsageError, match=r"\.msh"):
        export.save(make_policy(), tmp_path / "policy.pt", "mushroom")


@pytest.mark.parametrize("target", SUFFIXES)
def test_verification_catches_a_module_that_differs_and_leaves_no_file(target, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.nn.Linear, "forward", lambda self, x: x @ self.weight.T + 1.01 * self.bias)
    with pytest.raises(UsageError, match="differs from JAX"):
        export.save(sample(target), tmp_path / f"policy.{SUFFIXES[target]}", target)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("outputs", "hints", "message"),
    [
        (4, {"action_squashing": "sigmoid"}, "Unknown action_squashing 'sigmoid'"),
        (4, {"action_squashing": "tanh", "deterministic": True}, "has no tanh"),
        (4, {"deterministic": "yes"}, "must be true or false"),
        (3, {"action_squashing": "none"}, "3 outputs cannot be pairs"),
        (3, {"activation": "relu"}, "takes no hint activation"),
        (3, {"source": "maddpg"}, "is a policies checkpoint"),
    ],
)
def test_a_missing_or_wrong_hint_is_named(outputs, hints, message, tmp_path):
    module = export.to_torch(make_policy(action=gym.Box(-9, 9, (outputs,)), std="none", **RELU), "policies")
    torch.save(module.state_dict(), tmp_path / "policy.pt")
    with pytest.raises(UsageError, match=message):
        export.load(tmp_path / "policy.pt", **hints)
    if outputs == 3:
        assert export.load(tmp_path / "policy.pt").model.network.std == "none"
    else:
        with pytest.warns(UserWarning, match="read as the unsquashed Gaussian of the original's PPO"):
            network = export.load(tmp_path / "policy.pt").model.network
        assert (network.std, network.squash) == ("state", False)


@pytest.mark.parametrize("target", ["pytorchrl", "policies", "maddpg"])
@pytest.mark.parametrize("described", [True, False])
def test_each_missing_extra_misshapen_or_nan_key_is_named(target, described, files, tmp_path):
    path = files[target][not described]

    whole = torch.load(path, weights_only=True)
    for agent in whole.get("agent_params", ()):  # Only the policies are read, and the rest is slow to save.
        for name in agent.keys() - {"policy"}:
            del agent[name]

    def check(key, change):
        contents = copy.deepcopy(whole)
        change(contents["agent_params"][1]["policy"] if target == "maddpg" else contents)
        torch.save(contents, tmp_path / "changed.pt")
        with pytest.raises(UsageError) as caught:
            export.load(tmp_path / "changed.pt", **HINTS[target])
        check_message(caught.value)
        assert key in str(caught.value)

    state = whole["agent_params"][1]["policy"] if target == "maddpg" else whole
    check("surplus.weight", lambda state: state.update({"surplus.weight": torch.ones(2)}))
    for key, value in state.items():
        if value.is_floating_point():
            check(key, lambda state, key=key: state.pop(key))
            check(key, lambda state, key=key: state.update({key: state[key][None, None]}))
            check(key, lambda state, key=key: state[key].fill_(np.nan))
            check(key, lambda state, key=key: state.update({key: "text"}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda file: file.pop("init_dict"), "'init_dict'"),
        (lambda file: file["init_dict"].pop("discrete_action"), "'discrete_action'"),
        (lambda file: file["init_dict"].update(hidden_dim=10**9), "network needs"),
        (lambda file: file["init_dict"]["agent_init_params"][0].update(num_in_pol=-1), "num_in_pol=-1"),
        (lambda file: file["init_dict"]["agent_init_params"][0].update(num_out_pol=2**23), "numbers in its spaces"),
        (lambda file: file["agent_params"].pop(), "2 agents, but 'agent_params' has 1"),
        (lambda file: file["agent_params"].clear(), "no agents"),
        (lambda file: file["agent_params"][0].pop("policy"), r"'policy' in agent_params\[0\]"),
        (lambda file: file["agent_params"][0]["policy"]["in_fn.running_var"].fill_(-1), "negative variance"),
    ],
)
def test_a_save_file_that_contradicts_itself_is_refused(change, message, files, tmp_path):
    contents = torch.load(files["maddpg"][1], weights_only=True)
    change(contents)
    torch.save(contents, tmp_path / "changed.pt")
    with pytest.raises(UsageError, match=message):
        export.load(tmp_path / "changed.pt")


@pytest.mark.parametrize("described", [True, False])
def test_action_bounds_that_disagree_are_refused(described, files, tmp_path):
    contents = torch.load(files["pytorchrl"][not described], weights_only=True)
    contents["scale.high"] += 1
    torch.save(contents, tmp_path / "changed.pt")
    with pytest.raises(UsageError, match="'scale.high' is"):
        export.load(tmp_path / "changed.pt", activation="tanh")


@pytest.mark.parametrize("target", SUFFIXES)
def test_a_truncated_or_damaged_file_gives_an_error_or_the_right_policy(target, files, tmp_path):
    random, refused = np.random.default_rng(0), 0
    for path in files[target]:
        data, right = path.read_bytes(), export.load(path, **HINTS[target])
        for length in [0, 1, len(data) - 1, *random.integers(len(data), size=10)]:
            with pytest.raises(UsageError) as caught:
                load_bytes(data[:length], tmp_path, **HINTS[target])
            check_message(caught.value)
        # Half of the damage goes to the table of contents, which no checksum covers.
        for start in [0, data.index(b"PK\x01\x02", zipfile.ZipFile(path).start_dir)] * 30:
            damaged = bytearray(data)
            damaged[random.integers(start, len(data))] ^= 1 << random.integers(8)
            try:
                assert same(load_bytes(damaged, tmp_path, **HINTS[target]), right)
            except UsageError as error:
                check_message(error)
                refused += 1
    assert refused > 30


@pytest.mark.parametrize("origin", ["ours", "bare", "recorded"])
def test_an_msh_that_lacks_an_entry_or_has_one_cut_short_gives_an_error_or_the_right_actor(origin, files, tmp_path):
    recorded = origin == "recorded"
    path = next((ROOT / "mushroom").glob("*boltzmann.msh")) if recorded else files["mushroom"][origin == "bare"]
    hints, stored = RELU if recorded else {}, entries(path)
    right = export.load(path, **hints)
    for name in stored.keys() - {"jaxrl.json"}:
        rest = {key: data for key, data in stored.items() if key != name}
        for changed in (rest, rest | {name: stored[name][: len(stored[name]) // 2]}):
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "The policy is loaded without its critic")
                    policy = load_bytes(zipped(changed), tmp_path, **hints)
            except UsageError as error:
                check_message(error)
                continue
            assert changed is rest, f"{name} was cut short"
            assert policy.model.action_space == right.model.action_space, name
            assert policy.model.network.inverse_temperature == right.model.network.inverse_temperature, name
            assert same(*([each.params["actor"], each.params["action"], each.normalizers] for each in (policy, right)))


@pytest.mark.heavy
def test_garbled_pickles_in_an_msh_give_a_clear_error_or_a_finite_policy(files, tmp_path):
    random, stored = np.random.default_rng(0), entries(files["mushroom"][1])
    inner = entries(io.BytesIO(stored[NETWORK]))
    pickled = [name for name in stored if name.endswith(("config", ".pickle"))]
    refused = 0
    for trial in range(100):
        owner = inner if trial % 2 else stored
        name = next(name for name in inner if name.endswith("data.pkl")) if trial % 2 else random.choice(pickled)
        data = bytearray(owner[name])
        data[random.integers(len(data))] = random.integers(256)
        changed = stored | {NETWORK: zipped(inner | {name: data})} if trial % 2 else stored | {name: data}
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                policy = load_bytes(zipped(changed), tmp_path)
            assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(policy))
        except UsageError as error:
            check_message(error)
            refused += 1
    assert refused > 50


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("entry", ["config", "mdp_info.pickle", NETWORK, "_optimizer.torch"])
def test_an_msh_never_runs_code(entry, files, tmp_path):
    data, marker = io.BytesIO(), tmp_path / "ran"
    (torch.save if entry.endswith(".torch") else pickle.dump)(MakesAFolder(marker), data)
    with pytest.raises(UsageError, match=r"asks to run \w+\.mkdir"):
        load_bytes(zipped(entries(files["mushroom"][0]) | {entry: data.getvalue()}), tmp_path)
    assert not marker.exists()


def test_an_array_of_objects_in_an_msh_is_never_unpickled(files, tmp_path):
    data, marker = io.BytesIO(), tmp_path / "ran"
    np.save(data, np.array([MakesAFolder(marker)]))
    load_bytes(zipped(entries(files["mushroom"][0]) | {"next_action.numpy": data.getvalue()}), tmp_path)
    assert not marker.exists()


@pytest.mark.parametrize("where", ["outer", "inner", "together"])
def test_an_msh_that_unpacks_past_the_limit_is_refused(where, files, tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "MAX_BYTES", 10**6)
    stored = entries(files["mushroom"][0])
    padding = {"archive/padding": bytes(600_000 if where == "together" else 2_000_000)}
    for name in {"outer": [], "inner": [NETWORK], "together": [NETWORK, "_optimizer.torch"]}[where]:
        stored[name] = zipped(entries(io.BytesIO(stored[name])) | padding, zipfile.ZIP_DEFLATED)
    data = zipped(stored | (padding if where == "outer" else {}), zipfile.ZIP_DEFLATED)
    with pytest.raises(UsageError, match="unpacks to .*1,000,000"):
        load_bytes(data, tmp_path)
