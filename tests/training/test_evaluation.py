"""Evaluation and the callback never cost the run."""

import sys

import gymnasium
import numpy as np
import pytest

import jaxrl
from jaxrl.training import checkpoint as checkpoints
from jaxrl.training import evaluator, planning
from jaxrl.training.folder import Folder
from tests.support.agents import assert_identical, cartpole, untimed
from tests.support.simulators import Steady, licensed, simulated

pytestmark = pytest.mark.heavy

QUIET = {"progress": False, "log_every": 32}


def steady(**options):
    return jaxrl.envs.make("Steady-v0", **options)


def raising(error, at=64):
    def callback(metrics):
        if np.max(metrics["steps"]) == at:
            raise error

    return callback


@pytest.fixture(scope="module")
def whole():
    return jaxrl.train(cartpole(), 128, **QUIET)


def test_a_host_episode_that_never_ends_is_cut_with_one_notice(capsys, monkeypatch):
    env = simulated(monkeypatch, lambda: Steady(length=-1, reward=-1.0))
    run = jaxrl.train(cartpole(env), 64, eval_every=32, eval_max_steps=30, **QUIET)
    assert run.metrics["eval_return"].tolist() == [-30, -30]
    assert capsys.readouterr().err.count("10 of 10 evaluation episodes of Simulator-v0 had not ended after 30") == 1


def test_a_jax_episode_is_cut_at_the_default_limit_unless_the_env_has_a_longer_one(capsys):
    class Endless(jaxrl.Env):
        max_episode_steps: int | None = None
        observation_space, action_space = Steady.observation_space, Steady.action_space

        def reset(self, key):
            return 0.0, np.zeros(4)

        def step(self, key, state, action):
            return state, np.zeros(4), 1.0, False, False

    def score(env):
        return jaxrl.train(cartpole(), 32, eval_every=32, eval_env=env, **QUIET).metrics["eval_return"]

    assert score(Endless()) == [10_000] and "after 10,000 steps" in capsys.readouterr().err
    assert score(Endless(max_episode_steps=12_000)) == [12_000] and not capsys.readouterr().err


def test_a_host_envs_declared_time_limit_is_not_cut_short(monkeypatch):
    monkeypatch.setattr(evaluator, "MAX_STEPS", 10)
    run = jaxrl.train(cartpole(), 32, eval_every=32, eval_env=steady(length=-1, max_episode_steps=25), **QUIET)
    assert run.metrics["eval_return"] == [25]


def test_an_evaluation_that_raises_costs_only_its_score(whole):
    class Flaky(Steady):
        failures = iter([True, False, False, True, False])  # The first policy gets a second try.

        def step(self, action):
            if self.time == 0 and next(self.failures):
                raise RuntimeError("The renderer\nis gone.")
            return super().step(action)

    with pytest.warns(UserWarning, match="in Flaky has failed, and training goes on: RuntimeError: The renderer is"):
        run = jaxrl.train(cartpole(), 128, eval_every=32, eval_env=Flaky, eval_episodes=1, **QUIET)
    np.testing.assert_array_equal(run.metrics["eval_return"], [np.nan, 5, np.nan, 5])
    assert_identical(run.state, whole.state)


def test_a_run_whose_every_evaluation_failed_has_no_best_policy():
    with pytest.warns(UserWarning, match="has failed, and training goes on"):
        run = jaxrl.train(cartpole(), 32, eval_every=32, eval_env=steady(reward=object()), **QUIET)
    with pytest.raises(jaxrl.UsageError, match="Every evaluation of this run has failed"):
        _ = run.best_policy


def test_evaluate_plays_in_turn_in_one_instance(whole):
    simulator = licensed(seats=1)
    assert jaxrl.evaluate(whole.policy, simulator, episodes=12).tolist() == [5] * 12
    assert simulator.now_open == 0


def test_one_instance_trains_and_is_evaluated_without_a_wrong_return():
    simulator = licensed(seats=99, shares_its_world=True)
    run = jaxrl.train(cartpole(simulator, num_envs=1), 64, eval_every=16, progress=False)
    assert (simulator.most_open, simulator.now_open) == (1, 0)
    # An evaluation comes one step into the fourth episode, which is dropped.
    assert run.metrics["episodes"].tolist() == [3] * 4
    assert [run.metrics[name].tolist() for name in ("episode_return", "episode_length", "eval_return")] == [[5] * 4] * 3


def test_training_gives_up_its_instances_while_there_is_no_other_to_evaluate_in(capsys, monkeypatch):
    simulator = licensed(seats=2)
    env = jaxrl.envs.make(simulator, reward=2.0)
    run = jaxrl.train(cartpole(simulated(monkeypatch, simulator)), 96, eval_every=32, eval_env=env, **QUIET)
    assert (run.metrics["episode_return"].tolist(), run.metrics["eval_return"].tolist()) == ([5] * 3, [10] * 3)
    assert capsys.readouterr().err.count("beside the envs that train (ConnectionError: No licence is left.)") == 1
    assert simulator.now_open == 0


def test_evaluation_beside_several_host_envs_changes_no_learning(monkeypatch):
    agent = cartpole(simulated(monkeypatch, lambda: Steady(length=50)))
    assert_identical(jaxrl.train(agent, 96, eval_every=32, **QUIET).state, jaxrl.train(agent, 96, **QUIET).state)


def test_a_vector_env_is_evaluated_in_another_env_or_in_itself():
    vector = gymnasium.make_vec("Steady-v0", 2, vector_kwargs={"autoreset_mode": "SameStep"})
    for env, score in [(steady(length=3), 3), (vector, 5)]:
        run = jaxrl.train(cartpole(vector), 96, eval_every=32, eval_env=env, eval_episodes=3, **QUIET)
        assert (run.metrics["episode_return"].tolist(), run.metrics["eval_return"].tolist()) == ([5] * 3, [score] * 3)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"eval_episodes": 3}, "eval_episodes has no effect unless the run is evaluated"),
        ({"eval_every": 32, "eval_env": "Acrobot-v1"}, "policy for eval_env .* does not match"),
        ({"eval_every": 32, "eval_max_steps": 0}, "eval_max_steps=0"),
    ],
)
def test_an_evaluation_that_cannot_work_is_refused_before_training(tmp_path, options, words):
    with pytest.raises(jaxrl.UsageError, match=words):
        jaxrl.train(cartpole(), 32, out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_a_resume_remembers_how_the_run_was_watched(tmp_path):
    agent = cartpole().with_horizon(256)
    watched = {"log_every": 64, "eval_every": 128, "eval_env": "gymnasium:CartPole-v1", "eval_episodes": 2}
    expected = jaxrl.train(agent, 256, progress=False, **watched)
    jaxrl.train(agent, 128, out=tmp_path / "first", tensorboard=True, progress=False, **watched).save(tmp_path / "copy")
    run = jaxrl.train(agent, 256, out=tmp_path / "copy", resume=True, progress=False)
    assert_identical((untimed(run.metrics), run.best_policy), (untimed(expected.metrics), expected.best_policy))
    assert run.metrics["eval_return"][-1] == jaxrl.evaluate(run.policy, "gymnasium:CartPole-v1", 2, 10**6).mean()
    assert any((tmp_path / "copy").rglob("*tfevents*"))


def test_a_run_of_the_first_release_goes_on_being_evaluated(tmp_path):
    jaxrl.train(cartpole(), 128, out=tmp_path, eval_every=64, **QUIET)
    stored = Folder(tmp_path).read()
    del stored.description["watching"]
    checkpoints.write(Folder(tmp_path).latest, stored)
    run = jaxrl.train(cartpole(), 256, out=tmp_path, resume=True, **QUIET)
    assert run.metrics["steps"][np.isfinite(run.metrics["eval_return"])].tolist() == [64, 128, 192, 256]


def test_the_best_policy_is_scored_again_when_a_resume_changes_the_evaluation(tmp_path):
    agent, options = cartpole().with_horizon(64), {"out": tmp_path, "resume": True, "eval_every": 32, **QUIET}
    jaxrl.train(agent, 32, eval_env=steady(reward=100.0), **options)
    run = jaxrl.train(agent, 64, eval_env=steady(), **options)
    assert run.metrics["eval_return"].tolist() == [500, 5]
    assert_identical(run.best_policy.params, run.policy.params)  # In the new env they tie, and the later wins.


def test_an_eval_env_of_your_own_must_be_given_again(tmp_path):
    options = {"out": tmp_path, "resume": True, **QUIET}
    jaxrl.train(cartpole(), 32, eval_every=32, eval_env=Steady, **options)
    with pytest.raises(jaxrl.UsageError, match="give eval_env again"):
        jaxrl.train(cartpole(), 64, **options)
    assert jaxrl.train(cartpole(), 64, eval_env=Steady, **options).metrics["eval_return"].tolist() == [5, 5]


def test_a_stored_eval_env_never_imports_a_module(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    jaxrl.train(cartpole(), 32, out=tmp_path / "run", eval_every=32, eval_env="Steady-v0", **QUIET)
    stored = Folder(tmp_path / "run").read()
    record = stored.description["watching"]["eval_env"]
    for env in ("planted:Steady-v0", *(record | {"source": name} for name in ("planted:X-v0", "pettingzoo:planted"))):
        stored.description["watching"]["eval_env"] = env
        checkpoints.write(Folder(tmp_path / "run").latest, stored)
        with pytest.raises(jaxrl.UsageError):
            jaxrl.train(cartpole(), 64, out=tmp_path / "run", resume=True, **QUIET)
        assert "planted" not in sys.modules


class Duel(jaxrl.Env):
    """What the hunter wins, the prey loses."""

    agents, max_episode_steps = ("hunter", "prey"), 4
    observation_space = gymnasium.spaces.Dict(dict.fromkeys(agents, Steady.observation_space))
    action_space = gymnasium.spaces.Dict(dict.fromkeys(agents, Steady.action_space))

    def reset(self, key):
        return 0.0, dict.fromkeys(self.agents, np.zeros(4))

    def step(self, key, state, action):
        return *self.reset(key), {"hunter": 2.0, "prey": -2.0}, False, False


def test_each_agents_return_is_given_too():
    run = jaxrl.train(cartpole(), 32, eval_every=32, eval_env=Duel(), **QUIET)
    names = ("eval_return", "eval_return/agent/hunter", "eval_return/agent/prey")
    assert [run.metrics[name].item() for name in names] == [0, 8, -8]
    returns = jaxrl.evaluate(run.policy, Duel(), evaluator.EPISODES, by_agent=True)
    assert {name: own.tolist() for name, own in returns.items()} == {"hunter": [8] * 10, "prey": [-8] * 10}


@pytest.mark.parametrize("is_small", [True, False])
def test_a_callback_stops_training_and_gets_the_run_which_resumes(whole, tmp_path, monkeypatch, is_small):
    monkeypatch.setattr(planning, "is_small", lambda state: is_small)
    run = jaxrl.train(cartpole(), 128, out=tmp_path, callback=raising(jaxrl.StopTraining), **QUIET)
    assert run.steps == jaxrl.load(tmp_path).steps == 64
    assert_identical(jaxrl.train(cartpole(), out=tmp_path, resume=True, progress=False).state, whole.state)


@pytest.mark.parametrize("is_small", [True, False])
def test_a_callbacks_error_is_passed_on_with_the_run(tmp_path, monkeypatch, is_small):
    monkeypatch.setattr(planning, "is_small", lambda state: is_small)
    with pytest.raises(ConnectionError) as caught:
        jaxrl.train(cartpole(), 128, out=tmp_path, callback=raising(ConnectionError()), **QUIET)
    assert caught.value.run.steps == 64
    assert_identical(caught.value.run.state, jaxrl.load(tmp_path).state)


def test_what_a_callback_returns_stops_nothing_and_false_gets_a_notice(capsys):
    answers = iter([True, 0, None, "stop", False, False])
    assert jaxrl.train(cartpole(), 192, callback=lambda _: next(answers), **QUIET).steps == 192
    assert capsys.readouterr().err.count("raise jaxrl.StopTraining") == 1
