"""The stand-in and our end of the connection, against ML-Agents' own."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks import unity_speed
from jaxrl import spaces
from jaxrl.envs.unity.game import Game
from jaxrl.envs.unity.options import Engine, GameOptions
from jaxrl.envs.unity.steps import Actions, Sampler
from tests.support import real_mlagents_envs
from tests.support.unity_game import behavior, build, events, free_port

pytestmark = pytest.mark.heavy

OLD_PYTHON = Path(sys.prefix) / "mlagents-envs" / "bin" / "python"
AGGREGATIONS = {"AVERAGE": "mean", "MOST_RECENT": "latest", "SUM": "sum", "HISTOGRAM": "histogram"}
PARAMETERS = {
    "gravity": Sampler("constant", (4.5,)),
    "mass": Sampler("uniform", (0.5, 2.0), 11),
    "scale": Sampler("gaussian", (1.0, 0.25), 12),
    "wind": Sampler("multirangeuniform", (1.0, 2.0, 4.0, 8.0), 13),
}
SENSORS = ["5", "png-chw:3x6x4", "png-chw:1x6x4", "png-chw:5x4x6", "chw:2x4x6", "hwc:4x6x2", "2x3"]
STAGGERED = {"period": 3, "vanish": 0.1, "episode": [2, 6]}
GAMES = {
    "ball": [],
    "simple": ["--game", "simple", "--continuous", 1, "--discrete", 1, "--visual", "--png", "--agents", 3],
    "everything": [
        behavior("Hybrid", obs=SENSORS, continuous=2, branches=[3, 200], masks=True, teams=[0, 1], **STAGGERED),
        behavior("Group", branches=[2], group=True, **STAGGERED),
        behavior("Late", continuous=3, late=7),
    ],
}


def assert_same(reports, rows):
    """Teams come in any order."""
    for index, row in zip(np.argsort(reports.agents, kind="stable"), sorted(rows, key=lambda r: r["id"]), strict=True):
        assert reports.agents[index] == row["id"]
        for ours, theirs in zip(reports.obs, row["obs"], strict=True):
            assert ours.dtype == theirs.dtype and ours[index].shape == theirs.shape
            np.testing.assert_allclose(ours[index], theirs, rtol=3e-7)  # A grey pixel is a mean of three.
        for name in ("reward", "group_reward", "grouped", "interrupted"):
            assert getattr(reports, name)[index] == row[name]
        if row["mask"] is not None:
            np.testing.assert_array_equal(reports.mask[index], row["mask"])


def choose(reports, space):
    sizes = spaces.continuous_size(space), spaces.branches(space)
    return Actions(*real_mlagents_envs.choose(reports.obs[0], reports.mask, *sizes))


def told(log):
    """All that the stand-in has been told, but to quit: the original may hang up before that has arrived."""
    return [event | {"pid": None} for event in events(log, "start", "init", "engine", "parameter", "reset", "action")]


@pytest.mark.parametrize("name", GAMES)
def test_mlagents_envs_reads_the_same_from_the_stand_in_and_tells_it_the_same(name, tmp_path):
    assert OLD_PYTHON.exists(), "Run `make .venv/mlagents-envs/installed`."
    port, log, out = free_port(), tmp_path / "log", tmp_path / "steps.pickle"
    path = build(tmp_path, *GAMES[name], "--stats", "--log", log)
    subprocess.run([OLD_PYTHON, "-I", real_mlagents_envs.__file__, path, str(port), "5", "60", out], check=True)
    expected, told_by_them = pickle.loads(out.read_bytes()), told(log)
    log.unlink()
    assert len(expected) == 60 and any(step["endings"] for step in expected)

    engine = Engine(64, 48, 2, 7.5, 30, 50)
    with Game(GameOptions(path, base_port=port, seed=5, no_graphics=True, num_areas=3, engine=engine)) as game:
        game.set_parameters(PARAMETERS)
        actions = {}
        for time, theirs in enumerate(expected):
            step = game.reset() if time in (0, real_mlagents_envs.RESET_AT) else game.step(actions)
            for kind in ("endings", "decisions"):
                assert getattr(step, kind).keys() == theirs[kind].keys()
                for each, rows in theirs[kind].items():
                    assert_same(getattr(step, kind)[each], rows)
            assert step.stats == [(tag, value, AGGREGATIONS[how]) for tag, value, how in theirs["stats"]] != []
            actions = {each: choose(rows, game.behaviors[each].action_space) for each, rows in step.decisions.items()}

    assert told(log) == told_by_them


def test_the_benchmark_runs_the_real_mlagents_learn_on_the_stand_in():
    settings = unity_speed.trainer_file("ppo", 1500)
    settings["behaviors"]["3DBall"]["summary_freq"] = 1000
    assert -1 < unity_speed.train("mlagents-learn", settings, seed=0).reward < 5  # An untrained ball soon falls.
