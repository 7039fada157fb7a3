"""Evaluation from the command, and runs whose env comes from a module."""

import json
import sys
from pathlib import Path

import gymnasium
import pytest

import jaxrl
from jaxrl.cli import train
from tests.support.command import TINY, refusal, succeed

pytestmark = pytest.mark.heavy
MODULE = """
import gymnasium

gymnasium.register("Arcade/Game-v0", "tests.support.simulators:Steady")
"""
GAME = "my_games:Arcade/Game-v0"


@pytest.fixture
def forget(monkeypatch):
    """Make this process one that has not imported the module."""

    def forget():
        sys.modules.pop("my_games", None)
        gymnasium.registry.pop("Arcade/Game-v0", None)

    Path("my_games.py").write_text(MODULE)
    monkeypatch.syspath_prepend(Path.cwd())
    yield forget
    forget()


def returns(*flags):
    return json.loads(succeed("eval", "run", "--episodes", 2, "--json", *flags).out)["returns"]


def test_a_run_says_which_module_its_env_needs_and_never_imports_it(forget):
    succeed("train", GAME, *TINY, "--set", "env.length=7", "--steps", 32, "--out", "run")
    forget()
    assert f"give --env {GAME}." in refusal("eval", "run")
    assert f"{GAME!r} does; give it as ENV" in refusal("train", "--out", "run", "--resume")
    assert f"{GAME!r} does; give it as ENV" in refusal("train", "--config", "run/settings.json")
    run = jaxrl.load("run")
    for use in (lambda: jaxrl.evaluate(run.policy, run.agent.env), lambda: jaxrl.train(run.agent, 32)):
        with pytest.raises(jaxrl.UsageError, match=GAME):
            use()
    succeed("export", "run", "policy.pth")
    assert "my_games" not in sys.modules
    assert returns("--env", GAME) == [7, 7]  # The run's own options stay.
    forget()
    assert "Trained for 64" in succeed("train", GAME, "--out", "run", "--resume", "--steps", 64).out


def test_the_evaluation_is_chosen_by_flags_and_remembered(forget):
    flags = ["--eval-every", 32, "--eval-env", GAME, "--eval-episodes", 2, "--eval-max-steps", 3]
    assert (
        "2 of 2 evaluation episodes"
        in succeed("train", "CartPole-v1", *TINY, *flags, "--steps", 32, "--out", "run").err
    )
    succeed("train", "--out", "run", "--resume", "--steps", 64)
    assert jaxrl.load("run").metrics["eval_return"].tolist() == [3, 3]
    forget()
    assert f"give --eval-env {GAME}." in refusal("train", "--out", "run", "--resume")
    train.plan(train.Request(out="run", resume=True, eval_env=GAME))

    result = succeed("eval", "run", "--env", GAME, "--episodes", 2, "--max-steps", 4, "--json")
    assert [json.loads(result.out)[name] for name in ("returns", "cut")] == [[4, 4], [0, 1]]
    assert "had not ended after 4 steps" in result.err

    duel = ["--env", "tests.training.test_evaluation:Duel", "--episodes", 10]
    assert succeed("eval", "run", *duel).out.splitlines()[1].startswith("  hunter: 8.00 ± 0.00")
    assert json.loads(succeed("eval", "run", *duel, "--json").out)["agents"]["prey"]["mean"] == -8


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--eval-episodes", 3], "--eval-episodes has no effect unless the run is evaluated; give --eval-every"),
        (["--eval-every", 32, "--eval-env", "Acrobot-v1"], "does not match"),
    ],
)
def test_an_evaluation_that_cannot_work_is_refused_before_a_folder_is_made(flags, words):
    assert words in refusal("train", "CartPole-v1", *TINY, *flags, "--out", "run")
    assert not Path("run").exists()


OWN_ENVS = """
import gymnasium
import jax.numpy as jnp
import numpy as np

import jaxrl


class InJax(jaxrl.Env):
    pay: float = 1.0
    offset: int = -1
    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)

    def reset(self, key):
        return (), jnp.zeros(1)

    def step(self, key, state, action):
        return (), jnp.zeros(1), self.pay, True, False


class OnHost(gymnasium.Env):
    observation_space, action_space = InJax.observation_space, InJax.action_space

    def __init__(self, pay=1.0):
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), self.pay, True, False, {}


class Other(InJax):
    pass
"""


@pytest.mark.parametrize("env", ["my_envs:InJax", "my_envs:OnHost"])
def test_naming_the_users_own_env_keeps_the_runs_options(env, monkeypatch):
    Path("my_envs.py").write_text(OWN_ENVS)
    monkeypatch.syspath_prepend(Path.cwd())
    succeed("train", env, "--set", "env.pay=7", "--steps", 32, "--out", "run", *TINY)
    assert returns("--env", env) == [7, 7]
    assert returns("--env", env, "--set", "env.pay=2.5") == [2.5, 2.5]
    assert returns("--env", "my_envs:Other") == [1, 1]
