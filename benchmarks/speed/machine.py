"""What the benchmark runs on."""

import os
import platform
import subprocess
import sys
from pathlib import Path

from benchmarks.speed import turns, worker
from benchmarks.speed.processes import Contender
from benchmarks.speed.worker import Result
from benchmarks.speed.workloads import SMALL


def describe(deadline: float) -> Result:
    """The host, and the devices that jaxrl's JAX finds."""
    found = turns.task("peak_flops", {"jaxrl": Contender("jaxrl", SMALL._replace(devices=1))}, 1, deadline)["jaxrl"]
    if "missing" in found:
        sys.exit(f"jaxrl does not start: {found['missing']}")
    host = {"processor": _processor(), "cores": worker.cores(), "python": platform.python_version()}
    return (
        host
        | {name: found[name] for name in ("backend", "devices", "jax")}
        | {"peak_flops": found["turns"][0]["peak_flops"]}
    )


def nvidia_cards() -> list[str]:
    """The names of the cards that NVIDIA's driver reports, whether or not JAX can use them."""
    command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return []


def refuse_an_unused_card(backend: str) -> None:
    """Figures from the CPU of a machine with a GPU would be taken for the GPU's, unless the user has asked for them."""
    if backend == "cpu" and os.environ.get("JAX_PLATFORMS") != "cpu" and (cards := nvidia_cards()):
        sys.exit(
            f"This machine has a GPU ({cards[0]}), but JAX sees only the CPU. Run `make benchmark-gpu`, or install "
            '".[cuda]" in this environment. To measure the CPU, set JAX_PLATFORMS=cpu.'
        )


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    return next(
        (line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.processor()
    )
