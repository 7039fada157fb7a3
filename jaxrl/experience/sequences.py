"""A rollout as rows of replay, and those rows as a minibatch. Without memory, a sequence is a single step."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl._base import PyTree
from jaxrl.experience.rollout import Rollout

_KEPT = ("obs", "action", "reward", "next_obs", "terminated", "truncated", "mask", "next_mask", "valid")


class Sequences(NamedTuple):
    """n sequences of L steps, as the env gave them.

    Attributes:
        steps: [n, L, ...], with `valid` and any masks.
        memory: [n, M], the actor's memory before the first valid step, as it was when the sequence was collected.
        critic_memory: [n, M], the critics' memory before that step.
    """

    steps: Rollout
    memory: Array | None
    critic_memory: Array | None


def cut(rollout: Rollout, critic_memory: Array | None, length: int) -> Sequences:
    """`rollout` [T, B, ...] in sequences of `length`, oldest first, with padding at the end if that does not divide T.

    `critic_memory` [T, B, M] is from before each step, like `rollout.memory`.
    """

    def by_sequence(array: Array) -> Array:
        padded = jnp.pad(array, [(0, -len(array) % length)] + [(0, 0)] * (array.ndim - 1))
        blocks = padded.reshape(len(padded) // length, length, *array.shape[1:])
        return jax.lax.collapse(blocks.swapaxes(1, 2), 0, 2)

    steps = jax.tree.map(by_sequence, Rollout(**{name: getattr(rollout, name) for name in _KEPT}))

    def at_start(memory: Array) -> Array:
        return by_sequence(memory)[jnp.arange(len(steps.valid)), steps.valid.argmax(1)]

    return Sequences(steps, *jax.tree.map(at_start, (rollout.memory, critic_memory)))


def time_first(steps: PyTree) -> PyTree:
    """From [n, L, ...] to [L, n, ...], as networks and add-ons take sequences."""
    return jax.tree.map(lambda array: array.swapaxes(0, 1), steps)
