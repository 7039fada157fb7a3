"""`jaxrl unity` with real builds and signals, and taking turns on one run with the real `mlagents-learn`."""

import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
import yaml

from benchmarks import mlagents_learn
from tests.support import command, unity_game
from tests.support.unity_runs import curves, status, trainer
from tests.support.waiting import are_gone, wait_until

pytestmark = pytest.mark.heavy

SIMPLE = ["--game", "simple", "--continuous", "1", "--discrete", "0"]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def flags_for(section, *game):
    Path("a.yaml").write_text(yaml.safe_dump({"behaviors": {"Simple": section}}, sort_keys=False))
    build = unity_game.build("build", *SIMPLE, *game)
    return ["a.yaml", "--env", str(build), "--base-port", str(unity_game.free_port(2)), "--seed", "0"]


@pytest.mark.parametrize(
    ("number", "fault"), [(signal.SIGINT, []), (signal.SIGTERM, ["--fault", "hang", "--fault-at", "150"])]
)
def test_a_signal_saves_the_run_and_leaves_no_build(tmp_path, number, fault):
    Path("export.py").write_text("raise SystemExit('This is the user\\'s own script.')")
    flags = flags_for(trainer(max_steps=10**9), "--log", tmp_path / "game", *fault)
    process = command.start(tmp_path, "unity", *flags, "--num-envs", 2)
    try:
        is_due = (
            (lambda: unity_game.events("game", "hang")) if fault else (lambda: "Step: 200" in Path("log").read_text())
        )
        wait_until(is_due, process)
        builds = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, number)
        assert process.wait(60) == 128 + number, Path("log").read_text()
    finally:
        process.kill()
    assert len(builds) >= 2 and are_gone(builds)
    assert status()["Simple"]["final_checkpoint"]["steps"] >= 200 and Path("results/ppo/Simple.onnx").exists()
    assert "add --resume" in Path("log").read_text() and "Traceback" not in Path("log").read_text()


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["--env", "absent"], "absent"), (["--timeout-wait", "1", "--env-args", "--fault", "silent"], "--timeout-wait")],
)
def test_a_game_that_does_not_start_gets_one_line_and_may_be_tried_again(flags, words):
    for _ in range(2):
        result = command.call("unity", *flags_for(trainer()), *flags)
        assert (result.status, result.err.count("\n")) == (1, 1) and words in result.err, result.err


@pytest.mark.parametrize("kind", ["ppo", "sac"])
def test_mlagents_learn_goes_on_with_our_run_and_we_go_on_with_its(kind):
    """Once we have solved the game, a return above 0.9 in a first summary shows that the policy has crossed."""
    rates = {"learning_rate": 5e-3, "learning_rate_schedule": "constant"}
    rates |= {"init_entcoef": 0.01, "steps_per_update": 1} if kind == "sac" else {}
    section = trainer(kind, hyperparameters=rates, network_settings={"hidden_units": 32}, max_steps=3000)
    command.succeed("unity", *flags_for(section))
    # SAC's critics start anew on the other side, so its actor is held still from here on.
    section["hyperparameters"]["learning_rate"] = 1e-4 if kind == "ppo" else 1e-9
    theirs = subprocess.run(
        [*mlagents_learn.COMMAND, *flags_for(section | {"max_steps": 3300}), "--resume"], capture_output=True, text=True
    )
    assert theirs.returncode == 0, theirs.stdout + theirs.stderr
    assert kind == "sac" or "Failed to load" not in theirs.stdout
    their_last = status()["Simple"]["final_checkpoint"]["steps"]
    ours = command.succeed("unity", *flags_for(section | {"max_steps": 3600}), "--resume")
    assert f"from step {their_last}." in ours.out and ("takes only the actor" in ours.err) == (kind == "sac")

    shown = curves("results/ppo/Simple")
    returns = shown["Environment/Cumulative Reward"]
    assert returns[100] < 0.9 < min(returns[3100], returns[3400]) and len(status()["Simple"]["checkpoints"]) == 3
    their_tags, our_tags = ({tag for tag in shown if step in shown[tag]} for step in (3200, 3500))
    absent = {"Losses/Value Loss"} if kind == "sac" else set()  # Our SAC has no state-value network.
    assert their_tags - {"Policy/Discrete Entropy Coeff"} - our_tags == absent
