"""The two ways into a Unity game from Python: `train` as the command does, and `connect` for your own loop."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl._base import PathLike, checks, extras, x64
from jaxrl.backend import devices, memory
from jaxrl.envs.unity import env as envs
from jaxrl.envs.unity.env import UnityEnv
from jaxrl.envs.unity.game import Game
from jaxrl.policies import Policy
from jaxrl.unity import plan as plans
from jaxrl.unity.loop import Callback, Loop


class Result(NamedTuple):
    """What `train` has made of one behaviour.

    Attributes:
        policy: the last policy.
        steps: its decisions in all, those before a resume included.
        summaries: for each TensorBoard tag, an array [n, 2] of the steps and the values of this call's summaries.
        onnx: the file for Unity. None if nothing was saved, as with `inference`.
    """

    policy: Policy
    steps: int
    summaries: dict[str, np.ndarray]
    onnx: Path | None


@x64.off
def train(
    config: PathLike | Mapping[str, Any] | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
    callback: Callback | None = None,
    **flags: Any,
) -> dict[str, Result]:
    """Train all behaviours of a Unity game as `jaxrl unity` does, and return a `Result` for each by its name.

    Interrupting it in a notebook saves the run and returns. A fault of the game raises a `ConnectionError`.

    Args:
        config: an ML-Agents trainer file, or a dict with the same content. None takes ML-Agents' default settings.
        settings: keywords of `ppo.mlagents` or `sac.standard` that override the file for every behaviour, such as
            your own `policy_loss`, `optimizer` or `addons`.
        callback: gets a behaviour's name, its step and a dict of the values by tag, after each summary. It may raise
            `jaxrl.StopTraining`.
        **flags: those of the command, with underscores, such as `env="builds/3DBall"`, `run_id="first"`,
            `resume=True` or `env_args=["--level", "2"]`. Without `env`, it waits for the Editor.
    """
    plan = plans.make(config, flags)
    for package in ("grpc", "onnx", "onnxruntime", "tensorboard"):  # Not only when the first checkpoint is due.
        extras.require(package, "unity", "Training against Unity")
    loop = Loop(plan, settings or {}, callback)
    with jax.default_device(devices.named(plan.device)), memory.explaining_exhaustion():
        loop.run()
    return {
        name: Result(
            trainer.policy,
            trainer.steps,
            {tag: np.array(points) for tag, points in trainer.summaries.history.items()},
            None if plan.inference or not trainer.steps else loop.folder.model(name),
        )
        for name, trainer in loop.trainers.items()
    }


def connect(env: PathLike | None = None, *, num_agents: int | None = None, **flags: Any) -> UnityEnv:
    """Start a game that has one behaviour, as an env for any builder and for `jaxrl.evaluate`.

    Use the result in a `with` block, or call its `close`.

    Args:
        env: the build. None waits for the Editor.
        num_agents: how many agents are learned from at a time. None counts those in the game's first steps.
        **flags: those of `train` that concern the game, such as `num_envs`, `no_graphics` or `seed`.
    """
    checks.known_settings("unity.connect", flags, plans.GAME_FLAGS)
    num_agents = None if num_agents is None else checks.count("num_agents", num_agents)
    game = Game(plans.make(None, flags | {"env": env}).game)
    try:
        return envs.of_game(game, num_agents)
    except BaseException:
        game.close()
        raise
