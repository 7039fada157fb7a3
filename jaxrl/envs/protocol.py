"""What a JAX env looks like, and what the library needs to know about any env."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import gymnasium
from jax import Array
from jax.typing import ArrayLike

from jaxrl._base import Action, Observation, PyTree, records
from jaxrl._base.parts import Part
from jaxrl.policies import Team
from jaxrl.spaces import Space

StepResult = tuple[PyTree, Observation, PyTree, ArrayLike, ArrayLike]
"""The next state, its observation, the reward (by agent if there are several), `terminated` and `truncated`."""


class Env(Part):
    """The base class for your own environment in pure JAX.

    Write `reset` and `step` for one env. The library batches it, resets it and applies its time limit.

    Annotated fields become the constructor's arguments, as in a dataclass. Fields of type int, bool or str are compiled
    into the program. The others can be changed or swept without compiling again.

    >>> import jax.numpy as jnp
    >>> class Corridor(Env):
    ...     length: int = 5
    ...     observation_space = gymnasium.spaces.Box(-50, 50, (1,))
    ...     action_space = gymnasium.spaces.Discrete(2)
    ...     max_episode_steps = 50
    ...
    ...     def reset(self, key):
    ...         return jnp.zeros(1), jnp.zeros(1)
    ...
    ...     def step(self, key, position, action):
    ...         position = position + 2 * action - 1
    ...         return position, position, -1.0, position[0] >= self.length, False

    Attributes:
        observation_space: a Gymnasium space, as a class attribute or a property.
        action_space: a Gymnasium space, as a class attribute or a property.
        max_episode_steps: episodes are truncated after this many steps. None leaves that to `step`.
        agents: the agents' names, in a multi-agent env. The spaces are then Dicts, and the reward is a dict, with these
            names as keys. An episode ends for all agents at once, but `agents_present` lets one leave earlier.
        expensive_reset: whether `reset` is too slow to run in every env at every step. If so, a CPU resets only where
            an episode ends, and a GPU takes its starts from a pool. None decides from the operations in `reset`.
    """

    if TYPE_CHECKING:

        @property
        def observation_space(self) -> gymnasium.Space: ...
        @property
        def action_space(self) -> gymnasium.Space: ...
        @property
        def max_episode_steps(self) -> int | None: ...
        @property
        def agents(self) -> tuple[str, ...]: ...
        @property
        def expensive_reset(self) -> bool | None: ...

    else:
        max_episode_steps = None
        agents = ()
        expensive_reset = None

    def reset(self, key: Array) -> tuple[PyTree, Observation]:
        """Return `(state, obs)` for a new episode. The state is any pytree of arrays."""
        raise NotImplementedError

    def step(self, key: Array, state: PyTree, action: Action) -> StepResult:
        """Return `(state, obs, reward, terminated, truncated)` after `action`. Do not reset here."""
        raise NotImplementedError

    def action_mask(self, state: PyTree) -> Array | None:
        """Return [N], nonzero for the discrete actions that are allowed in `state`. None means no mask."""
        return None

    def agents_present(self, state: PyTree) -> Array | None:
        """Return [N] in the order of `agents`, nonzero for those that act in `state`. None means that all act."""
        return None

    def episode_metrics(self, state: PyTree) -> Mapping[str, ArrayLike]:
        """Return a dict of numbers about the episode that ends in `state`. Their means are logged as `env/NAME`."""
        return {}


@records.register("env_spec")
@dataclass(frozen=True)
class EnvSpec:
    """The static facts about an env, whether it runs in JAX or on the host."""

    name: str
    observation_space: Space
    action_space: Space
    masked: bool = False
    agents: tuple[str, ...] = ()

    @property
    def team(self) -> Team:
        return Team(self.agents, self.observation_space, self.action_space)

    @property
    def reward_shape(self) -> tuple[int, ...]:
        """() for one agent, and (N,) for N."""
        return (len(self.agents),) if self.agents else ()
