"""The operations of a `Program`. Each function works out its result's shape, and folds constants.

The operations mean the same in NumPy, PyTorch and ONNX. Where JAX behaves differently, the rules in `primitives` add
operations to match it.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .program import Node, Shape, Size, is_static

_GIVE_BOOL = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "isnan", "isfinite")


class Unsupported(Exception):
    """A primitive is used in a way that cannot be translated. The message is a phrase, such as "on bools"."""


def constant(value: ArrayLike, dtype: DTypeLike | None = None) -> Node:
    array = np.array(value, dtype)
    return Node("constant", (), array.shape, array.dtype, {"value": array})


def value_of(x: Node) -> np.ndarray | None:
    """Return the node's array if it is a constant, and otherwise None."""
    if x.op == "expand" and is_static(*x.shape) and x.inputs[0].op == "constant":
        return np.broadcast_to(x.inputs[0].settings["value"], x.shape)
    return x.settings["value"] if x.op == "constant" else None


def scalar_of(x: Node) -> Any:
    """Return the number that every entry is known to equal, or None."""
    value = value_of(_core(x))
    return None if value is None or not value.size or (value != value.flat[0]).any() else value.flat[0]


def full(shape: Shape, value: Any, dtype: DTypeLike) -> Node:
    return expand(constant(value, dtype), shape)


def number(size: Size) -> Node:
    """Return a size as an int64 scalar."""
    return constant(size, np.int64) if is_static(size) else Node("size", (), (), np.dtype(np.int64), {"size": size})


def iota(shape: Shape, axis: int) -> Node:
    """Return an int64 array of `shape` that counts up along `axis`."""
    size = shape[axis]
    counted = constant(np.arange(size), np.int64) if is_static(size) else Node("arange", (), (size,), np.dtype("int64"))
    return expand(reshape(counted, (size,) + (1,) * (len(shape) - axis - 1)), shape)


def apply(op: str, *operands: Node | float) -> Node:
    """Apply an elementwise operation with NumPy's broadcasting. Python numbers take the dtype of the last array."""
    dtype = [x.dtype for x in operands if isinstance(x, Node)][-1]
    nodes = [x if isinstance(x, Node) else constant(x, dtype) for x in operands]
    return _elementwise(op, nodes, np.dtype(bool) if op in _GIVE_BOOL else dtype)


def cast(x: Node, dtype: DTypeLike) -> Node:
    return x if x.dtype == dtype else _elementwise("cast", [x], np.dtype(dtype))


def _elementwise(op: str, nodes: list[Node], dtype: np.dtype) -> Node:
    """Apply `op` to the operands as they were before any broadcast, so a bias stays a vector and a number a scalar."""
    cores = tuple(map(_core, nodes))
    values = list(map(value_of, cores))
    fold: Any = np.asarray if op == "cast" else getattr(np, op, None)
    if fold is not None and all(value is not None for value in values):
        with np.errstate(all="ignore"):
            result = constant(np.asarray(fold(*values)).astype(dtype))
    else:
        result = Node(op, cores, _broadcast_shape(cores), dtype)
    return expand(result, _broadcast_shape(nodes))


def add(x: Node, y: Node) -> Node:
    """Add two arrays. A matrix product plus a bias becomes one "affine" operation, as in `torch.nn.Linear`."""
    for product, bias in ((x, _core(y)), (y, _core(x))):
        is_layer = product.op == "matmul" and product.ndim == 2 and bias.shape == product.shape[1:]
        if is_layer and product.shape == _broadcast_shape([x, y]) and product.dtype == np.float32:
            return Node("affine", (*product.inputs, bias), product.shape, product.dtype)
    return apply("add", x, y)


def matmul(x: Node, y: Node) -> Node:
    """Multiply `x` [..., M, K] by `y`, which is [K, N] or has the same leading axes."""
    return Node("matmul", (x, y), (*x.shape[:-1], y.shape[-1]), x.dtype)


def reduce(op: str, x: Node, axes: Sequence[int]) -> Node:
    """Take the "sum", "prod", "max" or "min" over `axes`, which may be empty."""
    shape = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    return Node(op, (x,), shape, x.dtype, {"axes": sorted(map(int, axes))}) if len(axes) else x


def expand(x: Node, shape: Shape) -> Node:
    """Broadcast as NumPy does."""
    x, shape = x.inputs[0] if x.op == "expand" else x, tuple(shape)
    if (1,) * (len(shape) - x.ndim) + x.shape == shape:
        return reshape(x, shape)
    return Node("expand", (x,), shape, x.dtype)


def reshape(x: Node, shape: Shape) -> Node:
    x, shape = x.inputs[0] if x.op == "reshape" else x, tuple(shape)
    if x.shape == shape:
        return x
    if x.op == "expand" and not _core(x).ndim:
        return expand(_core(x), shape)
    value = value_of(x)
    return Node("reshape", (x,), shape, x.dtype) if value is None else constant(value.reshape(shape))


def transpose(x: Node, order: Sequence[int]) -> Node:
    if x.op == "transpose":
        x, order = x.inputs[0], [x.settings["order"][axis] for axis in order]
    shape, moved = tuple(x.shape[axis] for axis in order), [axis for axis in order if x.shape[axis] != 1]
    if moved == sorted(moved):
        return reshape(x, shape)
    if (value := value_of(x)) is not None:
        return constant(value.transpose(order))
    return Node("transpose", (x,), shape, x.dtype, {"order": list(map(int, order))})


def narrow(x: Node, axis: int, start: Size, size: Size, step: int = 1) -> Node:
    """Take `size` entries along `axis`, beginning at `start` and `step` apart."""
    shape, stop = resized(x.shape, axis, size), start + (size - 1) * step + 1
    if size == x.shape[axis]:
        return x
    if size == 0:
        return full(shape, 0, x.dtype)
    if (value := value_of(x)) is not None and is_static(start, size):
        return constant(value.take(np.arange(start, stop, step), axis))
    return Node("slice", (x,), shape, x.dtype, {"axis": int(axis), "start": start, "stop": stop, "step": int(step)})


def concatenate(parts: Sequence[Node], axis: int) -> Node:
    parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    values = [value for part in parts if (value := value_of(part)) is not None]
    if len(parts) == 1:
        return parts[0]
    if len(values) == len(parts):
        return constant(np.concatenate(values, axis))
    shape = resized(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    return Node("concatenate", tuple(parts), shape, parts[0].dtype, {"axis": int(axis)})


def stack(parts: Sequence[Node], axis: int) -> Node:
    return concatenate([reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts], axis)


def select(x: Node, axis: int, index: int) -> Node:
    """Take one entry along `axis`, and drop that axis."""
    return reshape(narrow(x, axis, index, 1), resized(x.shape, axis))


def take(x: Node, indices: Node, axis: int) -> Node:
    """Take the entries at int64 `indices`, which must be in range. Their axes replace `axis`."""
    value, positions, count = value_of(x), value_of(indices), math.prod(indices.shape)
    if value is not None and positions is not None:
        return constant(value.take(positions, axis))
    taken = Node("take", (x, reshape(indices, (count,))), resized(x.shape, axis, count), x.dtype, {"axis": int(axis)})
    return reshape(taken, resized(x.shape, axis, *indices.shape))


def flip(x: Node, axis: int) -> Node:
    return take(x, apply("subtract", number(x.shape[axis] - 1), iota((x.shape[axis],), 0)), axis)


def flatten(x: Node) -> Node:
    return reshape(x, (math.prod(x.shape),))


def resized(shape: Shape, axis: int, *sizes: Size) -> Shape:
    """Replace one `axis` of `shape` with any number of `sizes`."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def _core(x: Node) -> Node:
    """Undo any broadcast: return the smallest existing node that broadcasts to `x`."""
    x = x.inputs[0] if x.op == "expand" else x
    leading = next((axis for axis, size in enumerate(x.shape) if size != 1), x.ndim)
    if x.op == "reshape" and x.inputs[0].shape == x.shape[leading:]:
        return x.inputs[0]
    return reshape(x, x.shape[leading:]) if x.op == "constant" else x


def _broadcast_shape(nodes: Sequence[Node]) -> Shape:
    rank = max(x.ndim for x in nodes)
    by_axis = zip(*((1,) * (rank - x.ndim) + x.shape for x in nodes), strict=True)
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in by_axis)
