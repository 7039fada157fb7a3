"""Starting workers, and asking them for measurements."""

import contextlib
import json
import math
import os
import select
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.speed import environments
from benchmarks.speed.environments import ROOT
from benchmarks.speed.worker import Result
from benchmarks.speed.workloads import Work

_MODULES = {"jaxrl": "ours", "Rejax": "rejax_peer", "SB3": "sb3_peer", "SBX": "sb3_peer", "RLtools": "rltools_peer"}
_TUNING = ("XLA_", "JAX_COMP", "JAX_NUM_CPU", "OMP_", "OPENBLAS_", "MKL_", "PJRT_", "PYTHONDONTWRITEBYTECODE")
# jaxrl comes from the checkout that is the working directory, and the worker from this one.
_IN_CHECKOUT = f"import jaxrl, runpy, sys; sys.path[0] = {str(ROOT)!r}; runpy.run_module({{!r}}, run_name='__main__')"
OUT_OF_TIME = "the time ran out"


class Contender(NamedTuple):
    """A library and its work. `checkout` is the root of another checkout, whose jaxrl is then measured."""

    library: str
    work: Work
    checkout: Path | None = None

    def command(self) -> list[str]:
        module = f"benchmarks.speed.{_MODULES[self.library]}"
        code = ["-m", module] if self.checkout is None else ["-c", _IN_CHECKOUT.format(module)]
        return [str(environments.python(self.library)), *code, json.dumps(self.work._asdict())]


def beside(work: Work, *peers: str) -> dict[str, Contender]:
    return {library: Contender(library, work) for library in ("jaxrl", *peers)}


class NoAnswerError(Exception):
    """Why a worker has no result."""


def variables() -> dict[str, str]:
    """This process's environment without its tuning and caches. Workers share a card, so none reserves memory."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(_TUNING)}
    return kept | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


def last_error(printed: str, status: int) -> str:
    """One line for a failed process. JAX ends a traceback with a note, and a crash may leave no error at all."""
    lines = [line for line in printed.splitlines() if line.strip()]
    errors = [line for line in lines if line.partition(":")[0].endswith(("Error", "Exception"))]
    return errors[-1] if errors else "; ".join([f"exit status {status}", *lines[-1:]])


class Worker:
    """A process that `worker.serve` runs. No answer is awaited beyond `deadline`, a time of `time.monotonic`."""

    def __init__(self, contender: Contender, deadline: float = math.inf) -> None:
        if not environments.is_installed(contender.library):
            raise NoAnswerError(f"{contender.library} is not installed")
        self._deadline, self._errors = deadline, tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._errors, "bufsize": 0}
        on_cpu = {"JAX_PLATFORMS": "cpu"} if contender.library == "SBX" else {}
        self._process = subprocess.Popen(
            contender.command(), cwd=contender.checkout or ROOT, env=variables() | on_cpu, **pipes
        )

    def answer(self) -> Result:
        """The next one. The first describes the library, and comes unasked once that is imported."""
        left = None if self._deadline == math.inf else max(self._deadline - time.monotonic(), 0)
        if not select.select([self._process.stdout], [], [], left)[0]:
            raise NoAnswerError(OUT_OF_TIME)
        if line := self._process.stdout.readline():
            return json.loads(line)
        self.stop()
        self._errors.seek(0)
        raise NoAnswerError(last_error(self._errors.read(), self._process.returncode))

    def ask(self, task: str, **arguments: Any) -> Result:
        with contextlib.suppress(BrokenPipeError):  # The answer will say why it has ended.
            self._process.stdin.write(json.dumps([task, arguments]).encode() + b"\n")
        return self.answer()

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        self.stop()
        for file in (self._process.stdin, self._process.stdout, self._errors):
            file.close()
