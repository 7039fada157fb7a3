"""Compiling sooner: in the background, and with options for XLA's CPU compiler.

Options come and go between releases, so each is tried before it is used. One that XLA_FLAGS sets is left alone.
"""

import contextlib
import functools
import os
import threading
from typing import Any

import jax

_started: list[threading.Thread] = []


def start(lowered: jax.stages.Lowered, mesh: jax.sharding.Mesh) -> None:
    """Compile in the background, into JAX's own cache. XLA's first passes use only one core."""

    def work() -> None:
        with jax.set_mesh(mesh), contextlib.suppress(jax.errors.JaxRuntimeError):  # The first call will raise it again.
            lowered.compile()

    _started.append(threading.Thread(target=work))
    _started[-1].start()


def wait() -> None:
    while _started:
        _started.pop().join()


def for_one_call() -> dict[str, Any]:
    """For a program that runs once, where compiling is all the cost."""
    return _supported(("xla_backend_optimization_level", 0), ("xla_cpu_use_fusion_emitters", False))


def for_training(steps_per_update: int) -> dict[str, Any]:
    """For a loop of updates. LLVM's first level runs them as fast as its third, and compiles a fifth sooner.

    Summing in a tree takes a second kernel for each sum, and only long sums need its accuracy.
    """
    short_sums = [("xla_disable_hlo_passes", "tree_reduction_rewriter")] * (steps_per_update <= 4096)
    return _supported(("xla_backend_optimization_level", 1), *short_sums)


@functools.cache
def _supported(*options: tuple[str, Any]) -> dict[str, Any]:
    if jax.default_backend() != "cpu":
        return {}
    options = tuple(option for option in options if option[0] not in os.environ.get("XLA_FLAGS", ""))
    try:
        jax.jit(lambda: None).lower().compile(dict(options))
    except jax.errors.JaxRuntimeError:
        return _supported(*options[:-1])
    return dict(options)
