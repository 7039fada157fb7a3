"""Drawn policies from all that each target holds, in each of its formats."""

import warnings

import jax
import numpy as np
import pytest
import torch
from gymnasium import spaces as gym

import export
from jaxrl import MultiAgentPolicy, Policy
from jaxrl.core import targets
from tests.support.exports import assert_close, make_policy, observe
from tests.support.samples import SUFFIXES, without_description

HEADS = {
    "mushroom": [("free", False), "choice"],
    "pytorchrl": [("free", False), "choice", ("state", True), ("none", True), ("free", True)],
    "policies": [("state", True), ("none", False), ("free", False), ("state", False), ("free", True)],
    "maddpg": [("none", True), "choice"],
}
QUICK = [(target, seed) for target, heads in HEADS.items() for seed in range(len(heads))]
CASES = QUICK + [
    pytest.param(target, seed, marks=pytest.mark.heavy) for target in HEADS for seed in range(len(HEADS[target]), 6)
]


def draw(target, seed, native=False):
    """Seeds take the heads in turn. A `native` policy has the target's own form, so that nothing need be folded."""
    random, head = np.random.default_rng([seed, len(target)]), HEADS[target][seed % len(HEADS[target])]

    def pick(*options):
        return options[random.integers(len(options))]

    free_form, (std, squash) = target in ("mushroom", "pytorchrl"), ("free", False) if head == "choice" else head
    network = {"std": "state" if native and std == "free" and (squash or target == "policies") else std}
    network |= {"squash": squash, "hidden": (pick(1, 4, 7),) * 2, "activation": "relu"}
    if free_form:
        network["hidden"] = tuple(random.integers(3, 9, pick(0, 1, 2, 3, 3)).tolist())
        network |= {
            "activation": pick(*targets.LIMITS[target].activations),
            "layer_norm": pick(False, True),
            "shared_critic": False,
        }
    own_range = 1.0 if target == "pytorchrl" else None
    network["action_range"] = own_range if native or std == "state" else pick(None, 1.0, 3.0)
    clip = pick(None, np.inf, 2.0) if target == "mushroom" else None if native else pick(None, np.inf)
    critic = {"streams": ("extrinsic",) if free_form and not squash else ()}
    if target == "mushroom" and pick(False, True):
        network["critic_hidden"] = (5, 4, 3)[: pick(0, 1, 3)]
    elif free_form and not (native and target == "mushroom"):
        network["shared_critic"] = pick(False, True)
    if not native:
        network |= {"batch_norm": pick(False, True), "inverse_temperature": pick(1.0, 0.4)}
        critic = {"streams": pick((), ("extrinsic",), ("extrinsic", "curiosity")), "value_scale": pick(1.0, 7.0)}

    def member():
        size = pick(1, 2, 3)
        low = random.uniform(-3, 1, size).astype(np.float32)
        bounds = gym.Box(low, low + random.uniform(0.5, 4, size).astype(np.float32))
        unit = target == "policies" and squash
        action = gym.Discrete(size + 1) if head == "choice" else gym.Box(-1, 1, (size,)) if unit else bounds
        obs = gym.Box(-4, 4, (pick(1, 3, 6),), pick(np.float32, np.float64))
        return make_policy(obs, action, clip=clip, seed=random.integers(99), **critic, **network)

    count = pick(0, 1, 3) if target == "maddpg" else 0
    return MultiAgentPolicy(tuple("xyz"[:count]), tuple(member() for _ in range(count))) if count else member()


def actions_in_torch(target, module, policy, obs):
    """The env's deterministic actions, by the methods that a user of the original would call."""
    team, obs = targets.members(policy), [torch.tensor(each, dtype=torch.float32) for each in obs]
    with torch.no_grad():
        if target == "maddpg":
            outputs = module.step(obs)
        elif target == "pytorchrl":
            outputs = [module.get_action(*module.actor_initial_states(obs[0]), deterministic=True)[1]]
        elif target == "policies":
            outputs = [module.act(obs[0], sample=False, return_log_pi=False)]
        else:
            outputs = [module(obs[0]) if policy.model.branches else module.get_mean_and_chol(obs[0])[0]]
    for member, output in zip(team, (each.numpy() for each in outputs), strict=True):
        if member.model.branches:
            yield output[:, 0] if target == "pytorchrl" else output.argmax(-1)
        else:
            low, high = member.model.action_space.bounds()
            yield np.clip(low + (output + 1) * (high - low) / 2 if target == "maddpg" else output, low, high)


@pytest.mark.parametrize(("target", "seed"), CASES)
def test_every_format_acts_as_jax_does(target, seed, tmp_path):
    policy = draw(target, seed)
    team, file = targets.members(policy), tmp_path / f"policy.{SUFFIXES[target]}"
    obs = list(map(observe, team))
    expected = [member.act(each)[0] for member, each in zip(team, obs, strict=True)]
    for path, format in [(file, None), (tmp_path / "script.pt", "torchscript"), (tmp_path / "graph.onnx", None)]:
        assert export.save(policy, path, target, format, tolerance=1e-5).difference <= 1e-5

    loaded = export.load(file)
    assert type(loaded) is type(policy) and (isinstance(policy, Policy) or list(loaded) == list(policy))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        scripted = torch.jit.load(tmp_path / "script.pt")
    for module in (export.to_torch(policy, target), scripted, export.to_torch(loaded, target)):
        assert_close(list(actions_in_torch(target, module.train(), policy, obs)), expected)


@pytest.mark.parametrize(("target", "seed"), CASES)
def test_export_then_import_gives_the_same_weights_with_or_without_the_description(target, seed, tmp_path):
    policy, path = draw(target, seed + 10, native=True), tmp_path / f"policy.{SUFFIXES[target]}"
    export.save(policy, path, target)
    described, network = export.load(path), targets.members(policy)[0].model.network

    hints = {"activation": network.activation} if target == "pytorchrl" else {}
    if target == "policies":
        squashing = {"action_squashing": "tanh" if network.squash else "none"}
        hints = {"deterministic": True} if network.std == "none" else squashing
    bare = export.load(without_description(path), **hints)
    for own, first, second in zip(*map(targets.members, (policy, described, bare)), strict=True):
        assert first.model.observation_space == own.model.observation_space
        assert first.model.action_space == own.model.action_space
        for loaded in (first, second):
            assert_close(weights_of(loaded), weights_of(own), tolerance=0)


def weights_of(policy):
    """A critic without hidden layers has no weights of its own, whether or not it is called shared."""
    return {part: tree for part, tree in policy.params.items() if tree}, jax.tree.leaves(policy.normalizers)
