"""Finding a build's executable, and running it so that it does not outlive us."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxrl._base import GameError, PathLike

_SUFFIXES = (".x86_64", ".x86", ".exe", ".app")
# Its input ends when we do, however that happens. It then kills its process group, which the build has joined.
_WATCHDOG = ("/bin/sh", "-c", "trap '' HUP INT TERM; read line; kill -s KILL 0")


def command(env_path: PathLike) -> list[str]:
    """What runs the build. Its suffix may be left out, or be another platform's. A script runs in this Python."""
    given = Path(env_path).expanduser().absolute()
    stem = str(given).removesuffix(given.suffix) if given.suffix in _SUFFIXES else str(given)
    candidates = [given, *(Path(stem + suffix) for suffix in (*_SUFFIXES, ""))]
    found = next((file for path in candidates for file in _executables(path)), None)
    if found is None:
        raise GameError(
            f"There is no build at {env_path}; give --env the game's executable, or leave it out for the Editor."
        )
    if found.suffix == ".py":
        return [sys.executable, str(found)]
    if not os.access(found, os.X_OK):
        raise GameError(f"The build {found} is not executable; allow it with chmod +x.")
    return [str(found)]


def _executables(path: Path) -> list[Path]:
    """The file itself, or the game in a macOS bundle or in the folder of a Windows build."""
    if not os.path.isdir(path):
        return [path] if os.path.isfile(path) else []
    inside = sorted([*path.glob("Contents/MacOS/[!.]*"), *path.glob("*.exe")], key=lambda f: (f.stem != path.stem, f))
    return [file for file in inside if not file.name.startswith("UnityCrashHandler")]


class Process:
    """A running build, in a process group of its own, so that Ctrl-C reaches only the trainer."""

    def __init__(self, arguments: Sequence[str]) -> None:
        group: dict[str, Any]
        with contextlib.ExitStack() as cleanup:
            self._errors = cleanup.enter_context(tempfile.TemporaryFile())
            if sys.platform == "win32":
                group = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
            else:
                watchdog = subprocess.Popen(_WATCHDOG, stdin=subprocess.PIPE, process_group=0)
                cleanup.enter_context(watchdog)
                cleanup.callback(_kill_group, watchdog.pid)
                group = {"process_group": watchdog.pid}
            try:
                self._build = subprocess.Popen(
                    arguments, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=self._errors, **group
                )
            except OSError as error:
                raise GameError(
                    f"The build {arguments[0]} cannot be started ({error.strerror}); is it built for this platform?"
                ) from None
            cleanup.callback(self._build.wait)
            cleanup.callback(self._build.kill)
            self._cleanup = cleanup.pop_all()

    def ending(self) -> str | None:
        """How it has ended, as a clause with the last line of its errors. None while it runs."""
        if (code := self._build.poll()) is None:
            return None
        self._errors.seek(max(0, self._errors.seek(0, os.SEEK_END) - 200))
        last_lines = self._errors.read().decode(errors="replace").strip().splitlines()
        how = f"ended with exit code {code}" if code >= 0 else f"was ended by signal {-code}"
        return f"{how} ({last_lines[-1].strip()})" if last_lines else how

    def wait(self, timeout: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._build.wait(max(timeout, 0))

    def kill(self) -> None:
        """End it at once, with whatever it has started."""
        self._cleanup.close()


def _kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS says the latter of a group that has ended.
        os.killpg(leader, signal.SIGKILL)
