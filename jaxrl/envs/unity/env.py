"""One behaviour of a Unity game, as the env of an agent."""

import dataclasses
from typing import TYPE_CHECKING, Any, Self

import jax

from jaxrl import spaces
from jaxrl.envs.protocol import EnvSpec
from jaxrl.envs.unity.steps import Behavior

if TYPE_CHECKING:
    from jaxrl.envs.unity.game import Game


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
