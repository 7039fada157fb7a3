"""The one interface between an algorithm and whatever it acts in."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from flax import struct
from jax import Array

from jaxrl._base import Action, Observation, PyTree
from jaxrl.envs import EnvSpec
from jaxrl.experience.next_values import Critic
from jaxrl.experience.rollout import Rollout
from jaxrl.policies import AnyPolicy, Noise

_Env = TypeVar("_Env")


class Actor(Protocol):
    """A pytree that explores, such as a `Policy`. Its memory [B, M] is zero when an episode starts."""

    def initial_memory(self, batch: int) -> Array | None: ...

    def draw_noise(self, key: Array, batch: tuple[int, ...]) -> Noise: ...

    def explore(
        self, obs: Observation, mask: Array | None, memory: Array | None, noise: Noise
    ) -> tuple[Action, PyTree, Array | None]:
        """The env's action, any raw sample that learning needs, and the next memory."""


class Collector(struct.PyTreeNode):
    """What collecting carries from one rollout to the next. `episodes` is what `Source.first_episodes` began."""

    key: Array
    episodes: PyTree
    memory: Array | None


class Trial(NamedTuple):
    """The episodes that an evaluation plays.

    Attributes:
        sample: draw actions instead of taking the deterministic ones.
        max_steps: an episode is cut there.
        must_end: stop early if an episode is cut off, since the caller will raise an error.
        num_envs: how many instances of the env are known to run side by side.
        make_room: called with the error if the envs cannot be opened. It closes other envs, and one env is then tried.
    """

    episodes: int
    seed: int
    sample: bool
    max_steps: int
    must_end: bool = False
    num_envs: int = 1
    make_room: Callable[[Exception], None] | None = None


class Scores(NamedTuple):
    """Each agent's raw return [episodes, N], and whether an episode `ended` [episodes] before it was cut."""

    returns: np.ndarray
    ended: np.ndarray


@dataclass(frozen=True)
class Source(ABC, Generic[_Env]):
    """Experience from one kind of env. Callers ask what a source can do, and never which kind it is.

    Each column of a rollout follows one agent, or one team. Where that has not joined yet, has left or skips a tick,
    the source marks the row as not `valid`, and the episode and the memory go on at the column's next valid row.

    Attributes:
        is_traceable: whether `collect` is pure JAX, and so runs under `jit`, `vmap` and on several devices.
    """

    is_traceable: ClassVar[bool]

    env: _Env
    spec: EnvSpec

    @property
    def fixed_num_envs(self) -> int | None:
        """The number of envs if they are already running, so that no others can be opened. Otherwise None."""
        return None

    @property
    def time_limit(self) -> int | None:
        """The most steps of an episode, if the env declares that."""
        return None

    def open(self, num_envs: int) -> _Env:
        """The env with `num_envs` running copies of its own. Without this, `collect` opens them on first use."""
        return self.env

    def close(self) -> None:
        """Close the envs. A later `collect` opens them again."""

    def first_episodes(self, reset_keys: Array) -> PyTree:
        """New episodes for `reset_keys` [B], if the envs' state is arrays that a run can store."""
        return None

    @abstractmethod
    def collect(
        self, actor: Actor, collector: Collector, shape: tuple[int, int], critic: Critic | None = None
    ) -> tuple[Collector, Rollout]:
        """Act for T steps in B envs, where `shape` is (T, B).

        With a `critic`, a source may keep what that gives for each step in place of `next_obs`. It must not, if an
        episode can go on after padding.
        """

    @abstractmethod
    def evaluate(self, policy: AnyPolicy, trial: Trial) -> Scores:
        """Play whole episodes. If that takes the envs that `collect` steps, its next rollout has them `restarted`."""
