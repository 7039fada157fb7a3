"""Files of `torch.save` that hold only tensors and plain values, and so load with `weights_only`."""

import collections
import io
import pickle
import re
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from jaxrl._base import PyTree, UsageError

from .. import description, layers
from . import archive

Contents = Mapping[str, object]
"""The entries of a checkpoint, with NumPy arrays in place of tensors."""

_MAX_VALUES = 200_000
_MAKES_BYTES = re.compile(rb"\nbytearray\n|_codecs\nencode\n")
"""`weights_only` allows these calls, but a few bytes of pickle can make them allocate gigabytes."""


class Section(dict[Any, Any]):
    """A dict in a checkpoint. If it is a state_dict, `modules` lists its submodules, even those without tensors."""

    modules: tuple[str, ...] = ()


def write(tree: Contents, text: str) -> bytes:
    """Serialise `tree`, with tensors for its arrays. The description `text` goes in `_metadata`, so it adds no key."""
    contents: Any = collections.OrderedDict(with_tensors(tree))
    contents._metadata = {description.FILE: {"text": text}}
    return dumps(contents)


def dumps(value: object) -> bytes:
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def with_tensors(tree: PyTree) -> PyTree:
    if isinstance(tree, Mapping):
        return {key: with_tensors(value) for key, value in tree.items()}
    if isinstance(tree, list):
        return list(map(with_tensors, tree))
    return layers.tensor(tree) if isinstance(tree, np.ndarray) else tree


def read(data: bytes, pickled: bytes) -> tuple[Contents, str | None]:
    """Return the contents of the file `data`, and its description if it has one. `pickled` is the pickle within it."""
    if _MAKES_BYTES.search(pickled):
        raise UsageError("it holds raw bytes or NumPy values, which are not read; save the state_dict alone")
    try:
        with warnings.catch_warnings(action="ignore"):
            contents = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if named := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise UsageError(f"it needs {named[1]}, and loading never runs code; save the state_dict alone") from error
        raise UsageError("it is damaged or is not a PyTorch checkpoint") from error
    if not isinstance(contents, Mapping):
        raise UsageError(f"it holds a {type(contents).__name__}, but a checkpoint must be a dict")
    text = (getattr(contents, "_metadata", None) or {}).get(description.FILE, {}).get("text")
    return _with_arrays(contents, 0, collections.Counter()), text


def _with_arrays(tree: object, depth: int, seen: collections.Counter[str]) -> PyTree:
    seen["values"] += 1
    if depth > archive.MAX_DEPTH or seen["values"] > _MAX_VALUES:
        raise UsageError(f"it is nested more than {archive.MAX_DEPTH} deep or has over {_MAX_VALUES:,} values")
    if isinstance(tree, Mapping):
        section = Section({key: _with_arrays(value, depth + 1, seen) for key, value in tree.items()})
        section.modules = tuple(name for name in getattr(tree, "_metadata", None) or () if isinstance(name, str))
        return section
    if isinstance(tree, list | tuple):
        return [_with_arrays(value, depth + 1, seen) for value in tree]
    if not isinstance(tree, torch.Tensor):
        return tree
    seen["bytes"] += tree.numel() * max(tree.element_size(), 4)
    if seen["bytes"] > archive.MAX_BYTES:
        raise UsageError(f"it declares tensors of more than {archive.MAX_BYTES:,} bytes, which is the limit")
    if tree.is_complex():
        raise UsageError("it holds complex numbers")
    return (tree.float() if tree.dtype == torch.bfloat16 else tree).detach().numpy()
