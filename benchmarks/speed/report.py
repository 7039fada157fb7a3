"""The speed benchmark's results as Markdown tables and a picture."""

import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

# Of CartPole with 64 × 64 networks: two operations for each weight, once to act and three times in each of 4 epochs.
_FLOPS_PER_STEP = 2 * (2 * (4 * 64 + 64 * 64) + 3 * 64) * (1 + 3 * 4)
_CHECKPOINT_INTERVAL = 30


def median(turns: list[dict[str, Any]], name: str) -> float:
    return statistics.median(turn[name] for turn in turns)


def tables(results: dict[str, Any]) -> str:
    machine = results["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    parts = [
        f"{machine['cores']} cores of {machine['processor']}; JAX sees {', '.join(machine['devices'])}; {versions}. "
        f"Large float32 products reach {machine['peak_flops'] / 1e9:,.0f} GFLOP/s."
    ]
    for name, rows in [("comparisons", _comparisons), ("kernels", _kernels), ("solve", _solve), ("scaling", _scaling)]:
        if name in results:
            header, *body = rows(results[name], machine)
            parts.append("\n".join(map(_line, [header, ["---"] * len(header), *body])))
    if "start" in results:
        first, second = (median(results["start"], name) for name in ("first", "second"))
        parts.append(
            f"The command's first start takes {first:.1f} s and its second {second:.1f} s: {second / first:.2f}×."
        )
    return "\n\n".join(parts)


def _line(cells: Iterable[Any]) -> str:
    return f"| {' | '.join(' '.join(str(cell).replace('|', '/').split()) for cell in cells)} |"


def _missing(turns: list[dict[str, Any]]) -> str | None:
    return next((f"missing: {turn['missing']}" for turn in turns if "missing" in turn), None)


def _ratio(ours: list[dict[str, Any]], theirs: list[dict[str, Any]], name: str) -> str:
    """The median and the range over the turns. Within a turn, both sides have met much the same machine."""
    ratios = [own[name] / other[name] for own, other in zip(ours, theirs, strict=True)]
    return f"{statistics.median(ratios):.2f}×" + f" ({min(ratios):.2f} to {max(ratios):.2f})" * (len(ratios) > 1)


def _comparisons(section: dict[str, Any], machine: dict[str, Any]) -> Iterator[list[Any]]:
    yield [
        "Work",
        "Library",
        "Steps/s",
        "Range",
        "jaxrl's speed",
        "Compile",
        "jaxrl's compile",
        "Peak memory",
        "Of peak FLOP/s",
    ]
    for work, contenders in section.items():
        for name, turns in contenders.items():
            if _missing(turns):
                yield [work, name, _missing(turns), *[""] * 6]
                continue
            speed, speeds = median(turns, "steps_per_second"), [turn["steps_per_second"] / 1e3 for turn in turns]
            is_peer = not name.startswith("jaxrl") and not _missing(contenders["jaxrl"])
            yield [
                work,
                name,
                f"{speed / 1e3:,.1f}k",
                f"{min(speeds):,.1f}k to {max(speeds):,.1f}k",
                _ratio(contenders["jaxrl"], turns, "steps_per_second") if is_peer else "",
                "" if name == "SB3" else f"{median(turns, 'compile'):.1f} s",
                _ratio(contenders["jaxrl"], turns, "compile") if is_peer and name != "SB3" else "",
                f"{median(turns, 'peak_megabytes'):,.0f} MB",
                f"{speed * _FLOPS_PER_STEP / machine['peak_flops']:.0%}" if work in ("small", "wide", "sweep") else "",
            ]


def _kernels(section: dict[str, Any], _: Any) -> Iterator[list[Any]]:
    yield ["Kernels", "Each rollout step", "Each minibatch step"]
    for name, counts in section.items():
        yield [name, _missing([counts]) or counts["rollout_step"], counts.get("minibatch_step", "")]


def _solve(section: list[dict[str, Any]], _: Any) -> Iterator[list[Any]]:
    yield ["Time to solve CartPole, compiling included", "Each seed"]
    for name in dict.fromkeys(turn["library"] for turn in section):
        turns = [turn for turn in section if turn["library"] == name]
        times = (f"{t['seconds']:.1f} s ({t['steps'] // 1000}k steps)" if t["seconds"] else "not solved" for t in turns)
        yield [name, _missing(turns) or ", ".join(times)]


def _scaling(section: dict[str, Any], _: Any) -> Iterator[list[Any]]:
    yield ["More of", "Count", "Seconds", "Against the row above", "Peak memory", "Checkpoints' share of the time"]
    for axis, points in section.items():
        before = None
        for count, point in points.items():
            if _missing([point]):
                yield [axis, count, _missing([point]), "", "", ""]
                continue
            seconds, saving = point["seconds"], point.get("checkpoint_seconds")
            ratio, share = (
                f"{seconds / before:.2f}×" if before else "",
                f"{saving / _CHECKPOINT_INTERVAL:.2%}" if saving else "",
            )
            yield [axis, f"{int(count):,}", f"{seconds:.3f}", ratio, f"{point['peak_megabytes']:,.0f} MB", share]
            before = seconds


def draw(results: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(10, 7), layout="constrained")
    panels = figure.subplot_mosaic([["peers"] * 3, ["envs", "seeds", "devices"]], height_ratios=[2, 1])
    bars = {
        f"{work}: {name}": median(turns, "steps_per_second")
        for work, contenders in results.get("comparisons", {}).items()
        for name, turns in contenders.items()
        if not _missing(turns)
    }
    drawn = panels["peers"].barh(list(bars), list(bars.values()), color=["C0" if "jaxrl" in n else "C7" for n in bars])
    panels["peers"].bar_label(drawn, [f"{speed / 1e3:,.1f}k" for speed in bars.values()], padding=3, fontsize=8)
    panels["peers"].invert_yaxis()
    panels["peers"].set(xlabel="env steps per second", xmargin=0.1)
    for axis in ("envs", "seeds", "devices"):
        points = {k: point for k, point in results.get("scaling", {}).get(axis, {}).items() if "missing" not in point}
        panels[axis].plot(list(map(str, points)), [point["steps_per_second"] for point in points.values()], "o-")
        panels[axis].set(xlabel=axis, ylabel="env steps per second" * (axis == "envs"))
        panels[axis].set_ylim(0, 1.1 * panels[axis].get_ylim()[1])
    figure.savefig(path, dpi=100)
