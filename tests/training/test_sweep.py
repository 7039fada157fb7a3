import re

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.schedules import Linear
from jaxrl.training import planning
from jaxrl.training.grid import Grid
from tests.support import agents as toys
from tests.support.agents import Drift, assert_close, assert_identical, cartpole, drifting, untimed

QUIET = {"progress": False, "log_every": 32}
GRID = {"seeds": [4, 5], "learning_rate": [Linear(1e-3), Linear(1e-2)], "env.gravity": [3.0, 9.8]}


@pytest.fixture(scope="module")
def runs():
    return jaxrl.sweep(cartpole(), 96, **GRID, **QUIET)


def test_a_sweep_is_the_product_of_its_lists_with_seeds_varying_fastest(runs):
    found = [(run.agent.learning_rate.start, run.agent.env.gravity) for run in runs]
    assert found == [(rate, gravity) for rate in (1e-3, 1e-2) for gravity in (3.0, 9.8) for _ in "ab"]
    assert [each["seed"] for each in runs.settings] == [4, 5] * 4
    assert runs.metrics["steps"].tolist() == [[32, 64, 96]] * 8
    assert repr(runs) == "Sweep(ppo on CartPole-v1, 2 learning_rate × 2 env.gravity × 2 seeds, steps=96)"


def test_a_member_equals_the_same_run_done_alone(runs):
    alone = jaxrl.train(cartpole(jaxrl.envs.make("CartPole-v1", gravity=3.0)), 96, seed=5, **QUIET)
    assert_close((runs[5].state, untimed(runs[5].metrics)), (alone.state, untimed(alone.metrics)))


@pytest.mark.heavy
@pytest.mark.parametrize("algorithm", toys.ALGORITHMS)
def test_a_member_equals_the_run_alone_in_every_algorithm(algorithm):
    agent = toys.every_algorithm()[algorithm]
    own = {"ppo": {"curiosity.strength": [0.0, 1.0]}, "gasil": {"imitation_weight": [9.0, 0.1]}}
    lists = own.get(algorithm, {"gamma": [0.5, agent.gamma]})
    runs = jaxrl.sweep(agent, 48, [7], progress=False, **lists)
    assert_close(runs[1].state, jaxrl.train(agent, 48, seed=7, progress=False).state, 1e-4)
    assert runs[0].metrics["value_loss" if "ppo" in algorithm else "q_target"][-1] != pytest.approx(
        runs[1].metrics["value_loss" if "ppo" in algorithm else "q_target"][-1]
    )


def test_a_sweep_resumes_whole_and_a_member_alone(runs, tmp_path):
    runs.save(tmp_path / "all")
    runs[-1].save(tmp_path / "one")
    assert_identical(jaxrl.load(tmp_path / "all")[3].state, runs[3].state)
    with toys.compilations() as compiled:
        longer = jaxrl.sweep(cartpole(), 128, out=tmp_path / "all", resume=True, **GRID, **QUIET)
    assert not [name for name in compiled if "run_many" in name]
    alone = jaxrl.train(runs[-1].agent, 128, out=tmp_path / "one", resume=True, **QUIET)
    assert_close((longer[-1].state, untimed(longer[-1].metrics)), (alone.state, untimed(alone.metrics)))
    assert len((tmp_path / "all" / "metrics.csv").read_text().splitlines()) == 1 + 8 * 4
    with pytest.raises(jaxrl.UsageError, match="give the same to resume it"):
        jaxrl.sweep(cartpole(), 160, seeds=[4], out=tmp_path / "all", resume=True)


@pytest.mark.heavy
def test_a_sweep_too_large_for_memory_runs_in_groups(runs, monkeypatch):
    assert [planning.runs_per_device(10, 100, room) for room in (10**6, 900, 400, 1)] == [10, 5, 4, 1]
    monkeypatch.setattr(planning, "runs_per_device", lambda *_: 3)
    grouped = jaxrl.sweep(cartpole(), 96, **GRID, **QUIET)
    assert_close([run.state for run in grouped], [run.state for run in runs])


def test_a_run_that_fails_is_reported_and_the_others_go_on(tmp_path):
    with pytest.warns(UserWarning, match="Run 0 of the sweep has failed.*value_loss"):
        lists = {"env.in_reward": [1e30, 0.0]}
        jaxrl.sweep(drifting(Drift(at=3.0)), 48, out=tmp_path, progress=False, **lists)
    failed, sound = jaxrl.load(tmp_path)
    assert sound.steps == 48
    assert np.isfinite(sound.policy.value(np.zeros((1, 2)))).all()
    with pytest.raises(FloatingPointError):
        _ = failed.policy


def test_host_envs_are_swept_one_run_after_another():
    agent = cartpole("gymnasium:CartPole-v1")
    runs = jaxrl.sweep(agent, 64, [0, 1], progress=False)
    assert_identical(runs[1].state, jaxrl.train(agent, 64, seed=1, progress=False).state)


def test_a_host_run_that_fails_does_not_hold_the_others_back():
    with pytest.warns(UserWarning, match="Run 0 of the sweep has failed"):
        runs = jaxrl.sweep(
            cartpole("gymnasium:CartPole-v1"), 320, value_coefficient=[3e38, 0.5], progress=False, log_every=320
        )
    assert [run.steps for run in runs] == [32, 320]


def test_a_sweep_over_the_users_own_envs_resumes_from_the_same_lists(tmp_path):
    def sweep(steps, reward=1.0, **options):
        envs = [Drift(at=3.0), Drift(at=3.0, in_reward=reward)]
        return jaxrl.sweep(drifting(Drift(at=3.0)), steps, env=envs, progress=False, **options)

    sweep(16, out=tmp_path)
    assert_identical(sweep(48, out=tmp_path, resume=True)[1].state, sweep(48)[1].state)
    with pytest.raises(jaxrl.UsageError, match="give the same to resume it"):
        sweep(64, reward=2.0, out=tmp_path, resume=True)


def test_a_whole_number_at_the_start_of_a_list_does_not_round_the_others():
    class Bonus(jaxrl.addons.RewardSignal):
        size: float = 1.0

    grid = Grid(seeds=(0,), lists=(("addons.bonus.size", (0, 0.5)),), horizon=16)
    assert grid.stacked(drifting(addons={"bonus": Bonus()})).addons["bonus"].size.tolist() == [0, 0.5]


def test_many_first_states_under_vmap_equal_those_made_alone():
    """With batched QR factorisations of this size, a CPU would hang."""
    agent, keys = jaxrl.ppo.standard("CartPole-v1"), jax.random.split(jax.random.key(0), 32)
    batched = jax.jit(jax.vmap(lambda key: jaxrl.init(agent, key).params))
    assert not re.search(r"geqrf.*tensor<32x", batched.lower(keys).as_text())
    assert_close(jax.tree.map(lambda leaf: leaf[31], batched(keys)), jaxrl.init(agent, keys[31]).params)
