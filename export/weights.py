"""Converting our parameters to PyTorch's state_dicts and back, in NumPy alone.

Each target defines only the way out: a function from our parameters to its state_dict. To read a file, `gather` inverts
that function.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxrl import spaces
from jaxrl._base import Params, PyTree, UsageError
from jaxrl._base.counter import Counter
from jaxrl.networks import Model
from jaxrl.networks.spec import MEMORY_STATES
from jaxrl.normalizer import Normalizer
from jaxrl.spaces import encoding

StateDict = dict[str, np.ndarray]
"""A state_dict of NumPy arrays."""

Statistics = Sequence[StateDict | None]
"""For each leaf of the observation, the state_dict of its normaliser, or None."""

_RESNET_CONVOLUTIONS = [
    f"sequential.{4 * stage + offset}{inner}"
    for stage in range(3)
    for offset, inner in [(0, ""), (2, ".layers.1"), (2, ".layers.3"), (3, ".layers.1"), (3, ".layers.3")]
]


def checked(tree: object, name: str) -> StateDict:
    """Check that `tree` maps strings to arrays, and return it. Errors call it `name`."""
    if not isinstance(tree, dict):
        raise UsageError(f"the entry {name!r} is missing or is not a state_dict")
    for key, value in tree.items():
        if not isinstance(key, str) or not isinstance(value, np.ndarray):
            raise UsageError(f"{key!r} in {name!r} is not a tensor")
    return tree


def prefixed(prefix: str, state: StateDict) -> StateDict:
    """Put `prefix` and a dot before every key, as the state_dict of a submodule has."""
    return {f"{prefix}.{key}": array for key, array in state.items()}


def unprefixed(state: StateDict, prefix: str) -> StateDict:
    """Select the entries of the submodule `prefix`, and take the prefix off their keys."""
    return {key[len(prefix) + 1 :]: array for key, array in state.items() if key.startswith(f"{prefix}.")}


def without(state: StateDict, *prefixes: str) -> StateDict:
    """Drop the keys that start with one of `prefixes`."""
    return {key: array for key, array in state.items() if not key.startswith(prefixes)}


def dense(prefix: str, layer: Params, columns: slice = slice(None)) -> StateDict:
    """Return the state_dict of a linear layer whose kernel is [in, out], or of only some of its output `columns`."""
    return {f"{prefix}.weight": layer["kernel"].T[columns], f"{prefix}.bias": layer["bias"][columns]}


def branches(prefix: str, layer: Params, sizes: Sequence[int]) -> StateDict:
    """Split a layer of concatenated logits into one layer for each action branch."""
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return merge(*(dense(f"{prefix}.{k}", layer, slice(*edge)) for k, edge in enumerate(edges)))


def mlp(prefix: str, body: Params, last: Params | None = None) -> StateDict:
    """Return the state_dict of `layers.mlp`: linear layers, layer norms and activations, and then any `last` layer."""
    state: StateDict = {}
    index = 0
    for k in range(sum(name.startswith("dense_") for name in body)):
        state |= dense(f"{prefix}.{index}", body[f"dense_{k}"])
        if norm := body.get(f"norm_{k}"):
            index += 1
            state |= {f"{prefix}.{index}.weight": norm["scale"], f"{prefix}.{index}.bias": norm["bias"]}
        index += 2
    return state if last is None else state | dense(f"{prefix}.{index}", last)


def convolution(prefix: str, layer: Params) -> StateDict:
    """Return the state_dict of a convolution. Our kernel is [H, W, in, out], and PyTorch's is [out, in, H, W]."""
    return {f"{prefix}.weight": layer["kernel"].transpose(3, 2, 0, 1), f"{prefix}.bias": layer["bias"]}


def on_flat_image(layer: Params) -> Params:
    """Flatten a kernel [H, W, C, out] to [C·H·W, out], since PyTorch flattens an image channel by channel."""
    kernel = layer["kernel"]
    return layer | {"kernel": kernel.transpose(2, 0, 1, 3).reshape(-1, kernel.shape[-1])}


def encoder(prefix: str, params: Params) -> StateDict:
    """Return the state_dict of an image encoder, with ML-Agents' names."""
    flat, count = on_flat_image(params["dense"]), len(params) - 1
    is_resnet = count == len(_RESNET_CONVOLUTIONS)
    names = _RESNET_CONVOLUTIONS if is_resnet else [f"conv_layers.{2 * k}" for k in range(count)]
    convolutions = merge(*(convolution(name, params[f"conv_{k}"]) for k, name in enumerate(names)))
    # Adam's state is stored by position, so the order matters.
    return prefixed(prefix, dense("dense", flat) | convolutions if is_resnet else convolutions | dense("dense.0", flat))


def lstm(prefix: str, body: Params) -> StateDict:
    """Return the state_dict of `layers.memory`, which is empty without memory.

    One layer has `torch.nn.LSTM`'s names.
    """
    if len(cells := _cells(body)) == 1:
        return _cell(prefix, cells[0], 0)
    return merge(*(_cell(f"{prefix}.layers.{k}", cell, 0) for k, cell in enumerate(cells)))


def recurrent(prefix: str, body: Params) -> StateDict:
    """Return the state_dict of one `torch.nn.LSTM` or `torch.nn.GRU` that has all the recurrent layers of `body`."""
    return merge(*(_cell(prefix, cell, k) for k, cell in enumerate(_cells(body))))


def _cells(body: Params) -> list[Params]:
    names = [name for name in body if name.partition("_")[0] in MEMORY_STATES]
    return [body[name] for name in sorted(names, key=lambda name: int(name.partition("_")[2] or 0))]


def _cell(prefix: str, cell: Params, layer: int) -> StateDict:
    names = ("kernel_ih", "kernel_hh", "bias_ih", "bias_hh")
    return {f"{prefix}.{name.replace('kernel', 'weight')}_l{layer}": cell[name].T for name in names}


def head(params: Params) -> Params:
    """Return the layer that gives the mean or, if there are only discrete actions, the logits."""
    return params["action"].get("mean") or params["action"]["logits"]


def joined_head(params: Params) -> Params:
    """Return one layer whose outputs are the mean and then, if σ depends on the state, those for σ."""
    halves = [layer for name in ("mean", "log_std") if isinstance(layer := params["action"].get(name), dict)]
    return {name: np.concatenate([half[name] for half in halves], -1) for name in ("kernel", "bias")}


def is_finite(*arrays: np.ndarray) -> bool:
    """Whether every number is finite, and stays so in float32."""
    return all((np.abs(array) <= np.finfo(np.float32).max).all() for array in arrays)


def batches_tracked(normalizer: Normalizer) -> np.ndarray:
    """Return the normaliser's count as one int64, which is how a batch norm stores it."""
    return np.array(min(int(normalizer.count), 2**63 - 1))


def merge(*states: StateDict) -> StateDict:
    return {key: array for state in states for key, array in state.items()}


def entry(state: StateDict, key: str) -> np.ndarray:
    if key not in state:
        raise UsageError(f"the key {key!r} is missing")
    return state[key]


def shape_of(state: StateDict, key: str, rank: int) -> tuple[int, ...]:
    """Return the shape of an entry, after checking that it has `rank` axes and is not empty."""
    if len(shape := entry(state, key).shape) != rank or 0 in shape:
        raise UsageError(f"{key!r} has shape {shape}, but it needs {rank} axes, none of them empty")
    return shape


def placeholder(*shape: int) -> jax.ShapeDtypeStruct:
    """Stand in for a float32 array in a template for `gather`."""
    return jax.ShapeDtypeStruct(shape, np.float32)


def normalizer(mean: ArrayLike, variance: ArrayLike, count: int, epsilon: float, clip: float) -> Normalizer:
    """Make a normaliser from the statistics in a file."""
    mean, variance = np.asarray(mean, np.float32), np.asarray(variance, np.float32)
    if not 0 <= count < 2**64 or not (variance + epsilon >= 0).all() or not clip > 0:
        raise UsageError("a normaliser has a negative variance, count or clip")
    rounding = np.zeros((2, *mean.shape), np.float32)
    fields: Any = mean, variance, Counter.of(int(count)), rounding, float(epsilon), float(clip)
    return Normalizer(*fields)  # `fields` is Any because the class declares JAX arrays, and these are NumPy's.


def feature_shapes(model: Model) -> list[tuple[int, ...]]:
    return list(map(encoding.feature_shape, spaces.leaves(model.observation_space)))


@functools.lru_cache(maxsize=16)
def param_shapes(model: Model) -> Params:
    return jax.eval_shape(lambda: model.init(jax.random.key(0)))


def gather(arrange: Callable[[PyTree], StateDict], template: PyTree, state: StateDict) -> PyTree:
    """Invert `arrange`: return the tree, shaped like `template`, that `arrange` turns into `state`.

    `arrange` may only move numbers around. So when it is run on a tree of positions 0, 1, 2 and so on, its result shows
    where each number of `state` belongs. It is an error if a key is missing, extra, of the wrong shape or not finite,
    or if two keys for the same parameter differ.
    """
    leaves, structure = jax.tree.flatten(template)
    edges = list(itertools.accumulate((math.prod(leaf.shape) for leaf in leaves), initial=0))
    held = sum(array.size for array in state.values())
    if edges[-1] > 4 * held + 2**22:
        raise UsageError(f"its network needs {edges[-1]:,} numbers, but it holds {held:,}")

    def unravel(flat: np.ndarray) -> PyTree:
        pieces = np.split(flat, edges[1:-1])
        return jax.tree.unflatten(structure, [x.reshape(leaf.shape) for x, leaf in zip(pieces, leaves, strict=True)])

    positions = arrange(unravel(np.arange(edges[-1], dtype=np.int32)))
    flat = np.zeros(edges[-1], np.float64)
    for key, where in positions.items():
        if entry(state, key).shape != where.shape:
            raise UsageError(f"{key!r} has shape {state[key].shape}, but the other entries need {where.shape}")
        if not is_finite(state[key]):
            raise UsageError(f"{key!r} holds a NaN or an infinity")
        flat[where] = state[key]
    if extra := [key for key in state if key not in positions]:
        raise UsageError(f"the key {extra[0]!r} belongs to no layer that this network has")
    for key, where in positions.items():
        if (flat[where] != state[key]).any():
            raise UsageError(f"{key!r} differs from another key that stands for the same parameter")
    return jax.tree.map(lambda array, leaf: array.astype(leaf.dtype), unravel(flat), template)
