"""The promise that a stored run opens in every later release. The samples are never written again.

Each is one of `every_algorithm`, or a sweep, after 48 steps. `expected.json` has what that release computed.
"""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxrl
from jaxrl import spaces
from jaxrl.training import checkpoint as checkpoints
from tests.support import agents as toys

SAMPLES = Path(__file__).with_name("format_1")
NAMES = [*toys.ALGORITHMS, "host", "sweep"]


def behavior(run):
    """The last run's scores or means on fixed observations."""
    run = run[-1] if isinstance(run, jaxrl.Sweep) else run
    policy = (
        run.policy["chaser_0" if run.agent.algorithm == "gasil" else "listener_0"]
        if run.agent.env_spec.agents
        else run.policy
    )
    (leaf,) = spaces.leaves(policy.model.observation_space)
    distribution = jax.jit(type(policy).distribution)(policy, np.linspace(-1, 1, 2 * leaf.size).reshape(2, -1))[0]
    parts = [
        distribution.gaussian and distribution.gaussian.loc,
        distribution.discrete and distribution.discrete.branches[0].scores,
    ]
    return np.concatenate([np.ravel(part) for part in parts if part is not None]).tolist()


@pytest.mark.parametrize("name", NAMES)
def test_a_run_of_format_1_opens_whole_and_acts_as_it_did(name, tmp_path):
    run = jaxrl.load(SAMPLES / name)
    assert behavior(run) == pytest.approx(json.loads((SAMPLES / "expected.json").read_text())[name], abs=1e-5)
    assert run.metrics["steps"].max() == 48
    run.save(tmp_path)
    toys.assert_identical(*(load_file(folder / "checkpoint.safetensors") for folder in (tmp_path, SAMPLES / name)))


@pytest.mark.heavy
@pytest.mark.parametrize("name", NAMES)
def test_a_run_of_format_1_goes_on(name, tmp_path):
    run, options = (
        jaxrl.load(shutil.copytree(SAMPLES / name, tmp_path / name)),
        {"out": tmp_path / name, "resume": True},
    )
    if name == "sweep":
        run = jaxrl.sweep(sweep_agent(), 64, [0], gamma=[0.5, 0.9], **options)[0]
    else:
        run = jaxrl.train(run.agent, 64, **options)
    assert run.metrics["steps"].tolist() == [16, 32, 48, 64]


def sweep_agent():
    return toys.cartpole(rollout_length=8)


def test_there_are_samples_of_every_version():
    versions = [path.name for path in sorted(SAMPLES.parent.glob("format_*"))]
    assert versions == [f"format_{version + 1}" for version in range(checkpoints.FORMAT_VERSION)]
