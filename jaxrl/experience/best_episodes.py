"""The buffer of GASIL's best episodes, which serve as its expert demonstrations."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl._base import PyTree, loops, trees
from jaxrl._base.counter import Counter
from jaxrl.experience.rollout import Rollout, carried_over


class BestEpisodes(struct.PyTreeNode):
    """The K best episodes so far, best first. One of more than L steps keeps its last L.

    Attributes:
        steps: a pytree [K, L, ...], in which every episode ends at L − 1.
        returns: [K], undiscounted; −∞ for an empty place.
        lengths: [K], the steps kept; 0 for an empty place.
        recent: a pytree [L − 1, B, ...], each env's latest steps.
        running: the return [B] and the length [B] of each env's episode under way.
        episodes: how many have ended in all.
    """

    steps: PyTree
    returns: Array
    lengths: Array
    recent: PyTree
    running: tuple[Array, Array]
    episodes: Counter

    @classmethod
    def create(cls, step: PyTree, capacity: int, length: int, num_envs: int) -> "BestEpisodes":
        """An empty buffer for steps with the shapes and dtypes of `step`."""

        def zeros(*batch: int) -> PyTree:
            return jax.tree.map(lambda leaf: jnp.zeros((*batch, *leaf.shape), leaf.dtype), step)

        returns, lengths = jnp.full(capacity, -jnp.inf, jnp.float32), jnp.zeros(capacity, jnp.int32)
        running = jnp.zeros(num_envs, jnp.float32), jnp.zeros(num_envs, jnp.int32)
        return cls(zeros(capacity, length), returns, lengths, zeros(length - 1, num_envs), running, Counter.of(0))

    @property
    def is_empty(self) -> Array:
        return self.lengths[0] == 0

    def add(self, steps: PyTree, reward: Array, rollout: Rollout) -> "BestEpisodes":
        """Take in `steps` [T, B, ...] with their `reward` [T, B], whose episodes end where those of `rollout` do.

        On a tie the newer episode stays. Otherwise the first successes, however roundabout, would be imitated for
        good, and resembling them would pay more than finishing.
        """
        (capacity, length), num_envs = jax.tree.leaves(self.steps)[0].shape[:2], reward.shape[1]

        def count(running: PyTree, row: tuple[Array, Array, Array]) -> tuple[PyTree, PyTree]:
            earned, ended, breaks = row
            total, kept = running[0] + earned, jnp.minimum(running[1] + 1, length)
            # An episode that goes on after padding keeps its return, but only the steps that lie in one piece.
            return (jnp.where(ended, 0, total), jnp.where(breaks, 0, kept)), (total, kept)

        rows = reward, rollout.ended, rollout.breaks
        running, (returns, lengths) = loops.light_scan(count, carried_over(rollout, self.running), rows)
        returns = jnp.concatenate([jnp.where(rollout.ended, returns, -jnp.inf).ravel()[::-1], self.returns])
        lengths = jnp.concatenate([jnp.where(rollout.ended, lengths, 0).ravel()[::-1], self.lengths])
        returns, chosen = jax.lax.top_k(returns, capacity)  # On a tie it takes the lower index, which is the newer.

        window = jax.tree.map(lambda old, new: jnp.concatenate([old, new.astype(old.dtype)]), self.recent, steps)
        end, env = jnp.divmod(jnp.maximum(reward.size - 1 - chosen, 0), num_envs)
        fresh = jax.tree.map(lambda array: array[end[:, None] + jnp.arange(length)[None], env[:, None]], window)
        kept = jax.tree.map(lambda array: array[jnp.maximum(chosen - reward.size, 0)], self.steps)
        return BestEpisodes(
            trees.select_rows((chosen >= reward.size) | (lengths[chosen] == 0), kept, fresh),
            returns,
            lengths[chosen],
            jax.tree.map(lambda array: array[len(reward) :], window),
            running,
            self.episodes.add(rollout.ended.sum()),
        )

    def sample(self, key: Array, count: int) -> PyTree:
        """`count` steps [count, ...], uniformly over those kept and with replacement. An empty buffer gives zeros."""
        ends = jnp.cumsum(self.lengths)
        drawn = jax.random.randint(key, (count,), 0, jnp.maximum(ends[-1], 1))
        episode = jnp.minimum(jnp.searchsorted(ends, drawn, side="right", method="compare_all"), len(ends) - 1)
        from_end = jnp.maximum(ends[episode] - drawn, 1)
        return jax.tree.map(lambda array: array[episode, array.shape[1] - from_end], self.steps)
