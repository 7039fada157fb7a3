"""The base of the things that users write and plug in: envs and add-ons."""

import dataclasses
import inspect
from typing import Any, Self, dataclass_transform

import jax
from flax import struct

from jaxrl._base import checks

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

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        checks.known_settings(cls.__name__, kwargs, inspect.signature(cls.__init__).parameters)
        return super().__new__(cls)

    def __init_subclass__(cls) -> None:
        _redeclare_new_defaults(cls)
        dataclasses.dataclass(frozen=True)(cls)
        cls._flax_dataclass = True  # type: ignore[attr-defined]  # Makes a `@struct.dataclass` on top harmless.
        _register_pytree(cls)

    def replace(self, **changes: Any) -> Self:
        """A copy with other fields."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


def _redeclare_new_defaults(cls: type) -> None:
    """Make a plain `gamma = 0.9` in a subclass the inherited field's new default, not an attribute that it hides."""
    own = inspect.get_annotations(cls)
    annotated = {name: kind for base in reversed(cls.__mro__) for name, kind in inspect.get_annotations(base).items()}
    cls.__annotations__ = {name: kind for name, kind in annotated.items() if name in vars(cls) or name in own}
    for name, inherited in getattr(cls, "__dataclass_fields__", {}).items():
        if name in vars(cls) and not isinstance(default := vars(cls)[name], dataclasses.Field):
            keep: Any = {"metadata": inherited.metadata, "kw_only": inherited.kw_only}
            setattr(cls, name, dataclasses.field(default=default, **keep))


def _register_pytree(cls: type) -> None:
    fields = dataclasses.fields(cls)
    static = [f.name for f in fields if f.type in _STATIC_TYPES or not f.metadata.get("pytree_node", True)]
    dynamic = [f.name for f in fields if f.name not in static]

    def flatten(part: Any) -> tuple[list[Any], tuple[Any, ...]]:
        children = [(jax.tree_util.GetAttrKey(name), getattr(part, name)) for name in dynamic]
        return children, tuple(getattr(part, name) for name in static)

    def unflatten(fixed: tuple[Any, ...], children: Any) -> Any:
        part: Any = object.__new__(cls)
        vars(part).update(zip(static + dynamic, (*fixed, *children), strict=True))
        return part

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)
