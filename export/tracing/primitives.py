"""The translation rule of each JAX primitive. `translation` handles those that contain other functions.

A rule takes the operands as nodes, and the primitive's parameters by keyword. It ignores parameters that do not change
the result, such as a sharding or a precision.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from jax import lax

from . import indexing, windows
from . import operations as ops
from .operations import Unsupported, apply
from .program import Node, Shape, Size, is_static

Rule = Callable[..., Node | Sequence[Node]]

_SAME_NAME = "abs ceil cos cosh erf erfc exp expm1 floor log log1p rsqrt sign sin sinh sqrt tan tanh"
_RENAMED = {
    **{name: f"arc{name[1:]}" for name in ("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh")},
    **{"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"},
    **{"sub": "subtract", "max": "maximum", "min": "minimum", "neg": "negative", "logistic": "sigmoid"},
    "is_finite": "isfinite",
}
_REDUCTIONS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
"""Each reduction, with the elementwise operation that it repeats."""


def _plain(op: str, *operands: Node, **_: Any) -> Node:
    return apply(op, *operands)


def _logical(op: str, *operands: Node, **_: Any) -> Node:
    if operands[0].dtype != bool:
        raise Unsupported("on the bits of integers")
    return apply(f"logical_{op}", *operands)


def _multiply(x: Node, y: Node, *, out_dtype: Any = None, **_: Any) -> Node:
    return apply("multiply", *(ops.cast(each, x.dtype if out_dtype is None else out_dtype) for each in (x, y)))


def _divide(op: str, x: Node, y: Node, **_: Any) -> Node:
    """Divide as JAX does.

    Integers round towards zero, x // 0 is −1 and x % 0 is x, where PyTorch would raise an error.
    """
    if x.dtype.kind == "f":
        return apply(op, x, y)
    by_zero = apply("equal", y, 0)
    result = apply("divide_towards_zero" if op == "divide" else op, x, apply("where", by_zero, 1, y))
    otherwise = ops.constant(np.array(-1).astype(x.dtype)) if op == "divide" else x
    return result if ops.scalar_of(y) else apply("where", by_zero, otherwise, result)


def _integer_power(x: Node, *, y: int, **_: Any) -> Node:
    if y < 0:
        return apply("divide", 1, _integer_power(x, y=-y))
    if y < 2:
        return x if y else ops.full(x.shape, 1, x.dtype)
    half = _integer_power(x, y=y // 2)
    return apply("multiply", apply("multiply", half, half), x) if y % 2 else apply("multiply", half, half)


def _round(x: Node, *, rounding_method: Any, **_: Any) -> Node:
    even = apply("rint", x)
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return even
    is_half = apply("equal", apply("abs", apply("subtract", x, even)), 0.5)
    return apply("where", is_half, apply("rint", apply("add", x, apply("multiply", apply("sign", x), 0.5))), even)


def _convert(x: Node, *, new_dtype: np.dtype, **_: Any) -> Node:
    """Cast as JAX does. NaN becomes the integer 0, and a float out of range becomes the nearest integer in range."""
    if x.dtype.kind != "f" or new_dtype.kind not in "iu":
        return ops.cast(x, new_dtype)
    limits, x = np.iinfo(new_dtype), ops.cast(x, np.float32)
    whole = ops.cast(apply("where", apply("isnan", x), 0, apply("maximum", x, limits.min)), new_dtype)
    return apply("where", apply("greater_equal", x, limits.max), limits.max, whole)


def select(which: Node, *cases: Node, **_: Any) -> Node:
    """Pick the case at `which`, a bool or an integer."""
    result = cases[0]
    for index, case in enumerate(cases[1:], 1):
        result = apply("where", which if which.dtype == bool else apply("greater_equal", which, index), case, result)
    return result


def _dot(x: Node, y: Node, *, dimension_numbers: Any, preferred_element_type: Any = None, **_: Any) -> Node:
    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
    dtype = np.promote_types(x.dtype, y.dtype) if preferred_element_type is None else preferred_element_type
    if dtype == np.bool_:
        raise Unsupported("on bools")
    x_free = [axis for axis in range(x.ndim) if axis not in (*x_summed, *x_batch)]
    y_free = [axis for axis in range(y.ndim) if axis not in (*y_summed, *y_batch)]
    x = ops.transpose(ops.cast(x, dtype), [*x_batch, *x_free, *x_summed])
    y = ops.transpose(ops.cast(y, dtype), [*y_batch, *y_summed, *y_free])
    batch, rows = x.shape[: len(x_batch)], x.shape[len(x_batch) : x.ndim - len(x_summed)]
    columns, inner = y.shape[y.ndim - len(y_free) :], math.prod(x.shape[x.ndim - len(x_summed) :])
    if inner == 0:
        return ops.full((*batch, *rows, *columns), 0, dtype)
    x = ops.reshape(x, (*batch, math.prod(rows), inner) if batch or not rows else (*rows, inner))
    y = ops.reshape(y, (*batch, inner, math.prod(columns)))
    if x.ndim == 2 and is_static(*x.shape) and not is_static(*y.shape):
        # W·x under `vmap`, as in Equinox. With the batch first, the transposes around it cancel.
        product = ops.transpose(ops.matmul(ops.transpose(y, [1, 0]), ops.transpose(x, [1, 0])), [1, 0])
    else:
        product = ops.matmul(x, y)
    return ops.reshape(product, (*batch, *rows, *columns))


def _reduce(op: str, x: Node, *, axes: Sequence[int], **_: Any) -> Node:
    result = ops.reduce(op, x, axes)
    return ops.full(result.shape, windows.neutral(_REDUCTIONS[op], x.dtype), x.dtype) if 0 in x.shape else result


def _reduce_bools(op: str, x: Node, **params: Any) -> Node:
    if x.dtype != bool:
        raise Unsupported("on the bits of integers")
    return _reduce(op, x, **params)


def _arg(op: str, x: Node, *, axes: Sequence[int], index_dtype: np.dtype, **_: Any) -> Node:
    x, axis = ops.cast(x, np.int32) if x.dtype == bool else x, int(axes[0])
    return ops.cast(Node(op, (x,), ops.resized(x.shape, axis), np.dtype(np.int64), {"axis": axis}), index_dtype)


def _broadcast(x: Node, *, shape: Shape, broadcast_dimensions: Sequence[int], **_: Any) -> Node:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    first = min(sizes, default=len(shape))
    x = ops.transpose(x, np.argsort(broadcast_dimensions).tolist())
    return ops.expand(ops.reshape(x, tuple(sizes.get(axis, 1) for axis in range(first, len(shape)))), shape)


def _reshape(x: Node, *, new_sizes: Shape, dimensions: Sequence[int] | None, **_: Any) -> Node:
    if math.prod(new_sizes) != math.prod(x.shape):
        raise Unsupported(f"from {x.shape} to {new_sizes}, which fits only one batch size")
    return ops.reshape(x if dimensions is None else ops.transpose(x, dimensions), new_sizes)


def _squeeze(x: Node, *, dimensions: Sequence[int], **_: Any) -> Node:
    return ops.reshape(x, tuple(size for axis, size in enumerate(x.shape) if axis not in dimensions))


def _slice(x: Node, *, start_indices: Shape, limit_indices: Shape, strides: Sequence[int] | None, **_: Any) -> Node:
    for axis, (start, stop, step) in enumerate(zip(start_indices, limit_indices, strides or [1] * x.ndim, strict=True)):
        x = ops.narrow(x, axis, start, (stop - start + step - 1) // step, step)
    return x


def _split(x: Node, *, sizes: Sequence[Size], axis: int, **_: Any) -> list[Node]:
    starts = itertools.accumulate(sizes[:-1], initial=0)
    return [ops.narrow(x, axis, start, size) for start, size in zip(starts, sizes, strict=True)]


def _tile(x: Node, *, reps: Shape, **_: Any) -> Node:
    pairs = list(zip(reps, x.shape, strict=True))
    spaced = ops.reshape(x, tuple(size for pair in pairs for size in (1, pair[1])))
    return ops.reshape(ops.expand(spaced, tuple(itertools.chain(*pairs))), tuple(map(math.prod, pairs)))


def _reverse(x: Node, *, dimensions: Sequence[int], **_: Any) -> Node:
    for axis in dimensions:
        x = ops.flip(x, axis)
    return x


RULES: dict[str, Rule] = {
    **{name: partial(_plain, name) for name in _SAME_NAME.split()},
    **{name: partial(_plain, op) for name, op in _RENAMED.items()},
    **{name: partial(_logical, name) for name in ("and", "or", "xor", "not")},
    **dict.fromkeys(("copy", "device_put", "name", "optimization_barrier", "sharding_constraint"), lambda *x, **_: x),
    **dict.fromkeys(("add", "add_any"), lambda x, y, **_: ops.add(x, y)),
    **dict.fromkeys(("fma", "fmuladd"), lambda x, y, z, **_: ops.add(apply("multiply", x, y), z)),
    "mul": _multiply,
    "div": partial(_divide, "divide"),
    "rem": partial(_divide, "fmod"),
    "pow": lambda x, y, **_: apply("power", x, ops.cast(y, x.dtype)),
    "integer_pow": _integer_power,
    "square": lambda x, **_: apply("multiply", x, x),
    "one_minus_square": lambda x, **_: apply("multiply", apply("add", 1, x), apply("subtract", 1, x)),
    "exp2": lambda x, **_: apply("power", 2, x),
    "log2": lambda x, **_: apply("divide", apply("log", x), math.log(2)),
    "clamp": lambda low, x, high, **_: apply("minimum", apply("maximum", x, low), high),
    "polynomial": lambda x, *terms, **_: reduce(lambda y, term: ops.add(apply("multiply", y, x), term), terms[::-1]),
    "round": _round,
    "stop_gradient": partial(_plain, "detach"),
    "convert_element_type": _convert,
    "select_n": select,
    "dot_general": _dot,
    **{f"reduce_{op}": partial(_reduce, op) for op in _REDUCTIONS},
    "reduce_and": partial(_reduce_bools, "min"),
    "reduce_or": partial(_reduce_bools, "max"),
    **{name: partial(_arg, name) for name in ("argmax", "argmin")},
    **{f"cum{name}": partial(windows.running, op) for name, op in _REDUCTIONS.items()},
    **{f"reduce_window_{name}": partial(windows.pool, _REDUCTIONS[name]) for name in ("sum", "max", "min")},
    "conv_general_dilated": windows.convolution,
    "pad": windows.pad,
    "iota": lambda *, shape, dimension, dtype, **_: ops.cast(ops.iota(shape, dimension), dtype),
    "empty": lambda *, shape, dtype, **_: ops.full(shape, 0, dtype),
    "dim_as_value": lambda *, dim, **_: ops.cast(ops.number(dim), np.int32),
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": _squeeze,
    "transpose": lambda x, *, permutation, **_: ops.transpose(x, permutation),
    "slice": _slice,
    "split": _split,
    "concatenate": lambda *parts, dimension, **_: ops.concatenate(parts, dimension),
    "stack": lambda *parts, axis, **_: ops.stack(parts, axis),
    "unstack": lambda x, *, axis, **_: [ops.select(x, axis, index) for index in range(x.shape[axis])],
    "tile": _tile,
    "rev": _reverse,
    "gather": indexing.gather,
    "dynamic_slice": indexing.dynamic_slice,
    "dynamic_update_slice": indexing.dynamic_update_slice,
    "scatter": partial(indexing.scatter, "set"),
    "scatter-add": partial(indexing.scatter, "add"),
    "scatter-sub": lambda x, at, y, **params: indexing.scatter("add", x, at, apply("negative", y), **params),
    "sort": indexing.sort,
    "top_k": indexing.top_k,
}
