"""A traced function as plain data: what the torch module and the ONNX graph are both made from."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrl._base import PyTree

BATCH = "batch"
DTYPES = tuple(map(np.dtype, ("bool", "uint8", "int8", "int16", "int32", "int64", "float32")))
"""Those that an operation may give."""

Size = Any
"""An int, or a polynomial in the batch size: JAX's own while translating, and text such as "2*batch" in a `Program`."""

Shape = tuple[Size, ...]
Path = tuple[str, ...]
"""The keys that lead to a leaf."""


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """One operation, and the array that it gives. `operations` has a function for each kind.

    Attributes:
        op: its name, which is NumPy's wherever NumPy has the operation.
        settings: its arguments that are no arrays, such as an `axis`.
    """

    op: str
    inputs: tuple["Node", ...]
    shape: Shape
    dtype: Any
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def ndim(self) -> int:
        return len(self.shape)


class Program(NamedTuple):
    """Operations in the order that they run, without any whose result goes unused.

    Attributes:
        inputs: an "input" node for each leaf of the arguments, whether it is used or not.
        input_tree: the arguments as tuples, lists, dicts and None, with positions in `inputs` for leaves.
        output_tree: likewise for the result.
        parameters: the path and the value of every parameter. A "parameter" node has its position here.
        custom_gradients: the user's functions with a derivative rule of their own, which is not translated.
    """

    nodes: list[Node]
    inputs: list[Node]
    outputs: list[Node]
    input_tree: tuple[PyTree, ...]
    output_tree: PyTree
    parameters: list[tuple[Path, np.ndarray]]
    custom_gradients: list[str]


def in_order(outputs: Sequence[Node]) -> list[Node]:
    """The nodes that `outputs` need, each after its inputs. An unrolled loop is too deep for recursion."""
    ordered: dict[Node, None] = {}
    pending = list(reversed(outputs))
    while pending:
        if missing := [node for node in pending[-1].inputs if node not in ordered]:
            pending += reversed(missing)
        else:
            ordered[pending.pop()] = None
    return list(ordered)


def is_static(*sizes: Size) -> bool:
    """Whether none of `sizes` depends on the batch."""
    return all(isinstance(size, int | np.integer) for size in sizes)
