"""Policies with perturbed weights and statistics, made without compiling anything."""

import jax
import numpy as np
import onnxruntime
import torch
from gymnasium import spaces as gym

import export
from export import weights
from jaxrl import Network, Policy, spaces
from jaxrl.networks import Model
from jaxrl.policies.multiagent import MultiAgentPolicy

VECTOR = gym.Box(-np.inf, np.inf, (5,))
LOPSIDED = gym.Box(np.float32([0, -5]), np.float32([1, 5]))
UNIT = gym.Box(-1, 1, (2,))
IMAGE = gym.Box(0, 255, (9, 7, 3), np.uint8)
HYBRID = gym.Dict(move=LOPSIDED, tool=gym.MultiDiscrete([3, 2]))


def make_policy(obs=VECTOR, action=LOPSIDED, *, clip=None, streams=("extrinsic",), value_scale=1.0, seed=0, **network):
    """A policy with no zero anywhere. With a `clip`, every vector has a normaliser."""
    random = np.random.default_rng(seed)
    model = Model(*map(spaces.from_gymnasium, (obs, action)), Network(**{"hidden": (6, 6), **network}), streams)

    def draw(leaf):
        spread = 0.3 if leaf.ndim == 1 else np.prod(leaf.shape[:-1]) ** -0.5
        return random.normal(0, spread, leaf.shape).astype(np.float32)

    def normalizer(leaf):
        if clip is not None and isinstance(leaf, spaces.Box) and not leaf.is_image:
            return weights.normalizer(
                random.normal(size=leaf.size), random.uniform(0.1, 4, leaf.size), 1000, 1e-8, clip
            )

    normalizers = tuple(map(normalizer, spaces.leaves(model.observation_space)))
    return Policy(model, jax.tree.map(draw, weights.param_shapes(model)), normalizers, value_scale)


def make_team(action=UNIT, sizes=(4, 3), **settings):
    """Agents as MADDPG has them, with observations of different `sizes`."""
    settings = {"activation": "relu", "std": "none", "squash": True, "streams": (), **settings}
    team = [make_policy(gym.Box(-np.inf, np.inf, (size,)), action, seed=size, **settings) for size in sizes]
    return MultiAgentPolicy(tuple(f"agent_{k}" for k in range(len(team))), tuple(team))


def observe(policy, batch=7, seed=1):
    """A batch of observations, as Gymnasium draws them."""
    space = policy.model.observation_space
    drawn = spaces.to_gymnasium(space)
    drawn.seed(seed)
    return spaces.map_leaves(
        lambda leaf, *rows: np.array(rows, leaf.dtype), space, *(drawn.sample() for _ in range(batch))
    )


def tensors(tree):
    return jax.tree.map(lambda array: torch.tensor(np.array(array)), tree)


def assert_close(actual, expected, tolerance=1e-5):
    """Equal structures and shapes, and values within `tolerance` of their scale."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        got, wanted = (np.asarray(x.detach() if isinstance(x, torch.Tensor) else x, np.float64) for x in (got, wanted))
        assert got.shape == wanted.shape
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * max(1, np.abs(wanted).max(initial=0)))


def open_onnx(path):
    """The file as a function from inputs by name to a list of outputs, and its session."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    session = onnxruntime.InferenceSession(path, options)
    return lambda **feeds: session.run(None, {name: np.array(x, order="C") for name, x in feeds.items()}), session


def reopen(policy, path):
    """A file of the torch target, run without its verification, as `act(obs, mask, memory) -> action, memory`."""
    model = policy.model

    def act_in_onnx(obs, mask=None, memory=None):
        given = [*spaces.split(model.observation_space, obs), memory]
        feeds = {port.name: array for port, array in zip(session.get_inputs(), given, strict=False)}
        outputs = run(**feeds, **({} if mask is None else {"mask": np.float32(mask)}))
        return spaces.join(model.action_space, outputs), None if memory is None else outputs[-1]

    def act_in_torch(obs, mask=None, memory=None):
        with torch.no_grad():
            result = module(*tensors([argument for argument in (obs, memory, mask) if argument is not None]))
        return jax.tree.map(np.asarray, (result, None) if memory is None else result)

    if path.suffix == ".onnx":
        run, session = open_onnx(path)
        return act_in_onnx
    if path.suffix == ".pth":
        module = export.to_torch(export.load(path))
    else:
        module = torch.export.load(path).module() if path.suffix == ".pt2" else torch.jit.load(path)
    return act_in_torch
