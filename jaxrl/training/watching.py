"""How a run is logged, evaluated and saved. It is stored with the run, so that a resume goes on in the same way."""

import dataclasses
import math
import sys
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl._base import Json, UsageError, checks, records
from jaxrl._base.records import CustomPartError
from jaxrl.core import Agent, stepping
from jaxrl.envs import AnyEnv, registry, stored_ids
from jaxrl.training import checkpoint as checkpoints
from jaxrl.training import tensorboard
from jaxrl.training.checkpoint import Checkpoint

_LOG_POINTS = 100
_OF_EVALUATION = ("eval_env", "eval_episodes", "eval_max_steps")


class OwnEnv(NamedTuple):
    """The placeholder that a checkpoint stores for an env that is the user's own code."""

    stored: Json


@dataclasses.dataclass(frozen=True)
class Watching:
    """The arguments of `train` for logging, evaluation and saving. None means that one was not given."""

    log_every: int | None = None
    eval_every: int | None = None
    eval_env: Any = None
    eval_episodes: int | None = None
    eval_max_steps: int | None = None
    checkpoint_seconds: float | None = None
    tensorboard: bool = False

    def __post_init__(self) -> None:
        checked: dict[str, object] = {"tensorboard": checks.flag("tensorboard", self.tensorboard)}
        for name in ("log_every", "eval_every", "eval_episodes", "eval_max_steps", "checkpoint_seconds"):
            if (value := getattr(self, name)) is not None:
                checked[name] = (checks.number if name == "checkpoint_seconds" else checks.count)(name, value)
        vars(self).update(checked)

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> "Watching":
        with checkpoints.interpreting():
            if (stored := checkpoint.description.get("watching")) is None:
                return cls(eval_every=_usual_gap(checkpoint))
            try:
                env = records.decode(stored.get("eval_env"), checkpoint.arrays)
            except CustomPartError:
                env = OwnEnv(stored["eval_env"])
            if not isinstance(env, AnyEnv | OwnEnv | None):  # An id could name a module to import.
                raise TypeError(f"eval_env is a {type(env).__name__}")
            known = {name: stored[name] for name in records.fields(cls()) if name in stored}
            return dataclasses.replace(cls(**known), eval_env=env)

    def encode(self, arrays: dict[str, np.ndarray]) -> Json:
        """As JSON data. The env's arrays are added to `arrays`."""
        env = self.eval_env
        stored = env.stored if isinstance(env, OwnEnv) else records.encode(env, arrays, "watching/eval_env")
        return records.fields(self) | {"eval_env": stored}

    def resuming(self, before: "Watching") -> "Watching":
        """These arguments, with those from `before` in place of any that were not given."""
        given = {name: value for name, value in records.fields(self).items() if value is not None}
        if before.tensorboard and not self.tensorboard:
            try:
                tensorboard.writer_class()
                given["tensorboard"] = True
            except UsageError as error:
                print(f"The run goes on without TensorBoard. {error}", file=sys.stderr)
        return dataclasses.replace(before, **given)

    def scores_as(self, other: "Watching") -> bool:
        """Whether the two evaluate on the same episodes, so that their scores can be compared."""
        own, theirs = self.encode({}), other.encode({})
        return not any(any(records.differences(theirs[name], own[name])) for name in _OF_EVALUATION)

    def check(self, agent: Agent, has_folder: bool) -> None:
        """Refuse now what could only fail later, or would be ignored."""
        for name in _OF_EVALUATION:
            if getattr(self, name) is not None and self.eval_every is None:
                raise UsageError(f"{name} has no effect unless the run is evaluated; give eval_every too.")
        if isinstance(self.eval_env, OwnEnv):
            raise UsageError("The run's eval_env is your own code, which is never stored; give eval_env again.")
        if self.eval_env is not None:
            stored_ids.check_is_registered(self.eval_env, "give {!r} as eval_env")
            policy = jax.eval_shape(agent.policy, stepping.state_shapes(agent))
            registry.describe(self.eval_env).team.fit(policy, "the policy for eval_env")
        elif self.eval_every and agent.source.fixed_num_envs:
            raise UsageError(
                "eval_every needs envs of its own; give eval_env, or an id or a callable in place of the vector env."
            )
        if self.tensorboard:
            if not has_folder:
                raise UsageError("tensorboard=True writes into the run's folder; give `out`.")
            tensorboard.writer_class()

    def updates_per_point(self, goal: int, steps_per_update: int) -> int:
        every = self.log_every or min(goal / _LOG_POINTS, self.eval_every or goal)
        return max(math.ceil(every / steps_per_update), 1)


def _usual_gap(checkpoint: Checkpoint) -> int | None:
    """Estimate `eval_every` from the metrics, for a checkpoint that does not store it."""
    metrics = checkpoint.section("metrics")
    if "eval_return" not in metrics:
        return None
    steps = np.unique(metrics["steps"][np.isfinite(metrics["eval_return"])])
    return max(int(np.median(np.diff(steps, prepend=0))), 1) if len(steps) else None
