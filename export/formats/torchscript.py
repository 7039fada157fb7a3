"""TorchScript. It is deprecated upstream, so nothing outside this file compiles or loads with `torch.jit`."""

import contextlib
import copy
import io
import warnings
from collections.abc import Iterator

import torch
from torch import nn

from .. import description
from ..layers import TargetModule


def script(module: TargetModule) -> torch.jit.ScriptModule:
    """Compile `module`, with its `scripted` methods and those in its `script_source`."""
    source, kind = module.script_source(), type(module)
    hidden = ["scripted", "python_only", *kind.python_only]
    members: dict[str, object] = {name: torch.jit.export(getattr(kind, name)) for name in kind.scripted}
    members |= {"__jit_ignored_attributes__": hidden, "__jit_unused_properties__": hidden}
    if source is not None:
        members["forward"] = nn.Module.forward
    # TorchScript keeps one compiled type for each class, and `define` adds to it, so each module gets its own.
    twin = copy.copy(module)
    twin.__class__ = type(kind.__name__, (kind,), members)
    with _without_deprecation_warnings():
        scripted = torch.jit.script(twin)
        if source is not None:
            scripted.define(source)
    return scripted


def write(module: TargetModule, text: str) -> bytes:
    file = io.BytesIO()
    with _without_deprecation_warnings():
        torch.jit.save(script(module), file, _extra_files={description.FILE: text})
    return file.getvalue()


def reload(data: bytes) -> torch.jit.ScriptModule:
    """Load what `write` has just made. Never use it on another file, since TorchScript is code."""
    with _without_deprecation_warnings():
        return torch.jit.load(io.BytesIO(data))


@contextlib.contextmanager
def _without_deprecation_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".*torch\.jit.*(deprecated|not supported)")
        yield
