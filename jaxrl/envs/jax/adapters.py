"""What the adapters of other JAX libraries' envs share. An adapter is an id and plain options, so a run can hold it."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import ClassVar, Self, TypeVar

import jax
import numpy as np
from flax import struct
from flax.core import FrozenDict

from jaxrl._base import UsageError, checks
from jaxrl._base.records import CustomPartError
from jaxrl.envs.protocol import Env

_Result = TypeVar("_Result")


class MissingLibraryError(CustomPartError):
    """The env's library is absent or too old. A stored run then still gives its policy and its metrics."""


class Adapter(Env):
    """An env from the registry of another library, which is imported only when the env is used.

    Attributes:
        id: with its prefix.
        options: static settings, as plain data.
    """

    prefix: ClassVar[str]

    id: str = ""
    options: Mapping[str, object] = struct.field(pytree_node=False, default_factory=dict)

    def __post_init__(self) -> None:
        vars(self)["options"] = FrozenDict({name: _plain(name, value) for name, value in self.options.items()})

    @property
    def name(self) -> str:
        """The id in the library's own registry."""
        return self.id.removeprefix(self.prefix)

    def configured(self, options: Mapping[str, object]) -> Self:
        """This env with further `options`, which are checked against the library's."""
        raise NotImplementedError


def broadcasting(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """`function` with implicit rank promotion, which other libraries rely on and a user may have switched off."""

    @functools.wraps(function)
    def allowed(*args: object) -> _Result:
        with jax.numpy_rank_promotion("allow"):
            return function(*args)

    return allowed


def flattened(options: Mapping[str, object], groups: tuple[str, ...] = ("options", "params")) -> dict[str, object]:
    """`options` under dotted names. `groups` are an adapter's own fields, in which a stored run has its options."""
    flat: dict[str, object] = {}
    for name in sorted(options, key=lambda name: name not in groups):
        if isinstance(group := options[name], Mapping):
            start = "" if name in groups else f"{name}."
            flat |= {start + key: value for key, value in flattened(group, ()).items()}
        else:
            flat[name] = options[name]
    return flat


def checked_option(name: str, value: object, default: object) -> object:
    """The option `value`, checked as a flag, a whole number or a float if its `default` is one."""
    if type(default) is bool:
        return checks.flag(name, value)
    if type(default) is int:
        return checks.count(name, value, minimum=0)
    return checks.number(name, value, -math.inf) if type(default) is float else value


def _plain(name: str, value: object) -> object:
    """`value` in a form that can be hashed and stored."""
    if isinstance(value, tuple | list):
        return tuple(_plain(name, item) for item in value)
    if isinstance(value, np.ndarray | np.generic):
        return _plain(name, value.tolist())
    if value is not None and not isinstance(value, bool | int | float | str):
        raise UsageError(f"The env option {name} is a {type(value).__name__}; use numbers, text or lists of them.")
    return value
