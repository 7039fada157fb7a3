"""The command on two devices, compiled as it is for users. `make test-jax-versions` runs this on other releases."""

import os
import subprocess
import sys

import pytest

import jaxrl

# It stops if the run does not get both devices, which would make the test prove nothing.
ON_TWO_DEVICES = """
import sys
from jaxrl.backend import devices
from jaxrl.cli import main
mesh = devices.mesh
devices.mesh = lambda count, axis: mesh(count, axis) if count == 2 else sys.exit(f"It trains on {count} device.")
sys.exit(main())
"""


@pytest.mark.heavy
@pytest.mark.parametrize(
    "arguments",
    [
        "CartPole-v1 --set num_envs=64",
        "Pendulum-v1 --set num_envs=64 --set network.memory_size=4 --set num_minibatches=1 --algo ppo-mlagents "
        "--set rollout_length=128 --set sequence_length=2",
        "Miscoordination --algo gasil --seeds 2 --set rollout_length=16 --set update_period=256",
    ],
    ids=["no continuous actions", "no discrete actions", "a sweep whose state has empty arrays"],
)
def test_the_command_trains_on_two_devices(arguments, tmp_path):
    plain = {name: value for name, value in os.environ.items() if not name.startswith(("JAX_", "XLA_"))}
    command = [sys.executable, "-c", ON_TWO_DEVICES, "train", *arguments.split(), "--no-preset", "--steps", "8192"]
    done = subprocess.run(
        [*command, "--out", tmp_path], env=plain | {"JAX_NUM_CPU_DEVICES": "2"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert jaxrl.load(tmp_path).metrics["steps"].max() == 8192
