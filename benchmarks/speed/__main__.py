"""PPO's speed beside Rejax, Stable-Baselines3 and SBX, on whatever devices JAX finds. Keep the machine quiet.

The libraries take turns, each measurement in a new process. It prints tables, and writes speed.json and speed.png.
"""

import argparse
import json
import os
import platform
import sys
from pathlib import Path
from typing import Any

from benchmarks.speed import processes, report
from benchmarks.speed.workloads import BREAKOUT, HOST_CARTPOLE, HOST_HOPPER, SMALL, SWEEP, WIDE, Work

COMPARISONS = {
    "small": (SMALL, ["Rejax"]),
    "wide": (WIDE, ["Rejax"]),
    "sweep": (SWEEP, ["Rejax"]),
    "breakout": (BREAKOUT, ["Rejax"]),
    "host-cartpole": (HOST_CARTPOLE, ["SB3", "SBX"]),
    "host-hopper": (HOST_HOPPER, ["SB3", "SBX"]),
}
VARIANTS = {"wide": ["jaxrl, one device"], "sweep": ["Rejax, all devices"]}
SECTIONS = (*COMPARISONS, "start", "kernels", "solve", "scaling")


def measure(contender: str, task: str, work: Work) -> dict[str, Any]:
    """jaxrl runs as its command does, with each core as a device, unless `work` says otherwise."""
    library, _, note = contender.partition(", ")
    if work.devices is None and (contender == "jaxrl" or note == "all devices"):
        work = work._replace(devices=0)
    print(f"{contender}: {task} of {work}", file=sys.stderr)
    return processes.run(library, task, work)


def compare(name: str, rounds: int, is_quick: bool) -> dict[str, list[dict[str, Any]]]:
    work, peers = COMPARISONS[name]
    work = work._replace(repeats=1) if is_quick else work
    rounds = 2 * rounds + 1 if name == "small" and not is_quick else rounds  # Its margins are the narrowest.
    contenders = ["jaxrl", *peers, *([] if is_quick else VARIANTS.get(name, []))]
    turns = [[measure(contender, "throughput", work) for contender in contenders] for _ in range(rounds)]
    return dict(zip(contenders, map(list, zip(*turns, strict=True)), strict=True))


def scaling(machine: dict[str, Any], is_quick: bool) -> dict[str, dict[int, dict[str, Any]]]:
    """Each axis by factors of ten, with the same number of updates."""
    on_cpu, length = machine["backend"] == "cpu", 1500 // (3 if is_quick else 1)
    sizes = [1, 10, 100, 1000][: 3 - is_quick if on_cpu else 4]
    short = SMALL._replace(updates=10 if on_cpu and not is_quick else 50)
    counts = sorted({1, *(2**k for k in range(8) if 2**k <= machine["cores"])}) if on_cpu else []
    return {
        "envs": {4 * k: measure("jaxrl", "throughput", short._replace(num_envs=4 * k)) for k in sizes},
        "seeds": {
            2 * k: measure("jaxrl", "throughput", short._replace(seeds=2 * k, updates=short.updates // 2))
            for k in sizes
        },
        "steps": {512 * length * k: measure("jaxrl", "long_run", SMALL._replace(updates=length * k)) for k in (1, 10)},
        "devices": {count: measure("jaxrl", "throughput", WIDE._replace(devices=count, updates=6)) for count in counts},
    }


def describe_machine() -> dict[str, Any]:
    processor, cpuinfo = platform.processor(), Path("/proc/cpuinfo")
    if cpuinfo.exists():
        names = [
            line.split(":")[1].strip() for line in cpuinfo.read_text().splitlines() if line.startswith("model name")
        ]
        processor = names[0] if names else processor
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    found = processes.run("jaxrl", "machine", SMALL)
    if "missing" in found:
        sys.exit(f"jaxrl does not run: {found['missing']}")
    return {"processor": processor, "cores": cores, "python": platform.python_version()} | found


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"some of {', '.join(SECTIONS)}")
    parser.add_argument(
        "--quick", action="store_true", help="one turn of one timed call, fewer variants and smaller sizes"
    )
    parser.add_argument("--turns", type=int, help="of each library; 3 by default, and twice that plus one for small")
    parser.add_argument("--out", type=Path, default=processes.ROOT / "benchmarks" / "results")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {min(unknown)!r}; choose from {', '.join(SECTIONS)}")
    processes.install_peers()
    rounds, results = options.turns or (1 if options.quick else 3), {"format": 1, "machine": describe_machine()}
    options.out.mkdir(parents=True, exist_ok=True)
    for name in options.sections or SECTIONS:
        if name in COMPARISONS:
            results.setdefault("comparisons", {})[name] = compare(name, rounds, options.quick)
        elif name == "start":
            results[name] = [processes.two_starts() for _ in range(rounds)]
        elif name == "kernels":
            results[name] = {library: measure(library, name, SMALL) for library in ("jaxrl", "Rejax")}
        elif name == "solve":
            turns = [(library, SMALL._replace(seeds=seed)) for seed in range(rounds) for library in ("jaxrl", "Rejax")]
            results[name] = [{"library": library} | measure(library, name, work) for library, work in turns]
        else:
            results[name] = scaling(results["machine"], options.quick)
        (options.out / "speed.json").write_text(json.dumps(results, indent=1) + "\n")
    print(report.tables(results))
    report.draw(results, options.out / "speed.png")


if __name__ == "__main__":
    main()
