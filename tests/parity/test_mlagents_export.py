"""The targets mlagents and mlagents-legacy against the original's recorded actors, checkpoints and ONNX files."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import torch

import export
from tests.support.parity import mlagents_cases as recorded
from tests.support.parity.cases import each
from tests.support.parity.settings import inside

HYPERPARAMETERS = (
    *("batch_size", "num_epoch", "lambd", "learning_rate", "beta", "epsilon"),
    *("learning_rate_schedule", "beta_schedule", "epsilon_schedule"),
)
CURIOSITY_SETTINGS = ("learning_rate", "encoding_size", *inside("network_settings", recorded.NETWORK_SETTINGS))


def imported(case, folder):
    """The recorded weights, read as a user's file is."""
    path, hints = folder / "recorded.pt", {"observation_shapes": case.config["obs_shapes"]}
    if case.kind == "checkpoint":
        policy = export.load(case.path("checkpoint"), **hints)
        check_trainer(case, policy.model)
    else:
        torch.save({key: torch.tensor(array) for key, array in case.under("w").items()}, path)
        policy = export.load(path, action_squashing="tanh" if case.config.get("tanh_squash") else "none", **hints)
    check_network(case, policy)
    return policy


def check_network(case, policy):
    """The file has no configuration, so what was inferred from it must be what the case says."""
    config, model = case.config, policy.model
    expected = recorded.network_of(config)
    config.require(continuous_size=model.continuous_size, discrete_branches=model.branches)
    config.require(batch=len(case["in/obs/0"]))
    names = [
        "hidden",
        "memory_size",
        *["encoder"] * bool(model.images),
        *["std", "squash"] * bool(model.continuous_size),
    ]
    for name in names:
        assert getattr(model.network, name) == getattr(expected, name), name
    assert any(each is not None for each in policy.normalizers) == recorded.normalizes(config)
    if case.kind != "legacy_actor":
        assert model.network.shared_critic == recorded.shares_critic(config)
    if "streams" in config:
        assert set(model.streams) == set(config["streams"])


def check_trainer(case, model):
    """Of all that the trainer was told, a checkpoint's policy shows only the network and the reward streams."""
    signals, reason = (
        recorded.signals_of(case.config),
        "the weights are compared as they are, however they were trained",
    )
    assert set(model.streams) == signals.keys(), "config.trainer.reward_signals"
    case.config.ignore("trajectories", because=reason)
    case.config["trainer"].ignore("max_steps", *inside("hyperparameters", HYPERPARAMETERS), because=reason)
    for name, signal in signals.items():
        signal.ignore("gamma", "strength", *(CURIOSITY_SETTINGS if name == "curiosity" else ()), because=reason)
    case.entry.ignore("step", because="a policy has no step count")


def tensor(case, name):
    return torch.tensor(case[name]) if name in case else None


def observations(case):
    return [tensor(case, f"in/obs/{index}") for index in range(len(case.config["obs_shapes"]))]


def recorded_noise(case):
    return mock.patch("torch.randn_like", lambda _: tensor(case, "in/noise"))


def decision_steps(case):
    """As Unity gives them: one mask for each branch, true for blocked."""
    edges = np.cumsum(case.config["discrete_branches"])[:-1]
    masks = np.split(case["in/action_masks"] == 0, edges, 1) if "in/action_masks" in case else None
    return SimpleNamespace(obs=[each.numpy() for each in observations(case)], action_mask=masks)


def check_state(case, ours, theirs):
    assert list(ours) == list(theirs)
    for key, value in theirs.items():
        assert np.asarray(ours[key]).dtype == np.asarray(value).dtype, key
        case.check(ours[key], value, label=key)


def check_forward(case, outputs, sampled=()):
    for name, value in zip(case.entry["forward_order"], outputs, strict=True):
        expected = case[f"out/forward/{name}"]
        assert (tuple(value.shape), value.detach().numpy().dtype) == (expected.shape, expected.dtype), name
        if name == "deterministic_continuous_actions" and case.config.get("tanh_squash"):
            assert not case.matches(value, expected)  # The original forgets to squash it.
            expected = np.tanh(expected)
        if name not in sampled:
            case.check(value, expected, label=name)


def check_interface(case, path):
    """The file declares what the original's does, and needs no operator that the original's does without."""
    model, expected = onnx.load(path), case.entry["onnx"]

    def declared(value):
        kind = value.type.tensor_type
        shape = [axis.dim_param or axis.dim_value for axis in kind.shape.dim]
        return [value.name, onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type).name, shape]

    assert [(each.domain, each.version) for each in model.opset_import] == [("", expected["opset"])]
    assert model.ir_version == expected["ir_version"]
    assert list(map(declared, model.graph.input)) == expected["inputs"]
    assert list(map(declared, model.graph.output)) == expected["outputs"]
    assert {node.op_type for node in model.graph.node} <= set(expected["operators"])


def run_onnx(path, arrays):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options)
    feeds = zip(session.get_inputs(), (array for array in arrays if array is not None), strict=True)
    results = session.run(None, {port.name: np.ascontiguousarray(array) for port, array in feeds})
    return dict(zip((port.name for port in session.get_outputs()), results, strict=True))


@each("mlagents", "actor", "checkpoint")
def test_the_exported_actor_has_the_recorded_keys_and_outputs(case, tmp_path):
    case.entry.ignore("modules", *recorded.ONNX_ENTRIES, because="no file is written")
    module = export.to_torch(imported(case, tmp_path), "mlagents")
    if case.kind == "actor":
        check_state(case, module.state_dict(), case.under("w"))
        assert [name for name, _ in module.named_parameters()] == case.entry["parameter_order"]
    obs, masks, memories = observations(case), tensor(case, "in/action_masks"), tensor(case, "in/memories")
    assert module.output_names == case.entry["forward_order"]
    with recorded_noise(case):
        check_forward(case, module(obs, masks, memories), sampled=["discrete_actions"])
    case.check(module.network_body(obs, memories=memories)[0], "out/encoding")

    choices = tensor(case, "in/discrete_actions")
    action = module.get_action_and_stats(obs, masks, memories)[0]._replace(
        continuous_tensor=tensor(case, "in/continuous_actions"),
        discrete_list=None if choices is None else list(choices.T),
    )
    if "out/env_continuous_actions" in case:
        clip = not case.config.get("tanh_squash")
        case.check(action.to_action_tuple(clip).continuous, "out/env_continuous_actions")
    runs = {"out": (memories, 1)}
    if memories is not None:
        runs["out/sequence"] = tensor(case, "in/sequence_memories"), recorded.sequence_length(case.config)
    for prefix, memory_and_length in runs.items():
        stats = module.get_stats(obs, action, masks, *memory_and_length)
        case.check(stats["log_probs"].flatten(), f"{prefix}/log_probs")
        case.check(stats["entropy"], f"{prefix}/entropy")
    for stream in case.config.get("streams", ()):
        case.check(module.critic_pass(obs, memories)[0][stream], f"out/values/{stream}")

    (stats["log_probs"].flatten().mean() + stats["entropy"].mean()).backward()
    for name, gradient in case.under("grad").items():
        case.check(module.get_parameter(name).grad, gradient, label=name, gradient=True)


@each("mlagents", "checkpoint")
def test_the_originals_checkpoint_acts_here_and_is_written_back_the_same(case, tmp_path):
    case.entry.ignore("forward_order", *recorded.ONNX_ENTRIES, because="no exported network is run")
    policy = imported(case, tmp_path)
    obs, mask = recorded.observations(case, "in/obs"), recorded.mask_of(case, "in")
    obs, memory = obs if len(obs) > 1 else obs[0], case["in/memories"][0] if "in/memories" in case else None
    action, after = policy.act(obs, mask=mask, memory=memory)
    parts = action if isinstance(action, tuple) else (action,)
    if case.config["continuous_size"]:
        case.check(parts[0], "out/forward/deterministic_continuous_actions")
    if case.config["discrete_branches"]:
        case.check(parts[-1].reshape(len(mask), -1), "out/forward/deterministic_discrete_actions")
    if memory is not None:
        case.check(after[None], "out/forward/recurrent_out")
    case.check(policy.value(obs, memory), "out/values/extrinsic")

    ours = torch.load(export.save(policy, tmp_path / "checkpoint.pt", "mlagents", tolerance=1e-5).path)
    theirs = torch.load(case.path("checkpoint"))
    assert list(ours) == [name for name in case.entry["modules"] if not name.startswith("Module:")]
    for name in ("Policy", "Optimizer:critic"):
        check_state(case, ours[name], theirs[name])
    groups = (contents["Optimizer:value_optimizer"]["param_groups"] for contents in (ours, theirs))
    assert len({tuple(group["params"]) for (group,) in groups}) == 1


@each("mlagents", "checkpoint")
def test_unity_onnx_has_the_recorded_interface_constants_and_outputs(case, tmp_path):
    case.entry.ignore("modules", "forward_order", because="they describe the PyTorch side")
    path = export.save(imported(case, tmp_path), tmp_path / "model.onnx", "mlagents", tolerance=1e-5).path
    check_interface(case, path)
    memory = case["in/memories"].swapaxes(0, 1) if "in/memories" in case else None
    arrays = [*(each.numpy() for each in observations(case)), recorded.mask_of(case, "in"), memory]
    for rows in (slice(1), slice(None)):
        given = [None if array is None else array[rows] for array in arrays]
        ours, theirs = run_onnx(path, given), run_onnx(case.path("onnx_file"), given)
        for name, expected in theirs.items():
            assert (ours[name].shape, ours[name].dtype) == (expected.shape, expected.dtype), name
            if name not in ("continuous_actions", "discrete_actions"):
                case.check(ours[name], expected, label=name)


def legacy_inputs(case):
    """The joined vector in a list, the images, the masks and the actor's half of the memory."""
    vectors, images = ([each for each in observations(case) if each.ndim == rank] for rank in (2, 4))
    memories = tensor(case, "in/memories")
    memories = None if memories is None else memories.chunk(2, -1)[0]
    return [torch.cat(vectors, 1)] if vectors else [], images, tensor(case, "in/action_masks"), memories


@each("mlagents", "legacy_actor")
def test_the_legacy_actor_has_the_recorded_keys_and_outputs(case, tmp_path):
    case.entry.ignore(*recorded.ONNX_ENTRIES, because="no file is written")
    module = export.to_torch(imported(case, tmp_path), "mlagents-legacy")
    check_state(case, module.state_dict(), case.under("w"))
    agents = range(case.config["batch"])
    module.save_memories(agents, case["in/memories"][0] if "in/memories" in case else None)
    draws = iter(tensor(case, "out/evaluate/pre_action").split(1, 1))
    with recorded_noise(case), mock.patch.object(torch.Tensor, "multinomial", lambda *_: next(draws)):
        check_forward(case, module(*legacy_inputs(case)))
        evaluated = module.evaluate(decision_steps(case), agents)
    assert evaluated.keys() == case.under("out/evaluate").keys()
    for name, expected in case.under("out/evaluate").items():
        assert np.asarray(evaluated[name]).dtype == expected.dtype, name
        case.check(evaluated[name], expected, label=name)

    vectors, images, masks, memories = legacy_inputs(case)
    with recorded_noise(case):
        numbers, choices, either = module.get_action_out(
            module.network_body(vectors, images, memories=memories)[0], masks
        )
    expected = case["out/forward/action"].reshape(len(either), -1)
    assert (choices if case.config["continuous_size"] else numbers) is None
    case.check(numbers if case.config["continuous_size"] else choices, expected)
    case.check(either, expected)
    if masks is not None:
        case.check(module.sample_actions(vectors, images, masks, tensor(case, "in/memories"), 1, True)[2], expected)


@each("mlagents", "legacy_actor")
def test_a_legacy_state_dict_acts_here_and_exports_the_recorded_onnx(case, tmp_path):
    policy, obs = imported(case, tmp_path), tuple(each.numpy() for each in observations(case))
    vectors, images, masks, memories = legacy_inputs(case)
    mask, memory = (None if x is None else x.numpy() for x in (masks, memories))
    action, _ = policy.act(obs if len(obs) > 1 else obs[0], mask=mask, memory=None if memory is None else memory[0])
    if case.config["continuous_size"]:
        mean = case["out/mean"]
        case.check(action, np.tanh(mean) if case.config.get("tanh_squash") else np.clip(mean, -3, 3) / 3)
    else:
        branches = np.split(case["out/forward/action"], np.cumsum(case.config["discrete_branches"])[:-1], 1)
        case.check(action.reshape(len(mask), -1), np.stack([branch.argmax(1) for branch in branches], 1))

    path = export.save(policy, tmp_path / "model.onnx", "mlagents-legacy", tolerance=1e-5).path
    check_interface(case, path)
    arrays = [*vectors, *(image.permute(0, 3, 1, 2) for image in images), mask]
    results = run_onnx(path, [*arrays, None if memory is None else memory.swapaxes(0, 1)])
    sampled = ["action"] if case.config["continuous_size"] else []
    check_forward(case, list(map(torch.tensor, results.values())), sampled)
