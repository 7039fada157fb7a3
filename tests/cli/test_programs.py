"""The cache of traced functions. A new `jit` stands for a new process."""

import os
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import ppo
from jaxrl.backend import trace_cache


@pytest.fixture
def source(tmp_path_factory, monkeypatch):
    """A file that stands for the package's source."""
    monkeypatch.setattr(trace_cache, "_SOURCE", tmp_path_factory.mktemp("source"))
    monkeypatch.setattr(trace_cache, "_IMPORTED_AT", time.time() + 3600)
    (file := trace_cache._SOURCE / "module.py").write_text("scale = 1")
    return file


@pytest.fixture
def traces(tmp_path, source):
    trace_cache.store_in(tmp_path)
    yield []
    trace_cache.store_in(None)


def start(traces, env, values):
    def weigh(env, values):
        traces.append(1)
        return {"sum": env.gravity * env.max_episode_steps * values.sum()}

    return jax.jit(trace_cache.cached(lambda *_: {"sum": 0})(weigh))(env, values)["sum"]


def test_only_what_changes_the_program_is_traced_again(traces):
    env, ones = jaxrl.envs.make("Pendulum-v1", gravity=2.0, max_episode_steps=3), np.ones(2, np.float32)
    assert (start(traces, env, ones), start(traces, env.replace(gravity=5.0), 2 * ones), len(traces)) == (12, 60, 1)
    assert (start(traces, env.replace(max_episode_steps=4), ones), len(traces)) == (16, 2)
    assert (start(traces, env, ones[:1]), len(traces)) == (6, 3)
    with jax.default_matmul_precision("highest"):
        assert (start(traces, env, ones), len(traces)) == (12, 4)


def test_any_static_setting_of_an_agent_is_part_of_the_key(traces):
    @trace_cache.cached_json
    def count(agent):
        traces.append(1)
        return len(traces)

    changes = [{}, {"num_epochs": 5}, {"precision": "bfloat16"}, {"network": jaxrl.Network(activation="relu")}]
    envs = ["Acrobot-v1", "gymnasium:CartPole-v1", jaxrl.envs.make("CartPole-v1", max_episode_steps=9)]
    for _ in range(2):
        agents = [*(ppo.standard("CartPole-v1", **change) for change in changes), *map(ppo.standard, envs)]
        assert list(map(count, agents)) == [1, 2, 3, 4, 5, 6, 7]
    assert count(ppo.standard("CartPole-v1", learning_rate=0.5)) == 1


def test_changed_source_is_traced_again_and_source_edited_since_its_import_is_never_kept(traces, source, tmp_path):
    env, ones = jaxrl.envs.make("Pendulum-v1"), np.ones(1, np.float32)
    for text, edited, entries in [("scale = 1", 0, 1), ("scale = 2", 0, 2), ("scale = 3", time.time() + 7200, 2)]:
        source.write_text(text)
        os.utime(source, (edited, edited))
        trace_cache.store_in(tmp_path)
        assert start(traces, env, ones) == 2000 and len(list(tmp_path.iterdir())) == entries
    assert len(traces) == 3


def test_a_damaged_entry_or_a_folder_that_is_gone_costs_only_a_trace(traces, tmp_path):
    env, ones = jaxrl.envs.make("Pendulum-v1"), np.ones(1, np.float32)
    start(traces, env, ones)
    (entry,) = tmp_path.iterdir()
    whole = entry.read_bytes()
    for count, content in enumerate([b"", whole[:-1], whole[:200] + bytes([whole[200] ^ 1]) + whole[201:]], 2):
        entry.write_bytes(content)
        assert (start(traces, env, ones), start(traces, env, ones), len(traces)) == (2000, 2000, count)
    trace_cache.store_in(tmp_path / "gone")
    assert start(traces, env, ones) == 2000


def test_a_function_that_cannot_be_kept_still_runs(traces, tmp_path):
    def double(value):
        return jax.pure_callback(lambda value: 2 * value, value, value)

    assert jax.jit(trace_cache.cached(lambda value: value)(double))(jnp.float32(2)) == 4 and not any(tmp_path.iterdir())
