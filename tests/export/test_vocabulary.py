"""Seeded draws from all that `Network` and the spaces can say, in every format."""

import dataclasses
import math

import jax
import numpy as np
import pytest
from gymnasium import spaces as gym

import export
from jaxrl import Network, spaces
from jaxrl.networks import spec
from tests.support.exports import assert_close, make_policy, observe, reopen

NETWORK = {
    "hidden": [(5,), (7, 4), (4, 6, 5), (6, 6), ()],
    "activation": spec.USUAL_ACTIVATIONS,
    "memory_size": [0, 6],
    "encoder": ["auto", *spec.SMALLEST_SIDE],
    "shared_critic": [None, True, False],
    "critic_hidden": [None, None, (3,)],
    "critic_only": [None],
    "layer_norm": [False, True],
    "batch_norm": [False, True],
    "std": ["free", "state", "none"],
    "initial_log_std": [0.0, -1.0],
    "squash": [False, True],
    "action_range": [None, 3.0, 0.5],
    "inverse_temperature": [1.0, 2.5],
    "initializer": spec.INITIALIZERS,
    "epsilons": list(spec.EPSILONS),
}
OBSERVED = [
    gym.Box(-np.inf, np.inf, (3,)),
    gym.Box(-2, 5, (2, 3), np.float64),
    gym.Box(-1, 1, (), np.float16),
    gym.Box(0, 255, (4,), np.uint8),
    gym.Box(-3, 9, (2,), np.int32),
    gym.Box(0, 1, (3,), bool),
    gym.Discrete(4, start=-1),
    gym.MultiDiscrete([[2, 3], [3, 2]], np.int16, start=[[0, 1], [5, 0]]),
    gym.MultiBinary(3),
]
NUMBERS = [
    gym.Box(np.float32([0, -5]), np.float32([1, 5])),
    gym.Box(-0.3, 0.1, (2, 2), np.float64),
    gym.Box(-2, 2, (), np.float32),
    gym.Box(np.float32([-np.inf, 0, 2]), np.float32([np.inf, np.inf, 2])),
    gym.Box(-4, 7, (2,), np.int8),
    gym.Box(-1, 1, (2,), np.float16),
]
CHOICES = [gym.Discrete(3), gym.MultiDiscrete([3, 1, 2]), gym.MultiBinary([2, 2]), gym.Discrete(2, start=5)]
SEEDS = [*range(4), *(pytest.param(seed, marks=pytest.mark.heavy) for seed in range(4, 18))]


def pick(name, values, seed):
    """Each name walks its values in orders of its own, so that the first few seeds see all of them."""
    order = np.random.default_rng([*name.encode(), seed // len(values)]).permutation(len(values))
    return values[order[seed % len(values)]]


def nest(name, parts, seed):
    if len(parts) == 1 and seed % 2:
        return parts[0]
    kinds = [
        gym.Tuple,
        lambda parts: gym.Dict(list(zip(["z", "a.b", "1 é/[x]"], parts, strict=False))),
        lambda parts: (
            gym.Dict(first=parts[0], rest=gym.Tuple(parts[1:])) if parts[1:] else gym.Tuple([gym.Tuple(parts)])
        ),
    ]
    return pick(name, kinds, seed)(parts)


def image_for(encoder, seed):
    side = spec.SMALLEST_SIDE.get(encoder, 4)
    dtype, high = pick("pixels", [(np.uint8, 255), (np.float32, 1), (bool, 1)], seed)
    return gym.Box(0, high, (side + seed % 3, side + 5, 2), dtype)


def draw_policy(seed):
    network = {name: pick(name, values, seed) for name, values in NETWORK.items()}
    observed = [pick("vector", OBSERVED, seed), pick("other", OBSERVED, seed)][: 1 + (seed % 3 > 0)]
    if seed % 9 < len(NETWORK["encoder"]):
        network |= {"encoder": NETWORK["encoder"][seed % 9], "hidden": network["hidden"] or (4,)}
        observed.insert(seed % 2, image_for(network["encoder"], seed))
    else:
        network["hidden"] = [(), (3, 3)][seed % 2]
    numbers, choices = pick("numbers", NUMBERS, seed), pick("choices", CHOICES, seed)
    actions = pick("actions", [[numbers], [choices], [choices, numbers], [numbers, choices, NUMBERS[0]]], seed)
    network["squash"] &= numbers.is_bounded()
    network["shared_critic"] = None if network["critic_hidden"] else network["shared_critic"]
    streams = pick("streams", [("extrinsic",), (), ("extrinsic", "novelty")], seed)
    clip = pick("clip", [None, 10.0, 0.7, math.inf], seed)
    observed, actions = nest("observed", observed, seed), nest("acted", actions, seed)
    return make_policy(observed, actions, clip=clip, streams=streams, value_scale=2.5, seed=seed, **network)


def draw_mask(policy, batch, seed):
    """Some branches may allow nothing."""
    width = sum(policy.model.branches)
    return np.random.default_rng(seed).random((batch, width)) < 0.6 if width else None


def test_the_draws_cover_the_whole_vocabulary():
    drawn_in_test_reading = {"image_layout", "action_mask"}
    in_test_other_libraries = {"memory_cell", "memory_layers", "memory_first", "critic_memory_size", "actor_only"}
    in_test_other_libraries |= {"encoder_size", "encoder_activation"}
    covered = {*NETWORK, "body", *drawn_in_test_reading, *in_test_other_libraries}
    assert covered == {field.name for field in dataclasses.fields(Network)}
    models = [draw_policy(seed).model for seed in range(9)]
    for name in ("activation", "encoder", "std", "squash", "layer_norm", "batch_norm", "memory_size", "action_range"):
        assert {getattr(model.network, name) for model in models} == set(NETWORK[name]), name
    observed = {leaf for model in models for leaf in spaces.leaves(model.observation_space)}
    assert observed >= set(map(spaces.from_gymnasium, OBSERVED))


@pytest.mark.parametrize("seed", SEEDS)
def test_every_format_acts_as_jax_does_and_gives_its_weights_back(seed, tmp_path):
    policy = draw_policy(seed)
    memory, steps = policy.initial_memory(7), []
    for step in range(3):
        obs, mask = observe(policy, seed=step), draw_mask(policy, 7, step)
        action, memory = policy.act(obs, mask=mask, memory=memory)
        steps.append((obs, mask, (action, memory)))

    for suffix in (".pt", ".pt2", ".onnx", ".pth"):
        masked = {"masked": True} if suffix == ".pt2" else {}
        act = reopen(policy, export.save(policy, tmp_path / f"policy{suffix}", tolerance=1e-5, **masked).path)
        for rows in (slice(1), slice(None)):
            memory = jax.tree.map(lambda zeros, rows=rows: np.array(zeros[rows]), policy.initial_memory(7))
            for obs, mask, expected in jax.tree.map(lambda array, rows=rows: np.asarray(array)[rows], steps):
                action, memory = act(obs, mask, memory)
                assert_close((action, memory), expected)
                assert jax.tree.map(np.result_type, action) == jax.tree.map(np.result_type, expected[0])

    loaded, scripted = export.load(tmp_path / "policy.pth"), export.load(tmp_path / "policy.pt")
    assert_close(loaded, policy, tolerance=0)
    assert_close(scripted.actor_only(), policy.actor_only(), tolerance=0)


@pytest.mark.parametrize("target", ["mlagents", "mlagents-legacy"])
@pytest.mark.parametrize("seed", [*range(2), *(pytest.param(seed, marks=pytest.mark.heavy) for seed in range(2, 8))])
def test_whatever_an_mlagents_target_accepts_acts_the_same_in_each_format(target, seed, tmp_path):
    encoder = ["match3", "simple", "match3", "resnet", "nature_cnn"][seed % 5]
    std, squash = pick("head", [("free", False), ("state", False), ("free", True), ("state", True)], seed)
    numbers, choices = pick("numbers", NUMBERS[:3], seed), pick("choices", CHOICES[:3], seed)
    names = ("memory_size", "shared_critic", "batch_norm", "inverse_temperature", "action_range")
    network = {name: pick(name, NETWORK[name], seed) for name in names} | {"std": std, "squash": squash}
    network |= {"action_range": 3.0} if std == "state" else {}
    observed = [pick("vector", OBSERVED, seed), image_for(encoder, seed), OBSERVED[0]][seed % 2 : 3 - seed % 4 // 3]
    actions = [numbers, choices] if target == "mlagents" and seed % 3 == 2 else [[numbers], [choices]][seed % 2]
    policy = make_policy(
        nest("observed", observed, seed),
        nest("acted", actions, seed),
        clip=pick("clip", [5.0, 0.7, math.inf, None], seed),
        streams=pick("streams", [("extrinsic",), ("extrinsic", "novelty", "curiosity"), ()], seed),
        value_scale=2.5,
        seed=seed,
        hidden=(5,) * (1 + seed % 3),
        activation="swish",
        encoder=encoder,
        **network,
    )
    for format in ("torchscript", "onnx", "checkpoint"):
        path = export.save(policy, tmp_path / format, target, format, tolerance=1e-5).path

    loaded = export.load(path)
    memory = np.random.default_rng(seed).normal(size=(7, 6)).astype(np.float32) if network["memory_size"] else None
    given = {"obs": observe(policy), "mask": draw_mask(policy, 7, seed), "memory": memory}
    assert_close(loaded.act(**given), policy.act(**given))
    again = export.load(export.save(loaded, tmp_path / "again.pt", target, tolerance=1e-5).path)
    assert_close(again.params, loaded.params, tolerance=0)
