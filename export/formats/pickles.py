"""Reading pickles that name other libraries' classes, without importing or running any of them.

A pickle can call only what `_ALLOWED` lists, which is defined here or builds a plain container. Any other class becomes
a `Stub`, which holds the name of the class and the stored attributes.
"""

import collections
import io
import math
import pickle
import pickletools
import zipfile
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from jaxrl._base import UsageError

from . import archive

MAX_PICKLE_BYTES = 2**24
_STORAGES = {
    "Float": "f4", "Double": "f8", "Half": "f2", "Long": "i8", "Int": "i4", "Short": "i2", "Char": "i1", "Byte": "u1",
    "Bool": "?",
}  # fmt: skip


class Stub:
    """Stands in for an object of the class `name`. A pickled class or function becomes a subclass of `Stub`."""

    name: ClassVar[str]
    state: Any = None

    def __new__(cls, *_: object, **__: object) -> "Stub":
        return super().__new__(cls)

    def __init__(self, *_: object, **__: object) -> None:
        # Unpickling an object skips `__init__`, so it runs only if the pickle calls the class.
        raise UsageError(f"it asks to run {self.name}, and loading never runs code")

    def __setstate__(self, state: object) -> None:
        self.state = state


class Record(Stub):
    """A `Stub` that can also stand in for the result of a call. The call is not made, but its `arguments` are kept."""

    arguments: tuple[Any, ...] = ()

    def __init__(self, *arguments: object) -> None:
        self.arguments = arguments

    def __call__(self, *arguments: object) -> "Record":
        return type(self)(*arguments)

    def __setitem__(self, key: object, value: object) -> None:
        """Ignore the items of an unknown mapping."""

    def extend(self, items: object) -> None:
        """Ignore the items of an unknown sequence."""


class Array:
    """A tensor or a NumPy array. It is hashable, since an optimiser's state uses parameters as keys."""

    def __init__(self, values: np.ndarray | None = None) -> None:
        self.values: Any = values

    def __setstate__(self, state: tuple[int, tuple[int, ...], "_Dtype", bool, bytes]) -> None:
        _, shape, dtype, by_column, data = state
        if not isinstance(dtype, Record):
            self.values = np.frombuffer(data, dtype.numeric).reshape(shape, order="F" if by_column else "C")


class _Dtype:
    def __init__(self, code: str, *_: object) -> None:
        if not _is_numeric(code):
            raise UsageError(f"it has an array of {code!r}, which are not numbers")
        self.numeric = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.numeric = self.numeric.newbyteorder(state[1])


def _is_numeric(code: str) -> bool:
    return code[0] in "fiub" and code[1:].isdecimal()


def _tensor(storage: np.ndarray, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: object) -> Array:
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if not math.prod(shape):
        return Array(storage[:0].reshape(shape))
    if min(offset, *shape, *strides, 0) < 0 or max(last, math.prod(shape) - 1) >= len(storage):
        raise UsageError(f"it declares a tensor of shape {shape}, but stores {len(storage)} numbers for it")
    steps = [stride * storage.itemsize for stride in strides]
    return Array(np.ndarray(shape, storage.dtype, storage, offset * storage.itemsize, steps))


def _named(name: str, kind: type[Stub] = Stub) -> type[Stub]:
    return type("Stub", (kind,), {"name": name})


def _first(value: object, *_: object) -> object:
    return value


def _jax_array(_: object, __: object, state: Any, ___: object) -> Array:
    array = Array()
    array.__setstate__(state)
    return array


_ALLOWED: dict[str, Callable[..., object]] = {
    "builtins.set": lambda items=(): list(items),
    "builtins.getattr": lambda owner, name: _named(f"{owner.name}.{name}"),
    "collections.OrderedDict": collections.OrderedDict,
    "collections.defaultdict": lambda *_: {},
    "_codecs.encode": lambda text, _: text.encode("latin1"),
    "numpy.array": lambda values, *_: Array(np.array([float(value) for value in values])),
    "numpy.reshape": lambda array, shape: Array(array.values.reshape(shape)),
    "numpy.dtype": _Dtype,
    "numpy.core.multiarray._reconstruct": lambda *_: Array(),
    "numpy.core.numeric._frombuffer": lambda data, dtype, shape, order: Array(
        np.frombuffer(data, dtype.numeric).reshape(shape, order=order)
    ),
    "numpy.core.multiarray.scalar": lambda dtype, data: np.frombuffer(data, dtype.numeric).item(),
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_parameter": _first,
    "torch.device": _first,
    "torch.jit._pickle.restore_type_tag": _first,
    **{f"torch.jit._pickle.build_{kind}list": _first for kind in ("int", "double", "bool", "tensor")},
    "jax._src.array._reconstruct_array": _jax_array,
    "jax._src.device_array.reconstruct_device_array": _jax_array,
    "flax.core.frozen_dict.FrozenDict": _first,
}


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, storages: zipfile.ZipFile | None) -> None:
        # Walking the opcodes checks every declared length before the unpickler allocates it.
        if any(code.name.endswith("PUT") and slot > len(data) for code, slot, _ in pickletools.genops(data)):  # type: ignore[operator]
            raise UsageError("one of its pickles is damaged")
        super().__init__(io.BytesIO(data))
        self._storages: Any = storages
        self._read: dict[str, bytes] = {}

    def find_class(self, module: str, name: str) -> Callable[..., object]:
        if (full := _full_name(module, name)) not in _ALLOWED:
            return _named(full)
        return lambda *arguments: _ALLOWED[full](*arguments)  # A wrapper, since a pickle can set attributes.

    def persistent_load(self, reference: tuple[str, type[Stub], str, str, int]) -> np.ndarray:
        _, kind, key, *_ = reference
        if key not in self._read:
            self._read[key] = self._storages.read(archive.find(self._storages, f"data/{key}"))
        return np.frombuffer(self._read[key], _STORAGES[kind.name.removeprefix("torch.").removesuffix("Storage")])


class _Recorder(_Unpickler):
    """Keeps reading after something unknown, such as a random generator, a lambda or an array of strings."""

    def find_class(self, module: str, name: str) -> Callable[..., object]:
        full = _full_name(module, name)
        if module.startswith("cloudpickle") and name == "_make_skeleton_class":  # A class of the user's own script.
            return lambda _, own_name, *__: _named(f"__main__.{own_name[:80]}", Record)
        record = _named(full, Record)

        def call(*arguments: Any) -> object:
            is_unknown = any(isinstance(argument, Record) for argument in arguments)
            is_unknown |= full == "numpy.dtype" and not _is_numeric(arguments[0])
            return (record if is_unknown else _ALLOWED[full])(*arguments)

        return call if full in _ALLOWED else record


def _full_name(module: str, name: str) -> str:
    return f"{module.replace('__builtin__', 'builtins').replace('numpy._core', 'numpy.core')}.{name}"


def loads(data: bytes) -> Any:
    """Read a pickle. Whatever is not a plain value, a container or an array becomes a `Record`."""
    _check_size(len(data))
    return _Recorder(data, None).load()


def load(file: zipfile.ZipFile, entry: str) -> Any:
    """Read a pickle in a zip. Unlike `loads`, this refuses a call of anything unknown."""
    return _Unpickler(_read(file, entry), None).load()


def load_torch(file: zipfile.ZipFile) -> Any:
    """Read the object in an archive of `torch.save` or `torch.jit.save`."""
    return _Unpickler(main_pickle(file), file).load()


def main_pickle(file: zipfile.ZipFile) -> bytes:
    """Return `data.pkl`, which holds everything in a PyTorch archive except the tensors' numbers."""
    if (entry := archive.find(file, "data.pkl")) is None:
        raise UsageError("one of its parts is not a PyTorch file")
    return _read(file, entry)


def _read(file: zipfile.ZipFile, entry: str) -> bytes:
    _check_size(file.getinfo(entry).file_size)
    return file.read(entry)


def _check_size(size: int) -> None:
    if size > MAX_PICKLE_BYTES:
        raise UsageError(f"it has a pickle of {size:,} bytes, and the limit is {MAX_PICKLE_BYTES:,}")
