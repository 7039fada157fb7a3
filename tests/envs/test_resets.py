"""An expensive reset runs only where an episode ends, or on a GPU fills a pool."""

import jax
import numpy as np
import pytest

import jaxrl
from benchmarks import pixels
from jaxrl import ppo
from jaxrl.core import stepping
from jaxrl.envs import registry
from jaxrl.experience import resets
from tests.support.agents import assert_identical
from tests.support.frames import Settling
from tests.support.teams import zeros
from tests.training.test_accelerator import as_gpu, waits

SIZES = {"num_envs": 8, "rollout_length": 32, "network": jaxrl.Network(hidden=())}


def collected(env):
    agent = ppo.standard(env, **SIZES)
    return jaxrl.collect(agent, zeros(stepping.state_shapes(agent)))


def starts_of(rollout):
    """The numbers that new episodes began with, in the order of steps and then of envs."""
    return np.asarray(rollout.obs[1:, :, 0])[np.asarray(rollout.ended[:-1])]


def test_only_a_reset_that_does_much_more_than_write_its_result_is_expensive():
    def is_expensive(env):
        env = registry.make(env)
        return resets.is_expensive(env, registry.describe(env))

    assert not any(map(is_expensive, [*registry.BUILT_IN, pixels.Fading(), Settling(expensive_reset=False)]))
    assert is_expensive(Settling())
    with pytest.raises(ValueError, match="expensive_reset='yes' of Settling must be True, False or None"):
        ppo.standard(Settling(expensive_reset="yes"))


def test_a_cpu_starts_the_same_episodes_and_resets_only_for_them():
    calls = []

    class Counted(Settling):
        def reset(self, key):
            jax.debug.callback(calls.append, jax.random.key_data(key))
            return super().reset(key)

    state, rollout = jax.block_until_ready(collected(Counted()))
    jax.effects_barrier()
    assert len(calls) == rollout.ended.sum() < rollout.ended.size / 2
    assert_identical((state, rollout), collected(Settling(expensive_reset=False)))


def test_a_gpu_uses_every_start_of_a_new_pool_before_any_twice_and_never_waits():
    with as_gpu():
        agent = ppo.standard(Settling(), **SIZES)
        state, first = collected(agent.env)
        second = jaxrl.collect(agent, state)[1]
        assert waits(jax.make_jaxpr(jaxrl.collect)(agent, state).jaxpr) == 0
    starts, size = starts_of(first), 8 * 32 // 16
    assert len(starts) > 2 * size and len(set(starts[:size])) == size
    np.testing.assert_array_equal(starts[size:], starts[:-size])
    assert not set(starts) & set(starts_of(second))
