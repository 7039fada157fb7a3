"""The command as a process: signals, workers and the compile cache."""

import os
import signal
import warnings

import gymnasium
import jax
import numpy as np
import psutil
import pytest

import jaxrl
from jaxrl.cli import process
from tests.support.command import TINY, start, succeed
from tests.support.waiting import are_gone, wait_until

IN_WORKERS = ["tests.support.envs:Clock-v0", *TINY, "--set", "env.subprocesses=true"]
ENDLESS = ["--steps", "1e12", "--log-every", 32, "--out", "run"]


@pytest.fixture
def launch(tmp_path):
    started = []

    def launch(*arguments):
        started.append(start(tmp_path, *arguments))
        return started[-1]

    yield launch
    for command in started:
        command.kill()
        command.wait()


def logged_steps(folder):
    file = folder / "run" / "metrics.csv"
    header, *rows = [line.split(",") for line in file.read_text().split("\n")[:-1]] if file.exists() else [[]]
    return [int(row[header.index("steps")]) for row in rows]


@pytest.mark.heavy
def test_whatever_stops_training_leaves_a_run_that_resumes_and_no_process(tmp_path, launch):
    def ctrl_c(command, workers):
        os.killpg(command.pid, signal.SIGINT)

    def end_of_a_job(command, workers):
        for each in (*workers, command):
            each.terminate()

    stops = [
        (ctrl_c, 130, "can be resumed"),
        (end_of_a_job, 143, "can be resumed"),
        (lambda command, workers: workers[1].kill(), 1, "of Clock-v0 was killed by signal 9"),
        (lambda command, workers: command.kill(), -9, ""),
    ]
    logged = 0
    for stop, status, words in stops:
        command = launch("train", *IN_WORKERS, *ENDLESS, "--resume", "--checkpoint-seconds", 0)
        wait_until(lambda logged=logged: len(logged_steps(tmp_path)) > logged + 2, command)
        workers = psutil.Process(command.pid).children(recursive=True)
        assert len(workers) == 2
        stop(command, workers)
        assert command.wait(300) == status
        wait_until(lambda workers=workers: are_gone(workers))
        log, steps = (tmp_path / "log").read_text(), jaxrl.load("run").metrics["steps"].tolist()
        assert words in log and "Traceback" not in log and "Warning" not in log
        assert len(steps) > logged and steps == list(range(32, 32 * len(steps) + 1, 32))
        assert status == -9 or steps == logged_steps(tmp_path)
        logged = len(logged_steps(tmp_path))


@pytest.mark.heavy
def test_a_second_start_neither_traces_nor_compiles_and_a_torn_entry_changes_nothing(tmp_path, launch):
    def entries(out, *flags):
        command = launch("train", "CartPole-v1", *TINY, "--steps", 64, "--out", out, *flags)
        assert command.wait(300) == 0 and "Warning" not in (tmp_path / "log").read_text()
        return {path: path.stat().st_mtime_ns for path in (tmp_path / "cache" / "jaxrl" / "compiled").iterdir()}

    first = entries("first", "--seed", 1, "--set", "learning_rate=0.5")
    assert {path.name.split("-")[0] for path in first} >= {"run_updates", "jit_run_updates"}
    assert entries("second") == first
    for path in first:
        if path.name.startswith(("run_updates-", "jit__init-")):
            path.write_bytes(path.read_bytes()[:100])
    assert all(path.stat().st_size != 100 for path in entries("third"))
    succeed("train", "CartPole-v1", *TINY, "--steps", 64, "--out", "without a cache")
    for out in ("second", "third"):
        jax.tree.map(np.testing.assert_array_equal, jaxrl.load(out).state, jaxrl.load("without a cache").state)


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"JAX_COORDINATOR_ADDRESS": "localhost"}, "HOST:PORT"),
        ({"JAX_NUM_PROCESSES": "two"}, "JAX_NUM_PROCESSES='two'"),
        ({"JAX_NUM_PROCESSES": "2", "JAX_PROCESS_ID": "2"}, "counts from 0"),
    ],
)
def test_a_cluster_that_is_described_wrongly_is_refused(monkeypatch, variables, words):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(jaxrl.UsageError, match=words):
        process.join_cluster()


def test_the_cache_drops_what_was_used_longest_ago(tmp_path):
    for name, used in [("old", 1), ("new", 3), ("middle", 2)]:
        (tmp_path / name).write_bytes(bytes(10))
        os.utime(tmp_path / name, (used, 0))
    process.trim(tmp_path, 25)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["middle", "new"]


def test_a_warning_is_shown_once_and_in_one_line(capsys):
    with process.plain_warnings():
        warnings.simplefilter("always")
        for _ in range(2):
            gymnasium.logger.warn("Look\n  here.")
    assert capsys.readouterr().err == "Warning: Look here.\n"
