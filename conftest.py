"""Settings for all tests, doctests included."""

import gc
import importlib.metadata
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.support")

# Tests spend their time compiling programs that then run for milliseconds.
os.environ["XLA_FLAGS"] = f"--xla_backend_optimization_level=0 {os.environ.get('XLA_FLAGS', '')}"
if importlib.metadata.version("jaxlib").startswith("0.10."):  # Its older code generator takes half the time.
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
    os.environ["XLA_FLAGS"] += " --xla_cpu_parallel_codegen_split_count=1"  # Each core already has a worker.
gc.set_threshold(50_000, 20, 100)  # Tracing makes many lasting objects.
os.environ.setdefault("JAX_NUMPY_RANK_PROMOTION", "raise")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Several workers share one card.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# A shell starts a background job with Ctrl-C ignored, which the tests that send it, and their children, would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="module")
def _room_for_programs() -> Iterator[None]:
    """Each compiled program takes memory maps. Linux allows a process 65,530, and XLA aborts when there are no more."""
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 40_000:
        sys.modules["jax"].clear_caches()


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        if item.get_closest_marker("heavy") and not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(900))


def pytest_sessionfinish() -> None:
    gc.freeze()  # Pytest and Python would each search all that tracing has left for garbage, several times.
