"""Large frames are kept once and as bytes, and are learned from as any others are."""

import tracemalloc

import gymnasium
import jax
import numpy as np
import optax
import pytest

import jaxrl
from benchmarks import pixels
from jaxrl import Network, maddpg, ppo
from jaxrl.addons import ICM, AttractionKL
from jaxrl.backend import compiler, devices, memory
from jaxrl.config import limits
from jaxrl.core import stepping
from jaxrl.experience import NextValues
from jaxrl.ppo import estimation
from tests.support import agents as toys
from tests.support.frames import HostStatic, Static, as_large
from tests.support.teams import zeros

FRAME_BYTES = 256 * 128 * 84 * 84 * 4
TINY = {"hidden": (4,), "encoder": "small", "initializer": "torch"}
SIZES = {"num_envs": 4, "rollout_length": 10, "num_minibatches": 2, "num_epochs": 1}


def bytes_for_an_update(agent):
    """All that XLA lays out for the program that `train` runs."""
    state = zeros(stepping.state_shapes(agent))
    function, rest = (
        (jaxrl.step, ()) if agent.source.is_traceable else (jaxrl.update, (stepping.blank_rollout(agent, state),))
    )
    program = jax.jit(function, compiler_options=compiler.for_training(False))
    sizes = program.lower(agent, state, *rest).compile().memory_analysis()
    return sizes.argument_size_in_bytes + sizes.temp_size_in_bytes


@pytest.mark.heavy
@pytest.mark.parametrize("env", [pixels.Fading(), pixels.HostFading])
def test_256_envs_of_atari_frames_need_little_more_than_the_frames_and_are_not_refused(env, monkeypatch):
    agent = ppo.standard(env, num_envs=256)
    assert FRAME_BYTES < bytes_for_an_update(agent) < 1.5 * FRAME_BYTES
    monkeypatch.setattr(memory, "host_bytes", lambda: 2 * 10**9)
    limits.check_memory(agent, 1)


def test_a_host_envs_frames_are_written_once_to_where_jax_reads_them():
    agent = ppo.standard(pixels.HostFading, num_envs=16, network=Network((1,), encoder="fully_connected"))
    state = zeros(stepping.state_shapes(agent))
    stepping.collect_for_update(agent, state)
    tracemalloc.start()
    _, rollout = stepping.collect_for_update(agent, state)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert rollout.obs.dtype == np.uint8 and peak < 1.2 * rollout.obs.nbytes
    assert jax.device_put(rollout.obs).unsafe_buffer_pointer() == rollout.obs.ctypes.data


def test_replay_keeps_frames_as_bytes():
    rows = stepping.state_shapes(maddpg.standard(pixels.Fading(), buffer_size=256, batch_size=8)).replay.rows
    assert rows.obs.dtype == rows.next_obs.dtype == np.uint8


def test_a_program_that_xla_cannot_fit_is_refused_before_it_runs(monkeypatch):
    program = jax.jit(lambda x: x @ x.T).lower(jax.ShapeDtypeStruct((50_000, 2), np.float32)).compile()
    monkeypatch.setattr(memory, "host_bytes", lambda: 16 * 10**9)
    memory.check_program(program)
    with pytest.raises(MemoryError, match=r"needs 10\.0 GB on each device, and there are 8\.0 GB; lower num_envs"):
        memory.check_program(program, count=2)


def with_filler():
    return gymnasium.vector.SyncVectorEnv([HostStatic] * 4, autoreset_mode=gymnasium.vector.AutoresetMode.NEXT_STEP)


@pytest.mark.parametrize("make", [Static, pytest.param(with_filler, marks=pytest.mark.heavy)])
def test_a_dropped_next_observation_leaves_its_value(make, monkeypatch):
    agent = ppo.standard(make(), **SIZES, network=Network(**TINY))
    state = jaxrl.init(agent, jax.random.key(0))
    monkeypatch.setattr("jaxrl.experience.rollout._LARGE_BYTES", 0)
    full, lean = jaxrl.collect(agent, state)[1], stepping.collect_for_update(agent, state)[1]
    assert isinstance(lean.next_obs, NextValues)
    toys.assert_identical(lean.replace(next_obs=None), full.replace(next_obs=None))

    needed = np.asarray(full.valid & ~full.terminated)
    assert (needed & full.truncated).sum() > 4 and not needed.all()
    values = jax.jit(estimation.evaluate_critic)(agent.policy(state), lean, None, needed).next[needed]
    expected = agent.policy(state).value(jax.tree.map(lambda x: x[needed], full.next_obs))
    np.testing.assert_allclose(values[:, 0], expected, atol=1e-6)


def descending(builder, network, **settings):
    """With plain gradient descent at rate 1, the change of the weights is the gradient."""
    return builder(Static(), **SIZES, network=Network(**TINY, **network), optimizer=optax.sgd(1.0), **settings)


def guided(**settings):
    model = ppo.standard(Static(), network=Network(**TINY, memory_size=2)).model
    random, shapes = np.random.default_rng(0), jax.eval_shape(model.init, jax.random.key(0))
    prior = jaxrl.Policy(model, jax.tree.map(lambda x: np.float32(random.normal(size=x.shape)), shapes), (None, None))
    return descending(ppo.standard, {"memory_size": 2}, addons={"prior": AttractionKL([prior])}, **settings)


AGENTS = {
    "memory": lambda: guided(sequence_length=4, advantage_estimator=toys.one_step_advantages),
    "curiosity": lambda: descending(
        ppo.mlagents, {"memory_size": 2}, addons={"curiosity": ICM(feature_size=2, num_layers=1, encoder="small")}
    ),
}


@pytest.mark.heavy
@pytest.mark.parametrize(("name", "is_cpu"), [("memory", False), ("curiosity", True)])
def test_large_frames_teach_what_small_ones_do(name, is_cpu, monkeypatch):
    agent = AGENTS[name]().with_horizon(1000)
    state, _ = toys.step(agent, jaxrl.init(agent, jax.random.key(0)))  # Curiosity pays from the second update.
    expected = toys.step(agent, state)
    monkeypatch.setattr(devices, "is_cpu", lambda: is_cpu)
    with as_large():
        assert agent.keeps_next_obs == (name == "curiosity")
        toys.assert_close(toys.step(agent, state), expected)


@pytest.mark.heavy
def test_a_nan_in_a_dropped_final_observation_is_still_reported():
    agent = ppo.standard(Static(spoiled=4.0), **SIZES, network=Network(**TINY))
    with as_large(), pytest.raises(FloatingPointError, match="Non-finite observation .* at step"):
        jaxrl.train(agent, 400, progress=False)


def test_next_observations_are_kept_for_whatever_may_read_them():
    def keeps(builder=ppo.standard, env=pixels.Fading(), **settings):  # noqa: B008
        return builder(env, **{"num_envs": 2**16, "rollout_length": 32} | settings).keeps_next_obs

    class Own(type(ppo.standard("CartPole-v1"))):
        pass

    assert not keeps() and not keeps(ppo.mushroom) and not keeps(ppo.mlagents)
    assert keeps(num_envs=4) and keeps(env="CartPole-v1", num_envs=2**20)
    assert keeps(addons={"own": toys.ReturnHead()}) and keeps(addons={"curiosity": ICM()})
    assert keeps(network=Network(memory_size=2, shared_critic=False))
    assert keeps(ppo.mlagents, Static(), normalize_observations=True, network=Network(encoder="small"))
    assert Own(**vars(ppo.standard(pixels.Fading(), num_envs=256))).keeps_next_obs
