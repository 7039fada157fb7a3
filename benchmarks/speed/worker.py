"""A measuring process. It gets its `Work` as an argument, and answers each line of JSON with another."""

import functools
import json
import os
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

from benchmarks.speed.workloads import Work

Result = dict[str, Any]
Trainer = Callable[[int], object]
"""Trains from scratch for so many updates, and waits for the result."""


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def serve(
    start: Callable[[Work], Result], make_trainer: Callable[[Work], Trainer], **tasks: Callable[..., Result]
) -> None:
    """Answer until the input ends.

    Args:
        start: sets the library up, outside any timing, and describes it.
        make_trainer: is called, and timed, as a part of the first "train" request.
        tasks: other requests, as functions of the work and the request's arguments.
    """
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # What a library prints is no answer.
    work = Work(**json.loads(sys.argv[1]))
    trainer = functools.cache(make_trainer)

    def train(work: Work, updates: int) -> Result:
        began = time.perf_counter()
        trainer(work)(updates)
        return {"seconds": time.perf_counter() - began}

    print(json.dumps(start(work)), file=answers)
    for line in sys.stdin:
        task, arguments = json.loads(line)
        print(json.dumps({"train": train, **tasks}[task](work, **arguments) | _peak_memory()), file=answers)


def _peak_memory() -> Result:
    """Of this process so far. A card's figure is what arrays and programs have used, not what JAX has reserved."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    devices = sys.modules["jax"].local_devices() if "jax" in sys.modules else []
    cards = [device.memory_stats()["peak_bytes_in_use"] for device in devices if device.platform != "cpu"]
    return {"host_megabytes": peak / 1e6} | ({"card_megabytes": max(cards) / 1e6} if cards else {})
