"""What the command sets up for its own process: devices, other hosts, the compile cache, warnings and signals."""

import contextlib
import os
import re
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path

import click
import jax
import platformdirs

from jaxrl._base import UsageError
from jaxrl.backend import devices, trace_cache
from jaxrl.config import scalars
from jaxrl.config.scalars import Scalar
from jaxrl.core import Agent
from jaxrl.envs import registry

MOST_CACHE_BYTES = 2**30
_SECONDS_TO_NOTICE_A_DEATH = 20  # The surviving processes cannot exit before this.
_CLUSTER = ("JAX_COORDINATOR_ADDRESS", "JAX_NUM_PROCESSES", "JAX_PROCESS_ID")
_CACHE_TROUBLE = re.compile(r"Error (?:reading|writing) persistent compilation cache entry for '([\w.-]+)'")
_cache_folder: Path | None = None


def set_up() -> None:
    """Take all cores, unless the user has set their number, and turn the compile cache on."""
    if "JAX_NUM_CPU_DEVICES" not in os.environ and "host_platform_device_count" not in os.environ.get("XLA_FLAGS", ""):
        devices.use_all_cores()
    _use_compile_cache()


def join_cluster() -> None:
    """Find the other processes of a `--distributed` run."""
    address = os.environ.get(_CLUSTER[0])
    count, index = (
        scalars.count(name, Scalar(os.environ[name]), minimum=0) if name in os.environ else None
        for name in _CLUSTER[1:]
    )
    method = None if None in (address, count, index) else "deactivate"
    if address is not None and not re.fullmatch(r".+:[0-9]+", address):
        raise UsageError(f"{_CLUSTER[0]}={address!r} must be HOST:PORT.")
    if count is not None and index is not None and index >= count:
        raise UsageError(f"{_CLUSTER[2]}={index} must be below {_CLUSTER[1]}={count}; it counts from 0.")
    # JAX would listen on all interfaces, even for processes on one machine.
    bind = address if address is not None and address.startswith(("127.", "localhost:", "[::1]:")) else None
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    try:
        jax.distributed.initialize(
            address,
            count,
            index,
            cluster_detection_method=method,
            coordinator_bind_address=bind,
            heartbeat_timeout_seconds=_SECONDS_TO_NOTICE_A_DEATH,
        )
    except ValueError as error:
        raise UsageError(f"--distributed needs SLURM, Open MPI, or all of {', '.join(_CLUSTER)}: {error}") from error


def _use_compile_cache() -> None:
    """Keep compiled programs between starts. JAX's own variables move the cache or turn it off."""
    global _cache_folder
    if not jax.config.values["jax_enable_compilation_cache"]:
        return
    if not _jax_cache_folder():
        folder = platformdirs.user_cache_path("jaxrl") / "compiled"
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)  # Private, because it holds executable code.
            trim(folder, MOST_CACHE_BYTES)
        except OSError:
            return
        jax.config.update("jax_compilation_cache_dir", str(folder))
    if "://" not in _jax_cache_folder():
        _cache_folder = Path(_jax_cache_folder())
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _jax_cache_folder() -> str:
    return jax.config.values["jax_compilation_cache_dir"]


def cache_traces(agent: Agent) -> None:
    """Let the next start skip tracing too, unless code of another library is traced or other processes take part."""
    is_ours = not agent.source.is_traceable or type(agent.env) in registry.BUILT_IN.values()
    if _cache_folder is not None and is_ours and jax.process_count() == 1:
        trace_cache.store_in(_cache_folder)


def trim(folder: Path, most_bytes: int) -> None:
    """Delete the least recently used entries. JAX's own limit is slow: it lists the folder for every new entry."""
    entries = {}
    for path in filter(Path.is_file, folder.rglob("*")):  # XLA keeps what it has autotuned in a folder of its own.
        with contextlib.suppress(FileNotFoundError):  # Another process may be trimming too.
            entries[path] = path.stat()
    for path, facts in sorted(entries.items(), key=lambda entry: -max(entry[1].st_atime, entry[1].st_mtime)):
        most_bytes -= facts.st_size
        if most_bytes < 0:
            path.unlink(missing_ok=True)


@contextlib.contextmanager
def plain_warnings() -> Iterator[None]:
    """Show each warning once and in one line. A cache entry that cannot be read or written is quietly dropped."""
    shown: set[str] = set()

    def show(message: object, *_: object) -> None:
        text = " ".join(click.unstyle(str(message)).removeprefix("WARN: ").split())
        if found := _CACHE_TROUBLE.match(text):
            # A kill can cut an entry short, and JAX never writes over one.
            with contextlib.suppress(OSError):
                for entry in Path(_jax_cache_folder()).glob(f"{found[1]}-*"):
                    entry.unlink()
        elif text not in shown:
            shown.add(text)
            print(f"Warning: {text}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.showwarning = show  # type: ignore[assignment]
        yield


@contextlib.contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """Let SIGTERM run the clean-up of a file that is half written."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
