import gymnasium
import imageio.v2 as imageio
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import jaxrl
from jaxrl.experience import Scores
from jaxrl.experience.host_source import HostSource
from jaxrl.experience.jax_source import JaxSource
from jaxrl.training import evaluator
from jaxrl.training.figures import Curve
from jaxrl.training.history import Tally
from tests.support import agents as toys
from tests.support.agents import assert_identical, cartpole

QUIET = {"progress": False, "log_every": 32}


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    out, rows = tmp_path_factory.mktemp("run"), []
    agent = cartpole().with_horizon(320)
    jaxrl.train(agent, 96, out=out, tensorboard=True, callback=rows.append, **QUIET)
    run = jaxrl.train(agent, 320, out=out, resume=True, eval_every=80, tensorboard=True, callback=rows.append, **QUIET)
    return run, out, rows


def test_evaluation_comes_at_the_first_log_point_past_each_multiple_and_changes_no_learning(watched):
    run, out, _ = watched
    assert run.metrics["steps"][np.isfinite(run.metrics["eval_return"])].tolist() == [160, 256, 320]
    assert_identical(run.state, jaxrl.train(cartpole(), 320, progress=False).state)
    header, *lines = (out / "metrics.csv").read_text().splitlines()
    assert "eval_return" in header
    assert {line.count(",") for line in lines} == {header.count(",")}


def test_the_best_policy_is_the_one_that_scored_highest(watched):
    run, out, _ = watched
    for policy in (run.best_policy, jaxrl.load(out).best_policy):
        score = jaxrl.evaluate(policy, "CartPole-v1", evaluator.EPISODES, evaluator.SEED).mean()
        assert score == np.nanmax(run.metrics["eval_return"])
    with pytest.raises(jaxrl.UsageError, match="eval_every"):
        _ = jaxrl.Run(run.agent, run.state).best_policy


@pytest.mark.heavy
def test_each_run_of_a_sweep_keeps_its_own_best(tmp_path, monkeypatch):
    scores = iter([1.0, 5.0, 2.0, 3.0])
    monkeypatch.setattr(HostSource, "evaluate", lambda *_: Scores(np.array([[next(scores)]]), np.ones(1, bool)))
    agent = cartpole("gymnasium:CartPole-v1").with_horizon(64)
    jaxrl.sweep(agent, 64, [0, 1], out=tmp_path, eval_every=32, progress=False)
    runs = jaxrl.load(tmp_path)
    assert runs.metrics["eval_return"].tolist() == [[1, 2], [5, 3]]
    assert_identical(runs[0].best_policy.params, runs[0].policy.params)
    assert_identical(runs[1].best_policy.params, jaxrl.train(agent, 32, seed=1, progress=False).policy.params)
    frame = runs.to_frame()
    assert frame[["run", "seed", "steps", "eval_return"]].values.tolist() == [
        [0, 0, 32, 1], [0, 0, 64, 2], [1, 1, 32, 5], [1, 1, 64, 3]
    ]  # fmt: skip


def test_the_callback_tensorboard_and_the_data_frame_get_each_point_once(watched):
    run, out, rows = watched
    expected = list(zip(run.metrics["steps"].tolist(), run.metrics["entropy"].tolist(), strict=True))
    assert [(row["steps"], row["entropy"]) for row in rows] == expected
    assert list(run.to_frame()[["steps", "entropy"]].itertuples(index=False, name=None)) == expected
    events = EventAccumulator(str(out / "tensorboard"), {"tensors": 0}).Reload().Tensors("entropy")
    assert [(event.step, event.tensor_proto.float_val[0]) for event in events] == expected


def test_only_the_return_and_the_length_are_weighted_by_the_episodes_that_ended():
    names, tally = ["episodes", "episode_return/team", "episode_bonus/reward"], Tally.empty(3)
    for values in np.float32([[1, 10, 10], [3, 2, 2]]):
        tally = tally.add(dict(zip(names, values, strict=True)))
    assert tally.summary(names) == dict(zip(names, [4, (10 + 3 * 2) / 4, (10 + 2) / 2], strict=True))


def test_a_step_limit_past_32_bits_is_as_good_as_none(watched):
    usual, endless = (
        jaxrl.evaluate(watched[0].policy, "CartPole-v1", evaluator.EPISODES, max_steps=limit) for limit in (500, 1e12)
    )
    assert endless.tolist() == usual.tolist()


@pytest.mark.heavy
def test_a_run_of_a_sweep_that_failed_before_any_evaluation_has_no_best_policy(monkeypatch):
    monkeypatch.setattr(JaxSource, "evaluate", lambda *_: Scores(np.ones((1, 1)), np.ones(1, bool)))
    envs = [toys.Drift(), toys.Drift(at=2.0, in_reward=np.nan)]
    with pytest.warns(UserWarning, match="Run 1 of the sweep has failed"):
        runs = jaxrl.sweep(toys.drifting(), 16, eval_every=16, progress=False, env=envs)
    assert_identical(runs[0].best_policy.params, runs[0].policy.params)
    with pytest.raises(jaxrl.NonFiniteError, match="reward"):
        _ = runs[1].best_policy


def test_the_bar_shows_the_steps_and_the_return(watched, capsys):
    jaxrl.train(cartpole(), 320)
    last = capsys.readouterr().err.split("\r")[-1]
    assert all(part in last for part in ("CartPole-v1 100%", "320/320", "return", "steps/s"))


def test_a_band_spans_the_quartiles_of_the_seeds_that_have_a_value():
    steps = [np.array([1, 3]), np.array([1, 2, 3]), np.array([1, 2, 3])]
    found = Curve("", steps, [np.array([0.0, 4]), np.array([np.nan, 4, 8]), np.array([4.0, 6, 12])]).spread()
    assert (found[0].tolist(), found[1].T.tolist()) == ([1, 2, 3], [[1, 2, 3], [3, 4, 5], [6, 8, 10]])


def test_runs_that_differ_only_in_their_seed_share_a_line(watched, tmp_path):
    run, out, _ = watched
    other_seed, other_gamma = (jaxrl.train(cartpole(gamma=g), 320, seed=1, **QUIET) for g in (0.99, 0.5))
    figure = jaxrl.plot([out, other_seed, other_gamma], "entropy", tmp_path / "new" / "curves.png")
    lines = figure.axes[0].lines
    assert len(lines) == 2
    assert lines[0].get_ydata() == pytest.approx((run.metrics["entropy"] + other_seed.metrics["entropy"]) / 2)
    assert imageio.imread(tmp_path / "new" / "curves.png").std() > 0
    labels = [text.get_text() for text in jaxrl.plot([run, other_seed, other_gamma]).legends[0].get_texts()]
    assert labels == ["gamma=0.99 (2 seeds)", "gamma=0.5"]
    assert run.plot()._repr_png_().startswith(b"\x89PNG")


def test_labels_stay_text(watched, tmp_path):
    labels = [r"_$\nothing{$", "<b>"]
    figure = jaxrl.plot(dict.fromkeys(labels, watched[0]), out=tmp_path / "curves.svg")
    assert [text.get_text() for text in figure.legends[0].get_texts()] == labels


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda run: run.plot("entropie"), "did you mean 'entropy'"),
        (lambda run: run.plot(out="curve.doc"), "picture format 'doc'"),
        (lambda run: jaxrl.Run(run.agent, run.state).plot(), "no metrics yet"),
        (lambda run: jaxrl.plot([run.policy]), "cannot be plotted"),
        (lambda run: jaxrl.evaluate(run.policy, "CartPole-v1", video="film.avi"), "video format 'avi'"),
        (lambda run: jaxrl.evaluate(run.policy, run.agent.env.replace(gravity=1.0), video="a.gif"), "draws nothing"),
        (lambda run: jaxrl.evaluate(run.policy, "Pendulum-v1"), "does not match"),
        (lambda run: jaxrl.evaluate(run.policy, "CartPole-v1", sample="no"), "true or false"),
    ],
)
def test_a_mistake_is_named(watched, call, words):
    with pytest.raises(jaxrl.UsageError, match=words):
        call(watched[0])


def test_host_episodes_are_those_of_a_plain_gymnasium_loop(watched, tmp_path):
    policy, env, expected = watched[0].policy, gymnasium.make("CartPole-v1"), []
    for seed in range(5, 17):
        obs, total, ended = env.reset(seed=seed)[0], 0, False
        while not ended:
            obs, reward, terminated, truncated, _ = env.step(policy.act(obs[None])[0][0])
            total, ended = total + reward, terminated or truncated
        expected.append(total)
    assert jaxrl.evaluate(policy, "gymnasium:CartPole-v1", 12, seed=5).tolist() == expected
    jaxrl.evaluate(policy, "CartPole-v1", evaluator.EPISODES, seed=5, video=tmp_path / "pole.mp4")
    with imageio.get_reader(tmp_path / "pole.mp4") as film:
        assert (film.count_frames(), film.get_data(0).shape) == (expected[0], (400, 600, 3))


@pytest.mark.heavy
def test_a_particle_task_is_drawn_by_mpe2(tmp_path):
    run = jaxrl.train(toys.every_algorithm()["maddpg"], 16, progress=False)
    assert jaxrl.evaluate(run.policy, "simple_speaker_listener", 2, video=tmp_path / "team.gif").shape == (2,)
    assert imageio.imread(tmp_path / "team.gif").std() > 0
