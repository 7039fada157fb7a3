"""Delays Ctrl-C and SIGTERM until the run can be saved, with a time limit if the user's code hangs."""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Self

from jaxrl.training.progress import in_notebook

_PATIENCE_SECONDS = 3.0
_SECONDS_BETWEEN_INTERRUPTS = 1.0
_INTERRUPTS = 2
_DEFAULTS = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}


class Interrupted(BaseException):
    """A signal has ended training. Like `KeyboardInterrupt`, it is not caught by an env's `except Exception`."""


class _Wait:
    """One call into the user's code."""

    is_given_up = False


class Guard:
    """A context in which a signal is only recorded, in `number`. A second Ctrl-C interrupts at once.

    Code that may hang runs under `waiting`. If it is still running `patience` seconds after a signal, a thread calls
    `save` and then interrupts it. If that fails too, as it can in a C library, the thread prints `farewell()` and ends
    the process.
    """

    def __init__(self, save: Callable[[], None], farewell: Callable[[], str], patience: float | None = None) -> None:
        self.number, self._patience = 0, patience or _PATIENCE_SECONDS
        self._save, self._farewell = save, farewell
        self._wait: _Wait | None = None
        self._had_ctrl_c = self._is_interrupting = False
        self._saving, self._is_over, self._undo = threading.Lock(), threading.Event(), contextlib.ExitStack()

    def __enter__(self) -> Self:
        # Only the main thread can handle signals, and a handler of the user's own is left alone.
        is_main = threading.current_thread() is threading.main_thread()
        self.taken = [number for number, usual in _DEFAULTS.items() if is_main and signal.getsignal(number) == usual]
        if not self.taken:
            return self
        # A Python handler runs only once the main thread is back in Python. The wake-up socket is written at once.
        self._sender, self._receiver = map(self._undo.enter_context, socket.socketpair())
        self._sender.setblocking(False)
        for number in self.taken:
            self._undo.callback(signal.signal, number, signal.signal(number, self._handle))
        if (other := signal.set_wakeup_fd(self._sender.fileno())) != -1:
            signal.set_wakeup_fd(other)  # An event loop depends on it.
        else:
            self._undo.callback(signal.set_wakeup_fd, -1)
        _guards.append(self)
        self._undo.callback(_guards.remove, self)
        watcher = threading.Thread(target=self._watch, daemon=True)
        watcher.start()
        self._undo.callback(watcher.join)
        self._undo.callback(self._wake_watcher, 0)
        return self

    def __exit__(self, *_: object) -> None:
        self._is_over.set()
        self._undo.close()

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """A block in which another thread may call `save`. If it does, the block ends with `Interrupted`."""
        self._wait = wait = _Wait()
        try:
            yield
        finally:
            self._wait = None
            with self._saving:
                if wait.is_given_up:
                    raise Interrupted

    def _handle(self, number: int, _: object) -> None:
        if self._is_interrupting:
            self._is_interrupting = False
            if self._wait is not None and self._wait.is_given_up:
                raise Interrupted
            return
        if number == signal.SIGINT and self._had_ctrl_c:
            raise KeyboardInterrupt
        self._had_ctrl_c |= number == signal.SIGINT
        self.number = max(self.number, number)
        self._wake_watcher(number)

    def _wake_watcher(self, number: int) -> None:
        with contextlib.suppress(BlockingIOError):
            self._sender.send(bytes([number]))

    def _watch(self) -> None:
        while (number := self._receiver.recv(1)[0]) not in self.taken:
            if not number:
                return
        self.number = max(self.number, number)
        wait, due, interrupts = None, 0.0, 0
        while not self._is_over.wait(0.05):
            with self._saving:
                if self._wait is not wait:
                    wait, due, interrupts = self._wait, time.monotonic() + self._patience, 0
                if wait is None or time.monotonic() < due:
                    continue
                self._give_up(wait, is_last=interrupts >= _INTERRUPTS)
                due, interrupts = time.monotonic() + _SECONDS_BETWEEN_INTERRUPTS, interrupts + 1

    def _give_up(self, wait: _Wait, is_last: bool) -> None:
        if not wait.is_given_up:
            wait.is_given_up = True
            try:
                self._save()
            except Exception:  # The process must end all the same.
                traceback.print_exc()
        if is_last and _ends_the_program(self.number):
            with contextlib.suppress(OSError, ValueError):
                print(f"\n{self._farewell()}", file=sys.stderr, flush=True)
                sys.stdout.flush()
            os._exit(128 + self.number)
        self._is_interrupting = True
        signal.pthread_kill(threading.main_thread().ident or 0, self.number)


_guards: list[Guard] = []
_forking = threading.local()


def _before_fork() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _DEFAULTS) if _guards else None


def _after_fork() -> None:
    if _forking.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_forked_child() -> None:
    """Restore the signals in a process that an env or a callback forked, or its signals would end the training."""
    if _guards:
        signal.set_wakeup_fd(-1)
        if signal.SIGINT in _guards[-1].taken:  # Ctrl-C reaches the whole group, and the parent still needs it.
            signal.signal(signal.SIGINT, lambda *_: None)
        if signal.SIGTERM in _guards[-1].taken:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        _guards.clear()
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_forked_child)


def pass_on(number: int, message: str) -> None:
    """Let the signal end the program, now that the run is saved."""
    print(message, file=sys.stderr)
    if _ends_the_program(number):
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


def _ends_the_program(number: int) -> bool:
    """At a prompt, Ctrl-C ends only the training."""
    return number != signal.SIGINT or not (in_notebook() or hasattr(sys, "ps1"))
