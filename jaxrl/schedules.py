"""Coefficients that change as training goes on. Any setting that takes a schedule also takes a plain number."""

import functools
import math
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jaxrl._base import UsageError, checks, records, settings, trees

__all__ = ["Linear", "Power"]


@records.register("linear")
class Linear(struct.PyTreeNode):
    """A value that moves linearly from `start` to `end` over `horizon` env steps, and then stays at `end`.

    If you leave `horizon` out, `train` sets it to the length of the run. In a loop of your own, the value then stays at
    `start`.

    >>> float(Linear(1.0, 0.0, horizon=100)(25))
    0.75
    """

    start: float
    end: float = 0.0
    horizon: float = math.inf

    def __call__(self, step: ArrayLike) -> Array:
        progress = jnp.minimum(jnp.asarray(step, jnp.float32) / self.horizon, 1.0)
        return self.start * (1 - progress) + self.end * progress


@records.register("power")
class Power(struct.PyTreeNode):
    """A value that decays as max(start / step^exponent, end), from step 1 on. MushroomRL calls this exponential.

    >>> float(Power(1.0, exponent=0.5)(4))
    0.5
    """

    start: float
    end: float = 0.0
    exponent: float = 1.0

    def __call__(self, step: ArrayLike) -> Array:
        return jnp.maximum(self.start / jnp.maximum(jnp.asarray(step, jnp.float32), 1.0) ** self.exponent, self.end)


Schedule = Linear | Power
Coefficient = float | Schedule
_Tree = TypeVar("_Tree")


def value_at(coefficient: Coefficient, step: ArrayLike) -> Array:
    """The float32 value of a number or a schedule at `step`."""
    return jnp.asarray(coefficient(step) if isinstance(coefficient, Schedule) else coefficient, jnp.float32)


def current(coefficient: Coefficient) -> Array:
    """The value of a coefficient whose pytree has been through `evaluate`, so that it is a plain number."""
    return jnp.asarray(coefficient, jnp.float32)


def evaluate(tree: _Tree, step: ArrayLike) -> _Tree:
    """`tree` with each schedule in it replaced by its value at `step`."""
    return trees.map_instances(lambda schedule: schedule(step), tree, Schedule)


def checked(name: str, coefficient: object, low: float = 0.0, high: float = math.inf) -> Coefficient:
    """A number or a schedule whose values all lie in [low, high], with floats for leaves."""
    if not isinstance(coefficient, Schedule):
        if callable(coefficient):
            raise UsageError(
                f"{name} is a function; pass a number or a jaxrl.schedules.Linear. An optax schedule counts "
                "gradient steps and belongs inside the optimiser: optimizer=optax.adam(schedule)."
            )
        return checks.number(name, coefficient, low, high)
    start, end = (checks.number(f"{name}.{side}", getattr(coefficient, side), low, high) for side in ("start", "end"))
    if isinstance(coefficient, Power):
        return Power(start, end, checks.number(f"{name}.exponent", coefficient.exponent))
    if _is_open(coefficient):
        return Linear(start, end)
    return Linear(start, end, checks.number(f"{name}.horizon", coefficient.horizon, above=True))


def coefficient(default: Coefficient | None, meaning: str, high: float = math.inf) -> Any:
    """Declare a setting that takes a number or a schedule."""
    return settings.setting(default, functools.partial(checked, high=high), meaning)


def fill_horizons(tree: _Tree, horizon: float) -> _Tree:
    """`tree` with `horizon` in each schedule whose own is open."""
    return trees.map_instances(lambda x: x.replace(horizon=float(horizon)) if _is_open(x) else x, tree, Linear)


def _is_open(schedule: Linear) -> bool:
    horizon = schedule.horizon
    return horizon is None or (not isinstance(horizon, jax.core.Tracer) and horizon == math.inf)
