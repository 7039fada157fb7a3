"""Options for XLA's CPU compiler. They come and go between releases, so each is tried before it is used."""

import functools
from typing import Any

import jax


def for_one_call() -> dict[str, Any]:
    """For a program that runs once, where compiling is all the cost."""
    return _supported(("xla_backend_optimization_level", 0), ("xla_cpu_use_fusion_emitters", False))


@functools.cache
def _supported(*options: tuple[str, Any]) -> dict[str, Any]:
    if jax.default_backend() != "cpu":
        return {}
    try:
        jax.jit(lambda: None).lower().compile(dict(options))
    except jax.errors.JaxRuntimeError:
        return _supported(*options[:-1])
    return dict(options)
