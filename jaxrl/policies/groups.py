"""A team as groups of agents that share a policy, each of which looks like one agent in many envs."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl._base import PyTree
from jaxrl.backend import stacking
from jaxrl.policies.team import Team


class Groups(NamedTuple):
    """Converts between a team's values in B envs and each group's B·n columns. Agent i of env b is column b·n + i.

    Attributes:
        members: for each group, the positions of its n agents in the team.
    """

    team: Team
    members: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, team: Team, shared: bool) -> "Groups":
        """If `shared`, a group has the agents of equal spaces whose names agree up to their last underscore."""
        sides = [name.rpartition("_")[0] if shared else name for name in team.names]
        kinds = zip(sides, team.split(team.observation_space), team.split(team.action_space), strict=True)
        members: dict[object, list[int]] = {}
        for index, kind in enumerate(kinds):
            members.setdefault(kind, []).append(index)
        return cls(team, tuple(map(tuple, members.values())))

    @property
    def names(self) -> tuple[tuple[str, ...], ...]:
        return tuple(tuple(self.team.names[index] for index in own) for own in self.members)

    def for_each_agent(self, by_group: Sequence[PyTree]) -> list[PyTree]:
        """Each group's item, once for each of its agents, in the team's order."""
        return self._in_order([[item] * len(own) for item, own in zip(by_group, self.members, strict=True)])

    def columns(self, value: PyTree, axis: int) -> list[PyTree]:
        """The env's observations or actions, whose `axis` is B, as a pytree for each group in which it is B·n."""

        def interleave(*arrays: Array) -> Array:
            return jax.lax.collapse(jnp.stack(arrays, axis + 1), axis, axis + 2)

        by_agent = self.team.split(value)
        return [jax.tree.map(interleave, *(by_agent[index] for index in own)) for own in self.members]

    def for_env(self, by_group: Sequence[PyTree]) -> PyTree:
        """The inverse of `columns` along the first axis."""

        def apart(value: PyTree, count: int) -> list[PyTree]:
            return stacking.unstack(jax.tree.map(lambda x: x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1), value))

        return self.team.join(self._in_order(list(map(apart, by_group, map(len, self.members)))))

    def split(self, joined: Array | None, widths: Sequence[int]) -> list[PyTree]:
        """`joined` [..., B, W], in which the agents follow each other, as [..., B·n, width] for each group.

        None stays None.
        """
        if joined is None:
            return [None] * len(self.members)
        *time, batch, _ = joined.shape
        return [
            _take(joined, places).reshape(*time, batch * len(own), width)
            for own, places, width in zip(self.members, self._places(widths), widths, strict=True)
        ]

    def join(self, by_group: Sequence[Array]) -> Array:
        """The inverse of `split`, for arrays [B·n, width]."""
        pairs = zip(by_group, map(len, self.members), strict=True)
        joined = jnp.concatenate([x.reshape(len(x) // count, count * x.shape[1]) for x, count in pairs], 1)
        return _take(joined, np.argsort(np.concatenate(self._places([x.shape[1] for x in by_group]))))

    def _places(self, widths: Sequence[int]) -> list[np.ndarray]:
        """Where each group's entries are in a joined array."""
        owners = np.repeat(np.arange(len(self.team.names)), self.for_each_agent(widths))
        return [np.flatnonzero(np.isin(owners, own)) for own in self.members]

    def _in_order(self, by_member: Sequence[Sequence[PyTree]]) -> list[PyTree]:
        by_agent = {k: x for own, xs in zip(self.members, by_member, strict=True) for k, x in zip(own, xs, strict=True)}
        return [by_agent[index] for index in range(len(by_agent))]


def _take(array: Array, places: np.ndarray) -> Array:
    """`array[..., places]`, as a slice if that will do."""
    start = places[0] if places.size else 0
    return array[..., start : start + len(places)] if (np.diff(places) == 1).all() else array[..., places]
