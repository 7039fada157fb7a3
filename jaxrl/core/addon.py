"""The two kinds of add-on. A minibatch is a `Rollout` [L, n] of n sequences; without memory L is 1."""

import re
from collections.abc import Mapping
from dataclasses import field
from typing import Any, Self

from jax import Array

from jaxrl._base import checks
from jaxrl._base.errors import UsageError
from jaxrl._base.parts import Part
from jaxrl.distributions import Hybrid
from jaxrl.experience.rollout import Rollout
from jaxrl.networks.model import EXTRINSIC, Model
from jaxrl.policies.policy import Policy


class Addon(Part):
    """What both kinds have. `model` gives the `observation_space`, `action_space` and `network` of the learner."""

    def set_up(self, model: Model, name: str) -> Self:
        """The add-on to use with `model`. This is the place to refuse what does not fit.

        PPO calls it once, in the builder. MADDPG calls it for each agent, and again under `jit`.
        """
        return self

    def init(self, key: Array, model: Model, num_envs: int) -> Any:
        """The add-on's own state, which is saved with the run: a pytree of arrays."""
        return ()


class RewardSignal(Addon):
    """A further stream of reward, with its own discount and value head.

    Attributes:
        strength: multiplies the reward. At 0 the stream has no effect on the policy or the critic.
        gamma: the stream's discount.
        ignore_done: let the return run on through terminations, or a positive bonus would pay for staying alive.
    """

    strength: float = field(default=1.0, kw_only=True)
    gamma: float = field(default=0.99, kw_only=True)
    ignore_done: bool = field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        vars(self).update(
            strength=checks.number("strength", self.strength),
            gamma=checks.number("gamma", self.gamma, high=1),
            ignore_done=checks.flag("ignore_done", self.ignore_done),
        )

    def reward(self, state: Any, model: Model, rollout: Rollout) -> Array:
        """[T, B], before `strength`. Called once for each rollout, before any learning from it."""
        raise NotImplementedError

    def update(self, state: Any, model: Model, minibatch: Rollout) -> tuple[Any, dict[str, Array]]:
        """The new state and scalar metrics. Called once for each of the policy's minibatches, in every epoch."""
        return state, {}


class LossTerm(Addon):
    """A scalar that is added to the policy's loss in each minibatch."""

    def prepare(self, state: Any, model: Model, rollout: Rollout) -> tuple[Any, Any]:
        """The new state, and a pytree [T, B, ...] of whatever is best computed once for each rollout."""
        return state, None

    def loss(self, policy: Policy, minibatch: Rollout, distribution: Hybrid, prepared: Any) -> Array:
        """The term. `distribution` is that of `policy` on `minibatch`, and `prepared` is cut to the same rows."""
        raise NotImplementedError


def checked_addons(addons: Any) -> dict[str, Any]:
    """A builder's `addons=` argument, sorted by name as JAX keeps a dict."""
    if not isinstance(addons, Mapping | None):
        raise UsageError(f"addons={addons!r} must be a dict from a name to an add-on, such as {{'curiosity': ICM()}}.")
    for name, addon in (addons or {}).items():
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w-]*", name) or name == EXTRINSIC:
            raise UsageError(f"An add-on cannot be named {name!r}; use letters, digits, _ and -, and not 'extrinsic'.")
        if not isinstance(addon, RewardSignal | LossTerm):
            raise UsageError(f"addons[{name!r}] is {addon!r}; pass an instance of a RewardSignal or a LossTerm.")
    return dict(sorted((addons or {}).items()))
