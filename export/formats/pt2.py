"""The `.pt2` files of `torch.export`, which hold one traced `forward` for a batch of any size."""

import io
from collections.abc import Iterable
from typing import Any

import jax
import torch
from torch import nn

from jaxrl._base import PyTree, UsageError

from .. import description


def check_keys(keys: Iterable[str]) -> None:
    """Refuse keys with quotes or escapes. PyTorch pastes them unescaped into Python source when it loads a program."""
    for key in keys:
        if repr(key) != f"'{key}'" or '"' in key:
            raise UsageError(
                f"torch.export cannot load a program whose input has the key {key!r}; rename it without quotes, "
                "backslashes or control characters, or export to .pt or .onnx."
            )


def write(module: nn.Module, example: tuple[PyTree, ...], text: str) -> bytes:
    """Trace and serialise `module`. `example` has the arguments of `forward`, with a batch of two or more."""
    shapes: Any = torch.export.ShapesCollection()
    for tensor in jax.tree.leaves(example):
        shapes[tensor] = {0: torch.export.Dim.DYNAMIC}
    program, file = torch.export.export(module, example, dynamic_shapes=shapes), io.BytesIO()
    torch.export.save(program, file, extra_files={description.FILE: text})
    return file.getvalue()


def reload(data: bytes) -> nn.Module:
    """Load what `write` has just made. Never use it on another file, since loading unpickles objects."""
    return torch.export.load(io.BytesIO(data)).module()
