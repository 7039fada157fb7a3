"""The cache of traced functions. A new `jit` stands for a new process."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import programs


@pytest.fixture
def traces(tmp_path):
    programs.keep_in(tmp_path)
    yield []
    programs.keep_in(None)


def start(traces, env, values):
    def weigh(env, values):
        traces.append(1)
        return {"sum": env.gravity * env.max_episode_steps * values.sum()}

    return jax.jit(programs.kept(weigh))(env, values)["sum"]


def test_only_what_changes_the_program_is_traced_again(traces):
    env, ones = jaxrl.envs.make("Pendulum-v1", gravity=2.0, max_episode_steps=3), np.ones(2, np.float32)
    assert (start(traces, env, ones), start(traces, env.replace(gravity=5.0), 2 * ones), len(traces)) == (12, 60, 1)
    assert (start(traces, env.replace(max_episode_steps=4), ones), len(traces)) == (16, 2)
    assert (start(traces, env, ones[:1]), len(traces)) == (6, 3)
    with jax.default_matmul_precision("highest"):
        assert (start(traces, env, ones), len(traces)) == (12, 4)


def test_a_damaged_entry_or_a_folder_that_is_gone_costs_only_a_trace(traces, tmp_path):
    env, ones = jaxrl.envs.make("Pendulum-v1"), np.ones(1, np.float32)
    start(traces, env, ones)
    (entry,) = tmp_path.iterdir()
    whole = entry.read_bytes()
    for count, content in enumerate([b"", whole[:-1], whole[:200] + bytes([whole[200] ^ 1]) + whole[201:]], 2):
        entry.write_bytes(content)
        assert (start(traces, env, ones), start(traces, env, ones), len(traces)) == (2000, 2000, count)
    programs.keep_in(tmp_path / "gone")
    assert start(traces, env, ones) == 2000


def test_a_function_that_cannot_be_kept_still_runs(traces, tmp_path):
    def double(value):
        return jax.pure_callback(lambda value: 2 * value, value, value)

    assert jax.jit(programs.kept(double))(jnp.float32(2)) == 4 and not any(tmp_path.iterdir())
