"""With `jax_enable_x64`, everything gives the very numbers that it gives without."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import export
import jaxrl
from tests.support import agents as toys
from tests.support.agents import assert_identical, cartpole, untimed
from tests.support.command import TINY, start
from tests.support.simulators import Steady, simulated

QUIET = {"progress": False, "log_every": 32}


@contextlib.contextmanager
def x64():
    """For the whole process, as users set it."""
    jax.config.update("jax_enable_x64", True)
    try:
        yield
    finally:
        jax.config.update("jax_enable_x64", False)


def test_a_run_trains_resumes_and_is_evaluated_in_float32(tmp_path):
    agent = cartpole().with_horizon(64)
    expected = jaxrl.train(agent, 64, eval_every=32, **QUIET)
    with x64():
        jaxrl.train(cartpole().with_horizon(64), 32, eval_every=32, **QUIET).save(tmp_path)
        jaxrl.train(agent.replace(gamma=jnp.float64(0.99)), 64, out=tmp_path, resume=True, progress=False)
        run = jaxrl.load(tmp_path)
        results = run.state, run.best_policy, untimed(run.metrics), jaxrl.evaluate(run.policy, "CartPole-v1", 10)
        values = run.policy.value(jnp.ones((2, 4)))
    scores = jaxrl.evaluate(expected.policy, "CartPole-v1", 10)
    assert_identical(results, (expected.state, expected.best_policy, untimed(expected.metrics), scores))
    assert_identical(values, expected.policy.value(jnp.ones((2, 4))))


def test_a_host_env_and_a_callback_keep_their_64_bits(monkeypatch):
    seen = set()

    class Precise(Steady):
        def step(self, action):
            seen.add(("step", jnp.ones(()).dtype.name))
            return super().step(action)

    def callback(_):
        seen.add(("callback", jnp.ones(()).dtype.name))

    with x64():
        run = jaxrl.train(cartpole(simulated(monkeypatch, Precise)), 32, eval_every=32, callback=callback, **QUIET)
    assert seen == {("step", "float64"), ("callback", "float64")}
    assert_identical(run.state, jaxrl.train(cartpole(simulated(monkeypatch, Steady)), 32, **QUIET).state)


@pytest.mark.heavy
@pytest.mark.parametrize("algorithm", toys.ALGORITHMS)
def test_each_algorithm_steps_under_the_users_own_jit_and_exports(algorithm, tmp_path):
    def two_steps():
        agent = toys.every_algorithm.__wrapped__()[algorithm].with_horizon(32)
        state = jaxrl.init(agent, jax.random.key(0))
        return agent, jax.jit(lambda agent: jax.lax.scan(lambda s, _: jaxrl.step(agent, s), state, length=2))(agent)

    with x64():
        agent, (state, metrics) = two_steps()
        assert export.save(jaxrl.Run(agent, state), tmp_path / "policy.onnx").difference < 1e-4
    assert all(leaf.dtype.itemsize <= 4 for leaf in jax.tree.leaves((state, metrics)))
    toys.assert_close(state, two_steps()[1][0])


@pytest.mark.heavy
def test_a_sweep_trains_and_its_runs_are_saved_and_loaded(tmp_path):
    agent = toys.drifting()
    expected = jaxrl.sweep(agent, 32, gamma=[0.5, 0.9], eval_every=32, eval_max_steps=5, **QUIET)
    with x64():
        gammas = jnp.array([0.5, 0.9])
        runs = jaxrl.sweep(agent, 32, out=tmp_path / "all", gamma=gammas, eval_every=32, eval_max_steps=5, **QUIET)
        runs[1].save(tmp_path / "one")
        policies = jaxrl.load(tmp_path / "all")[1].best_policy, jaxrl.load(tmp_path / "one", runs[1].agent).best_policy
    assert_identical((runs[1].state, *policies), (expected[1].state, *[expected[1].best_policy] * 2))


@pytest.mark.heavy
def test_the_command_trains_and_exports_with_the_variable_set(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_ENABLE_X64", "1")
    flags = ["--steps", 64, "--eval-every", 64, "--out", "run", "--export", "policy.pt"]
    assert start(tmp_path, "train", "Pendulum-v1", *TINY, *flags).wait(600) == 0, (tmp_path / "log").read_text()
    assert {leaf.dtype for leaf in jax.tree.leaves(jaxrl.load(tmp_path / "run").policy.params)} == {np.dtype("float32")}
