"""The discrete branches of an action as a few stacks, so that a program does not grow with their number."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_Array = TypeVar("_Array", Array, np.ndarray)
_MOST_PADDED = 1.5  # A stack has at most this many entries for each real choice.


@dataclass(frozen=True)
class Branches:
    """Where the N choices of K branches of `sizes` lie in stacks [..., G, W]: a row for each of G branches.

    Branches of like size share a stack, and are padded to its widest. Equal branches need only a reshape.

    >>> [stack.tolist() for stack in Branches((2, 3)).stack(jnp.arange(5), fill=-1)]
    [[[0, 1, -1], [2, 3, 4]]]
    """

    sizes: tuple[int, ...]

    @functools.cached_property
    def groups(self) -> list[list[int]]:
        """The branches in each stack."""
        groups: list[list[int]] = []
        widest = choices = 0
        for branch in sorted(range(len(self.sizes)), key=lambda k: -self.sizes[k]):
            size = self.sizes[branch]
            if not groups or widest * (len(groups[-1]) + 1) > _MOST_PADDED * (choices + size):
                groups.append([])
                widest, choices = size, 0
            groups[-1].append(branch)
            choices += size
        return sorted(map(sorted, groups))

    @functools.cached_property
    def _places(self) -> list[np.ndarray]:
        """For each stack, [G, W]: the place of each entry among the joined choices, or −1 for padding."""
        sizes, starts = np.array(self.sizes)[:, None], np.cumsum((0, *self.sizes))[:, None]
        columns = [np.arange(sizes[group].max())[None] for group in self.groups]
        return [np.where(c < sizes[g], starts[g] + c, -1) for g, c in zip(self.groups, columns, strict=True)]

    def stack(self, joined: Array, fill: float) -> list[Array]:
        """The stacks of `joined` [..., N], padded with `fill`."""
        return [_take(joined, places, fill) for places in self._places]

    def join(self, stacks: Sequence[Array]) -> Array:
        """The inverse of `stack`, [..., N]."""
        places = np.concatenate([own.ravel() for own in self._places])
        flat = [stack.reshape(*stack.shape[:-2], own.size) for stack, own in zip(stacks, self._places, strict=True)]
        return _take(jnp.concatenate(flat, -1), np.argsort(places)[-sum(self.sizes) :])

    def stack_columns(self, columns: Array) -> list[Array]:
        """`columns` [..., K], which has an entry for each branch, as [..., G] for each stack."""
        return [_take(columns, np.array(group)) for group in self.groups]

    def join_columns(self, parts: Sequence[Array]) -> Array:
        """The inverse of `stack_columns`, [..., K]."""
        return _take(jnp.concatenate(parts, -1), np.argsort(np.concatenate(self.groups)))

    def one_hot(self, indices: Array) -> Array:
        """`indices` [..., K] as K joined one-hot vectors, float32 [..., N]."""
        pairs = zip(self.stack_columns(indices), self._places, strict=True)
        return self.join([jax.nn.one_hot(own, places.shape[1], dtype=jnp.float32) for own, places in pairs])

    def map(self, function: Callable[[Array], Array], scores: Array) -> Array:
        """A `function` of the last axis, such as softmax, on each branch of `scores` [..., N]. Padding is −∞."""
        return self.join([function(stack) for stack in self.stack(scores, -np.inf)])

    def reduce(self, function: Callable[..., Array], joined: Array, fill: float) -> Array:
        """[..., K], `function(branch, axis=-1)` for each branch of `joined` [..., N]. `fill` must not change it."""
        return self.join_columns([function(stack, axis=-1) for stack in self.stack(joined, fill)])


def _take(values: Array, places: np.ndarray, fill: float = 0) -> Array:
    """`values[..., places]`, with `fill` where a place is −1. Consecutive places need no gather."""
    first, shape = int(places.flat[0]), (*values.shape[:-1], *places.shape)
    if np.array_equal(places.ravel(), first + np.arange(places.size)):
        return values[..., first : first + places.size].reshape(shape)
    taken = jnp.asarray(values).at[..., places.clip(0)].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return taken if places.min() >= 0 else jnp.where(jnp.broadcast_to(places >= 0, shape), taken, fill)


def split_branches(joined: _Array, sizes: Sequence[int]) -> list[_Array]:
    """`joined` [..., sum(sizes)] as one array for each branch."""
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [joined[..., start:end] for start, end in edges]
