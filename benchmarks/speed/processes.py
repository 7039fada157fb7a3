"""Starting each measurement in a process of its own, and the peers' in an environment of their own."""

import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.speed.workloads import Work

ROOT = Path(__file__).parents[2]
PEERS = ROOT / ".venv-peers"
_REQUIREMENTS = Path(__file__).with_name("peers.txt")
_MODULES = {"jaxrl": "ours", "Rejax": "rejax_peer", "SB3": "sb3_peer", "SBX": "sb3_peer"}
_TASKS = {"SB3": "stable_baselines3", "SBX": "sbx"}
# Each library is measured as it installs, and compiles from nothing.
_CLEAN = {
    name: value for name, value in os.environ.items() if not name.startswith(("XLA_FLAGS", "JAX_COMP", "OMP_", "PJRT_"))
}


def install_peers() -> None:
    """With the JAX that jaxrl has, for the same accelerator. A peer that fails to install is reported as missing."""
    installed = {distribution.name.replace("_", "-") for distribution in importlib.metadata.distributions()}
    plugins = {"jax-cuda12-plugin": "cuda12", "jax-cuda13-plugin": "cuda13", "libtpu": "tpu"}
    extras = ",".join(extra for name, extra in plugins.items() if name in installed)
    jax = f"jax[{extras}]=={importlib.metadata.version('jax')}"
    stamp, wanted = PEERS / "installed.txt", f"{jax}\n{_REQUIREMENTS.read_text()}"
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing the peers in {PEERS.name}.", file=sys.stderr)
    pip = [PEERS / "bin" / "python", "-m", "pip", "install", "--quiet"]
    commands: list[Any] = [
        [sys.executable, "-m", "venv", PEERS],
        [*pip, "torch==2.13.0"],
        [*pip, jax, "-r", _REQUIREMENTS],
    ]
    if all(subprocess.run(command).returncode == 0 for command in commands):
        stamp.write_text(wanted)


def run(library: str, task: str, work: Work) -> dict[str, Any]:
    """The result, or under `missing` why there is none."""
    python = sys.executable if library == "jaxrl" else PEERS / "bin" / "python"
    command = [
        python,
        "-m",
        f"benchmarks.speed.{_MODULES[library]}",
        _TASKS.get(library, task),
        json.dumps(work._asdict()),
    ]
    try:
        done = subprocess.run(command, cwd=ROOT, env=_CLEAN, capture_output=True, text=True)
    except FileNotFoundError:
        return {"missing": f"{PEERS.name} is not installed"}
    if done.returncode:
        return {"missing": (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1]}
    return json.loads(done.stdout.splitlines()[-1])


def two_starts() -> dict[str, float]:
    """The seconds that the command takes for one update, from start to exit, with an empty cache and then again."""
    seconds = {}
    with tempfile.TemporaryDirectory() as cache:
        for name in ("first", "second"):
            command = [sys.executable, "-m", "jaxrl", "train", "CartPole-v1", "--steps", "1"]
            began = time.perf_counter()
            subprocess.run(command, env=_CLEAN | {"JAX_COMPILATION_CACHE_DIR": cache}, capture_output=True, check=True)
            seconds[name] = time.perf_counter() - began
    return seconds
