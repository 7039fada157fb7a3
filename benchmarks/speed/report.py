"""The speed benchmark's results as Markdown and JSON. A figure is the median over the turns, with its range."""

import json
import math
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.speed.turns import Row
from benchmarks.speed.worker import Result
from jaxrl._base import files

FORMAT = 2
# Of CartPole with 64 × 64 networks: two operations for each weight, once to act and three times in each of 4 epochs.
_FLOPS_PER_STEP = 2 * (2 * (4 * 64 + 64 * 64) + 3 * 64) * (1 + 3 * 4)
_CHECKPOINT_INTERVAL = 30
_Lines = Iterator[list[str]]


def write(results: Result, stem: Path) -> None:
    """`results` has "machine", and "rows" by their kind and then their name. It may have lines of "notes"."""
    for suffix, text in ((".json", json.dumps({"format": FORMAT} | results, indent=1)), (".md", markdown(results))):
        with files.atomic_path(stem.with_suffix(suffix)) as path:
            path.write_text(text + "\n", "utf-8")


def markdown(results: Result) -> str:
    machine, rows = results["machine"], results["rows"]
    host = f"{machine['cores']} cores of {machine['processor']}"
    cards = "" if machine["backend"] == "cpu" else f"{len(machine['devices'])} × {machine['devices'][0]}, with "
    versions = {
        name: own["version"]
        for kind in ("speed", "seconds", "solve")
        for row in rows.get(kind, {}).values()
        for name, own in row.items()
        if "version" in own and name.isalnum()
    }
    libraries = "".join(f", {name} {version}" for name, version in versions.items())
    parts = [
        f"{cards}{host}. Python {machine['python']}, jax {machine['jax']}{libraries}. "
        f"Large float32 products reach {machine['peak_flops'] / 1e9:,.0f} GFLOP/s.",
        *results.get("notes", []),
    ]
    for kind, lines in {"speed": _speed, "seconds": _seconds, "solve": _solve, "kernels": _kernels}.items():
        if kind in rows:
            header, *body = lines(rows[kind], machine)
            parts.append("\n".join(_line(cells, len(header)) for cells in [header, ["---"] * len(header), *body]))
    return "\n\n".join(parts)


def spread(values: Sequence[float], form: str, unit: str = "") -> str:
    """
    >>> spread([3, 1, 2.5], ".1f", " s")
    '2.5 s (1.0 to 3.0)'
    """
    if not values:
        return ""
    span = f" ({min(values):{form}} to {max(values):{form}})" if len(values) > 1 else ""
    return f"{statistics.median(values):{form}}{unit}{span}"


def ratio(above: Result, below: Result, name: str) -> str:
    """Turn by turn, since within a turn both have met much the same machine."""
    pairs = zip(_values(above, name), _values(below, name), strict=False)
    return "" if above is below else spread([upper / lower for upper, lower in pairs], ".2f", "×")


def _values(own: Result, name: str) -> list[float]:
    return [turn[name] for turn in own["turns"] if name in turn]


def _line(cells: list[str], width: int) -> str:
    cleaned = [" ".join(cell.replace("|", "/").split()) for cell in cells]
    return f"| {' | '.join(cleaned + [''] * (width - len(cells)))} |"


def _contenders(rows: dict[str, Row]) -> Iterator[tuple[list[str], Result, Result]]:
    """The first three cells, the contender's results, and those of the first in its row."""
    for work, row in rows.items():
        for name, own in row.items():
            threads = f", threads: {own['threads']}" if "threads" in own else ""
            turns = f"{len(own['turns'])}, missing: {own['missing']}" if "missing" in own else str(len(own["turns"]))
            yield [work, name + threads, turns], own, next(iter(row.values()))


def _peak(own: Result, name: str) -> str:
    return f"{max(values):,.0f} MB" if (values := _values(own, name)) else ""


def _speed(rows: dict[str, Row], machine: Result) -> _Lines:
    memories = {"host_megabytes": "Host memory"} | (
        {} if machine["backend"] == "cpu" else {"card_megabytes": "Card memory"}
    )
    yield [
        "Work",
        "Contender",
        "Turns",
        "Steps/s",
        "The first's speed over this",
        "One call",
        "Compile, once",
        *memories.values(),
        "Of peak FLOP/s",
    ]
    for cells, own, first in _contenders(rows):
        speeds, seconds = _values(own, "steps_per_second"), _values(own, "seconds")
        has_share = speeds and cells[0] in ("small", "relu", "wide", "sweep")
        yield [
            *cells,
            spread([speed / 1e3 for speed in speeds], ",.1f" if min(speeds, default=0) > 5e3 else ".2f", "k"),
            ratio(first, own, "steps_per_second"),
            f"{own['turns'][0]['updates']:,} updates, {statistics.median(seconds):.1f} s" if seconds else "",
            f"{own['compile']:.1f} s" if "compile" in own and not cells[1].startswith("SB3") else "",
            *(_peak(own, name) for name in memories),
            f"{statistics.median(speeds) * _FLOPS_PER_STEP / machine['peak_flops']:.0%}" if has_share else "",
        ]


def _seconds(rows: dict[str, Row], _: Result) -> _Lines:
    yield ["Work", "Contender", "Turns", "Time", "The first's time over this", "Host memory", "Note"]
    for cells, own, first in _contenders(rows):
        shares = [100 * seconds / _CHECKPOINT_INTERVAL for seconds in _values(own, "checkpoint_seconds")]
        note = f"checkpoints take {spread(shares, '.2f', '%')} of the time" if shares else ""
        times = spread(_values(own, "seconds"), ".2f", " s")
        yield [*cells, times, ratio(first, own, "seconds"), _peak(own, "host_megabytes"), note]


def _solve(rows: dict[str, Row], _: Result) -> _Lines:
    """A run that did not solve counts with the time at which it ended, so its figures are bounds."""
    yield ["Work", "Contender", "Seeds", "Solved", "Time, with compiling", "jaxrl's time over this", "Steps"]
    for work, row in rows.items():
        peers = {name: own for name, own in list(row.items())[1:] if _median_to_solve(own) < math.inf}
        fastest = min(peers.values(), key=_median_to_solve, default=None)
        for cells, own, first in _contenders({work: row}):
            steps, times = [value / 1e3 for value in _values(own, "steps") if value], _values(own, "seconds")
            bound = {(True, False): "under ", (False, True): "over "}.get(
                (_always_solves(first), _always_solves(own)), ""
            )
            share = ratio(first, own, "seconds") if _always_solves(first) or _always_solves(own) else ""
            yield [
                *cells,
                str(len(steps)),
                ("" if _always_solves(own) else "over ") + spread(times, ".1f", " s"),
                (bound + share if share else "") + (", the fastest peer" if own is fastest else ""),
                spread(steps, ".0f", "k"),
            ]


def _always_solves(own: Result) -> bool:
    return all(_values(own, "steps"))


def _median_to_solve(own: Result) -> float:
    return statistics.median([turn["seconds"] if turn["steps"] else math.inf for turn in own["turns"]] or [math.inf])


def _kernels(rows: dict[str, Row], _: Result) -> _Lines:
    yield ["Work", "Contender", "Turns", "Kernels in a rollout step", "In a minibatch step"]
    for cells, own, _first in _contenders(rows):
        yield [*cells, *(spread(_values(own, name), ".0f") for name in ("rollout_step", "minibatch_step"))]


def draw(rows: dict[str, Row], path: Path) -> None:
    """A bar for each contender of the rows of speeds."""
    from matplotlib.figure import Figure  # The GPU's command draws nothing, and needs no matplotlib.

    speeds = {
        f"{work}: {name}": _values(own, "steps_per_second") for work, row in rows.items() for name, own in row.items()
    }
    bars = {label: statistics.median(values) for label, values in speeds.items() if values}
    figure = Figure(figsize=(10, 1 + 0.25 * len(bars)), layout="constrained")
    panel = figure.subplots()
    drawn = panel.barh(list(bars), list(bars.values()), color=["C0" if "jaxrl" in label else "C7" for label in bars])
    panel.bar_label(drawn, [f"{speed / 1e3:,.1f}k" for speed in bars.values()], padding=3, fontsize=8)
    panel.invert_yaxis()
    panel.set(xlabel="env steps per second", xmargin=0.1)
    with files.atomic_path(path) as temporary:
        figure.savefig(temporary, dpi=100)
