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
    """One pure JAX environment. The library batches it, resets it and applies its time limit.

    Annotated fields make up its constructor. Those of type int, bool or str are static; the rest are leaves, which
    can change or be swept without compiling again.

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
        action_space: likewise.
        max_episode_steps: episodes are truncated after this many steps. None leaves that to `step`.
        agents: the names in a multi-agent env. Its spaces are Dicts and its reward is a dict by those names, and
            an episode ends for all of them at once. `agents_present` lets one leave before that.
        expensive_reset: whether `reset` costs too much to run in every env at every step. A CPU then resets only
            where an episode ends, and a GPU takes starts from a pool. None judges by the operations in `reset`.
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
        """The first state, which is any pytree of arrays, and its observation."""
        raise NotImplementedError

    def step(self, key: Array, state: PyTree, action: Action) -> StepResult:
        """The next state, its observation, the reward, `terminated` and `truncated`. It never resets."""
        raise NotImplementedError

    def action_mask(self, state: PyTree) -> Array | None:
        """[N], nonzero for the choices allowed in `state`; None if the env has no masks."""
        return None

    def agents_present(self, state: PyTree) -> Array | None:
        """[N] in the order of `agents`, nonzero for those that act in `state`; None if all always do."""
        return None

    def episode_metrics(self, state: PyTree) -> Mapping[str, ArrayLike]:
        """Numbers about the episode whose last state is `state`, by name. Their means are logged as `env/NAME`."""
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
