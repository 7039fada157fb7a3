"""Descriptions as JSON and back, without running code from the file.

Only classes registered here are ever built. A record is `{"type": name, field: value, ...}`. Arrays are kept beside
the JSON and referred to by path. A user's own object is stored by its name alone, and cannot be rebuilt.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar
from urllib.parse import quote

import jax
import numpy as np

from jaxrl._base import checks
from jaxrl._base.errors import UsageError

_Class = TypeVar("_Class", bound=type)
_CLASSES: dict[str, type] = {}
_NAMES: dict[type, str] = {}


class CustomPartError(UsageError):
    """A description names an object that only the user's own code can provide."""


def register(name: str) -> Callable[[_Class], _Class]:
    """Let a dataclass be stored as `name`. That name and the class's fields become part of the run format."""

    def decorate(cls: _Class) -> _Class:
        _CLASSES[name], _NAMES[cls] = cls, name
        return cls

    return decorate


def types(base: Any = object) -> dict[str, type]:
    """The registered subclasses of `base`, by their stored names."""
    return {name: cls for name, cls in _CLASSES.items() if issubclass(cls, base)}


def build(cls: type, arguments: Mapping[str, Any]) -> Any:
    """An instance of a registered class. An argument too many or too few is refused by name."""
    declared = {field.name: field for field in dataclasses.fields(cls) if field.init}
    checks.known_settings(_NAMES[cls], arguments, declared)
    for name, field in declared.items():
        if name not in arguments and field.default is field.default_factory is dataclasses.MISSING:
            raise UsageError(f"{_NAMES[cls]} needs the setting {name!r}.")
    return cls(**arguments)


def fields(record: Any) -> dict[str, Any]:
    """A dataclass's constructor arguments, by name."""
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record) if field.init}


def encode(value: Any, arrays: dict[str, np.ndarray], path: str) -> Any:
    """`value` as JSON data. Its arrays are added to `arrays`, under keys that start with `path`."""
    if isinstance(value, np.generic | np.ndarray | jax.Array):
        if value.ndim:
            arrays[path] = np.asarray(value)
            return {"type": "array", "path": path}
        # The shortest digits that give this float32 back: 0.99, not 0.9900000095367432.
        value = float(str(np.asarray(value)[()])) if value.dtype == np.float32 else value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"type": "float", "value": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, tuple | list) and not hasattr(value, "_fields"):
        return [encode(item, arrays, f"{path}/{index}") for index, item in enumerate(value)]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        items = {key: encode(item, arrays, f"{path}/{quote(key, safe='')}") for key, item in value.items()}
        return {"type": "dict", "items": items} if "type" in items else items
    if type(value) in _NAMES:
        parts = {key: encode(item, arrays, f"{path}/{key}") for key, item in fields(value).items()}
        return {"type": _NAMES[type(value)], **parts}
    custom: dict[str, Any] = {"type": "custom", "name": getattr(value, "__qualname__", type(value).__qualname__)}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        # Never read back, but it lets a resume notice that a coefficient has changed.
        plain = {key: item for key, item in fields(value).items() if isinstance(item, int | float | str)}
        custom["fields"] = encode(plain, arrays, path)
    return custom


def decode(data: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    """The inverse of `encode`. Lists come back as tuples."""
    if isinstance(data, list):
        return tuple(decode(item, arrays) for item in data)
    if not isinstance(data, dict):
        return data
    match data:
        case {"type": "dict", "items": dict(items)}:
            return {key: decode(item, arrays) for key, item in items.items()}
        case {"type": "array", "path": str(path)} if path in arrays:
            return jax.numpy.asarray(arrays[path])
        case {"type": "float", "value": "inf" | "-inf" | "nan" as value}:
            return float(value)
        case {"type": "custom", "name": name}:
            raise CustomPartError(f"{name!r} is your own code, which is never stored in a file")
        case {"type": "dict" | "array" | "float" | "custom" as kind}:
            raise UsageError(f"A stored {kind} is incomplete: {str(data)[:80]}.")
    parts = {key: decode(item, arrays) for key, item in data.items() if key != "type"}
    return build(_CLASSES[checks.choice("type", data["type"], _CLASSES)], parts) if "type" in data else parts
