"""Rules for padding, convolutions, pooling and cumulative operations."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import operations as ops
from .operations import Unsupported, apply
from .program import Node, Shape, Size, is_static


def pad(x: Node, value: Node, *, padding_config: Sequence[tuple[Size, Size, int]], **_: Any) -> Node:
    """Pad each axis by (before, after, between) entries. A negative number cuts entries off."""
    for axis, (low, high, between) in enumerate(padding_config):
        if not is_static(low, high):
            raise Unsupported("by an amount that depends on the batch size")
        size = x.shape[axis]
        if between and size != 0:
            gaps = ops.expand(value, ops.resized(x.shape, axis, size, int(between)))
            spaced = ops.concatenate([ops.reshape(x, ops.resized(x.shape, axis, size, 1)), gaps], axis + 1)
            x = ops.reshape(spaced, ops.resized(x.shape, axis, size * int(between + 1)))
            x = ops.narrow(x, axis, 0, x.shape[axis] - int(between))
        total = x.shape[axis] + int(low + high)
        before, after = (ops.expand(value, ops.resized(x.shape, axis, max(int(n), 0))) for n in (low, high))
        x = ops.narrow(ops.concatenate([before, x, after], axis), axis, max(-int(low), 0), total)
    return x


def convolution(
    x: Node,
    kernel: Node,
    *,
    dimension_numbers: Any,
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int],
    rhs_dilation: Sequence[int],
    feature_group_count: int,
    batch_group_count: int,
    **_: Any,
) -> Node:
    """Translate a convolution to channels first, with any uneven padding done beforehand, as PyTorch needs."""
    x, kernel = ops.transpose(x, dimension_numbers.lhs_spec), ops.transpose(kernel, dimension_numbers.rhs_spec)
    if batch_group_count != 1 or x.dtype != np.float32 or not 3 <= x.ndim <= 5:
        raise Unsupported("with batch groups, on integers, or over fewer than one or more than three axes")
    if not is_static(*x.shape[1:], *kernel.shape):
        raise Unsupported("over the batch axis")
    even = [max(min(map(int, pair)), 0) for pair in padding]
    rest = [(low - n, high - n, gap - 1) for (low, high), n, gap in zip(padding, even, lhs_dilation, strict=True)]
    x = pad(x, ops.constant(0, x.dtype), padding_config=[(0, 0, 0), (0, 0, 0), *rest])
    sides = zip(x.shape[2:], even, kernel.shape[2:], window_strides, rhs_dilation, strict=True)
    shape = (x.shape[0], kernel.shape[0], *(_count(size + 2 * n, *window) for size, n, *window in sides))
    strides, dilations = list(map(int, window_strides)), list(map(int, rhs_dilation))
    settings = {"strides": strides, "padding": even, "dilations": dilations, "groups": int(feature_group_count)}
    result = Node("convolution", (x, kernel), shape, x.dtype, settings)
    return ops.transpose(result, np.argsort(dimension_numbers.out_spec).tolist())


def pool(
    op: str,
    x: Node,
    *,
    window_dimensions: Shape,
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    base_dilation: Sequence[int],
    window_dilation: Sequence[int],
    **_: Any,
) -> Node:
    """Combine each window by `op`, one axis at a time, as shifted slices."""
    if not is_static(*window_dimensions):
        raise Unsupported("over a window that depends on the batch size")
    config = [(low, high, gap - 1) for (low, high), gap in zip(padding, base_dilation, strict=True)]
    x = pad(x, ops.constant(neutral(op, x.dtype)), padding_config=config)
    for axis, (width, stride, gap) in enumerate(zip(window_dimensions, window_strides, window_dilation, strict=True)):
        count = _count(x.shape[axis], width, stride, gap)
        shifted = [ops.narrow(x, axis, k * int(gap), count, int(stride)) for k in range(width)]
        x = functools.reduce(functools.partial(apply, op), shifted)
    return x


def running(op: str, x: Node, *, axis: int, reverse: bool, **_: Any) -> Node:
    """Accumulate along `axis` with `op`.

    Only the sum is built in; others take log₂ n steps (Hillis and Steele 1986).
    """
    size, x = x.shape[axis], ops.flip(x, axis) if reverse else x
    if op == "add":
        x = Node("cumsum", (x,), x.shape, x.dtype, {"axis": int(axis)})
    elif not is_static(size):
        raise Unsupported("over the batch axis")
    else:
        for shift in (2**k for k in range((int(size) - 1).bit_length())):
            later = apply(op, ops.narrow(x, axis, 0, size - shift), ops.narrow(x, axis, shift, size - shift))
            x = ops.concatenate([ops.narrow(x, axis, 0, shift), later], axis)
    return ops.flip(x, axis) if reverse else x


def neutral(op: str, dtype: np.dtype) -> np.ndarray:
    """Return the identity element of `op`, such as 0 for "add"."""
    if op in ("add", "multiply"):
        return np.array(op == "multiply", dtype)
    if dtype.kind in "iu":
        return np.array(np.iinfo(dtype).min if op == "maximum" else np.iinfo(dtype).max, dtype)
    return np.array(op == "minimum" if dtype.kind == "b" else -np.inf if op == "maximum" else np.inf, dtype)


def _count(size: Size, width: int, stride: int, dilation: int) -> Size:
    """Return how many windows fit along an axis."""
    return (size - int((width - 1) * dilation) - 1) // int(stride) + 1
