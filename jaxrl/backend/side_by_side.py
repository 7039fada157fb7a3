"""Training two networks that share only the gradient's norm, each on a CPU core of its own.

Cores that split a small minibatch gain nothing: each still runs every kernel, and they exchange a whole gradient.
Here each runs half of the kernels, and they exchange one number.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.sharding import PartitionSpec

from jaxrl._base import PyTree
from jaxrl.backend import devices, sharding

NETWORKS = "networks"
_LEAST_PRODUCTS = 2**19  # Rows times weights of a gradient step, below which half of it is shorter than an exchange.


def pays(rows: int, weights: int) -> bool:
    """For a gradient step on so many `rows`, and so many `weights` in both networks."""
    return devices.is_cpu() and rows * weights >= _LEAST_PRODUCTS and rows <= sharding.CPU_BLOCK_ROWS


def is_chosen() -> bool:
    """Whether the work that is being traced has a core for each network. All else is then done on both alike."""
    return NETWORKS in jax.sharding.get_abstract_mesh().shape


class Side(NamedTuple):
    """What one core knows of the work. The networks' weights are the two consecutive parts of a vector [P].

    Attributes:
        sizes: of those parts.
    """

    sizes: tuple[int, int]

    def own(self, tree: PyTree) -> PyTree:
        """This core's part of each vector [P] in `tree`, padded with zeros to the larger part's size. Scalars stay."""

        def part(vector: Array) -> Array:
            return jnp.where(_is_first(), *map(self._padded, jnp.split(vector, self.sizes[:1])))

        return jax.tree.map(lambda leaf: part(leaf) if leaf.ndim else leaf, tree)

    def call(self, functions: Sequence[Callable[..., PyTree]], own: Array, *more: PyTree) -> tuple[Array, list[PyTree]]:
        """Call this core's one of two `functions` with its `own` part of a vector, and `more` arguments.

        Each gives its part of another vector, and any float32 results. Those of the other function are zeros here.
        """
        traced = [jax.jit(function) for function in functions]
        shapes = [each.eval_shape(own[:size], *more)[1] for each, size in zip(traced, self.sizes, strict=True)]

        def branch(index: int) -> tuple[Array, list[PyTree]]:
            results = jax.tree.map(jnp.zeros_like, shapes)
            part, results[index] = traced[index](own[: self.sizes[index]], *more)
            return self._padded(part), results

        return jax.lax.cond(_is_first(), lambda: branch(0), lambda: branch(1))

    def joined(self, tree: PyTree, results: PyTree) -> tuple[PyTree, PyTree]:
        """The way back from `own`, and the `results` of both cores' calls, in one exchange."""

        def in_place(part: Array) -> Array:
            first, second = (part[:size] for size in self.sizes)
            return jnp.concatenate([jnp.where(_is_first(), first, 0), jnp.where(_is_first(), 0, second)])

        flat, unflatten = ravel_pytree((jax.tree.map(lambda x: in_place(x) if x.ndim else None, tree), results))
        vectors, results = unflatten(total(flat))
        return jax.tree.map(lambda leaf, vector: vector if leaf.ndim else leaf, tree, vectors), results

    def _padded(self, part: Array) -> Array:
        return jnp.pad(part, (0, max(self.sizes) - len(part)))


def total(value: Array) -> Array:
    """The sum over both cores."""
    return jax.lax.psum(value, NETWORKS)


def run(function: Callable[..., PyTree], *whole: PyTree) -> PyTree:
    """`function(*whole)` on both cores, where it can use a `Side`. Its result must be the same on both."""
    return sharding.shard_map(function, (PartitionSpec(),) * len(whole), PartitionSpec())(*whole)


def _is_first() -> Array:
    return jax.lax.axis_index(NETWORKS) == 0
