"""The library computes in 32 bits, also in a program that has set `jax_enable_x64`.

Its entry points turn that setting off while they run, so no code below them needs to think of it. The user's Python
code that they call, a host env or a callback, gets the setting back.
"""

import contextvars
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import numpy as np

_Function = TypeVar("_Function", bound=Callable[..., Any])
_NARROW = {np.dtype(f"{kind}64"): np.dtype(f"{kind}32") for kind in ("float", "int", "uint")}
_was_on = contextvars.ContextVar("was_on", default=False)


def off(function: _Function) -> _Function:
    """Decorate an entry point. JAX arrays of 64 bits among its arguments are rounded to 32."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if not jax.enable_x64.value:
            return function(*arguments, **keywords)
        arguments, keywords = tuple(map(_narrowed, arguments)), {name: _narrowed(x) for name, x in keywords.items()}
        token = _was_on.set(True)
        try:
            with jax.enable_x64(False):
                return function(*arguments, **keywords)
        finally:
            _was_on.reset(token)

    return cast(_Function, call)


def as_the_user_set_it(function: _Function) -> _Function:
    """Decorate a function that runs the user's Python code."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if not _was_on.get():
            return function(*arguments, **keywords)
        with jax.enable_x64(True):
            return function(*arguments, **keywords)

    return cast(_Function, call)


def _narrowed(tree: Any) -> Any:
    def is_wide(leaf: object) -> bool:
        return isinstance(leaf, jax.Array) and leaf.dtype in _NARROW

    if not any(map(is_wide, jax.tree.leaves(tree))):
        return tree  # Rebuilding it would sort its dicts.
    return jax.tree.map(lambda leaf: leaf.astype(_NARROW[leaf.dtype]) if is_wide(leaf) else leaf, tree)
