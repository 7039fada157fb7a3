"""Rules for gathers, scatters and sorts.

JAX clamps, fills or drops an index out of range, and PyTorch and ONNX raise.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax import lax

from . import operations as ops
from .operations import Unsupported, apply
from .program import Node, Shape


def gather(
    x: Node, indices: Node, *, dimension_numbers: Any, slice_sizes: Shape, mode: Any, fill_value: Any, **_: Any
) -> Node:
    dims, batch = dimension_numbers, indices.shape[:-1]
    starts = {
        axis: ops.cast(ops.select(indices, len(batch), k), np.int64) for k, axis in enumerate(dims.start_index_map)
    }
    paired = zip(dims.operand_batching_dims, dims.start_indices_batching_dims, strict=True)
    result = _windows(x, starts | {axis: ops.iota(batch, other) for axis, other in paired}, slice_sizes, batch)
    if mode == lax.GatherScatterMode.FILL_OR_DROP and starts:
        fits = (apply("equal", start, _clamped(start, x, axis, slice_sizes)) for axis, start in starts.items())
        inside = functools.reduce(functools.partial(apply, "logical_and"), fits)
        if not ops.scalar_of(inside):
            result = apply("where", ops.reshape(inside, batch + (1,) * x.ndim), result, fill_value)
    dropped = (*dims.collapsed_slice_dims, *dims.operand_batching_dims)
    result = ops.reshape(result, batch + tuple(size for axis, size in enumerate(slice_sizes) if axis not in dropped))
    places = [axis for axis in range(result.ndim) if axis not in dims.offset_dims] + list(dims.offset_dims)
    return ops.transpose(result, np.argsort(places).tolist())


def dynamic_slice(x: Node, *starts: Node, slice_sizes: Shape, **_: Any) -> Node:
    # Sizes that depend on the batch may follow the starts.
    return _windows(x, {axis: ops.cast(starts[axis], np.int64) for axis in range(x.ndim)}, slice_sizes, ())


def dynamic_update_slice(x: Node, update: Node, *starts: Node, **_: Any) -> Node:
    return _written(x, dynamic_slice(_positions(x), *starts, slice_sizes=update.shape), update, "set")


def scatter(
    how: str, x: Node, indices: Node, updates: Node, *, dimension_numbers: Any, mode: Any, **params: Any
) -> Node:
    """Translate a scatter, where `how` is "set" or "add".

    Gathering each entry's position shows where its update goes.
    """
    if how == "set" and params["update_jaxpr"] is not None:
        raise Unsupported("with a function to apply")
    dims = dimension_numbers
    dropped = (*dims.inserted_window_dims, *dims.operand_batching_dims)
    widths = (updates.shape[axis] for axis in dims.update_window_dims)
    sizes = tuple(1 if axis in dropped else next(widths) for axis in range(x.ndim))
    mode = mode if mode == lax.GatherScatterMode.CLIP else lax.GatherScatterMode.FILL_OR_DROP
    matching = lax.GatherDimensionNumbers(*dims)
    places = gather(_positions(x), indices, dimension_numbers=matching, slice_sizes=sizes, mode=mode, fill_value=-1)
    return _written(x, places, updates, how)


def sort(*arrays: Node, dimension: int, num_keys: int, **_: Any) -> list[Node]:
    if num_keys != 1:
        raise Unsupported("with several keys")
    order = _order(arrays[0], dimension, descending=False)
    return [_along(x, order, dimension) for x in arrays]


def top_k(x: Node, *, k: int, axis: int, **_: Any) -> list[Node]:
    order = ops.narrow(_order(x, axis, descending=True), axis, 0, k)
    return [_along(x, order, axis), ops.cast(order, np.int32)]


def _order(x: Node, axis: int, descending: bool) -> Node:
    """Return a stable argsort."""
    return Node("argsort", (x,), x.shape, np.dtype(np.int64), {"axis": int(axis), "descending": descending})


def _along(x: Node, indices: Node, axis: int) -> Node:
    return Node("take_along_axis", (x, indices), indices.shape, x.dtype, {"axis": int(axis)})


def _positions(x: Node) -> Node:
    """Return each entry's index in the flattened array."""
    return ops.reshape(ops.iota((math.prod(x.shape),), 0), x.shape)


def _written(x: Node, places: Node, updates: Node, how: str) -> Node:
    """Write `updates` at the flat indices `places`.

    An update at −1 goes to a spare first entry, which is then dropped.
    """
    flat = ops.concatenate([ops.full((1,), 0, x.dtype), ops.flatten(x)], 0)
    inputs = (flat, ops.flatten(apply("add", places, 1)), ops.flatten(updates))
    written = Node("scatter", inputs, flat.shape, x.dtype, {"how": how})
    return ops.reshape(ops.narrow(written, 0, 1, math.prod(x.shape)), x.shape)


def _clamped(start: Node, x: Node, axis: int, sizes: Shape) -> Node:
    return apply("minimum", apply("maximum", start, 0), ops.number(x.shape[axis] - sizes[axis]))


def _windows(x: Node, starts: Mapping[int, Node], sizes: Shape, batch: Shape) -> Node:
    """Read windows [*batch, *sizes] of `x`. `starts` [*batch] are clamped to fit, and are 0 on any axis without one."""
    moving: dict[int, Node] = {}
    for axis, size in enumerate(sizes):
        start = ops.number(0) if axis not in starts or size == x.shape[axis] else starts[axis]
        start = start if ops.scalar_of(start) == 0 else _clamped(start, x, axis, sizes)
        if (first := ops.scalar_of(start)) is None:
            moving[axis] = start
        else:
            x = ops.narrow(x, axis, int(first), size)
    if not moving:
        return ops.expand(x, (*batch, *sizes))

    # The axes that move become one, where the first of them was, so a single `take` reads every window.
    axes, spans = list(moving), tuple(sizes[axis] for axis in moving)
    index = None
    for k, (axis, start) in enumerate(moving.items()):
        along = ops.reshape(start, batch + (1,) * len(axes))
        along = along if spans[k] == 1 else apply("add", along, ops.iota(spans, k))
        index = along if index is None else apply("add", apply("multiply", index, ops.number(x.shape[axis])), along)
    assert index is not None
    before, after = list(range(axes[0])), [axis for axis in range(axes[0], x.ndim) if axis not in moving]
    merged = (*_sizes(x, before), math.prod(_sizes(x, axes)), *_sizes(x, after))
    taken = ops.take(ops.reshape(ops.transpose(x, before + axes + after), merged), index, len(before))
    return ops.transpose(taken, np.argsort([*before, *range(-len(batch), 0), *axes, *after]).tolist())


def _sizes(x: Node, axes: Sequence[int]) -> Shape:
    return tuple(x.shape[axis] for axis in axes)
