"""The forms for a GPU compute what those for a CPU do. They run on a CPU here, which is told that it is a GPU."""

import contextlib
import os
import subprocess
import sys

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import jaxrl
from benchmarks import gpu_counts
from jaxrl import Network, maddpg, ppo
from jaxrl.backend import accelerator, devices, memory
from jaxrl.cli import process
from jaxrl.core import stepping
from jaxrl.training import engines, loop
from jaxrl.training.history import Tally

SMALL = {"num_envs": 2, "rollout_length": 10, "network": Network(hidden=(4,))}
REPLAY = {"buffer_size": 64, "batch_size": 32}  # The first update is still warming up.


@contextlib.contextmanager
def as_gpu():
    """Traces do not know which device they were made for, so none is kept from one to the other."""
    jax.clear_caches()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "is_cpu", lambda: False)
        yield
    jax.clear_caches()


@pytest.mark.parametrize("length", [1, 2, 7, 128])
def test_discounted_sums_in_few_steps_are_those_of_the_definition(length):
    random = np.random.default_rng(length)
    terms, ends = random.normal(size=(length, 3)), random.random((length, 3)) < [0, 0.1, 0.5]
    expected = np.zeros((length + 1, 3))
    for time in reversed(range(length)):
        expected[time] = terms[time] + 0.9 * ~ends[time] * expected[time + 1]
    actual = jax.jit(accelerator.discounted_sums)(terms.astype(np.float32), ends, 0.9)
    np.testing.assert_allclose(actual, expected[:-1], atol=1e-5)


def test_a_nan_does_not_pass_the_end_of_an_episode():
    sums = accelerator.discounted_sums(jnp.array([1, 2, jnp.nan]), jnp.array([False, True, False]), 0.5)
    assert sums[:2].tolist() == [2, 2]


@pytest.mark.parametrize(("usual", "most"), [(2, 2), (2, 3), (0, 1)])
def test_a_loop_of_a_usual_length_makes_exactly_the_passes_that_are_due(usual, most):
    passes = jax.jit(lambda count: accelerator.repeat(count, usual, most, lambda k, total: total + 10**k, 0))
    assert [passes(count) for count in range(most + 1)] == [0, 1, 11, 111][: most + 1]


AGENTS = {
    "ppo": lambda: ppo.standard("Pendulum-v1", **SMALL, normalize_rewards=True, target_kl=1e-3, learning_rate=1e-2),
    "maddpg": lambda: maddpg.standard("Pendulum-v1", **SMALL, **REPLAY, update_period=8),
}


@pytest.mark.heavy
@pytest.mark.parametrize("name", AGENTS)
def test_a_run_and_a_sweep_learn_the_same_in_both_forms(name):
    def learned():
        agent = AGENTS[name]()
        run, runs = jaxrl.train(agent, 100, progress=False), jaxrl.sweep(agent, 100, [0, 1], progress=False)
        return run.state, runs[1].state

    on_cpu = learned()
    with as_gpu():
        on_gpu = learned()
    for (path, mine), theirs in zip(jax.tree.leaves_with_path(on_gpu), jax.tree.leaves(on_cpu), strict=True):
        if not jax.tree_util.keystr(path).endswith(".rounding"):  # That is a normaliser's own rounding error.
            np.testing.assert_allclose(mine, theirs, rtol=1e-3, atol=1e-4)


def waits(jaxpr):
    """How many loops of unknown length and branches a program has, at any depth."""
    own = sum(equation.primitive.name in ("while", "cond") for equation in jaxpr.eqns)
    return own + sum(map(waits, jax.extend.core.subjaxprs(jaxpr)))


@pytest.mark.heavy
def test_the_host_of_a_gpu_never_waits_within_an_update():
    with as_gpu():
        teams = [ppo.multiagent("simple_tag", **SMALL, shared=shared) for shared in (True, False)]
        for agent in [*teams, AGENTS["ppo"](), maddpg.standard("Pendulum-v1", **SMALL, **REPLAY, update_period=10)]:
            state = stepping.state_shapes(agent)
            tally = Tally.empty(len(engines.metric_names(agent, state)))
            assert waits(jax.make_jaxpr(engines.run_updates)(agent, state, tally, 1).jaxpr) == 0


class Rotating(jaxrl.Env):
    observation_space, action_space = Box(-9, 9, (2,)), Discrete(2)

    def reset(self, key):
        position = jnp.ones((2, 2)) @ jax.random.normal(key, (2,))
        return position, position

    def step(self, key, position, action):
        position = jnp.eye(2)[::-1] @ position
        return position, position, 0.0, False, False


def test_an_envs_own_products_are_in_float32_whatever_the_networks_use():
    agent = ppo.standard(Rotating(), precision="bfloat16", network=Network(hidden=(5,)), num_envs=3)
    text = jax.jit(jaxrl.collect).lower(agent, stepping.state_shapes(agent)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    of_env = [line for line in products if "tensor<2x2xf32>" in line]
    assert len(of_env) == 2 and all("HIGHEST" in line and "bf16" not in line for line in of_env)
    assert any("bf16" in line for line in products)


def test_chunks_are_long_beside_the_copies_of_a_sweep_that_waits_on_the_host():
    assert loop.updates_per_chunk(10, 0.25, 0) == 20
    assert loop.updates_per_chunk(1, 3.125, 3) == 240  # 30 seconds of updates for 3 of copies.


def test_one_run_must_fit_the_card_and_a_sweep_the_host(monkeypatch):
    agent = maddpg.standard("simple_spread")
    monkeypatch.setattr(devices, "is_cpu", lambda: False)
    monkeypatch.setattr(memory, "device_bytes", lambda: 60 * 10**9)
    monkeypatch.setattr(memory, "host_bytes", lambda: 200 * 10**9)
    agent.check_memory(160)
    with pytest.raises(jaxrl.UsageError, match="for 10000 runs, but there are 200.0 GB"):
        agent.check_memory(10**4)
    with pytest.raises(jaxrl.UsageError, match="but there are 60.0 GB"):
        maddpg.standard("simple_spread", buffer_size=200 * 10**6)


def test_a_device_that_runs_out_of_memory_gets_one_line(monkeypatch):
    monkeypatch.setattr(stepping, "init", lambda *_: jnp.zeros((2**22, 2**22)).block_until_ready())
    agent = ppo.standard("gymnasium:CartPole-v1")
    with pytest.raises(MemoryError, match=r"^The device has run out of memory \(.*\); lower num_envs") as caught:
        jaxrl.train(agent, 1)
    assert isinstance(caught.value, jax.errors.JaxRuntimeError) and "\n" not in str(caught.value)


def test_the_cache_is_trimmed_inside_the_folder_of_autotuning_too(tmp_path):
    (tmp_path / "autotuned").mkdir()
    for name, used in [("autotuned/old", 1), ("autotuned/new", 3), ("program", 2)]:
        (tmp_path / name).write_bytes(bytes(10))
        os.utime(tmp_path / name, (used, 0))
    os.utime(tmp_path / "autotuned", (0, 0))
    process.trim(tmp_path, 25)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["autotuned", "new", "program"]


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [(["eval", "nothing"], "false False"), (["train", "--deterministic"], "None True"), (["train"], "None False")],
)
def test_only_training_takes_the_cards_memory_and_it_can_be_deterministic(arguments, expected, tmp_path):
    program = f"""
import os
from jaxrl import cli
cli.main({arguments})
import jax
jax.jit(lambda x: x + 1)(1)  # XLA ends the process for a flag that it does not know.
print(os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE"), "deterministic_ops=true" in os.environ["XLA_FLAGS"])
"""
    variables = {name: value for name, value in os.environ.items() if name != "XLA_PYTHON_CLIENT_PREALLOCATE"}
    done = subprocess.run([sys.executable, "-c", program], env=variables, capture_output=True, text=True, check=True)
    assert done.stdout.strip() == expected


def test_the_counter_multiplies_by_known_lengths_and_counts_a_graph_as_one_launch():
    thunks = """\
001: kCommandBuffer
  002: kCustomKernel
  003: kCopy
004: kWhile
  condition:
    005: kCustomKernel
  body:
    006: kCustomKernel
    007: kCommandBuffer
      008: kCustomKernel
      009: kCustomKernel
"""
    assert gpu_counts.read_thunks(thunks, {4: 10}) == (21, 32, 0)
    assert gpu_counts.read_thunks(thunks, {}) == (3, 5, 1)
