import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import pytest

import jaxrl
from tests.support.agents import assert_close

ROOT = Path(__file__).parents[2]
# JAX has no setting for where gloo listens.
ON_LOOPBACK = """
import functools, sys
from jax._src.lib import _jax
_jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
from jaxrl.cli import main
sys.exit(main())
"""
SMALL = ["num_envs=4", "rollout_length=8", "num_minibatches=2", "num_epochs=1", "network.hidden=[8]"]


@pytest.mark.heavy
@pytest.mark.parametrize(
    "checks",
    [
        "ppo_gradients own_loss_gradients global_statistics choice_of_devices empty_arrays resets_where_needed",
        "maddpg_gradients sac_gradients mappo_gradients sweep_of_three",
        "recurrent_gradients loss_term_gradients own_parts_with_memory_gradients imitation_gradients",
    ],
)
def test_two_devices_compute_what_one_does(checks):
    subprocess.run([sys.executable, "-m", "tests.support.two_devices", *checks.split()], cwd=ROOT, check=True)


def test_asking_for_cores_too_late_says_so():
    with pytest.raises(jaxrl.UsageError, match="JAX has already started"):
        jaxrl.use_all_cores(jax.device_count() + 1)


@contextlib.contextmanager
def two_hosts(out, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, "-c", ON_LOOPBACK, "train", "CartPole-v1", "--distributed", "--out", out, *arguments]
    command += [f"--set={setting}" for setting in SMALL]
    shared = os.environ | {"JAX_COORDINATOR_ADDRESS": address, "JAX_NUM_PROCESSES": "2", "JAX_NUM_CPU_DEVICES": "1"}
    hosts = [subprocess.Popen(command, env=shared | {"JAX_PROCESS_ID": k}, stdout=subprocess.PIPE) for k in "01"]
    try:
        yield hosts
    finally:
        for host in hosts:
            host.kill()
            host.communicate()


@pytest.mark.heavy
@pytest.mark.parametrize("seeds", [[], ["--seeds", "2"]], ids=["one run", "a sweep"])
def test_two_hosts_train_what_one_does_and_only_one_writes(tmp_path, seeds):
    with two_hosts(tmp_path, "--steps", "96", *seeds) as hosts:
        printed = [host.communicate(timeout=300)[0] for host in hosts]
    assert [(host.returncode, b"Saved" in text) for host, text in zip(hosts, printed, strict=True)] == [
        (0, True),
        (0, False),
    ]
    run = jaxrl.load(tmp_path)[1] if seeds else jaxrl.load(tmp_path)
    assert_close(run.state, jaxrl.train(run.agent, 96, seed=len(seeds) // 2, progress=False).state)


@pytest.mark.heavy
@pytest.mark.parametrize(("victim", "number"), [(1, signal.SIGKILL), (1, signal.SIGTERM)])
def test_when_one_of_two_hosts_dies_the_other_ends_and_the_run_resumes_on_one_device(tmp_path, victim, number):
    with two_hosts(tmp_path, "--steps", "1e9", "--log-every", "320", "--checkpoint-seconds", "0") as hosts:
        table = tmp_path / "metrics.csv"
        while not table.exists() or len(table.read_text().splitlines()) < 4:
            assert hosts[0].poll() is None
            time.sleep(0.05)
        hosts[victim].send_signal(number)
        statuses = [host.wait(timeout=300) for host in hosts]
    assert statuses == [143, 143] if number == signal.SIGTERM else 0 not in statuses
    stored = jaxrl.load(tmp_path)
    goal = (stored.steps // 320 + 2) * 320
    jaxrl.train(stored.agent, goal, out=tmp_path, resume=True, log_every=320, progress=False)
    assert [int(line.split(",")[0]) for line in table.read_text().splitlines()[1:]] == [*range(320, goal + 1, 320)]
