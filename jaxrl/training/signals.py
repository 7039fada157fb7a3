"""Holding back Ctrl-C and SIGTERM until training is at a point where it can be saved."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator

from jaxrl.training.progress import in_notebook


@contextlib.contextmanager
def deferred() -> Iterator[list[int]]:
    """The signals that have arrived. A second Ctrl-C interrupts at once."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    # Only the main thread can handle signals, and a handler of the user's own is left alone.
    defaults = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
    is_main = threading.current_thread() is threading.main_thread()
    taken = {number: handler for number, handler in defaults.items() if is_main and signal.getsignal(number) == handler}
    for number in taken:
        signal.signal(number, note)
    try:
        yield received
    finally:
        for number, handler in taken.items():
            signal.signal(number, handler)


def pass_on(number: int, message: str) -> None:
    """Let the signal end the program, now that the run is saved. At a prompt, Ctrl-C ends only the training."""
    print(message, file=sys.stderr)
    if number != signal.SIGINT:
        raise SystemExit(128 + number)
    if not (in_notebook() or hasattr(sys, "ps1")):
        raise KeyboardInterrupt
