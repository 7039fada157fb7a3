"""The torch target: what its modules and files promise beyond acting as JAX does."""

import copy
import io
import json
import subprocess
import sys

import jax
import numpy as np
import onnx
import pytest
import torch
from gymnasium import spaces as gym

import export
from jaxrl import UsageError
from tests.support.exports import (
    HYBRID,
    IMAGE,
    LOPSIDED,
    VECTOR,
    assert_close,
    make_policy,
    make_team,
    observe,
    open_onnx,
    reopen,
    tensors,
)

FORMATS = [".pt", ".pt2", ".onnx", ".pth"]


@pytest.fixture(scope="module")
def everything():
    """An image, a normalised vector, memory, hybrid actions and a state-dependent σ at once."""
    observed = gym.Dict(image=IMAGE, state=VECTOR)
    return make_policy(observed, HYBRID, clip=5.0, memory_size=8, std="state", encoder="match3")


@pytest.fixture(scope="module")
def files(everything, tmp_path_factory):
    """Each file alone in a folder of its own."""
    paths = [tmp_path_factory.mktemp("alone") / f"a policy é{suffix}" for suffix in FORMATS]
    masked = [{"masked": True} if path.suffix == ".pt2" else {} for path in paths]
    return {x.suffix: export.save(everything, x, tolerance=1e-5, **y).path for x, y in zip(paths, masked, strict=True)}


@pytest.fixture(scope="module", params=["eager", "scripted"])
def module(request, everything, files):
    return export.to_torch(everything) if request.param == "eager" else torch.jit.load(files[".pt"])


@pytest.mark.parametrize("suffix", FORMATS)
def test_an_image_and_both_lstm_states_agree_over_fifty_steps_from_one_file(everything, files, suffix):
    assert list(files[suffix].parent.iterdir()) == [files[suffix]]
    act, mask = reopen(everything, files[suffix]), np.ones((7, 5), bool)
    ours = theirs = np.zeros((7, 8), np.float32)
    for step in range(50):
        obs = observe(everything, seed=step)
        (expected, ours), (action, theirs) = everything.act(obs, mask=mask, memory=ours), act(obs, mask, theirs)
        assert_close((action, theirs), (expected, ours))
    assert action["move"].shape == (7, 2)
    assert all(row in LOPSIDED for row in action["move"])


def test_a_strided_convolution_keeps_its_flatten_order_and_pixel_scale(tmp_path):
    policy = make_policy(gym.Box(0, 255, (29, 37, 3), np.uint8), gym.Box(-9, 9, (2,)), encoder="simple", streams=())
    obs = observe(policy, batch=16)
    assert_close(reopen(policy, export.save(policy, tmp_path / "policy.onnx").path)(obs), policy.act(obs))
    assert_close(export.to_torch(policy)(torch.tensor(obs)), policy.act(obs)[0])


def test_statistics_and_outputs_stay_fixed_in_training_mode(everything, module):
    obs = tensors(observe(everything))
    state, before = copy.deepcopy(module.state_dict()), module(obs, module.initial_memory(7))
    zeros = jax.tree.map(lambda each: torch.zeros_like(each[:1]), obs)
    with torch.no_grad():
        for call in range(1000):
            module.train(call >= 10)(zeros, None)
    assert_close(module(obs, None), before, tolerance=0)
    assert_close(dict(module.eval().state_dict()), dict(state), tolerance=0)


def test_gradients_in_pytorch_are_those_of_jax(everything, module):
    obs = observe(everything)

    def in_jax(state):
        action, memory = everything.act(obs | {"state": state})
        return action["move"].sum() + memory.sum()

    state = torch.tensor(obs["state"], requires_grad=True)
    action, memory = module(tensors(obs) | {"state": state}, None)
    first_layer = dict(module.named_parameters())["actor.mlp.0.weight"]
    of_state, of_weights = torch.autograd.grad(action["move"].sum() + memory.sum(), [state, first_layer])
    assert_close(of_state, jax.jit(jax.grad(in_jax))(obs["state"]))
    assert of_weights.abs().min() > 0


@pytest.mark.parametrize("scripted", [False, True])
def test_a_module_moves_whole_to_another_device(everything, files, scripted):
    moved = torch.jit.load(files[".pt"], "meta") if scripted else export.to_torch(everything).to("meta")
    obs = jax.tree.map(lambda each: each.to("meta"), tensors(observe(everything)))
    for method in (moved, moved.sample):
        outputs = method(obs, moved.initial_memory(7), torch.ones(7, 5, device="meta"))
        assert {each.device.type for each in jax.tree.leaves(outputs)} == {"meta"}


def test_a_module_shares_no_memory_with_jax_and_leaves_the_callers_generator(everything):
    policy = jax.device_put(everything)
    before, generator = jax.tree.map(np.array, policy), torch.get_rng_state()
    for value in export.to_torch(policy).state_dict().values():
        value.zero_()
    assert_close(policy, before, tolerance=0)
    assert torch.equal(torch.get_rng_state(), generator)


def test_a_module_can_be_pickled_and_takes_the_state_dict_of_its_checkpoint(everything, files):
    blank = jax.tree.map(np.ones_like, everything)
    torch.save(export.to_torch(blank), file := io.BytesIO())
    module = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    module.load_state_dict(torch.load(files[".pth"], weights_only=True)["state_dict"])
    assert_close(module(tensors(observe(everything)), None), everything.act(observe(everything)))


def test_sample_draws_from_the_policys_distribution():
    policy = make_policy(action=gym.Tuple([gym.Box(-99, 99, (2,)), gym.Discrete(3)]), inverse_temperature=2.0)
    obs, mask, draws = observe(policy, batch=1), np.array([[1, 0, 1]]), 20_000
    gaussian, discrete = jax.jit(lambda: policy.distribution(obs, mask)[0])()
    torch.manual_seed(0)
    numbers, choices = export.to_torch(policy).sample(*(torch.tensor(x).expand(draws, -1) for x in (obs, mask)))
    scores = (numbers.detach().numpy() - np.asarray(gaussian.loc)) / np.asarray(gaussian.stddev())
    np.testing.assert_allclose([scores.mean(0), scores.std(0) - 1], 0, atol=4 / draws**0.5)
    np.testing.assert_allclose(np.bincount(choices) / draws, discrete.branches[0].probs[0], atol=2 / draws**0.5)


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_forbidden_choice_is_never_taken_and_an_empty_mask_gives_the_first(suffix, tmp_path):
    policy = make_policy(action=gym.Discrete(3))
    policy.params["action"]["logits"] = {"kernel": np.zeros((6, 3), np.float32), "bias": np.float32([0, 0, 1e9])}
    masked = {"masked": True} if suffix == ".pt2" else {}
    act = reopen(policy, export.save(policy, tmp_path / f"policy{suffix}", **masked).path)
    obs, mask = observe(policy, batch=3), np.array([[0, 1, 0], [0, 0, 0], [1, 1, 1]], bool)
    assert act(obs, mask)[0].tolist() == [1, 0, 2]
    if suffix != ".pt2":
        assert act(obs)[0].tolist() == [2, 2, 2]
    if suffix == ".pt":
        drawn = torch.jit.load(tmp_path / "policy.pt").sample(*(torch.tensor(x).repeat(999, 1) for x in (obs, mask)))
        assert [set(drawn[row::3].tolist()) for row in range(3)] == [{1}, {0, 1, 2}, {2}]


@pytest.mark.parametrize("target", ["mlagents", "mlagents-legacy"])
def test_an_mlagents_module_never_draws_a_forbidden_choice(target):
    policy = make_policy(action=gym.Discrete(3), activation="swish")
    policy.params["action"]["logits"] = {"kernel": np.zeros((6, 3), np.float32), "bias": np.float32([1e9, 0, 0])}
    module = export.to_torch(policy, target)
    obs, masks = torch.zeros(2000, 5), torch.tensor([[0, 1, 0], [0, 0, 0]]).repeat(1000, 1)
    if target == "mlagents":
        drawn = dict(zip(module.output_names, module([obs], masks), strict=True))["discrete_actions"]
    else:
        module.distribution.delta = 0.1  # At its real size, it would show once in ten million draws.
        drawn = module.sample_actions([obs], [], masks)[0]
    assert [set(drawn[row::2, 0].tolist()) for row in range(2)] == [{1}, {0, 1, 2}]


def test_each_file_describes_its_inputs_and_outputs(files):
    extra = [{"jaxrl.json": ""}, {"jaxrl.json": ""}]
    torch.jit.load(files[".pt"], _extra_files=extra[0])
    torch.export.load(files[".pt2"], extra_files=extra[1])
    texts = [each["jaxrl.json"] for each in extra] + [onnx.load(files[".onnx"]).metadata_props[0].value]
    for described in map(json.loads, [*texts, torch.load(files[".pth"])._metadata["jaxrl.json"]["text"]]):
        assert (described["format_version"], described["target"]) == (1, "torch")
        assert described["inputs"][0] == {"name": "obs.image", "dtype": "uint8", "shape": ["batch", 9, 7, 3]}
        assert [port["name"] for port in described["inputs"][1:]] == ["obs.state", "memory", "mask"]
        assert [port["name"] for port in described["outputs"]] == ["action.move", "action.tool", "next_memory"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"obs": {"image": torch.zeros(7, 3, 9, 7), "state": torch.zeros(7, 5)}}, r"needs a batch of \[9, 7, 3\]"),
        ({"mask": torch.ones(7, 4)}, r"mask has shape \[7, 4\], but \[7, 5\]"),
        ({"memory": torch.zeros(1, 7, 8)}, r"memory has shape \[1, 7, 8\]"),
    ],
)
def test_a_module_refuses_inputs_of_the_wrong_shape(everything, module, change, message):
    with pytest.raises((ValueError, torch.jit.Error), match=message):
        module(**{"obs": tensors(observe(everything)), "memory": None} | change)


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_team_exports_whole_and_one_agent_at_a_time(suffix, tmp_path):
    team = make_team(batch_norm=True, clip=np.inf)
    obs = {name: observe(team[name]) for name in team}
    expected, path = team.act(obs)[0], export.save(team, tmp_path / f"team{suffix}", tolerance=1e-5).path
    if suffix == ".onnx":
        actions = dict(zip(team, open_onnx(path)[0](**{f"obs.{name}": x for name, x in obs.items()}), strict=True))
    else:
        actions = reopen(team["agent_0"], path)(obs)[0]
    assert_close(actions, expected)
    alone = export.save(team["agent_1"], tmp_path / f"alone{suffix}", tolerance=1e-5).path
    assert_close(reopen(team["agent_1"], alone)(obs["agent_1"])[0], expected["agent_1"])


def test_a_team_refuses_a_mask_for_an_agent_that_it_does_not_have(tmp_path):
    team = make_team(gym.Discrete(2))
    obs, only_second = tensors({name: observe(team[name], batch=1) for name in team}), torch.tensor([[0, 1]])
    for module in (export.to_torch(team), torch.jit.load(export.save(team, tmp_path / "team.pt").path)):
        assert module(obs, {"agent_1": only_second})["agent_1"].tolist() == [1]
        with pytest.raises((ValueError, torch.jit.Error), match="mask has the key agent1, but the agents are"):
            module(obs, {"agent1": only_second})


@pytest.mark.parametrize(("target", "suffix"), [("torch", ".pt"), ("torch", ".pth"), ("mlagents", ".pt")])
def test_what_only_the_critic_sees_is_in_no_file(target, suffix, tmp_path):
    observed = gym.Dict(privileged_state=gym.Box(-1, 1, (9,)), state=VECTOR)
    policy = make_policy(observed, activation="swish", clip=5.0)
    obs, path = observe(policy), export.save(policy, tmp_path / f"policy{suffix}", target, tolerance=1e-5).path
    assert_close(export.load(path).act({"state": obs["state"]}), policy.act(obs))
    if target == "torch":
        for given in (obs, {"state": obs["state"]}):
            assert_close(reopen(policy, path)(given), policy.act(obs))


def test_keys_stay_text_whatever_they_hold(tmp_path):
    key = 'it\'s "a" \\ key\n'
    policy = make_policy(gym.Dict({key: VECTOR, "b": VECTOR}), gym.Dict({key: LOPSIDED}), streams=())
    for suffix in (".pt", ".onnx"):
        act = reopen(policy, export.save(policy, tmp_path / f"policy{suffix}").path)
        assert_close(act(observe(policy)), policy.act(observe(policy)))
    with pytest.raises(UsageError, match="torch.export cannot load a program whose input has the key"):
        export.save(policy, tmp_path / "policy.pt2")


def test_a_near_tie_between_choices_is_no_failure(tmp_path):
    policy = make_policy(action=gym.Discrete(3))
    logits = policy.params["action"]["logits"]
    logits["kernel"] = logits["kernel"][:, :1] * np.float32([1, 1 + 1e-7, 1 - 1e-7])
    logits["bias"] = np.zeros(3, np.float32)
    assert export.save(policy, tmp_path / "policy.onnx").difference < 1e-6


def test_verification_sets_full_precision_whatever_the_caller_has_set(tmp_path):
    policy = make_policy(hidden=(256, 256), streams=())
    with jax.default_matmul_precision("BF16_BF16_F32"), torch.autocast("cpu"):
        assert export.save(policy, tmp_path / "policy.pth").difference < 1e-5


@pytest.mark.parametrize("suffix", [".pt", ".onnx", ".pth"])
def test_an_export_that_differs_fails_and_leaves_what_was_there(suffix, tmp_path, monkeypatch):
    monkeypatch.setitem(export.layers.ACTIVATIONS, "tanh", torch.nn.Softsign)
    monkeypatch.setattr("export.formats.onnx_network._activate", lambda graph, _, value: graph("Softsign", value))
    old = tmp_path / f"old{suffix}"
    old.write_text("an earlier export")
    for path in (old, tmp_path / f"new{suffix}"):
        with pytest.raises(UsageError, match=r"differs from JAX's by \d.*past tolerance=0.0001"):
            export.save(make_policy(), path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["an earlier export"]
    assert 1e-3 < export.save(make_policy(), old, tolerance=1).difference < 1


def test_verification_runs_on_the_users_observations_too(tmp_path, monkeypatch):
    monkeypatch.setitem(export.layers.ACTIVATIONS, "relu", torch.nn.ReLU6)
    policy = make_policy(activation="relu", streams=())
    export.save(policy, tmp_path / "policy.pth")
    with pytest.raises(UsageError, match="differs from JAX's"):
        export.save(policy, tmp_path / "policy.pth", observations=100 * observe(policy))


def test_the_users_observations_are_not_stored_in_a_program(tmp_path):
    private = np.full((100, 5), 1.2345, np.float32)
    path = export.save(make_policy(streams=()), tmp_path / "policy.pt2", observations=private).path
    (example,), _ = torch.export.load(path).example_inputs
    assert private[0].tobytes() not in bytes(example.untyped_storage())


def test_onnx_needs_neither_torchs_exporter_nor_onnxscript(tmp_path, monkeypatch):
    for name in {"onnxscript", "torch.onnx", *(name for name in sys.modules if name.startswith("torch.onnx."))}:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setitem(vars(torch), "onnx", None)
    policy = make_policy(activation="swish")
    for target in ("mlagents", "mlagents-legacy", "torch"):
        written = export.save(policy, tmp_path / target / "policy.onnx", target).path
        assert list(written.parent.iterdir()) == [written]
    act = reopen(policy, written.rename(tmp_path / "moved.onnx"))
    for batch in (1, 7):
        assert_close(act(observe(policy, batch)), policy.act(observe(policy, batch)))


def test_only_torchscript_needs_torch_jit(tmp_path, monkeypatch):
    for name in ("script", "trace", "save", "load"):
        monkeypatch.delattr(torch.jit, name)
    for target, suffix in [("torch", ".onnx"), ("torch", ".pth"), ("mlagents", ".onnx"), ("mlagents", ".pt")]:
        assert export.save(make_policy(activation="swish"), tmp_path / f"policy{suffix}", target).difference < 1e-5


@pytest.mark.heavy
def test_the_files_run_in_a_process_that_has_nothing_of_ours(everything, files, tmp_path):
    obs = observe(everything)
    torch.save(tensors((obs, np.zeros((7, 8), np.float32), np.ones((7, 5), bool))), tmp_path / "given")
    program = """if True:
        import sys, torch
        sys.modules.update(jax=None, jaxrl=None, export=None, gymnasium=None)
        modules = torch.jit.load(sys.argv[1]), torch.export.load(sys.argv[2]).module()
        torch.save([module(*torch.load("given")) for module in modules], "results")
    """
    subprocess.run([sys.executable, "-c", program, files[".pt"], files[".pt2"]], cwd=tmp_path, check=True)
    assert_close(torch.load(tmp_path / "results"), [everything.act(obs)] * 2)
