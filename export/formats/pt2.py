"""`torch.export`: one traced `forward`, with a batch of any size."""

import io
from typing import Any

import jax
import torch
from torch import nn

from jaxrl._base import PyTree

from .. import description


def write(module: nn.Module, example: tuple[PyTree, ...], text: str) -> bytes:
    """`example` has the arguments of `forward`, with a batch of two or more."""
    shapes: Any = torch.export.ShapesCollection()
    for tensor in jax.tree.leaves(example):
        shapes[tensor] = {0: torch.export.Dim.DYNAMIC}
    program, file = torch.export.export(module, example, dynamic_shapes=shapes), io.BytesIO()
    torch.export.save(program, file, extra_files={description.FILE: text})
    return file.getvalue()


def reload(data: bytes) -> nn.Module:
    """Only for what `write` has just made: the archive has pickles."""
    return torch.export.load(io.BytesIO(data)).module()
