"""A rollout made ready for learning, and cut into minibatches."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl._base import Observation, PyTree
from jaxrl.experience import Rollout, shuffle


class Batch(struct.PyTreeNode):
    """Steps with their targets. Every leaf is [L, n, ...]: n sequences of L steps, where L is 1 without memory.

    Attributes:
        steps: the transitions.
        old_log_prob: [L, n, columns], under the policy that acted.
        old_values: [L, n, streams].
        returns: [L, n, streams], the value targets.
        advantages: [L, n], of all streams together.
        critic_memory: [L, n, M], a separate critic's memory before each step, or None.
        old_distribution: the action distribution of the policy that acted, if there are loss terms.
        prepared: what each loss term computed for these steps, by name.
        uncut_obs: [T, B, ...], replaces `steps.obs` where cutting into sequences would copy large frames. `take` cuts
            them.
        critic_obs: [L, n, ...], what the critic sees, if that is not `steps.obs`.
    """

    steps: Rollout
    old_log_prob: Array
    old_values: Array
    returns: Array
    advantages: Array
    critic_memory: Array | None = None
    old_distribution: PyTree = None
    prepared: dict[str, PyTree] = struct.field(default_factory=dict)
    uncut_obs: Observation = None
    critic_obs: Observation = None

    @property
    def size(self) -> int:
        return self.advantages.shape[1]

    @property
    def sequence_size(self) -> int:
        """How many numbers the observations of one sequence have."""
        return sum(x.size for x in jax.tree.leaves((self.steps.obs, self.uncut_obs, self.critic_obs))) // self.size

    def in_sequences(self, length: int) -> "Batch":
        """From [T, B] to [length, ⌈T / length⌉·B], earliest first. The last sequences are padded with invalid steps."""

        def cut(array: Array) -> Array:
            if padding := -len(array) % length:
                array = jnp.pad(array, [(0, padding)] + [(0, 0)] * (array.ndim - 1))
            pieces, rest = len(array) // length, array.shape[2:]
            array = array.reshape(pieces, length, array.shape[1], *rest)
            return array.swapaxes(0, 1).reshape(length, pieces * array.shape[2], *rest)

        steps = self.steps.replace(restarted=None)
        if steps.next_obs is None and 1 < length < len(self.advantages):  # Only large frames lack `next_obs`.
            return jax.tree.map(cut, self.replace(steps=steps.replace(obs=None))).replace(uncut_obs=steps.obs)
        return jax.tree.map(cut, self.replace(steps=steps))

    def take(self, indices: Array) -> "Batch":
        """The sequences at `indices` [m]. An index of −1 gives one that is invalid throughout."""
        taken, length = take_rows(self.replace(uncut_obs=None), indices, axis=1), len(self.advantages)
        steps = taken.steps.replace(valid=taken.steps.valid & (indices >= 0)[None])

        def take_uncut(array: Array) -> Array:
            piece, env = jnp.divmod(jnp.maximum(indices, 0), array.shape[1])
            return array.at[length * piece[None] + jnp.arange(length)[:, None], env[None]].get(mode="clip")

        if self.uncut_obs is not None:
            steps = steps.replace(obs=jax.tree.map(take_uncut, self.uncut_obs))
        return taken.replace(steps=steps)


def take_rows(tree: PyTree, indices: Array, axis: int) -> PyTree:
    """The `indices` along `axis` of every leaf, with the first row for −1."""
    return jax.tree.map(lambda array: jnp.take(array, indices, axis, mode="clip"), tree)


def shuffled_order(key: Array, count: int, epochs: int, size: int, keep_remainder: bool = False) -> Array:
    """Indices [epochs, minibatches, size] that go through range(count) in a new order each epoch."""
    return cut_order(shuffle.permutations(key, epochs, count), size, keep_remainder)


def cut_order(orders: Array, size: int, keep_remainder: bool) -> Array:
    """`orders` [epochs, count] as [epochs, minibatches, size]. A remainder is padded with −1, or dropped."""
    epochs, count = orders.shape
    if keep_remainder:
        orders = jnp.pad(orders, [(0, 0), (0, -count % size)], constant_values=-1)
    return orders[:, : orders.shape[1] // size * size].reshape(epochs, -1, size)
