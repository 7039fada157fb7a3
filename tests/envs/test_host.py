"""Host envs that fail, their worker processes, and native vector envs."""

import contextlib
import functools
import os
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium.vector import SyncVectorEnv

import jaxrl
from jaxrl import envs, ppo
from tests.support.envs import Clock, Fragile, fragile_if_asked
from tests.support.waiting import are_gone, wait_until

ZEROS = np.zeros(2, int)


def workers():
    return [child for child in psutil.Process().children() if "worker.py" in " ".join(child.cmdline())]


@pytest.mark.parametrize(
    ("subprocesses", "failure", "error", "words"),
    [
        (False, "raise", ValueError, "invalid literal"),
        (True, "raise", ChildProcessError, "env 0 of Fragile raised ValueError: invalid literal"),
        (True, "exit", ChildProcessError, "env 0 of Fragile exited with status 3"),
        (True, "kill", ChildProcessError, "killed by signal 9"),
    ],
)
def test_a_failing_env_leaves_a_run_that_resumes_and_no_process(tmp_path, subprocesses, failure, error, words):
    sizes = {"num_envs": 2, "rollout_length": 2, "num_minibatches": 1, "num_epochs": 1}
    env = envs.make(fragile_if_asked, subprocesses=subprocesses)
    agent = ppo.standard(env, **sizes, network=jaxrl.Network(hidden=(), initializer="torch"))
    with mock.patch.dict(os.environ, FAILURE=failure), pytest.raises(error, match=words):
        jaxrl.train(agent, 24, out=tmp_path, progress=False)
    assert not workers() and jaxrl.load(tmp_path).steps == 12
    run = jaxrl.train(agent, out=tmp_path, resume=True, progress=False)
    assert run.metrics["steps"].tolist() == [4, 8, 12, 16, 20, 24] and not workers()


def test_a_session_of_workers_can_be_reset_after_an_error():
    env = envs.make(functools.partial(Fragile, 2, functools.partial(int, "x")), subprocesses=True)
    with contextlib.closing(env.open(2)) as session:
        for _ in range(2):
            assert session.reset(0).obs.tolist() == [[0], [0]]
            assert session.step(ZEROS)[0].obs.tolist() == [[1], [1]]
            with pytest.raises(ChildProcessError) as raised:
                session.step(ZEROS)
            assert "self.fail()" in raised.value.__notes__[0]


@pytest.mark.parametrize("subprocesses", [False, True])
def test_each_env_is_closed(tmp_path, subprocesses):
    env = envs.make(lambda: Fragile(folder=tmp_path), subprocesses=subprocesses)
    for probe in tmp_path.iterdir():
        probe.unlink()
    env.running(2)
    env.close()
    assert len(list(tmp_path.iterdir())) == 2 and not workers()


def test_workers_give_what_envs_in_this_process_give():
    def episodes(subprocesses):
        with contextlib.closing(envs.make("gymnasium:CartPole-v1", subprocesses=subprocesses).open(2)) as session:
            return [session.reset(7).obs, *(session.step(ZEROS)[0].obs for _ in range(30))]

    np.testing.assert_array_equal(found := episodes(True), episodes(False))
    np.testing.assert_array_equal(found[0][1], gymnasium.make("CartPole-v1").reset(seed=8)[0])


def test_an_env_that_cannot_be_made_in_a_worker_leaves_no_process():
    parent, lock = os.getpid(), threading.Lock()
    with pytest.raises(ChildProcessError, match="ZeroDivisionError"):
        envs.make(lambda: Clock() if os.getpid() == parent else 1 / 0, subprocesses=True).open(2)
    with pytest.raises(jaxrl.UsageError, match="cannot be sent to a subprocess"):
        envs.make(lambda: lock and Clock(), subprocesses=True).open(2)
    assert not workers()


SCRIPT = """
import pathlib, sys, time, numpy, jaxrl
from tests.support.envs import Fragile

def hang():
    pathlib.Path("imports jax" if "jax" in sys.modules else "hangs").touch()
    time.sleep(1000)

session = jaxrl.envs.make(lambda: Fragile(1, hang), subprocesses=True).open(1)
session.reset(0)
session.step(numpy.zeros(1, int))
"""


@pytest.mark.heavy
def test_a_worker_needs_no_main_guard_and_no_jax_and_does_not_outlive_a_killed_parent(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    variables = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    with subprocess.Popen([sys.executable, "script.py"], cwd=tmp_path, env=variables) as parent:
        try:
            wait_until(lambda: len(list(tmp_path.iterdir())) > 1, parent)
            (worker,) = psutil.Process(parent.pid).children()
        finally:
            parent.kill()
    wait_until(lambda: are_gone([worker]))
    assert (tmp_path / "hangs").exists()


@pytest.fixture
def register(monkeypatch):
    def register(vector_of):
        def vector(num_envs):
            return SyncVectorEnv([vector_of] * num_envs)

        spec = gymnasium.envs.registration.EnvSpec("Both-v0", Fragile, vector_entry_point=vector)
        monkeypatch.setitem(gymnasium.registry, spec.id, spec)
        return envs.make(spec.id)

    return register


def first_reward(session, count):
    with contextlib.closing(session):
        session.reset(0)
        return session.step(np.zeros(count, int))[1].reward[0]


def test_training_takes_a_native_vector_env_only_where_it_pays(register):
    env = register(functools.partial(Clock, (5, 5), masked=False))
    assert [first_reward(env.running(count).session, count) for count in (9, 10)] == [1, 5]
    assert first_reward(env.open(10), 10) == 1  # Evaluation seeds each env by itself.


def test_a_native_vector_env_with_other_spaces_is_not_taken(register):
    class Wider(Clock):
        observation_space = gymnasium.spaces.Box(0, 200, (1,))

    assert first_reward(register(functools.partial(Wider, (5, 5), masked=False)).running(10).session, 10) == 1


def test_gymnasiums_native_cartpole_keeps_the_options():
    session = envs.make("gymnasium:CartPole-v1", max_episode_steps=3).running(10).session
    session.reset(0)
    steps = [session.step(np.zeros(10, int)) for _ in range(8)]
    assert [outcome.truncated.all() for _, outcome, _ in steps] == [False, False, True, False] * 2
    assert [valid.all() for _, _, valid in steps] == [True, True, True, False] * 2


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: None, "must return a Gymnasium or PettingZoo env"),
        (type("Old", (Clock,), {"reset": lambda self, **_: self.obs}), r"reset must return \(obs, info\)"),
        (functools.cache(Clock), "returns the same env"),
    ],
)
def test_a_mistake_in_a_host_env_is_named(make, words):
    with pytest.raises(jaxrl.UsageError, match=words):
        envs.make(make).open(2)


@pytest.mark.parametrize("env_id", ["needy:Thing-v0", "pettingzoo:needy"])
def test_what_the_module_of_an_id_lacks_is_named(tmp_path, monkeypatch, env_id):
    (tmp_path / "needy.py").write_text("import absent_simulator")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(jaxrl.UsageError, match="No module named 'absent_simulator'; install what it needs"):
        envs.make(env_id)
