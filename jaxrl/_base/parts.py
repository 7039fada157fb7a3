"""The base of the things that users write and plug in: envs and add-ons."""

import dataclasses
import inspect
from collections.abc import Iterable
from typing import Self, dataclass_transform

import jax
from flax import struct

from jaxrl._base import checks, settings
from jaxrl._base.types import PyTree

_STATIC_TYPES = [
    form for kind in (int, bool, str) for form in (kind, kind | None, kind.__name__, f"{kind.__name__} | None")
]


@dataclass_transform(field_specifiers=(struct.field, dataclasses.field))
class Part:
    """A frozen dataclass that is a pytree.

    Fields annotated int, bool or str (or one of them `| None`) are static, and so is any
    `flax.struct.field(pytree_node=False)`. The rest are leaves. `__post_init__` runs when a part is made or replaced,
    but not when JAX rebuilds it, so it can check values.
    """

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        checks.known_settings(cls.__name__, kwargs, inspect.signature(cls.__init__).parameters)
        return super().__new__(cls)

    def __init_subclass__(cls) -> None:
        settings.inherit_declarations(cls)
        dataclasses.dataclass(frozen=True)(cls)
        cls._flax_dataclass = True  # type: ignore[attr-defined]  # Makes a `@struct.dataclass` on top harmless.
        _register_pytree(cls)

    def __post_init__(self) -> None:
        vars(self).update(settings.checked(self))

    def replace(self, **changes: object) -> Self:
        """A copy with the given fields changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


def _register_pytree(cls: type[Part]) -> None:
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    static = [f.name for f in fields if f.type in _STATIC_TYPES or not f.metadata.get("pytree_node", True)]
    dynamic = [f.name for f in fields if f.name not in static]

    def flatten(part: Part) -> tuple[list[tuple[jax.tree_util.GetAttrKey, PyTree]], tuple[object, ...]]:
        children = [(jax.tree_util.GetAttrKey(name), getattr(part, name)) for name in dynamic]
        return children, tuple(getattr(part, name) for name in static)

    def unflatten(fixed: tuple[object, ...], children: Iterable[PyTree]) -> Part:
        part = object.__new__(cls)
        vars(part).update(zip(static + dynamic, (*fixed, *children), strict=True))
        return part

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)
