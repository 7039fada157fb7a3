"""Translating a jaxpr.

Calls are inlined, loops are unrolled, and every other equation goes to its rule in `primitives`.
"""

import re
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend import core, source_info_util

from jaxrl._base import UsageError

from . import operations as ops
from .operations import Unsupported
from .primitives import RULES, select
from .program import BATCH, DTYPES, Node, Size, in_order, is_static

MAX_EQUATIONS = 50_000
"""The most equations after unrolling. PyTorch would take many minutes to compile more."""

_CALLS = ("jit", "closed_call", "call", "eval_jaxpr", "remat2", "custom_jvp_call", "custom_vjp_call")
_JAX, _HERE = (str(Path(file).parent) for file in (jax.__file__, __file__))
_INSTALLED = (_JAX, *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")))

Equation = Any
Jaxpr = Any


def translate(jaxpr: Jaxpr, arguments: Sequence[Node]) -> tuple[list[Node], list[Node], list[str]]:
    """Return the nodes in order, the output nodes, and the names of the user's functions with custom derivatives."""
    reader = _Reader()
    outputs = reader.call(jaxpr, arguments, None)
    nodes = in_order(outputs)
    for node in nodes:
        if node.op == "refused":
            raise UsageError(node.settings["message"])
        if node.op == "opaque":
            raise UsageError(f"Cannot export a value of type {node.dtype}; compute in float32, int32 or bool.")
    for node in {*nodes, *arguments}:
        node.shape = tuple(map(_plain_size, node.shape))
        node.settings |= {
            key: _plain_size(node.settings[key]) for key in {"size", "start", "stop"} & set(node.settings)
        }
    return nodes, outputs, list(reader.custom_gradients)


def known(value: Any) -> Node:
    """Make a constant node.

    A value that no file can hold, such as a random key, is "opaque": only JAX computes with it.
    """
    if jax.typeof(value).dtype in DTYPES:
        return ops.constant(value, jax.typeof(value).dtype)
    return Node("opaque", (), np.shape(value), jax.typeof(value).dtype, {"value": value})


class _Reader:
    """Translates equations.

    One that it cannot translate becomes a "refused" node, an error only if an output needs it.
    """

    def __init__(self) -> None:
        self.count = 0
        self.custom_gradients: dict[str, None] = {}

    def call(self, jaxpr: Jaxpr, arguments: Sequence[Node], caller: Equation | None) -> list[Node]:
        """Translate `jaxpr`. If it is one of JAX's own functions, errors point at the equation `caller` instead."""
        constants, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(known, constants), *arguments], strict=True))

        def read(atom: Any) -> Node:
            return _literal(atom) if isinstance(atom, core.Literal) else values[atom]

        for equation in jaxpr.eqns:
            results = self.equation(equation, list(map(read, equation.invars)), caller)
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def equation(self, equation: Equation, operands: list[Node], caller: Equation | None) -> list[Node]:
        name, self.count = equation.primitive.name, self.count + 1
        try:
            if name in _CALLS:
                return self.inlined(equation, operands, caller)
            if name == "scan":
                return self.unrolled(equation, operands, caller)
            if name == "cond":
                branches = [self.call(branch, operands[1:], caller) for branch in equation.params["branches"]]
                if (index := ops.scalar_of(operands[0])) is not None:
                    return branches[index]
                return [select(operands[0], *cases) for cases in zip(*branches, strict=True)]
            results = _by_rule(equation, operands)
        except Unsupported as error:
            refusal = {"message": _refusal(name, str(error), caller or equation)}
            causes = tuple(x for x in operands if x.op != "opaque")  # An earlier refusal is the one to report.
            types = [(getattr(var.aval, "shape", ()), getattr(var.aval, "dtype", None)) for var in equation.outvars]
            results = [Node("refused", causes, shape, dtype, refusal) for shape, dtype in types]
        return _folded(equation, operands, results)

    def inlined(self, equation: Equation, operands: list[Node], caller: Equation | None) -> list[Node]:
        name, inner = equation.primitive.name, equation.params.get("call_jaxpr") or equation.params["jaxpr"]
        function, _, file = (getattr(inner, "jaxpr", inner).debug_info.func_src_info or "").partition(" at ")
        if name.startswith("custom_") and not file.startswith(_JAX):
            self.custom_gradients[function] = None
        # JAX traces its own functions once, so their equations remember whoever called them first.
        results = self.call(inner, operands, caller or (equation if name == "jit" and file.startswith(_JAX) else None))
        if function == "relu" and file.startswith(_JAX) and results[0].dtype == operands[0].dtype == np.float32:
            return [ops.apply("relu", operands[0])]  # Unlike a maximum, it has no gradient at 0.
        return results

    def unrolled(self, equation: Equation, operands: list[Node], caller: Equation | None) -> list[Node]:
        body, length = equation.params["jaxpr"], equation.params["length"]
        if not is_static(length):
            raise Unsupported("over the batch axis")
        # Releases of JAX count these in different ways. Whatever is not scanned over has the same rank in the body.
        unscanned = sum(x.ndim == aval.ndim for x, aval in zip(operands, body.in_avals, strict=True))
        carried = sum(var.aval.ndim == aval.ndim for var, aval in zip(equation.outvars, body.out_avals, strict=True))
        fixed, carry = operands[: unscanned - carried], operands[unscanned - carried : unscanned]
        steps = {}
        for step in range(length)[:: -1 if equation.params["reverse"] else 1]:
            if self.count > MAX_EQUATIONS:
                raise Unsupported(f"of {length:,} steps, which unroll to more than {MAX_EQUATIONS:,} operations")
            results = self.call(body, [*fixed, *carry, *(ops.select(x, 0, step) for x in operands[unscanned:])], caller)
            carry, steps[step] = results[:carried], results[carried:]
        if not length:
            return carry + [ops.full(var.aval.shape, 0, var.aval.dtype) for var in equation.outvars[carried:]]
        return carry + [ops.stack(each, 0) for each in zip(*(steps[step] for step in range(length)), strict=True)]


def _literal(atom: Any) -> Node:
    return known(np.asarray(atom.val, atom.aval.dtype))


def _by_rule(equation: Equation, operands: list[Node]) -> list[Node]:
    rule, avals = RULES.get(equation.primitive.name), [var.aval for var in equation.outvars]
    if rule is None:
        raise Unsupported("")
    for each in [*(x for x in operands if x.op in ("opaque", "refused")), *avals]:
        if each.dtype not in DTYPES:
            raise Unsupported(f"in {each.dtype}")
    for size in [equation.params.get("dim", 0), *(size for aval in avals for size in aval.shape)]:
        if not _is_polynomial(size):
            raise Unsupported(f"with the size {size}")
    if all(0 in aval.shape for aval in avals):
        return [ops.full(aval.shape, 0, aval.dtype) for aval in avals]
    found = rule(*operands, **equation.params)
    results = [found] if isinstance(found, Node) else list(found)
    if [(x.shape, x.dtype) for x in results] != [(aval.shape, aval.dtype) for aval in avals]:
        raise Unsupported(f"as jax {jax.__version__} has it")
    return results


def _folded(equation: Equation, operands: list[Node], results: list[Node]) -> list[Node]:
    """Let JAX evaluate an equation whose operands are all constants, so that any primitive may be used on constants."""
    values = [x.settings["value"] if x.op == "opaque" else ops.value_of(x) for x in operands]
    is_free = not is_static(equation.params.get("dim", 0), *(size for x in results for size in x.shape))
    if (
        is_free
        or equation.effects
        or any(x is None for x in values)
        or all(ops.value_of(x) is not None for x in results)
    ):
        return results
    found = equation.primitive.bind(*values, **equation.params)
    return list(map(known, found if equation.primitive.multiple_results else [found]))


def _plain_size(size: Size) -> int | str:
    """Convert a size to an int or to text. Powers are written as products, since TorchScript would make them floats."""
    if not _is_polynomial(size):
        raise UsageError(f"Cannot export the size {size}; only add and multiply the batch size in shapes and slices.")
    text = re.sub(rf"{BATCH}\^(\d+)", lambda power: "*".join([BATCH] * int(power[1])), str(size))
    return int(size) if is_static(size) else text


def _is_polynomial(size: Size) -> bool:
    return bool(re.fullmatch(rf"({BATCH}|[\d +*^-])+", str(size)))


def _refusal(name: str, use: str, equation: Equation) -> str:
    if name.startswith(("random_", "threefry", "rng_")):
        advice = "PyTorch cannot draw JAX's random numbers, so take the noise as an input, or turn dropout off"
    elif name == "while":
        advice = "give the loop a fixed number of steps, as lax.scan has"
    elif use.startswith("in "):
        advice = "compute in float32 or int32"
    else:
        advice = "write that step with other operations, or do it outside the function"
    return f"Cannot export the primitive {f'{name!r} {use}'.strip()}, from {_line(equation)}; {advice}."


def _line(equation: Equation) -> str:
    """Return the innermost source line that is the user's own, or else the innermost that is not JAX's."""
    traceback = equation.source_info.traceback
    for frame in traceback.frames if traceback else ():
        if frame.file_name.startswith(_HERE):
            break
        if not frame.file_name.startswith(_INSTALLED):
            return f"{frame.file_name}:{frame.line_num} ({frame.function_name})"
    return source_info_util.summarize(equation.source_info)
