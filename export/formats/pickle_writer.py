"""Writing pickles that name other libraries' classes, without importing those libraries.

For example, `dumps(Call("gymnasium.spaces.Discrete", (3,)))` unpickles as `Discrete(3)`.
"""

import pickle
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np


class Global(NamedTuple):
    """Unpickles as the class or function `name`. With a `state`, it is an instance of that class."""

    name: str
    state: Mapping[str, object] | None = None


class Call(NamedTuple):
    """Unpickles as the result of calling `name` with `arguments`, with any further attributes in `state`."""

    name: str
    arguments: tuple[object, ...]
    state: Mapping[str, object] | None = None


class Persistent(NamedTuple):
    """Unpickles as whatever the reader's `persistent_load` returns for `reference`."""

    reference: tuple[object, ...]


def shaped(array: np.ndarray) -> Call:
    """Describe an array so that it keeps its shape and dtype."""
    return Call("numpy.reshape", (Call("numpy.array", (array.ravel().tolist(), array.dtype.name)), array.shape))


def dumps(value: object) -> bytes:
    """Pickle containers, plain values, vectors and the classes above, in a form that any NumPy release can read."""

    def emit(item: object) -> bytes:
        if isinstance(item, Global):
            named = pickle.GLOBAL + "\n".join(item.name.rsplit(".", 1)).encode() + b"\n"
            made = b"" if item.state is None else pickle.EMPTY_TUPLE + pickle.NEWOBJ + emit(item.state) + pickle.BUILD
            return named + made
        if isinstance(item, Call):
            made = emit(Global(item.name)) + emit(item.arguments) + pickle.REDUCE
            return made if item.state is None else made + emit(item.state) + pickle.BUILD
        if isinstance(item, Persistent):
            return emit(item.reference) + pickle.BINPERSID
        if isinstance(item, tuple):
            return pickle.MARK + b"".join(map(emit, item)) + pickle.TUPLE
        if isinstance(item, np.ndarray):
            return emit(Global("numpy.array")) + emit(item.tolist()) + pickle.TUPLE1 + pickle.REDUCE
        if isinstance(item, dict):
            return pickle.EMPTY_DICT + b"".join(emit(key) + emit(part) + pickle.SETITEM for key, part in item.items())
        return pickle.dumps(item, 2)[2:-1]

    return pickle.PROTO + b"\x02" + emit(value) + pickle.STOP
