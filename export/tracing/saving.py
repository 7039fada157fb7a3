"""Writing a traced function to a file, after its bytes have been reloaded and verified against JAX."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from jaxrl._base import PyTree, UsageError, checks, files

from .. import description, layers, locking, verification
from ..description import Signature, TensorSpec
from ..formats import onnx_graph, pt2, torchscript
from . import function as functions
from . import onnx_nodes, torch_module, trees
from .function import Case, Function
from .program import Program

SUFFIXES = {".pt": "torchscript", ".pt2": "pt2", ".onnx": "onnx"}

_SENTINEL = 1e7
"""Larger outputs, such as the logits of forbidden actions, do not count towards the scale of the others."""

Runner = Callable[[list[np.ndarray]], list[np.ndarray]]
"""Runs a file on the leaves of the inputs, and gives the leaves of the output."""


def choose_format(path: Path, format: str | None) -> str:
    if format is None and path.suffix.lower() not in SUFFIXES:
        known = ", ".join(f"{suffix} ({name})" for suffix, name in SUFFIXES.items())
        raise UsageError(f"{path.name!r} has no suffix that a Function is saved with; use {known}, or give the format.")
    return SUFFIXES[path.suffix.lower()] if format is None else checks.choice("format", format, SUFFIXES.values())


@locking.one_at_a_time()
def to_torch(function: Function) -> torch.nn.Module:
    program = functions.trace(function)
    if program.custom_gradients:
        warnings.warn(
            f"PyTorch differentiates what {', '.join(program.custom_gradients)} computes, without its custom_jvp or "
            "custom_vjp rule, so gradients may differ from JAX's; jax.lax.stop_gradient is translated.",
            stacklevel=5,
        )
    return torch_module.build(program)


@locking.one_at_a_time()
def save(function: Function, path: Path, format: str, tolerance: float) -> float:
    """Write the file if it passes verification, and return its largest difference from JAX."""
    program = functions.trace(function)
    data = write(program, format)
    difference, output = largest_difference(program, functions.cases(function), reload(data, program, format))
    verification.check_difference(difference, output, tolerance, path)
    files.write_bytes(path, data)
    return difference


def write(program: Program, format: str) -> bytes:
    inputs, outputs = signature(program)
    text = description.write_function((inputs, outputs))
    if format == "onnx":
        graph = onnx_graph.Graph(onnx_nodes.OPSET, reserved=[spec.name for spec in inputs + outputs])
        return graph.serialize((inputs, outputs), onnx_nodes.add(graph, program, [spec.name for spec in inputs]), text)
    module = torch_module.build(program)
    if format == "torchscript":
        return torchscript.write(module, text)
    pt2.check_keys(key for path in trees.paths(program.input_tree) for key in path)
    # The file stores its example, so the user's own are left out. A batch of 0 or 1 would become a fixed size.
    zeros = [layers.tensor(np.zeros((5, *node.shape[1:]), node.dtype)) for node in program.inputs]
    return pt2.write(module, trees.filled(program.input_tree, zeros), text)


def signature(program: Program) -> Signature:
    """Return the inputs and outputs. Leaves are named by their path, as in `input_0.position` or `output.1`."""

    def names(name: str, tree: PyTree) -> Iterator[str]:
        if isinstance(tree, int):
            yield name
        for key, part in () if isinstance(tree, int | None) else trees.items(tree):
            yield from names(name + onnx_graph.path_part(str(key)), part)

    inputs = [name for k, tree in enumerate(program.input_tree) for name in names(f"input_{k}", tree)]
    sides = (
        zip(inputs, program.inputs, strict=True),
        zip(names("output", program.output_tree), program.outputs, strict=True),
    )
    first, second = ([TensorSpec(name, node.dtype.name, node.shape) for name, node in side] for side in sides)
    return first, second


def reload(data: bytes, program: Program, format: str) -> Runner:
    if format == "onnx":
        session, (inputs, outputs) = onnx_graph.reload(data), signature(program)

        def run_onnx(arrays: list[np.ndarray]) -> list[np.ndarray]:
            results = session({spec.name: array for spec, array in zip(inputs, arrays, strict=True)})
            return [results[spec.name] for spec in outputs]

        return run_onnx
    module = (pt2 if format == "pt2" else torchscript).reload(data)

    def run(arrays: list[np.ndarray]) -> list[np.ndarray]:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            result = module(*trees.filled(program.input_tree, list(map(layers.tensor, arrays))))
        return [leaf.detach().numpy() for leaf in trees.leaves_like(program.output_tree, result)]

    return run


def largest_difference(program: Program, cases: Sequence[Case], run: Runner) -> tuple[float, str]:
    """Return the largest difference from JAX, relative to its output's scale, and that output's name."""
    found, specs = [], signature(program)[1]
    for case in cases:
        for spec, actual, expected in zip(specs, run(case.inputs), case.outputs, strict=True):
            if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
                raise UsageError(
                    f"The export's {spec.name} is {actual.dtype}{list(actual.shape)}, and JAX's is "
                    f"{expected.dtype}{list(expected.shape)}; the function must not depend on the batch size."
                )
            found.append((_difference(actual, expected, case.drawn), spec.name))
    return max(found)


def _difference(actual: np.ndarray, expected: np.ndarray, drawn: bool) -> float:
    """Return the relative difference of floats, or the absolute one of integers.

    If drawn inputs give NaN, anything passes.
    """
    is_float, actual, expected = expected.dtype.kind == "f", actual.astype(np.float64), expected.astype(np.float64)
    size = np.abs(expected)
    scale = np.maximum(size, size.max(where=size < _SENTINEL, initial=1.0)) if is_float else 1.0
    same = (actual == expected) | (np.isnan(expected) & (drawn | np.isnan(actual)))
    with np.errstate(invalid="ignore"):
        gap = np.where(same, 0.0, np.abs(actual - expected) / scale)
    return float(np.nan_to_num(gap, nan=np.inf, posinf=np.inf).max(initial=0.0))
