"""An env that hangs or fails costs no finished update, and a signal then ends the process and its workers."""

import multiprocessing
import os
import signal
import threading
import time

import psutil
import pytest

import jaxrl
from jaxrl.training import planning, signals
from tests.support.agents import cartpole
from tests.support.command import TINY, start
from tests.support.simulators import Hanging, Steady, simulated
from tests.support.waiting import are_gone, wait_until

ONE_POINT = {"progress": False, "log_every": 10**6}


@pytest.fixture
def hung(tmp_path):
    return tmp_path / "hung"


@pytest.fixture
def signal_once_hung(hung, monkeypatch):
    monkeypatch.setattr(signals, "_PATIENCE_SECONDS", 0.1)
    monkeypatch.setattr(signals, "_INTERRUPTS", 10**6)  # The last resort would end pytest.

    def send(number):
        threading.Thread(target=lambda: (wait_until(hung.exists), os.kill(os.getpid(), number)), daemon=True).start()

    return send


@pytest.mark.parametrize(
    ("where", "is_small", "saved"), [("step", True, 192), ("reset", False, 192), ("close", True, 320)]
)
def test_sigterm_saves_the_last_update_of_an_env_that_hangs(
    tmp_path, hung, signal_once_hung, monkeypatch, where, is_small, saved
):
    monkeypatch.setattr(planning, "is_small", lambda state: is_small)
    env = simulated(monkeypatch, lambda: Hanging(where, 100, hung))  # Six updates take 96 steps of each env.
    signal_once_hung(signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        jaxrl.train(cartpole(env), 320, out=tmp_path / "run", **ONE_POINT)
    assert jaxrl.load(tmp_path / "run").steps == saved


def test_an_interrupt_in_a_notebook_returns_the_run_and_ends_a_worker_that_hangs(hung, signal_once_hung, monkeypatch):
    monkeypatch.setattr(signals, "in_notebook", lambda: True)
    signal_once_hung(signal.SIGINT)
    env = jaxrl.envs.make("Hanging-v0", where="step", at=1, hung=str(hung), how="in C", subprocesses=True)
    run = jaxrl.train(cartpole(), 320, eval_every=64, eval_env=env, log_every=64, progress=False)
    assert run.steps == run.metrics["steps"][-1] == 64
    assert not psutil.pid_exists(int(hung.read_text()))


def test_ctrl_c_ends_a_callback_that_hangs(tmp_path, hung, signal_once_hung):
    signal_once_hung(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        jaxrl.train(cartpole(), 3200, out=tmp_path, callback=lambda _: (hung.touch(), time.sleep(10**6)))
    assert jaxrl.load(tmp_path).steps == 32


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_signal_for_a_process_that_the_callback_has_forked_ends_only_that():
    def fork_and_terminate(_):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
        child.start()
        child.terminate()
        child.join()
        assert child.exitcode == -signal.SIGTERM

    assert jaxrl.train(cartpole(), 96, callback=fork_and_terminate, progress=False).steps == 96


def test_the_runs_of_a_sweep_are_saved_at_the_same_update_if_an_env_raises(tmp_path, monkeypatch):
    class Failing(Steady):
        steps = iter(range(6 * 64 + 40))  # The second run fails in the seventh update.

        def step(self, action):
            if next(self.steps, None) is None:
                raise ConnectionError
            return super().step(action)

    with pytest.raises(ConnectionError):
        jaxrl.sweep(cartpole(simulated(monkeypatch, Failing)), 320, [0, 1], out=tmp_path, **ONE_POINT)
    assert [run.steps for run in jaxrl.load(tmp_path)] == [192, 192]


def test_an_env_that_cannot_be_closed_does_not_cost_the_run(monkeypatch):
    class Stuck(Steady):
        def close(self):
            if self.time:
                raise OSError("The simulator does not answer.")

    with pytest.warns(UserWarning, match="could not be closed: OSError"):
        assert jaxrl.train(cartpole(simulated(monkeypatch, Stuck)), 32, progress=False).steps == 32


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("where", "how", "subprocesses", "number", "saved"),
    [
        ("step", "in C", False, signal.SIGTERM, 192),
        ("close", "in C", False, signal.SIGINT, 320),
        ("reset and close", "in Python", False, signal.SIGINT, 192),
        ("step and close", "in C", True, signal.SIGTERM, 192),
    ],
)
def test_one_signal_ends_the_command_however_its_env_hangs(tmp_path, hung, where, how, subprocesses, number, saved):
    options = {"where": where, "how": how, "at": 100, "hung": hung, "subprocesses": subprocesses}
    flags = [*TINY, *(f"--set=env.{name}={value}" for name, value in options.items()), "--log-every", 10**6]
    command = start(tmp_path, "train", "tests.support.simulators:Hanging-v0", *flags, "--steps", 320, "--out", "run")
    try:
        wait_until(hung.exists, command)
        workers = psutil.Process(command.pid).children(recursive=True)
        command.send_signal(number)
        assert command.wait(300) == 128 + number
    finally:
        command.kill()
    assert len(workers) == 2 * subprocesses and are_gone(workers)
    log = (tmp_path / "log").read_text()
    assert f"Stopped after {saved} steps" in log and "Traceback" not in log
    assert jaxrl.load(tmp_path / "run").steps == saved
