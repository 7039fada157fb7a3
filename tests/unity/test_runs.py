"""Whole runs against the stand-in game in this process: the results folder, resuming, curricula and faults."""

import json
import shutil
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
import yaml

import jaxrl
from jaxrl import StopTraining, UsageError, unity
from jaxrl.unity import saved_state, takeover
from tests.support import unity_game
from tests.support.unity_game import behavior
from tests.support.unity_runs import curves, events, status, trainer

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("local_game")]

SHAPES = {"obs": ["3"], "continuous": 1, "branches": [2], "agents": 3, "masks": True, "episode": [3, 9]}
SAMPLES = Path(__file__).with_name("samples")


def run(section=None, *game, **flags):
    config = {"behaviors": {"A": section or trainer()}} | flags.pop("sections", {})
    return unity.train(config, env="build", env_args=[behavior("A", **SHAPES), *game], **{"seed": 0} | flags)["A"]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_same(first, second):
    jax.tree.map(np.testing.assert_array_equal, first, second)


def test_the_results_folder_is_that_of_mlagents_learn(capsys):
    result = run(trainer(max_steps=400, checkpoint_interval=100, keep_checkpoints=2), "--stats", "--log", "log")
    listed = status()["A"]
    before, last = (entry["steps"] for entry in listed["checkpoints"])
    assert 300 <= before < 400 < last == result.steps == listed["final_checkpoint"]["steps"]
    names = {f"A/A-{steps}.{kind}" for steps in (before, last) for kind in ("pt", "onnx")}
    names |= {"A.onnx", "A/checkpoint.pt", "configuration.yaml", "run_logs/timers.json", ".lock"}
    found = {str(path.relative_to("results/ppo")) for path in contents("results") if "tfevents" not in path.name}
    assert found == names | {"run_logs/training_status.json"}
    assert result.onnx.read_bytes() == Path(listed["checkpoints"][-1]["file_path"]).read_bytes()
    assert "[INFO] A. Step: 400. Time Elapsed: " in capsys.readouterr().out

    # The first summary has the episodes that ended within the first 100 decisions, by the game's own log.
    steps, returns, lengths, running = 0, [], [], {}
    for report in unity_game.events("log", "report"):
        rewards = running.setdefault(report["id"], [])
        rewards.append(report["reward"])
        if report["done"] and (steps := steps + len(running.pop(report["id"])) - 1) < 100:
            returns, lengths = [*returns, sum(rewards[1:])], [*lengths, len(rewards) - 2]
    shown = curves("results/ppo/A")
    assert shown["Environment/Cumulative Reward"][100] == pytest.approx(np.mean(returns), abs=1e-5)
    assert shown["Environment/Episode Length"][100] == pytest.approx(np.mean(lengths))
    histogram = events("results/ppo/A").Histograms("Environment/Cumulative Reward_hist")[0].histogram_value
    assert histogram.num == sum(histogram.bucket) == len(returns)
    assert shown["Game/Mean"][200] < shown["Game/Latest"][200] < shown["Game/Sum"][200]
    rates = list(shown["Policy/Learning Rate"].values())
    assert rates == sorted(rates, reverse=True) and rates[0] < 3e-4
    np.testing.assert_allclose(result.summaries["Policy/Entropy"], list(shown["Policy/Entropy"].items()), rtol=1e-6)


@pytest.mark.parametrize("kind", ["ppo", "sac"])
def test_a_resumed_run_has_all_that_was_learned(kind, capsys):
    section = trainer(kind, **({"hyperparameters": {"save_replay_buffer": True}} if kind == "sac" else {}))
    first = run(section)
    stored = {path.name: data for path, data in contents("results/ppo/A").items()}
    again = run(section, resume=True, seed=1)  # It has made its steps, so it only saves again.
    assert again.steps == first.steps and capsys.readouterr().out.count("max_steps of 200; raise that") == 1
    assert_same(again.policy, first.policy)
    assert all(Path("results/ppo/A", name).read_bytes() == data for name, data in stored.items())
    assert (saved_state.REPLAY in stored) == (kind == "sac")

    later = run(section | {"max_steps": 400, "init_path": "no longer there.pt"}, resume=True)
    assert later.steps > 400 and list(curves("results/ppo/A")["Policy/Entropy"]) == [100, 200, 300, 400]


@pytest.mark.parametrize("kind", ["ppo", "sac"])
def test_a_run_of_format_version_1_is_resumed(kind):
    shutil.copytree(SAMPLES / f"version-1-{kind}", "results/ppo")
    before = saved_state._arrays(takeover.own_part("results/ppo/A/checkpoint.pt"), Path())
    with warnings.catch_warnings(action="error", category=UserWarning):  # Such as that replay starts empty.
        result = unity.train("results/ppo/configuration.yaml", resume=True)["A"]
    after = saved_state._arrays(takeover.own_part("results/ppo/A/checkpoint.pt"), Path())
    assert result.steps == before["steps"] > 200
    assert_same(after, before)


def test_a_run_is_not_overwritten_unasked_and_playing_changes_nothing():
    first, before = run(), contents("results")
    with pytest.raises(UsageError, match="already holds a run; add --resume"):
        run()
    with pytest.raises(UsageError, match="The game has the behaviour 'B'.*; correct the spelling"):
        unity.train({"behaviors": {"A": {}}}, env="build", env_args=[behavior("B", **SHAPES)], force=True)
    with pytest.raises(UsageError, match="checkpoint.pt.*hidden_units: 9; put back the settings"):
        run(trainer(network_settings={"hidden_units": 9}), resume=True)
    with pytest.warns(UserWarning, match="A plays with new weights; add --resume to play .*checkpoint.pt"):
        run(None, "--fault", "quit", "--fault-at", "5", inference=True)
    played = run(None, "--fault", "quit", "--fault-at", "150", resume=True, inference=True, deterministic=True)
    assert contents("results") == before and played.onnx is None and played.steps > first.steps + 400
    assert_same(played.policy, first.policy)

    run(trainer(max_steps=150), force=True)
    assert list(curves("results/ppo/A")["Policy/Entropy"]) == [100] and len(status()["A"]["checkpoints"]) == 1


def test_a_new_run_starts_from_anothers_weights_at_step_zero():
    first = run()
    for number, section in enumerate([trainer(max_steps=1), trainer(max_steps=1, init_path=f"A-{first.steps}.pt")]):
        second = run(section, run_id=f"new{number}", initialize_from="ppo", seed=1)
        assert second.steps < 20
        assert_same(second.policy.params, first.policy.params)


def test_the_same_seed_gives_the_same_run():
    first, second, third = (run(run_id=str(k), seed=seed).policy.params for k, seed in enumerate((3, 3, 4)))
    assert_same(first, second)
    with pytest.raises(AssertionError):
        assert_same(first, third)


def test_lessons_reach_the_game_and_are_resumed():
    criteria = {"behavior": "A", "measure": "progress", "threshold": 0.6, "require_reset": True}
    lessons = [{"name": "Low", "value": 1, "completion_criteria": criteria}, {"name": "High", "value": 2}]
    sections = {"environment_parameters": {"wall": {"curriculum": lessons}}}
    run(None, "--log", "log", sections=sections)
    told = [event.get("values", "reset") for event in unity_game.events("log", "parameter", "reset")]
    assert told == [[1], "reset", [2], "reset"] and status()["wall"] == {"lesson_num": 1}
    assert curves("results/ppo/A")["Environment/Lesson Number/wall"] == {100: 0, 200: 1}
    run(None, "--log", "again", sections=sections, resume=True)
    assert [event["values"] for event in unity_game.events("again", "parameter")] == [[2]]


def test_behaviours_train_side_by_side_in_several_builds_until_the_last_has_finished():
    config = {"default_settings": trainer(), "behaviors": {"B": {"max_steps": 400}}}
    game = [behavior("A", **SHAPES), behavior("B", **SHAPES | {"teams": [0, 1], "late": 10, "period": 3})]
    found = unity.train(config, env="build", env_args=game, num_envs=2)
    assert found["A"].steps > 400 and 400 < found["B"].steps < 450
    assert max(curves("results/ppo/A")["Losses/Value Loss"]) <= 300 <= max(curves("results/ppo/B")["Losses/Value Loss"])
    assert list(yaml.safe_load(Path("results/ppo/configuration.yaml").read_text())["behaviors"]) == ["B", "A"]


def test_a_build_that_crashes_is_restarted_and_training_goes_on():
    with pytest.warns(UserWarning, match="Restart 1"):
        assert run(None, "--fault", "crash", "--fault-at", "30", "--fault-once", "marker").steps > 200


@pytest.mark.parametrize(
    ("game", "error", "words"),
    [
        (["--fault", "nan", "--fault-at", "40"], ConnectionError, "NaN"),
        (["--fault", "crash", "--fault-at", "40"], ConnectionError, "no further restart"),
        ([behavior("Late", late=40, **SHAPES)], UsageError, "has only 'A'"),
    ],
)
def test_a_fault_of_the_game_ends_the_run_with_all_saved(game, error, words):
    with pytest.raises(error, match=words):
        run(None, *game, max_lifetime_restarts=0)
    assert status()["A"]["final_checkpoint"]["steps"] > 64 and Path("results/ppo/A.onnx").exists()


def test_weights_that_are_not_finite_never_replace_a_checkpoint():
    run()
    before = Path("results/ppo/A/checkpoint.pt").read_bytes()
    with pytest.raises(jaxrl.NonFiniteError, match="The last checkpoint of A is kept"):
        run(trainer(max_steps=1000, reward_signals={"extrinsic": {"strength": 3e38}}), resume=True)
    assert Path("results/ppo/A/checkpoint.pt").read_bytes() == before


def test_no_path_leads_out_of_the_results():
    with pytest.raises(UsageError, match="cannot name a folder"):
        unity.train({"default_settings": trainer()}, env="build", env_args=[behavior("../../A", **SHAPES)])
    assert [path.name for path in contents(".")] == [".lock"]

    run()
    (victim := Path("thesis.pt")).write_text("years of work")
    listed = {"steps": "/../../../../thesis", "file_path": str(victim), "auxillary_file_paths": [str(victim)]}
    Path("results/ppo/run_logs/training_status.json").write_text(json.dumps({"A": {"checkpoints": [listed]}}))
    run(trainer(keep_checkpoints=1), resume=True)
    assert victim.exists() and len(status()["A"]["checkpoints"]) == 1


def test_a_users_own_loss_and_callback_take_part():
    def own_loss(log_prob, old_log_prob, advantages, clip_range, mask):
        return -jaxrl.losses.masked_mean(log_prob * advantages, mask), {"rows": mask[:, 0].sum()}

    def stop(name, step, values):
        if step == 200:
            raise StopTraining

    result = run(trainer(max_steps=10_000), settings={"policy_loss": own_loss}, callback=stop)
    assert result.steps < 230 and result.onnx.exists()
    assert result.summaries["policy_loss/rows"].tolist() == [[100, 16], [200, 16]]  # No minibatch has filler.


COMMON_TAGS = """Environment/Cumulative Reward, Environment/Group Cumulative Reward, Environment/Episode Length,
Policy/Entropy, Policy/Learning Rate, Policy/Extrinsic Reward, Policy/Curiosity Reward, Policy/Gail Reward,
Policy/Rnd Reward, Losses/Policy Loss, Losses/GAIL Loss, Losses/RND Loss, Losses/Pretraining Loss,
Losses/Curiosity Forward Loss, Losses/Curiosity Inverse Loss, Policy/GAIL Policy Estimate, Policy/GAIL Expert Estimate,
Policy/GAIL Grad Mag Loss"""
TAGS = {
    "ppo": "Losses/Value Loss, Policy/Epsilon, Policy/Beta",
    "sac": "Losses/Q1 Loss, Losses/Q2 Loss, Policy/Continuous Entropy Coeff, Policy/Discrete Entropy Coeff",
}


@pytest.mark.parametrize("kind", ["ppo", "sac"])
def test_all_add_ons_train_at_once_under_the_tags_of_mlagents(kind):
    game = behavior("A", **SHAPES | {"group": True, "obs": ["3", "png-hwc:5x5x3"]})
    unity_game.record("expert.demo", game, steps=50)
    small = {"network_settings": {"hidden_units": 4, "num_layers": 1, "vis_encode_type": "fully_connected"}}
    signals = {"extrinsic": {}, "rnd": small, "gail": small | {"demo_path": "expert.demo"}, "curiosity": small}
    section = trainer(kind, reward_signals=signals, behavioral_cloning={"demo_path": "expert.demo"}, **small)
    with pytest.warns(UserWarning, match="behavioral_cloning is a term"):
        unity.train({"behaviors": {"A": section}}, env="build", env_args=[game])
    expected = {tag.strip() for tag in f"{COMMON_TAGS}, {TAGS[kind]}".split(",")}
    expected |= {f"Policy/{name.capitalize()} Value{' Estimate' * (kind == 'ppo')}" for name in signals}
    shown = curves("results/ppo/A")
    assert shown.keys() == expected and all(np.isfinite(curve[200]) for curve in shown.values())
