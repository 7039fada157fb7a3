"""Letting threads take turns at exporting and loading."""

import contextlib
import threading
from collections.abc import Iterator

_LOCK = threading.RLock()


@contextlib.contextmanager
def one_at_a_time() -> Iterator[None]:
    """Hold the lock that lets only one thread export or load. It also works as a decorator.

    PyTorch's tracer, deserialiser and default generator are global to the process, and so are the warning filters.
    """
    with _LOCK:
        yield
