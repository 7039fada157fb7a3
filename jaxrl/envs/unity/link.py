"""The line to one Unity process: its server and, unless it is the Editor, the running build."""

import sys
import time
from pathlib import Path

from jaxrl._base import GameError, UsageError
from jaxrl.envs.unity import process, server
from jaxrl.envs.unity.options import EDITOR_PORT, GameOptions

_BASE_PORT = 5005
_FAREWELL = b"\x0a\x03\x08\x90\x03"  # A message with the status 400.
_POLL_SECONDS = 0.05
_SECONDS_TO_QUIT, _SECONDS_TO_END_A_STEP = 10.0, 2.0


class NoAnswer(GameError):
    """Unity has crashed or timed out. The message is a clause."""


def check_build(options: GameOptions) -> None:
    """Raise what would keep the game from starting: an option, a missing build or a port in use. It starts nothing."""
    for flag, count in (("--num-envs", options.num_envs), ("--num-areas", options.num_areas)):
        if not 1 <= count < 2**31:
            raise UsageError(f"{flag} is {count}; give 1 or more.")
    if not options.timeout_wait > 0:
        raise UsageError(f"--timeout-wait is {options.timeout_wait}; give the seconds to wait, above 0.")
    if not -(2**31) <= options.seed <= 2**31 - options.num_envs:
        raise UsageError(f"The seed {options.seed} does not fit Unity's 32 bits; choose a smaller one.")
    if options.env_path is None and options.num_envs > 1:
        raise UsageError(f"--num-envs is {options.num_envs}, but there is one Editor; name a build with --env.")
    if not 0 < (first := _port(options, 0)) <= 2**16 - options.num_envs:
        raise UsageError(f"--base-port is {first}; choose one from 1 to {2**16 - options.num_envs}.")
    if options.env_path is not None:
        process.command(options.env_path)
    for index in range(options.num_envs):
        server.free_addresses(_port(options, index))


class Link:
    """Listens, and starts build `index` without waiting for it. Each `receive` is answered by one `send`."""

    def __init__(self, options: GameOptions, index: int) -> None:
        self._timeout, self._has_called, self._is_frozen = options.timeout_wait, False, False
        self._server = server.Server(port := _port(options, index), _FAREWELL)
        self._process: process.Process | None = None
        self._leave_by = 0.0
        if options.env_path is None:
            print(f"Listening on port {port}. Press Play in the Unity Editor.", file=sys.stderr, flush=True)
            return
        try:
            self._process = process.Process([*process.command(options.env_path), *arguments(options, index)])
        except BaseException:
            self._server.close()
            raise

    def receive(self) -> bytes:
        # Only time spent waiting counts, so a trainer that was suspended does not blame the game when it wakes.
        waited = 0.0
        while (message := self._server.receive(_POLL_SECONDS)) is None:
            if self._process and (ending := self._process.ending()):
                raise NoAnswer(ending)
            if (waited := waited + _POLL_SECONDS) >= self._timeout:
                raise NoAnswer(f"gave no answer within {self._timeout:g} s (--timeout-wait)")
        self._has_called = self._is_frozen = True
        return message

    def send(self, reply: bytes) -> None:
        self._is_frozen = False
        self._server.send(reply)

    def dismiss(self) -> None:
        """Ask Unity to quit. `close` then gives it time to, since a game may write files as it does."""
        self._server.dismiss()
        if self._has_called:
            grace = _SECONDS_TO_QUIT if self._is_frozen else _SECONDS_TO_END_A_STEP
            self._leave_by = time.monotonic() + min(grace, self._timeout)

    def close(self) -> None:
        try:
            if self._process:
                self._process.wait(self._leave_by - time.monotonic())
        finally:
            if self._process:
                self._process.kill()
            self._server.close()


def arguments(options: GameOptions, index: int) -> list[str]:
    """The command line of build `index`."""
    is_headless = options.no_graphics or (options.no_graphics_monitor and index > 0)
    flags = ["-nographics", "-batchmode"] if is_headless else []
    flags += ["--mlagents-port", str(_port(options, index))]
    if log := log_file(options, index):
        flags += ["-logFile", str(log)]
    return [*flags, *options.env_args]


def log_file(options: GameOptions, index: int) -> Path | None:
    """None where Unity or the user's own `-logFile` decides."""
    if options.env_path is None or options.log_folder is None or "-logfile" in map(str.lower, options.env_args):
        return None
    return Path(options.log_folder).absolute() / f"Player-{index}.log"


def _port(options: GameOptions, index: int) -> int:
    default = EDITOR_PORT if options.env_path is None else _BASE_PORT
    return (default if options.base_port is None else options.base_port) + index
