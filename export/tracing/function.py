"""A JAX function to export: tracing it, and recording what it gives for verification."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._base import PyTree, UsageError

from . import translation, trees
from .program import BATCH, DTYPES, Node, Program, Size

_DRAWN_BATCHES = (1, 7)


class Function:
    """Wrap any JAX function and its parameters, so that `save` and `to_torch` can export it.

    >>> Function(lambda params, x: jnp.tanh(x @ params["kernel"]), {"kernel": jnp.ones((3, 2))}, jnp.zeros((1, 3)))
    Function(<lambda>, float32[batch, 3])

    Args:
        apply: a pure function `apply(params, *inputs)` that returns an array or a pytree of arrays.
        params: a pytree. Each array or float in it becomes a parameter, named by its path. Other leaves, such as
            functions, flags, random keys and the floats of an Equinox module, become constants.
        examples: one example for each input, as an array [B, ...] or a pytree of such arrays. The export accepts any
            batch size B.
    """

    def __init__(self, apply: Callable[..., PyTree], params: PyTree, *examples: PyTree) -> None:
        if not callable(apply):
            hint = "pass its apply method" if hasattr(apply, "apply") else "pass apply(params, *inputs)"
            raise UsageError(f"apply is a {type(apply).__name__}, not a function; {hint}.")
        if hasattr(apply, "init_with_output"):
            raise UsageError(f"apply is the flax module {type(apply).__name__}; pass its apply method.")
        self._apply, self._params, self._examples = apply, params, examples
        leaves = jax.tree.leaves_with_path(examples)
        if not leaves:
            raise UsageError("Function needs an example [B, ...] of each input, after the parameters.")
        for path, leaf in leaves:
            name = f"examples{jax.tree_util.keystr(path)}"
            if not _is_array(leaf) or not leaf.ndim:
                found = f"{leaf.dtype}{list(leaf.shape)}" if hasattr(leaf, "dtype") else f"a {type(leaf).__name__}"
                raise UsageError(
                    f"{name} is {found}, but an input must be a NumPy or JAX array [B, ...] of numbers; let apply "
                    "close over anything else."
                )
            if leaf.dtype not in (*DTYPES, np.float16, np.float64):
                raise UsageError(f"{name} is {leaf.dtype}, which cannot be exported; use float32, int32 or uint8.")
            if not len(leaf) or len(leaf) != len(leaves[0][1]):
                raise UsageError(
                    f"{name} has shape {leaf.shape}, but the first axis of every input is the batch, which has "
                    f"{len(leaves[0][1]) or 'one or more'} rows; add that axis, or move it to the front."
                )

    def __repr__(self) -> str:
        shapes = (f"{x.dtype}[{', '.join([BATCH, *map(str, x.shape[1:])])}]" for x in jax.tree.leaves(self._examples))
        return f"Function({_name(self)}, {', '.join(shapes)})"


class Case(NamedTuple):
    """Some inputs and JAX's outputs for them, as flat lists.

    Inputs that are `drawn` at random may lie outside the function's domain.
    """

    inputs: list[np.ndarray]
    outputs: list[np.ndarray]
    drawn: bool


def trace(function: Function) -> Program:
    """Trace the function for a symbolic batch size, and translate it into a `Program`."""
    examples = jax.tree.leaves(function._examples)
    results: list[PyTree] = []
    flat, weights = _flat(function, results.append)

    def jaxpr_for(batch: Size) -> Any:
        shapes = [jax.ShapeDtypeStruct((batch, *x.shape[1:]), _in_jax(x.dtype)) for x in examples]
        # `lojax` has ordinary primitives in place of the composite ones of newer releases.
        return jax.jit(flat).trace(weights, shapes).lojax.jaxpr

    (batch,) = jax.export.symbolic_shape(BATCH)
    try:
        jaxpr = jaxpr_for(batch)
    except Exception as error:
        try:
            jaxpr_for(len(examples[0]))
        except Exception as own:  # It fails on the examples too, and that error is the easier one to read.
            raise own from None
        raise UsageError(
            f"{_name(function)} runs on the examples, but not on a batch of any size ({str(error).splitlines()[0]}); "
            "use x.shape[0] in place of len(x), and only in shapes and jax.numpy, never in a branch or in NumPy."
        ) from error

    stored = [np.array(x, stored_dtype(x.dtype)) for x in weights]
    parameters = [Node("parameter", (), x.shape, x.dtype, {"index": k}) for k, x in enumerate(stored)]
    inputs = [Node("input", (), (batch, *x.shape[1:]), np.dtype(x.dtype)) for x in examples]
    # PyTorch users pass int64 even where the example is int32, so every input but float32 is cast.
    taken = [x if x.dtype == np.float32 else Node("cast", (x,), x.shape, _in_jax(x.dtype)) for x in inputs]
    nodes, outputs, custom = translation.translate(jaxpr, [*parameters, *taken])
    for node in inputs:
        node.shape = (BATCH, *node.shape[1:])
    if not outputs:
        raise UsageError(f"{_name(function)} returns no array, so there is nothing to export.")
    paths = [path or ("params",) for path in compress(trees.paths(function._params), _are_parameters(function._params))]
    named = list(zip(paths, stored, strict=True))
    return Program(nodes, inputs, outputs, trees.numbered(function._examples), results[0], named, custom)


def cases(function: Function) -> list[Case]:
    """Run the function on the examples, and on random batches of other sizes, since zeros alone would prove little."""
    examples, random = list(map(np.array, jax.tree.leaves(function._examples))), np.random.default_rng(0)
    flat, weights = _flat(function, lambda _: None)
    run, found = jax.jit(flat), []
    for inputs in (examples, *([_drawn(x, rows, random) for x in examples] for rows in _DRAWN_BATCHES)):
        with jax.default_matmul_precision("highest"):
            found.append(Case(inputs, list(map(np.array, run(weights, inputs))), drawn=inputs is not examples))
    return found


def _flat(function: Function, note_tree: Callable[[PyTree], None]) -> tuple[Callable[..., Any], list[np.ndarray]]:
    """Return the function as `flat(weights, inputs)` on lists of arrays, and its list of weights.

    Each call of `flat` passes the structure of the result to `note_tree`.
    """
    (leaves, structure), chosen = jax.tree.flatten(function._params), _are_parameters(function._params)

    def flat(weights: Sequence[jax.Array], inputs: Sequence[jax.Array]) -> list[jax.Array]:
        remaining = iter(weights)
        params = jax.tree.unflatten(
            structure, [next(remaining) if x else leaf for leaf, x in zip(leaves, chosen, strict=True)]
        )
        result = function._apply(params, *jax.tree.unflatten(jax.tree.structure(function._examples), inputs))
        note_tree(trees.numbered(result))
        return list(map(jnp.asarray, jax.tree.leaves(result)))

    arrays = list(map(np.asarray, compress(leaves, chosen)))
    return flat, [np.asarray(array, _in_jax(array.dtype)) for array in arrays]


def _drawn(example: np.ndarray, rows: int, random: np.random.Generator) -> np.ndarray:
    """Draw `rows` inputs like `example`: its floats plus noise, integers from its range, or any bytes or bools."""
    shape = (rows, *example.shape[1:])
    if example.dtype.kind in "iu":
        low, high = (0, 255) if example.dtype == np.uint8 else (example.min(initial=0), example.max(initial=1))
        return random.integers(low, high, shape, example.dtype, endpoint=True)
    if example.dtype == bool:
        return random.random(shape) < 0.75
    return (example[random.integers(len(example), size=rows)] + random.standard_normal(shape)).astype(example.dtype)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic) and any(
        jnp.issubdtype(leaf.dtype, kind) for kind in (jnp.number, jnp.bool_)
    )


def _are_parameters(params: PyTree) -> list[bool]:
    """Say for each leaf whether it is a parameter. A float in an Equinox module, such as a dropout rate, is not."""

    def is_equinox(part: object) -> bool:
        return any(kind.__module__.startswith("equinox.") for kind in type(part).__mro__)

    parts = jax.tree.leaves(params, is_leaf=is_equinox)
    return [_is_array(leaf) or isinstance(part, float) for part in parts for leaf in jax.tree.leaves(part)]


def _in_jax(dtype: np.dtype) -> np.dtype:
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def stored_dtype(dtype: np.dtype) -> np.dtype:
    """Return a dtype that every file format supports and that can hold every value of `dtype`."""
    if jnp.issubdtype(dtype, jnp.complexfloating):
        raise UsageError(
            f"A parameter is {dtype}, which cannot be exported; store its real and imaginary parts separately."
        )
    return dtype if dtype in DTYPES else np.dtype(np.float32 if jnp.issubdtype(dtype, jnp.floating) else np.int64)


def _name(function: Function) -> str:
    return getattr(function._apply, "__name__", type(function._apply).__name__)
