"""Reading checkpoints: hints, wrong keys, damage and limits. The result is the right policy or a one-line error."""

import collections
import io
import json
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from gymnasium import spaces as gym

import export
import jaxrl
from export.formats import archive, pickles
from jaxrl import UsageError, spaces
from jaxrl.core import targets
from tests.support.exports import HYBRID, IMAGE, VECTOR, assert_close, make_policy
from tests.support.samples import entries, zipped

SAMPLES = Path(__file__).with_name("samples")
MU = "action_model._continuous_distribution.mu.weight"
NORMALIZER = "network_body.processors.0.normalizer"
FILES = {
    "torch.pth": "torch",
    "torch.pt": "torch",
    "current.pt": "mlagents",
    "legacy.pt": "mlagents-legacy",
}


@pytest.fixture(scope="module")
def policy():
    return make_policy(action=gym.Box(-1, 1, (2,)), activation="swish", action_range=3.0, clip=5.0)


@pytest.fixture(scope="module")
def files(policy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    return {name: export.save(policy, folder / name, target).path for name, target in FILES.items()}


@pytest.fixture
def theirs(files):
    """The contents of a checkpoint as ML-Agents writes them, with no description."""
    return dict(torch.load(files["current.pt"]))


@pytest.fixture
def load(tmp_path):
    def from_contents(contents, **hints):
        path = tmp_path / "given.pt"
        path.write_bytes(contents) if isinstance(contents, bytes) else torch.save(contents, path)
        return export.load(path, **hints)

    return from_contents


@pytest.fixture
def refusal(load):
    def message(contents, **hints):
        with pytest.raises(UsageError, match=r"^Cannot load .*given\.pt: [^\n]*$") as error:
            load(contents, **hints)
        return str(error.value)

    return message


def redescribed(path, change):
    """The checkpoint's contents, after `change` has edited its description."""
    contents = torch.load(path)
    entry = contents._metadata["jaxrl.json"]
    change(described := json.loads(entry["text"]))
    entry["text"] = json.dumps(described)
    return contents


def test_a_stored_checkpoint_of_format_version_1_still_acts_the_same():
    policy, recorded = export.load(SAMPLES / "version_1.pth"), np.load(SAMPLES / "version_1.npz")
    obs = {name: recorded[name] for name in ("image", "state")}
    action, memory = policy.act(obs, mask=recorded["mask"], memory=recorded["memory"])
    actual = action | {"next_memory": memory, "value": policy.value(obs, recorded["memory"])}
    assert_close(actual, {name: recorded[name] for name in actual})


@pytest.mark.parametrize("path", sorted(SAMPLES.glob("version_1_*.[pm]*")), ids=lambda path: path.name)
def test_a_stored_file_of_each_other_layout_still_acts_the_same(path):
    """The actions are those of each agent in JAX, from before it was exported."""
    recorded = np.load(SAMPLES / "version_1_actions.npz")
    actions = [member.act(recorded["obs"])[0] for member in targets.members(export.load(path))]
    assert_close(np.stack(actions), recorded[path.name.removeprefix("version_1_")])


def test_a_later_format_version_asks_for_an_upgrade(files, refusal):
    contents = redescribed(files["torch.pth"], lambda described: described.update(format_version=2))
    assert "format version 2, and this release reads 1; upgrade" in refusal(contents)


@pytest.mark.parametrize("name", ["current.pt", "legacy.pt"])
def test_the_source_and_the_sizes_are_recognised_without_a_description(name, policy, files, load):
    contents = dict(torch.load(files[name]))
    loaded = load(contents, reward_strength=4)
    assert_close(loaded.params, policy.params, tolerance=0)
    assert (loaded.model.action_space, loaded.value_scale) == (policy.model.action_space, 0.25)
    actor = contents.get("Policy", contents)
    for wrapped in (actor, {"Policy": actor}):
        assert_close(load(wrapped, source=FILES[name]).params["actor"], policy.params["actor"], tolerance=0)


def test_a_file_in_pytorchs_format_from_before_zip_loads(policy, theirs, load):
    torch.save(theirs, file := io.BytesIO(), _use_new_zipfile_serialization=False)
    assert_close(load(file.getvalue()).params, policy.params, tolerance=0)


def test_image_sizes_are_asked_for_by_name(load, refusal):
    policy = make_policy(gym.Tuple([IMAGE, VECTOR]), HYBRID, activation="swish", encoder="match3")
    state = export.to_torch(policy, "mlagents").state_dict()
    assert "give the hint observation_shapes=[(channels, height, width)" in refusal(state)
    assert "encodes 1 images, and observation_shapes has 0" in refusal(state, observation_shapes=[(11,)])
    assert "takes 11 features, and its observations give 10" in refusal(state, observation_shapes=[(3, 9, 7), (4,)])
    assert "dense.0.weight' has shape (6, 2160)" in refusal(state, observation_shapes=[(3, 9, 9), (5,)])
    assert "must list a shape for each observation" in refusal(state, observation_shapes=(3, 9, 7))
    loaded = load(state, observation_shapes=[[3, 9, 7], [5]])
    assert [leaf.shape for leaf in spaces.leaves(loaded.model.observation_space)] == [(9, 7, 3), (5,)]
    assert_close(loaded.params["actor"], policy.params["actor"], tolerance=0)


def test_squashing_is_known_for_sac_and_is_never_guessed_in_silence(load):
    policy = make_policy(activation="swish", std="state", squash=True)
    state = export.to_torch(policy, "mlagents").state_dict()
    assert load({"Policy": state, "Optimizer:q_network": {}}).model.network.squash
    assert load(state, action_squashing="tanh").model.network.squash
    with pytest.warns(UserWarning, match="give the hint action_squashing='tanh'"):
        assert not load(state).model.network.squash


def test_a_critic_that_a_policy_cannot_keep_leaves_the_actor(policy, theirs, load):
    poca = theirs | {"Optimizer:adam": {}, "Optimizer:critic": {"network_body.self_attn.fc_q.bias": torch.zeros(2)}}
    assert load(poca).model.streams == ()
    for key, value in theirs["Optimizer:critic"].items():
        value += ".normalizer." in key
    with pytest.warns(UserWarning, match="statistics of its own, so only the actor is read"):
        assert_close(load(theirs).params, policy.actor_only().params, tolerance=0)


def test_a_hint_or_a_source_at_odds_with_the_file_is_refused(files, refusal):
    data = files["current.pt"].read_bytes()
    assert "it says that action_squashing='none', not 'tanh'" in refusal(data, action_squashing="tanh")
    assert "it is a mlagents checkpoint, not source='torch'" in refusal(data, source="torch")
    assert "takes no hint reward_strength" in refusal(files["torch.pth"].read_bytes(), reward_strength=2)
    with pytest.raises(UsageError, match="did you mean 'observation_shapes'"):
        export.load(files["current.pt"], observation_shape=[(5,)])


@pytest.mark.parametrize("name", ["torch.pth", "current.pt", "legacy.pt"])
@pytest.mark.parametrize("described", [True, False])
def test_any_missing_or_mis_shaped_key_is_an_error(name, described, files, refusal):
    contents = torch.load(files[name])
    contents = contents if described or name == "torch.pth" else dict(contents)
    sections = [contents[x] for x in ("state_dict", "critic", "Policy", "Optimizer:critic") if x in contents]
    for state in sections or [contents]:
        for key, value in list(state.items()):
            del state[key]
            assert ".".join(key.split(".")[-2:]) in refusal(contents), key
            state[key] = value[..., None]
            assert key.split(".")[-1] in refusal(contents), key
            state[key] = value
        state["stray.weight"] = torch.zeros(2)
        assert "stray.weight' belongs to no layer" in refusal(contents)
        del state["stray.weight"]


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        (MU, torch.full((2, 6), torch.nan), f"{MU}' holds a NaN"),
        (MU, [1.0], f"'{MU}' in 'Policy' is not a tensor"),
        (MU, torch.zeros(2, 6, dtype=torch.complex64), "complex numbers"),
        (f"{NORMALIZER}.running_mean", torch.zeros(5), "differs from another key that stands for the same parameter"),
        ("discrete_act_size_vector", torch.tensor([[3.0]]), "has shape (1, 1), but the layers need (1, 0)"),
        ("version_number", torch.tensor([4.0]), "is [4.0], and releases 0.25 to 1.1 write [2] or [3]"),
        ("critic.value_heads.value_heads.extrinsic.bias", torch.zeros(1), "as releases 0.23 and 0.24 of ML-Agents"),
        ("network_body.observation_encoder.rsa.fc_q.weight", torch.zeros(2), "fc_q.weight' belongs to attention"),
        ("network_body._body_endoder.layers.0.hypernet.0.weight", torch.zeros(2), "a hypernetwork for goal signals"),
    ],
)
def test_a_wrong_entry_is_named(key, value, message, theirs, refusal):
    theirs["Policy"][key] = value
    assert message in refusal(theirs)


def test_a_foreign_file_says_what_it_is(policy, refusal, tmp_path):
    assert "its keys ('weight', 'bias') are not those of any" in refusal(torch.nn.Linear(2, 2).state_dict())
    assert "it holds a Tensor" in refusal(torch.zeros(2))
    torch.jit.save(torch.jit.script(torch.nn.Linear(2, 2)), file := io.BytesIO())
    assert "it is TorchScript, which is code and is never run here" in refusal(file.getvalue())
    for data in (b"", b"steps,return\n", export.save(policy, tmp_path / "policy.onnx").path.read_bytes()):
        assert "not a checkpoint of PyTorch, Stable-Baselines3, MushroomRL or Brax" in refusal(data)
    for path, problem in [(tmp_path, "is a folder"), (tmp_path / "absent.pt", "does not exist")]:
        with pytest.raises(UsageError, match=problem):
            export.load(path)


def test_a_path_that_is_nearly_right_gets_the_right_one(tmp_path):
    for name in ("Ball", "run_logs"):
        (tmp_path / name).mkdir()
    for name in ("model.zip", "Ball/checkpoint.pt"):
        (tmp_path / name).touch()
    with pytest.raises(UsageError, match=r"did you mean .*model\.zip"):
        export.load(tmp_path / "model")
    for load, folder in [(export.load, tmp_path), (export.load, tmp_path / "Ball"), (jaxrl.load, tmp_path)]:
        with pytest.raises(UsageError, match=r"give .*Ball.checkpoint\.pt for the policy, or open it in TensorBoard"):
            load(folder)


def test_loading_never_runs_code(theirs, refusal, tmp_path):
    class Marks:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    assert "loading never runs code" in refusal(theirs | {"extra": Marks()})
    assert "it needs torch.nn.modules.linear.Linear" in refusal(torch.nn.Linear(2, 2))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", FILES)
def test_a_truncated_or_damaged_file_gives_an_error_or_the_same_policy(name, files, load, refusal):
    data, random, intact = files[name].read_bytes(), np.random.default_rng(0), export.load(files[name])
    for length in [*random.integers(len(data), size=30), len(data) - 1]:
        refusal(data[:length])
    outcomes, contents_start = collections.Counter(), zipfile.ZipFile(files[name]).start_dir
    for trial in range(200):
        damaged, start = bytearray(data), random.integers(contents_start * (trial % 2), len(data))
        if trial % 4 < 2:
            damaged[start] ^= 1 << random.integers(8)
        else:  # Lost, added or overwritten bytes.
            damaged[start : start + random.integers(9)] = random.bytes(random.integers(9))
        try:
            assert_close(load(bytes(damaged)), intact, tolerance=0)
            outcomes["same"] += 1
        except UsageError as error:
            assert "\n" not in str(error)
            outcomes["refused"] += 1
    assert outcomes["refused"] > 50


def test_a_description_with_any_value_changed_to_nonsense_is_an_error(files, refusal):
    model = json.loads(torch.load(files["torch.pth"])._metadata["jaxrl.json"]["text"])["model"]
    for part in ("observation_space", "action_space", "network"):
        for field in model[part]:
            refusal(redescribed(files["torch.pth"], lambda x, a=part, b=field: x["model"][a].update({b: ["nonsense"]})))


@pytest.mark.parametrize("kind", ["Box", "cartpole"])
def test_a_description_builds_only_the_records_whose_sizes_are_counted(kind, files, refusal):
    contents = redescribed(files["torch.pth"], lambda described: described["model"]["action_space"].update(type=kind))
    assert f"its description has a {kind!r}" in refusal(contents)


def test_a_value_scale_that_is_not_finite_is_refused(files, refusal):
    contents = redescribed(files["torch.pth"], lambda x: x["details"]["agents"][0].update(value_scale=np.nan))
    assert "value_scale=nan must be a finite number" in refusal(contents)


def test_what_could_unpack_to_any_size_is_refused(files, theirs, refusal):
    class Zeros:
        def __reduce__(self):
            return bytearray, (1000,)

    stored = entries(files["torch.pth"])
    assert "compressed in a way that PyTorch never uses" in refusal(zipped(stored, zipfile.ZIP_BZIP2))
    padded = stored | {"archive/data.pkl": stored["archive/data.pkl"] + bytes(pickles.MAX_PICKLE_BYTES)}
    assert "bytes, and the limit is 16,777,216" in refusal(zipped(padded, zipfile.ZIP_DEFLATED))
    for is_zip in (True, False):
        torch.save(theirs | {"extra": Zeros()}, file := io.BytesIO(), _use_new_zipfile_serialization=is_zip)
        assert "it holds raw bytes" in refusal(file.getvalue())


def test_torchscript_whose_modules_hold_each_other_is_refused(files, refusal):
    module = torch.nn.Identity()
    vars(module).clear()
    vars(module).update(itself=module)
    looped = entries(files["torch.pt"]) | {"archive/data.pkl": pickle.dumps(module, 2)}
    assert "one of its modules appears twice" in refusal(zipped(looped))


def test_a_file_that_cannot_be_read_is_not_called_damaged(files, refusal, monkeypatch):
    def denied(path):
        raise PermissionError(13, "Permission denied", str(path))

    data = files["torch.pth"].read_bytes()
    monkeypatch.setattr(Path, "read_bytes", denied)
    assert refusal(data).endswith(": it cannot be read (Permission denied).")


def test_a_hint_of_none_is_no_hint(policy, files):
    assert_close(export.load(files["current.pt"], action_squashing=None).params, policy.params, tolerance=0)


def oversized(files):
    """Small files that declare too much, each with the words of its refusal."""

    def model_with(part, **fields):
        return redescribed(files["torch.pth"], lambda described: described["model"][part].update(fields))

    nested, repeated = {}, [0]
    for _ in range(100):
        nested = {"type": "tuple_space", "parts": [nested]}
    for _ in range(20):
        repeated = [repeated] * 10
    bomb = bytearray(files["torch.pth"].read_bytes())
    first_entry = zipfile.ZipFile(files["torch.pth"]).start_dir
    bomb[first_entry + 24 : first_entry + 28] = (2**31).to_bytes(4, "little")  # Its size, unpacked.
    with zipfile.ZipFile(crowded := io.BytesIO(), "w") as zipped:
        for index in range(archive.MAX_ENTRIES + 1):
            zipped.writestr(str(index), "")
    many = {"type": "discrete", "sizes": [2] * 10**4, "start": [0] * 10**4, "shape": [10**4]}
    return [
        (bytes(bomb), "bytes, and the limit is 1,073,741,824"),
        (crowded.getvalue(), "20,001 entries, and the limit is 20,000"),
        ({"Policy": {"weight": torch.zeros(1).expand(10**6, 10**6)}}, "declares tensors of more than"),
        ({"Policy": nested}, "nested more than 32 deep"),
        ({"Policy": repeated}, "over 200,000 values"),
        (model_with("network", hidden=[10**6, 10**6]), "numbers, but it holds"),
        (model_with("network", hidden=[1] * 10**5), "100,000 layers, and the limit is 1,024"),
        (model_with("action_space", shape=[10**5, 10**5]), "numbers in its spaces, and the limit is"),
        (model_with("action_space", **many), "10,000 discrete branches, and the limit is"),
        (model_with("observation_space", **nested), "levels of nesting, and the limit is 32"),
    ]


def test_a_file_past_a_limit_is_refused_with_the_limit(files, refusal, tmp_path):
    for contents, message in oversized(files):
        assert message in refusal(contents)
    with (tmp_path / "large.pt").open("wb") as sparse:
        sparse.truncate(archive.MAX_BYTES + 1)
    with pytest.raises(UsageError, match="it has 1,073,741,825 bytes, and the limit is"):
        export.load(tmp_path / "large.pt")


@pytest.mark.heavy
@pytest.mark.skipif(sys.platform != "linux", reason="The caps are Linux's.")
def test_refusals_fit_under_a_cap_on_cpu_time_and_memory(files, tmp_path):
    cases = oversized(files)
    for index, (contents, _) in enumerate(cases):
        path = tmp_path / str(index)
        path.write_bytes(contents) if isinstance(contents, bytes) else torch.save(contents, path)
    program = """if True:
        import pathlib, resource, sys, time, export, jaxrl
        export.load(sys.argv[1])
        mapped = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**29,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 30,) * 2)
        for path in sys.argv[2:]:
            try:
                export.load(path)
            except jaxrl.UsageError as error:
                print(error)
    """
    paths = [files["torch.pth"], *(tmp_path / str(index) for index in range(len(cases)))]
    lines = subprocess.check_output([sys.executable, "-c", program, *paths], text=True).splitlines()
    for line, (_, message) in zip(lines, cases, strict=True):
        assert message in line


def test_counts_past_32_bits_survive_the_round_trip(policy, tmp_path):
    counted = jax.tree.map(np.array, export.weights.normalizer(np.zeros(5), np.full(5, 1e6), 10**12 + 1, 0.0, 5.0))
    for name in ("torch.pth", "current.pt", "legacy.pt"):
        path = export.save(policy.replace(normalizers=(counted,)), tmp_path / name, FILES[name]).path
        (normalizer,) = export.load(path).normalizers
        assert int(normalizer.count) == 10**12 + 1
        assert_close(normalizer.variance, counted.variance)
