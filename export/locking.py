"""Letting threads take turns at exporting and loading."""

import contextlib
import threading
from collections.abc import Iterator

_LOCK = threading.RLock()


@contextlib.contextmanager
def one_at_a_time() -> Iterator[None]:
    """A process has one tracer, one deserialiser and one default generator in PyTorch, and one list of warning filters.

    As a decorator, it holds the lock for each call.
    """
    with _LOCK:
        yield
