"""One behaviour of a Unity game, as the env of an agent."""

import dataclasses
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np

from jaxrl import spaces
from jaxrl._base import UsageError
from jaxrl.distributions import split_branches
from jaxrl.envs.protocol import EnvSpec
from jaxrl.envs.unity.steps import Actions, Behavior, Reports

if TYPE_CHECKING:
    from jaxrl.envs.unity.game import Game

_STEPS_TO_COUNT = 20  # Unity's Decision Requester lets an agent wait so many ticks at most.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class UnityEnv:
    """A behaviour's spaces, and the running game in which it acts. Leaving a `with` block closes the game.

    Attributes:
        num_agents: how many agents are learned from at a time, which is the number of columns in a rollout.
        game: None where the owner of the game collects the rollouts itself.
        progress: where the source of experience keeps what it carries from one rollout to the next.
    """

    spec: EnvSpec
    num_agents: int = 1
    game: "Game | None" = None
    progress: dict[str, Any] = dataclasses.field(default_factory=dict, compare=False, repr=False)

    def close(self) -> None:
        if self.game is not None:
            self.game.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def spec_of(behavior: Behavior) -> EnvSpec:
    """Unity can mask any discrete action."""
    masked = bool(spaces.branches(behavior.action_space))
    return EnvSpec(behavior.name, behavior.observation_space, behavior.action_space, masked)


def of_game(game: "Game", num_agents: int | None) -> UnityEnv:
    """The env of a `game` with one behaviour. Without `num_agents`, a few steps show how many there are at once."""
    step, present, most, steps = game.reset(), set[int](), 0, 0
    while not game.behaviors or (num_agents is None and (steps < _STEPS_TO_COUNT or not most)):
        present -= {agent for reports in step.endings.values() for agent in reports.agents}
        present |= {agent for reports in step.decisions.values() for agent in reports.agents}
        most, steps = max(most, len(present)), steps + 1
        step = game.step({name: _idle(game.behaviors[name], reports) for name, reports in step.decisions.items()})
    return UnityEnv(spec_of(only_behavior(game)), num_agents or most, game)


def only_behavior(game: "Game") -> Behavior:
    if len(game.behaviors) > 1:
        raise UsageError(
            f"The game has the behaviours {', '.join(game.behaviors)}, and an env has only one; train them together "
            "with jaxrl.unity.train."
        )
    return next(iter(game.behaviors.values()))


def _idle(behavior: Behavior, reports: Reports) -> Actions:
    """Zeros, and the first choice that each branch allows."""
    count, branches = len(reports.agents), spaces.branches(behavior.action_space)
    masks = [] if reports.mask is None else split_branches(reports.mask, branches)
    choices = np.array([mask.argmax(1) for mask in masks], np.int32).reshape(len(branches), count)
    return Actions(np.zeros((count, spaces.continuous_size(behavior.action_space)), np.float32), choices.T)
