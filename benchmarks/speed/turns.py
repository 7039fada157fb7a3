"""How libraries are timed: one at a time and in turns, so that all meet much the same machine."""

import contextlib
import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping

from benchmarks.speed import processes
from benchmarks.speed.processes import Contender, NoAnswerError, Worker
from benchmarks.speed.worker import Result

Row = dict[str, Result]
"""For each contender: its description, its results under "turns", and under "missing" why there are no more."""
Contenders = Mapping[str, Contender]

LEAST_SECONDS = 1.0
_FIRST_MARGIN, _AIMED_SECONDS, _MOST_SECONDS = 1.2, 1.6, 5.0
_MOST_SOLVE_SECONDS, _SOLVE_PATIENCE = 120.0, 1.5


def throughput(contenders: Contenders, turns: int, deadline: float = math.inf) -> Row:
    """Each contender keeps one process, which compiles once and then makes one timed call in each turn.

    If a call is too short, all get more updates by one factor and the turns begin again. A slow contender gets no more
    than it can do in `_MOST_SECONDS`.
    """
    row: Row = {name: {"turns": []} for name in contenders}
    updates = {name: contender.work.updates for name, contender in contenders.items()}
    with contextlib.ExitStack() as stack:
        workers: dict[str, Worker] = {}

        def each(names: list[str], action: Callable[[str], Result]) -> dict[str, Result]:
            results = {}
            for name in (name for name in names if "missing" not in row[name]):
                with _noting_failure(row[name]):
                    results[name] = action(name)
                if "missing" in row[name] and name in workers:
                    workers[name].stop()
            return results

        def launch(name: str) -> Result:
            workers[name] = stack.enter_context(contextlib.closing(Worker(contenders[name], deadline)))
            return {}

        def call(name: str) -> Result:
            work, result = contenders[name].work, workers[name].ask("train", updates=updates[name])
            steps = updates[name] * work.steps_per_update * work.seeds
            return result | {"updates": updates[name], "steps_per_second": steps / result["seconds"]}

        each(list(row), launch)  # They import side by side, and all have finished before anything is timed.
        each(list(row), lambda name: _describe(row, name, workers[name]))
        first, done = each(list(row), call), 0
        while done < turns and (results := each(_rotated(list(row), done), call)):
            for name, result in results.items():
                row[name].setdefault("compile", first[name]["seconds"] - result["seconds"])
                row[name]["turns"].append(result)
            shortest, done = min(result["seconds"] for result in results.values()), done + 1
            if shortest < LEAST_SECONDS * (_FIRST_MARGIN if done == 1 else 1):
                factors = {
                    name: min(_AIMED_SECONDS / shortest, _MOST_SECONDS / r["seconds"]) for name, r in results.items()
                }
                longer, done = [name for name, factor in factors.items() if factor > 1], 0
                updates |= {name: math.ceil(updates[name] * factors[name]) for name in longer}
                for own in row.values():
                    own["turns"].clear()
                each(longer, call)  # A new length may be a new program.
    return row


def in_new_processes(
    contenders: Contenders, turns: int, measure: Callable[[Worker, str, int], Result], deadline: float = math.inf
) -> Row:
    """For what only a first use shows. `measure` gets a new worker, its contender's name and the turn."""
    row: Row = {name: {"turns": []} for name in contenders}
    for turn in range(turns):
        for name in (name for name in row if "missing" not in row[name]):
            with _noting_failure(row[name]), contextlib.closing(Worker(contenders[name], deadline)) as worker:
                _describe(row, name, worker)
                row[name]["turns"].append(measure(worker, name, turn))
    return row


def task(name: str, contenders: Contenders, turns: int, deadline: float = math.inf) -> Row:
    return in_new_processes(contenders, turns, lambda worker, *_: worker.ask(name), deadline)


def compile_time(contenders: Contenders, turns: int, deadline: float = math.inf) -> Row:
    """What building the agent and a first short call take beyond a second call."""

    def measure(worker: Worker, name: str, _: int) -> Result:
        first, second = (worker.ask("train", updates=contenders[name].work.updates) for _ in range(2))
        return second | {"seconds": first["seconds"] - second["seconds"]}

    return in_new_processes(contenders, turns, measure, deadline)


def time_to_solve(contenders: Contenders, turns: int) -> Row:
    """The turn is the seed. A peer is stopped once it is well behind another peer, and then has no "steps"."""
    best_peer: dict[int, float] = {}

    def measure(worker: Worker, name: str, turn: int) -> Result:
        most_seconds = min(_SOLVE_PATIENCE * best_peer.get(turn, math.inf), _MOST_SOLVE_SECONDS)
        result = worker.ask("solve", seed=turn, most_seconds=most_seconds)
        if result["steps"] and contenders[name].library != "jaxrl":
            best_peer[turn] = min(result["seconds"], best_peer.get(turn, math.inf))
        return result

    return in_new_processes(contenders, turns, measure)


def two_starts(turns: int) -> Row:
    """The seconds that the command takes for one update, from start to exit, with an empty cache and then again."""
    row: Row = {"first start": {"turns": []}, "second start": {"turns": []}}
    command = [sys.executable, "-m", "jaxrl", "train", "CartPole-v1", "--steps", "1"]
    for _ in range(turns):
        with tempfile.TemporaryDirectory() as cache:
            variables = processes.variables() | {"JAX_COMPILATION_CACHE_DIR": cache}
            for own in row.values():
                began = time.perf_counter()
                subprocess.run(command, cwd=processes.ROOT, env=variables, capture_output=True, check=True)
                own["turns"].append({"seconds": time.perf_counter() - began})
    return row


def _describe(row: Row, name: str, worker: Worker) -> Result:
    """Wait until the worker is ready. A JAX that has fallen back to the CPU would make a false comparison."""
    row[name] |= worker.answer()
    own, first = row[name].get("backend"), next(iter(row.values())).get("backend")
    if own and first and own != first:
        raise NoAnswerError(f"its JAX runs on the {own}, not on the {first}")
    return row[name]


def _rotated(names: list[str], turn: int) -> list[str]:
    """So that no contender always follows the same one."""
    return names[turn % len(names) :] + names[: turn % len(names)]


@contextlib.contextmanager
def _noting_failure(own: Result) -> Iterator[None]:
    try:
        yield
    except NoAnswerError as error:
        own["missing"] = str(error)
