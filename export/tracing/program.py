"""A traced function as plain data. The torch module and the ONNX graph are both made from it."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrl._base import PyTree

BATCH = "batch"
DTYPES = tuple(map(np.dtype, ("bool", "uint8", "int8", "int16", "int32", "int64", "float32")))
"""The dtypes that an operation may return."""

Size = Any
"""An int, or a polynomial in the batch size.

That is JAX's object during translation, and then text such as "2*batch".
"""

Shape = tuple[Size, ...]
Path = tuple[str, ...]
"""The keys that lead to a leaf."""


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """One operation and the array that it returns. `operations` has a function that makes each kind.

    Attributes:
        op: the operation's name, which is NumPy's if NumPy has it.
        settings: its arguments that are not arrays, such as an `axis`.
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
    """The operations in the order in which they run. Those whose results are unused are left out.

    Attributes:
        inputs: an "input" node for each leaf of the arguments, whether it is used or not.
        input_tree: the structure of the arguments, in tuples, lists, dicts and None. Its leaves are indices into
            `inputs`.
        output_tree: the same for the result and `outputs`.
        parameters: the path and the value of every parameter. A "parameter" node holds an index into this list.
        custom_gradients: the user's functions that have a custom derivative rule, which is not translated.
    """

    nodes: list[Node]
    inputs: list[Node]
    outputs: list[Node]
    input_tree: tuple[PyTree, ...]
    output_tree: PyTree
    parameters: list[tuple[Path, np.ndarray]]
    custom_gradients: list[str]


def in_order(outputs: Sequence[Node]) -> list[Node]:
    """List the nodes that `outputs` need, each after its inputs. It does not recurse, since unrolled loops are deep."""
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
