"""Declaring a setting once: as a dataclass field with its default, check, limit and meaning.

A builder's signature and checks, the command's limits, a run's stored description and the API page all read this.
"""

import dataclasses
import functools
import inspect
import math
import textwrap
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeVar

from jaxrl._base import checks

Check = Callable[[str, Any], Any]
"""From a setting's name and a user's value to that value in its canonical type. It raises a `UsageError`."""

LARGEST_INT32 = 2**31 - 1
_Class = TypeVar("_Class", bound=type)


class Setting(NamedTuple):
    """A setting's declaration. Counts and lists of counts have a `limit`, the largest that the command accepts."""

    check: Check
    meaning: str
    optional: bool
    limit: int | None


def setting(
    default: object,
    check: Check,
    meaning: str,
    *,
    static: bool = False,
    optional: bool = False,
    limit: int | None = None,
    **field: Any,
) -> Any:
    """A field that users set. None skips the check if it is the default, or if the setting is `optional`.

    A `static` setting is compiled into the program. Any other is a leaf, which can change or be swept.
    """
    declaration = Setting(check, meaning, optional or default is None, limit)
    return dataclasses.field(default=default, metadata={"pytree_node": not static, "setting": declaration}, **field)


def count(default: int | None, meaning: str, *, minimum: int = 1, limit: int = LARGEST_INT32, **options: Any) -> Any:
    check = functools.partial(checks.count, minimum=minimum)
    return setting(default, check, meaning, static=True, limit=limit, **options)


def flag(default: bool | None, meaning: str, **options: Any) -> Any:
    return setting(default, checks.flag, meaning, static=True, **options)


def choice(default: str | None, choices: Collection[str], meaning: str, **options: Any) -> Any:
    return setting(default, functools.partial(checks.choice, choices=choices), meaning, static=True, **options)


def number(
    default: float | None,
    meaning: str,
    *,
    low: float = 0.0,
    high: float = math.inf,
    above: bool = False,
    **options: Any,
) -> Any:
    return setting(default, functools.partial(checks.number, low=low, high=high, above=above), meaning, **options)


def declared(cls: type) -> dict[str, Setting]:
    """The settings of a dataclass, by name."""
    return {field.name: field.metadata["setting"] for field in dataclasses.fields(cls) if "setting" in field.metadata}


def defaults(cls: type) -> dict[str, Any]:
    """The default of each field of a dataclass that has one."""
    return {
        field.name: field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        for field in dataclasses.fields(cls)
        if field.init and not field.default is field.default_factory is dataclasses.MISSING
    }


def changed_beyond(owner: Any, known: str) -> list[str]:
    """The changed fields of a dataclass instance, other than those named in the space-separated `known`."""
    others = (field for field in dataclasses.fields(owner) if field.name not in known.split())
    return [field.name for field in others if getattr(owner, field.name) != field.default]


def checked(owner: object) -> dict[str, Any]:
    """Each setting of the dataclass instance `owner`, checked and in its canonical type."""
    return {
        name: None if (value := getattr(owner, name)) is None and own.optional else own.check(name, value)
        for name, own in declared(type(owner)).items()
    }


def docstring(cls: type, *first: str) -> str:
    """The docstring of `cls` with an `Args` section, which has the `first` lines and then each setting's meaning."""
    entries = [*first, *(f"{name}: {own.meaning}" for name, own in declared(cls).items())]
    lines = (textwrap.fill(entry, 116, initial_indent=" " * 4, subsequent_indent=" " * 8) for entry in entries)
    return f"{inspect.cleandoc(cls.__doc__ or '')}\n\nArgs:\n" + "\n".join(lines) + "\n"


def documented(cls: _Class) -> _Class:
    """Add the meaning of each setting to the docstring of a class that users construct."""
    cls.__doc__ = docstring(cls)
    return cls


def inherit_declarations(cls: type) -> None:
    """Make a plain `gamma = 0.9` in a subclass the inherited field's new default, not an attribute that it hides."""
    own = inspect.get_annotations(cls)
    annotated = {name: kind for base in reversed(cls.__mro__) for name, kind in inspect.get_annotations(base).items()}
    cls.__annotations__ = {name: kind for name, kind in annotated.items() if name in vars(cls) or name in own}
    for name, inherited in getattr(cls, "__dataclass_fields__", {}).items():
        if name in vars(cls) and not isinstance(default := vars(cls)[name], dataclasses.Field):
            setattr(
                cls, name, dataclasses.field(default=default, metadata=inherited.metadata, kw_only=inherited.kw_only)
            )
