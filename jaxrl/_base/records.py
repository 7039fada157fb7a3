"""Descriptions as JSON and back, without running code from the file.

Only classes registered here are ever built. A record is `{"type": name, field: value, ...}`. Arrays are kept beside
the JSON and referred to by path. A user's own object is stored by its name alone, and cannot be rebuilt.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar
from urllib.parse import quote

import jax
import numpy as np

from jaxrl._base import checks, settings
from jaxrl._base.errors import UsageError
from jaxrl._base.types import Json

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


def is_registered(value: object) -> bool:
    """Whether `value` is of a class of ours that can be stored, as opposed to a user's own."""
    return type(value) in _NAMES


def types(base: Any = object) -> dict[str, type]:
    """The registered subclasses of `base`, by their stored names."""
    return {name: cls for name, cls in _CLASSES.items() if issubclass(cls, base)}


def build(cls: type, arguments: Mapping[str, Any]) -> Any:
    """An instance of a registered class. An argument too many or too few is refused by name."""
    declared, defaults = [field.name for field in dataclasses.fields(cls) if field.init], settings.defaults(cls)
    checks.known_settings(_NAMES[cls], arguments, declared)
    for name in declared:
        if name not in arguments and name not in defaults:
            raise UsageError(f"{_NAMES[cls]} needs the setting {name!r}.")
    return cls(**arguments)


def fields(record: Any) -> dict[str, Any]:
    """A dataclass's constructor arguments, by name."""
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record) if field.init}


def encode(value: Any, arrays: dict[str, np.ndarray], path: str) -> Json:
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
    if is_registered(value):
        parts = {key: encode(item, arrays, f"{path}/{key}") for key, item in fields(value).items()}
        return {"type": _NAMES[type(value)], **parts}
    return encode_custom(value, fields(value) if is_record(value) else None)


def encode_custom(value: object, own: Mapping[str, object] | None) -> Json:
    """Store a user's object by name. Its `own` plain fields are never loaded, but let a resume notice a change."""
    custom: Json = {"type": "custom", "name": _name_of(value)}
    if isinstance(value, functools.partial):
        own = {"function": _name_of(value.func), **value.keywords}
    plain = {key: item for key, item in (own or {}).items() if isinstance(item, int | float | str | None)}
    return custom if own is None else custom | {"fields": encode(plain, {}, "")}


def _name_of(value: object) -> str:
    return getattr(value, "stored_name", None) or getattr(value, "__qualname__", type(value).__qualname__)


def is_record(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def differences(stored: Json, given: Json, path: str = "") -> Iterator[str]:
    """A line for each difference between two results of `encode`.

    A field that a later release has added is absent from `stored`, and counts as having had its default. A field
    with `metadata={"compared": False}` has no effect on results, and is passed over.
    """
    if isinstance(stored, dict) and isinstance(given, dict) and _label(stored) == _label(given):
        if cls := _CLASSES.get(given.get("type", "")):
            ignored = {x.name: given[x.name] for x in dataclasses.fields(cls) if not x.metadata.get("compared", True)}
            stored = encode(settings.defaults(cls), {}, "") | stored | ignored
        elif given.get("type") == "custom":  # Its defaults are unknown, so only what was stored is compared.
            given = given.get("fields", {})
            stored = given | stored.get("fields", {})
        for key in {**stored, **given}:
            yield from differences(stored.get(key), given.get(key), f"{path}.{key}".lstrip("."))
    elif (
        isinstance(stored, list) and isinstance(given, list) and len(stored) == len(given) and dict in map(type, stored)
    ):
        for index, pair in enumerate(zip(stored, given, strict=True)):
            yield from differences(*pair, f"{path}.{index}")
    elif stored != given:
        yield f"{path} was {_label(stored)!r} and is now {_label(given)!r}"


def _label(data: Json) -> Json:
    """What stands for a stored value in a message: a record's type, or the name of a user's object."""
    return data.get("name" if data.get("type") == "custom" else "type") if isinstance(data, dict) else data


def decode(data: Json, arrays: Mapping[str, np.ndarray]) -> Any:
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
