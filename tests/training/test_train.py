import csv
import json
import os
import signal
import subprocess
import sys

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import ppo
from jaxrl.core import stepping
from jaxrl.training import engines, planning, signals
from jaxrl.training.history import Tally
from tests.support import agents as toys
from tests.support.agents import Drift, assert_close, assert_identical, cartpole, drifting, untimed

QUIET = {"progress": False, "log_every": 64}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "a café"
    return jaxrl.train(cartpole(), 320, seed=3, out=out, **QUIET), out


def stop_at(steps, number=signal.SIGTERM):
    return lambda metrics: metrics["steps"] == steps and os.kill(os.getpid(), number)


def test_ppo_balances_the_pole():
    agent = ppo.standard("CartPole-v1", num_envs=16, rollout_length=32, learning_rate=1e-3)
    run = jaxrl.train(agent, 40_000, progress=False)
    assert run.metrics["episode_return"][:5].mean() < 40
    assert jaxrl.evaluate(run.policy, "gymnasium:CartPole-v1", 5).mean() > 195


def test_train_is_a_loop_of_steps_whose_metrics_are_averaged(whole):
    run = whole[0]
    state, rows = jaxrl.init(run.agent, jax.random.key(3)), []
    for _ in range(10):
        state, metrics = toys.step(run.agent, state)
        rows.append(metrics)
    assert_close(run.state, state, 1e-4)
    by_point = {name: np.reshape([row[name] for row in rows], (5, 2)) for name in rows[0]}
    assert run.metrics["steps"].tolist() == [64, 128, 192, 256, 320]
    assert run.metrics["learning_rate"] == pytest.approx(1e-2 * (1 - np.arange(0.5, 10, 2) / 10))
    assert run.metrics["entropy"] == pytest.approx(by_point["entropy"].mean(1), rel=1e-4)
    episodes = by_point["episodes"]
    assert run.metrics["episodes"].tolist() == episodes.sum(1).tolist()
    totals = np.nansum(by_point["episode_return"] * episodes, 1)
    assert run.metrics["episode_return"] * episodes.sum(1) == pytest.approx(totals)


def test_steps_are_rounded_up_and_a_second_call_compiles_nothing(whole):
    with toys.compilations() as compiled:
        run = jaxrl.train(cartpole(gamma=0.5), 33, seed=9, progress=False)
    assert (run.steps, compiled) == (64, [])


def test_the_folder_holds_the_settings_the_versions_and_the_metrics(whole):
    run, out = whole
    settings = json.loads((out / "settings.json").read_text())
    assert (settings["format"], settings["seed"], settings["versions"]["jax"]) == (1, 3, jax.__version__)
    assert settings["settings"]["learning_rate"] == {"type": "linear", "start": 0.01, "end": 0.0, "horizon": 320}
    with (out / "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    for name, values in run.metrics.items():
        np.testing.assert_array_equal(np.array([row[name] for row in rows], values.dtype), values)
    loaded = jaxrl.load(out)
    assert_identical((loaded.state, loaded.metrics), (run.state, run.metrics))
    assert repr(loaded).startswith("Run(ppo on CartPole-v1, steps=320, episode_return=")


def test_a_run_is_never_overwritten_unasked(whole):
    run, out = whole
    before = {path: path.read_bytes() for path in out.iterdir()}
    for write in (lambda: jaxrl.train(cartpole(), 32, out=out), lambda: run.save(out)):
        with pytest.raises(jaxrl.UsageError, match="already holds a run"):
            write()
    assert before == {path: path.read_bytes() for path in out.iterdir()}


@pytest.mark.parametrize(
    ("changed", "words"),
    [
        ({"gamma": 0.9}, "gamma was 0.99 and is now 0.9"),
        ({"num_envs": 4}, "num_envs was 2 and is now 4"),
        ({"env": jaxrl.envs.make("CartPole-v1", gravity=1)}, "env.gravity was 9.8 and is now 1.0"),
        ({"network": jaxrl.Network(hidden=(8,), activation="relu")}, "network.activation was 'tanh'"),
    ],
)
def test_resuming_with_other_settings_names_the_difference(whole, changed, words):
    with pytest.raises(jaxrl.UsageError, match=words):
        jaxrl.train(cartpole(**changed), 640, out=whole[1], resume=True)


@pytest.mark.parametrize(("number", "ending"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)])
def test_a_signal_saves_the_run_which_then_ends_as_if_it_had_not_stopped(whole, tmp_path, number, ending):
    with pytest.raises(ending):
        jaxrl.train(cartpole(), 320, seed=3, out=tmp_path, callback=stop_at(64, number), **QUIET)
    assert 64 <= jaxrl.load(tmp_path).steps < 320
    assert signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler)
    resumed = jaxrl.train(cartpole(), out=tmp_path, resume=True, **QUIET)
    assert_identical((resumed.state, untimed(resumed.metrics)), (whole[0].state, untimed(whole[0].metrics)))


def test_an_interrupt_in_a_notebook_returns_the_run_so_far(whole, monkeypatch):
    monkeypatch.setattr(signals, "in_notebook", lambda: True)
    assert 64 <= jaxrl.train(cartpole(), 320, callback=stop_at(64, signal.SIGINT), **QUIET).steps < 320


def test_a_resume_keeps_the_horizon_of_its_schedules(whole, tmp_path):
    whole[0].save(tmp_path)
    longer = jaxrl.train(cartpole(), 448, out=tmp_path, resume=True, **QUIET)
    assert longer.metrics["learning_rate"][-2:].tolist() == [0, 0]
    assert_identical(longer.state.params, whole[0].state.params)


@pytest.mark.heavy
@pytest.mark.parametrize("algorithm", ["ppo", "gasil"])
def test_ten_updates_equal_five_a_save_a_new_process_and_five_more(algorithm, tmp_path):
    agent = toys.every_algorithm()[algorithm].with_horizon(160)
    ten = jaxrl.train(agent, 160, log_every=16, progress=False)
    jaxrl.train(agent, 80, out=tmp_path, log_every=16, progress=False)
    code = "import jaxrl, sys; jaxrl.train(jaxrl.load(d := sys.argv[1]).agent, 160, out=d, resume=True, log_every=16)"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules", tmp_path], check=True)
    resumed = jaxrl.load(tmp_path)
    assert_identical((resumed.state, untimed(resumed.metrics)), (ten.state, untimed(ten.metrics)))


@pytest.mark.parametrize(
    ("poison", "words"),
    [
        ({"in_reward": np.nan}, "reward .* in env 0, at step 3 of the rollout for update 3"),
        ({"in_obs": np.inf}, "observation .* in env 0, at step 3 of the rollout for update 3"),
        ({"in_reward": 1e30}, "value_loss .* in update 3"),
    ],
)
def test_a_non_finite_value_stops_the_run_says_where_and_leaves_the_last_good_state(tmp_path, poison, words):
    agent = drifting(Drift(at=20.0, **poison))
    with pytest.raises(FloatingPointError, match=words):
        jaxrl.train(agent, 160, out=tmp_path, progress=False)
    run = jaxrl.load(tmp_path)
    assert run.steps == run.metrics["steps"][-1] == 32
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(run.policy))


def test_a_run_with_your_own_env_loads_alone_and_goes_on_with_its_agent(tmp_path):
    run = jaxrl.train(drifting(), 32, out=tmp_path, progress=False)
    alone, obs = jaxrl.load(tmp_path), np.float32([[1, 2], [-3, 0.5]])
    assert_identical((alone.policy.value(obs), alone.metrics), (run.policy.value(obs), run.metrics))
    with pytest.raises(jaxrl.UsageError, match=r"'Drift' is your own code.*agent=agent"):
        _ = alone.state
    assert_identical(jaxrl.load(tmp_path, agent=drifting()).state, run.state)


def test_a_host_env_trains_and_resumes(tmp_path):
    agent = cartpole("gymnasium:CartPole-v1")
    first = jaxrl.train(agent, 128, out=tmp_path, **QUIET)
    run = jaxrl.train(jaxrl.load(tmp_path).agent, 256, out=tmp_path, resume=True, **QUIET)
    assert run.metrics["steps"].tolist() == [64, 128, 192, 256]
    assert int(run.state.normalizers[0].count) == 256
    assert_identical(run.metrics["entropy"][:2], first.metrics["entropy"])
    np.testing.assert_array_equal(run.metrics["episode_return"], run.metrics["episode_length"])
    with pytest.raises(jaxrl.UsageError, match="cannot be stepped under jit"):
        toys.step(agent, run.state)
    with pytest.raises(jaxrl.UsageError, match="eval_every needs envs of its own"):
        jaxrl.train(cartpole(gymnasium.make_vec("CartPole-v1", 2)), 32, eval_every=32)


def test_a_state_too_large_to_copy_gives_the_same_run(whole, tmp_path, monkeypatch):
    monkeypatch.setattr(planning, "is_small", lambda state: False)
    run = jaxrl.train(cartpole(), 320, seed=3, out=tmp_path, checkpoint_seconds=0, **QUIET)
    assert_identical((run.state, jaxrl.load(tmp_path).state), (whole[0].state,) * 2)


def test_what_a_chunk_returns_does_not_grow_with_its_length():
    agent = cartpole()
    state = stepping.state_shapes(agent)
    tally = Tally.empty(len(toys.step.eval_shape(agent, state)[1]))
    result = jax.eval_shape(engines.run_updates, agent, state, tally, 10**8 // 32)
    assert jax.tree.map(np.shape, result) == jax.tree.map(np.shape, (state, tally))


class KeyedDrift(Drift):
    def reset(self, key):
        return key, jnp.zeros(2)

    def step(self, _, key, action):
        key, now = jax.random.split(key)
        return key, jax.random.normal(now, (2,)), action, False, False


class KeyedNoise(jaxrl.addons.RewardSignal):
    def init(self, key, model, num_envs):
        return {"keys": jax.random.split(key)}

    def reward(self, state, model, rollout):
        assert jnp.issubdtype(state["keys"].dtype, jax.dtypes.prng_key)
        return jax.random.uniform(state["keys"][0], rollout.reward.shape)

    def update(self, state, model, minibatch):
        return {"keys": jax.random.split(state["keys"][1])}, {}


def test_an_env_and_an_addon_may_keep_random_keys_in_their_states(tmp_path):
    agent = drifting(KeyedDrift(), addons={"noise": KeyedNoise()})
    jaxrl.train(agent, 16, out=tmp_path, progress=False)
    resumed = jaxrl.train(agent, 48, out=tmp_path, resume=True, progress=False)
    assert_identical(resumed.state, jaxrl.train(agent, 48, progress=False).state)
    assert len(set(resumed.metrics["noise/reward"])) == 3


def test_going_on_past_the_end_of_the_learning_rate_gets_a_notice(tmp_path, capsys):
    for steps in (32, 32):
        jaxrl.train(cartpole(), steps, out=tmp_path, resume=True, progress=False)
    assert "learning rate" not in capsys.readouterr().err
    run = jaxrl.train(cartpole(), 64, out=tmp_path, resume=True, progress=False)
    assert "falls to 0 at step 32" in capsys.readouterr().err
    assert run.metrics["learning_rate"][-1] == 0
