"""Traced functions kept between processes, as StableHLO.

JAX's compile cache knows a program by its lowered text, so a second start would still trace and lower all of it. Here
a function is known by its name, the structure and shapes of its arguments, JAX's settings and this package's source.
That is enough only if no other code is traced, which the `jaxrl` command can promise and a library call cannot.
"""

import contextlib
import functools
import hashlib
import io
import json
import pickle
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax

from jaxrl._base import PyTree, files

_Function = TypeVar("_Function", bound=Callable[..., PyTree])
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "distrax", "gymnasium", "numpy")
_SOURCE, _IMPORTED_AT = Path(__file__).parents[1], time.time()
_folder: Path | None = None
_code = ""


def store_in(folder: Path | None) -> None:
    """Turn the cache on, or off with None. `folder` must be as trusted as that of JAX's own cache."""
    global _folder, _code
    versions = [getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES]
    digest = hashlib.sha256(repr((sys.version, versions, [device.device_kind for device in jax.devices()])).encode())
    for file in sorted(_SOURCE.rglob("*.py")):
        digest.update(file.read_bytes())
        if file.stat().st_mtime > _IMPORTED_AT:  # What runs may not be what has just been read.
            folder = None
    _folder, _code = folder, digest.hexdigest()


def cached(like: Callable[..., PyTree]) -> Callable[[_Function], _Function]:
    """Decorate a function of pytrees of arrays, right under `jit`. `like(*arguments)` has its result's structure.

    While the cache is on, the function cannot be batched or differentiated.
    """

    def decorate(function: _Function) -> _Function:
        @functools.wraps(function)
        def call(*arguments: PyTree) -> PyTree:
            if _folder is None:
                return function(*arguments)
            leaves = jax.tree.leaves(arguments)
            structure: Any = jax.tree.structure(arguments)
            result: Any = jax.tree.structure(like(*arguments))

            def trace() -> bytes:
                flat = jax.jit(lambda *leaves: result.flatten_up_to(function(*structure.unflatten(leaves))))
                types = [jax.ShapeDtypeStruct(t.shape, t.dtype, weak_type=t.weak_type) for t in map(jax.typeof, leaves)]
                return bytes(jax.export.export(flat)(*types).serialize())

            if (program := _remembered(trace, function, arguments)) is None:
                return function(*arguments)
            return result.unflatten(jax.export.deserialize(bytearray(program)).call(*leaves))

        return call  # type: ignore[return-value]

    return decorate


def cached_json(function: _Function) -> _Function:
    """Decorate a function that traces to find JSON data, which depends only on its arguments' structure and shapes."""

    @functools.wraps(function)
    def call(*arguments: PyTree) -> PyTree:
        text = _remembered(lambda: json.dumps(function(*arguments)).encode(), function, arguments)
        return function(*arguments) if text is None else json.loads(text)

    return call  # type: ignore[return-value]


def _remembered(make: Callable[[], bytes], function: Callable[..., PyTree], arguments: PyTree) -> bytes | None:
    """`make()`, or None if the cache is off or cannot hold it. A damaged entry is made again."""
    if _folder is None:
        return None
    try:
        path = _folder / f"{function.__name__}-{_key(function, arguments)}-traced"
        with contextlib.suppress(FileNotFoundError):
            stored = path.read_bytes()
            if stored[:32] == hashlib.sha256(stored[32:]).digest():
                return stored[32:]
        content = make()
    except Exception:  # JAX does not export every operation. A fault of `function` itself will show again.
        return None
    with contextlib.suppress(OSError):
        files.write_bytes(path, hashlib.sha256(content).digest() + content)
    return content


def _key(function: Callable[..., PyTree], arguments: PyTree) -> str:
    leaves, structure = jax.tree.flatten(arguments)
    types = [(kind, kind.sharding) for kind in map(jax.typeof, leaves)]
    settings = sorted(jax.config.values.items()), jax.sharding.get_abstract_mesh()
    # A repr may leave static fields out, and a pickle does not. It is only hashed, never read back.
    pickler = pickle.Pickler(facts := io.BytesIO())
    pickler.fast = True  # Without a memo, equal values give equal bytes.
    pickler.dump((_code, function.__module__, function.__qualname__, structure, repr(types), repr(settings)))
    return hashlib.sha256(facts.getvalue()).hexdigest()
