"""Compiling sooner: in the background, and with options for XLA's CPU compiler.

Options come and go between releases, so each is tried before it is used. One that XLA_FLAGS sets is left alone.
"""

import contextlib
import functools
import gc
import os
import threading
from collections.abc import Iterator

import jax

from jaxrl.backend import devices

Options = dict[str, str | int]


@contextlib.contextmanager
def compile_in_background(lowered: jax.stages.Lowered) -> Iterator[None]:
    """Compile into JAX's own cache while the block runs, on a core that tracing leaves idle."""

    def work() -> None:
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # The first call will raise it again.
            lowered.compile()

    thread = threading.Thread(target=work)
    thread.start()
    yield
    thread.join()


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Pause garbage collection. Tracing makes so many lasting objects that it would take a tenth of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def for_one_call() -> Options:
    """Options for a program that runs once, so that compiling is its whole cost."""
    return _supported(("xla_backend_optimization_level", 0), ("xla_cpu_use_fusion_emitters", False))


def for_training(is_small: bool) -> Options:
    """Options for a loop of updates. LLVM's level 1 runs them as fast as level 3, and compiles a fifth sooner.

    A schedule that saves memory stays in the cache, and a finer analysis of lifetimes saves copies of what a loop
    carries. A small update has no sum long enough to need a tree, and no kernel worth sharing among threads.
    """
    return _supported(
        ("xla_backend_optimization_level", 1),
        *[("xla_disable_hlo_passes", "tree_reduction_rewriter,cpu-parallel-task-assigner")] * is_small,
        ("xla_cpu_scheduler_type", "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"),
        ("xla_cpu_copy_insertion_use_region_analysis", True),
    )


@functools.cache
def _supported(*options: tuple[str, str | int]) -> Options:
    if not devices.is_cpu():
        return {}
    options = tuple(option for option in options if option[0] not in os.environ.get("XLA_FLAGS", ""))
    try:
        jax.jit(lambda: None).lower().compile(dict(options))  # type: ignore[arg-type]
    except jax.errors.JaxRuntimeError:
        return _supported(*options[:-1])
    return dict(options)
