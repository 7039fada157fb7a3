"""gymnax's envs through the adapter, against gymnax's own interface."""

import importlib
import sys

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl import ppo
from jaxrl.cli import train
from jaxrl.envs import make, registry
from jaxrl.envs.jax import gymnax as adapter

pytestmark = pytest.mark.heavy

SMALL = {"num_envs": 2, "num_minibatches": 1, "num_epochs": 1, "network": jaxrl.Network((), initializer="torch")}


@pytest.fixture
def gymnax():
    """Imported late, so that collecting the first tier does not wait for it."""
    return importlib.import_module("gymnax")


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A sweep of Pendulum without gravity and with it."""
    out = tmp_path_factory.mktemp("gymnax") / "sweep"
    agent = ppo.standard(make("gymnax:Pendulum-v1", max_steps_in_episode=3, max_torque=0), rollout_length=4, **SMALL)
    return jaxrl.sweep(agent, 8, out=out, progress=False, **{"env.params.g": [0.0, 10.0]}), out


def test_pendulum_is_truncated_at_step_200_with_its_true_final_observation(gymnax):
    agent = ppo.standard("gymnax:Pendulum-v1", rollout_length=201, **SMALL)
    start = jaxrl.init(agent, jax.random.key(0))
    rollout = jax.tree.map(lambda column: np.asarray(column)[:, 0], jaxrl.collect(agent, start)[1])
    assert np.flatnonzero(rollout.truncated).tolist() == [199] and not rollout.terminated.any()
    assert not np.allclose(rollout.next_obs[199], rollout.obs[200])

    env, params = gymnax.make("Pendulum-v1")
    cosine, sine, speed = rollout.obs[199]
    state = jax.tree.map(lambda leaf: np.asarray(leaf)[0], start.collector.episodes.state)
    state = state.replace(theta=np.arctan2(sine, cosine), theta_dot=speed, time=np.int32(199))
    *_, reward, _, truncated, info = env.step(jax.random.key(0), state, rollout.action[199], params)
    assert truncated and reward == pytest.approx(rollout.reward[199], abs=1e-4)
    np.testing.assert_allclose(rollout.next_obs[199], info["final_observation"], atol=1e-5)


def test_minatar_is_an_image_task_that_takes_its_constructors_keywords():
    env = make("gymnax:Breakout-MinAtar", use_minimal_action_set=False)
    assert (env.observation_space.shape, env.action_space.n) == ((10, 10, 4), 6)
    assert jaxrl.envs.check(env, steps=40) == []


def test_a_float_parameter_is_swept(stored):
    speeds = [np.asarray(run.state.collector.episodes.obs)[:, 2] for run in stored[0]]
    # One step into an episode, the speed has gained 3·g·sin(θ)·dt / 2 where the weightless one has not.
    sine = np.asarray(stored[0][0].state.collector.episodes.obs)[:, 1]
    np.testing.assert_allclose(speeds[1] - speeds[0], 15 * 0.05 * sine, atol=0.04)
    assert np.abs(sine).max() > 0.3


def test_a_stored_run_brings_its_env_back_in_python_and_in_the_command(stored):
    runs, out = stored
    assert jaxrl.load(out)[0].agent.env == runs[0].agent.env
    env = train.plan(train.Request(out=str(out), resume=True)).agent.env
    assert env == make("gymnax:Pendulum-v1", max_steps_in_episode=3, max_torque=0)
    assert not registry.imports_module(registry.id_of(env))


def test_a_run_gives_its_policy_where_gymnax_is_missing(stored, monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnax", None)
    run = jaxrl.load(stored[1])[1]
    jax.tree.map(np.testing.assert_array_equal, run.policy.params, stored[0][1].policy.params)
    with pytest.raises(jaxrl.UsageError, match="pip install --no-deps"):
        _ = run.agent


def test_gymnax_before_1_is_refused(gymnax, monkeypatch):
    monkeypatch.delattr(gymnax.environments.environment.Environment, "is_truncated")
    adapter._construct.cache_clear()
    with pytest.raises(jaxrl.UsageError, match=r"0\.0\.9.*gymnax>=1\.0\.1"):
        make("gymnax:CartPole-v1")


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("Breakout", {}, "did you mean 'Breakout-MinAtar'"),
        ("os:system", {}, "gymnax has no env 'os:system'"),
        ("CartPole-v1", {"gravty": 1}, "did you mean 'gravity'"),
        ("CartPole-v1", {"gravity": "low"}, "gravity='low' must be a finite number"),
        ("CartPole-v1", {"subprocesses": True}, "runs in JAX"),
        ("FourRooms-misc", {"goal_fixed": print}, "use numbers, text or lists"),
    ],
)
def test_a_wrong_id_or_option_is_named(name, options, words):
    with pytest.raises(jaxrl.UsageError, match=words):
        make(f"gymnax:{name}", **options)


def test_the_command_takes_no_count_with_a_thousands_separator_for_a_small_one():
    with pytest.raises(jaxrl.UsageError, match="write it like 1000"):
        train.plan(train.Request("gymnax:CartPole-v1", assignments=("env.max_steps_in_episode=1.000",)))


def test_a_live_gymnax_env_is_told_to_register(gymnax):
    with pytest.raises(jaxrl.UsageError, match="Register CartPole with its library, and pass gymnax:"):
        make(gymnax.make("CartPole-v1")[0])
