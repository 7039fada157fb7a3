"""Traced functions kept between processes, as StableHLO.

JAX's compile cache knows a program by its lowered text, so a second start would still trace and lower all of it. Here
a function is known by its name, the structure and shapes of its arguments, JAX's settings and this package's source.
That is enough only if no other code is traced, which the `jaxrl` command can promise and a library call cannot.
"""

import contextlib
import functools
import hashlib
import io
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax

from jaxrl import files

_Function = TypeVar("_Function", bound=Callable[..., Any])
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "distrax", "gymnasium", "numpy")
_folder: Path | None = None


def keep_in(folder: Path | None) -> None:
    """Turn the cache on, or off with None. `folder` must be as trusted as that of JAX's own cache."""
    global _folder
    _folder = folder


def kept(function: _Function) -> _Function:
    """`function` of pytrees of arrays, for use right under `jit`. It cannot be batched or differentiated."""

    def trace(*arguments: Any) -> tuple[bytearray, Any]:
        (leaves, structure), results = jax.tree.flatten(arguments), []

        def flat(*leaves: Any) -> list[Any]:
            outputs, result = jax.tree.flatten(function(*structure.unflatten(leaves)))
            results.append(result)
            return outputs

        return jax.export.export(jax.jit(flat))(*map(_shape, leaves)).serialize(), results[0]

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        if (found := _remembered(trace, function, arguments, "traced")) is None:
            return function(*arguments)
        return found[1].unflatten(jax.export.deserialize(found[0]).call(*jax.tree.leaves(arguments)))

    return call  # type: ignore[return-value]


def shapes(function: Callable[..., Any], *arguments: Any) -> Any:
    """`jax.eval_shape(function, *arguments)`."""

    def trace(*arguments: Any) -> Any:
        return jax.tree.map(_shape, jax.eval_shape(function, *arguments))

    return _remembered(trace, function, arguments, "shapes") or trace(*arguments)


def _shape(leaf: Any) -> jax.ShapeDtypeStruct:
    kind = jax.typeof(leaf)
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, weak_type=kind.weak_type)


def _remembered(trace: Callable[..., Any], function: Any, arguments: Any, kind: str) -> Any:
    """`trace(*arguments)`, or None if the cache is off or cannot hold it. A damaged entry is made again."""
    if _folder is None:
        return None
    try:
        leaves, structure = jax.tree.flatten(arguments)
        types = [(jax.typeof(leaf), jax.typeof(leaf).sharding) for leaf in leaves]
        path = _folder / f"{function.__name__}-{_digest(function.__module__, structure, repr(types))}-{kind}"
        with contextlib.suppress(FileNotFoundError):
            content = path.read_bytes()
            if content[:32] == hashlib.sha256(content[32:]).digest():
                return pickle.loads(content[32:])
        content = pickle.dumps(made := trace(*arguments))
    except Exception:  # JAX does not export every operation. A fault of `function` itself will show again.
        return None
    with contextlib.suppress(OSError), files.atomic_path(path) as temporary:
        temporary.write_bytes(hashlib.sha256(content).digest() + content)
    return made


def _digest(*facts: Any) -> str:
    settings = sorted(jax.config.values.items()), jax.sharding.get_abstract_mesh()
    # A repr may leave static fields out, and a pickle does not. Without its memo, equal values give equal bytes.
    pickler = pickle.Pickler(key := io.BytesIO())
    pickler.fast = True
    pickler.dump((_code(), repr(settings), facts))
    return hashlib.sha256(key.getvalue()).hexdigest()


@functools.cache
def _code() -> str:
    versions = [getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES]
    digest = hashlib.sha256(repr((sys.version, versions, [device.device_kind for device in jax.devices()])).encode())
    for file in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()
