"""The archive of `torch.save`, read and written in NumPy alone, since importing torch takes seconds."""

import io
import math
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl._base import UsageError

from .. import description, weights
from ..weights import StateDict
from . import archive, pickle_writer, pickles
from .pickle_writer import Call, Global

_STORAGES = {"float32": "torch.FloatStorage", "int64": "torch.LongStorage", "uint8": "torch.ByteStorage"}


def write(contents: Mapping[str, object], text: str) -> bytes:
    """The file that `checkpoint.write` makes, for nested dicts of plain values and float32, int64 or uint8 arrays."""
    storages: list[np.ndarray] = []

    def with_tensors(tree: object) -> object:
        if isinstance(tree, Mapping):
            return {key: with_tensors(value) for key, value in tree.items()}
        if not isinstance(tree, np.ndarray):
            return tree
        reference = "storage", Global(_STORAGES[tree.dtype.name]), str(len(storages)), "cpu", tree.size
        storages.append(tree)
        strides = tuple(math.prod(tree.shape[axis + 1 :]) for axis in range(tree.ndim))
        no_hooks = Call("collections.OrderedDict", ())
        arguments = pickle_writer.Persistent(reference), 0, tree.shape, strides, False, no_hooks
        return Call("torch._utils._rebuild_tensor_v2", arguments)

    metadata = {"_metadata": {description.FILE: {"text": text}}}
    pickled = pickle_writer.dumps(Call("collections.OrderedDict", (with_tensors(contents),), metadata))
    entries = {"data.pkl": pickled, "byteorder": b"little", "version": b"3\n"}
    entries |= {f"data/{key}": array.tobytes() for key, array in enumerate(storages)}
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as file:
        for name, content in entries.items():
            file.writestr(zipfile.ZipInfo(f"archive/{name}"), content)
    return data.getvalue()


def read(data: bytes) -> dict[str, Any]:
    """The dict in the file, with a `pickles.Array` for each tensor. No code from the file is run."""
    if not archive.is_zip(data):
        raise UsageError("it is not a checkpoint of PyTorch 1.6 or later")
    if not isinstance(contents := pickles.load_torch(archive.open_zip(data)), dict):
        raise UsageError(f"it holds a {type(contents).__name__}, and a checkpoint is a dict")
    return contents


def state_dict(tree: object, name: str) -> StateDict:
    """A part of what `read` gave, which is called `name` in the file, once it is known to map keys to tensors."""
    if isinstance(tree, dict):
        tree = {key: value.values if isinstance(value, pickles.Array) else value for key, value in tree.items()}
    return weights.checked(tree, name)
