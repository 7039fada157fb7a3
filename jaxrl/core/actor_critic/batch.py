"""A minibatch from replay, as the networks take it."""

from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from jaxrl.experience import Minibatch
from jaxrl.spaces.encoding import Features

Embed = Callable[..., tuple[Array, Array | None]]
"""Maps features, a memory, `ended` and `valid` to an embedding and the next memory."""


class Batch(NamedTuple):
    """n sequences of L steps, where L is 1 without memory.

    Replay stores raw values, so they are normalised with the current statistics.

    Attributes:
        steps: [L, n, ...], as add-ons see them. The masks include any mask that is part of the observation.
        features: the encoded and normalised observations [L, n, ...].
        continuous: [L, n, C], the actions that were taken, within [−1, 1].
        choices: [L, n, N], their one-hot vectors. None without discrete actions.
        rewards: [L, n, streams], scaled.
        discounts: [L, n, streams], γ, or 0 where a stream has ended.
        memory: [n, M], the actor's memory before the first step.
        critic_memory: [n, M], the critics' memory before the first step.
    """

    steps: Minibatch
    features: Features
    next_features: Features
    continuous: Array
    choices: Array | None
    rewards: Array
    discounts: Array
    memory: Array | None = None
    critic_memory: Array | None = None

    def embedded(self, embed: Embed, memory: Array | None) -> Array:
        """The embedding [L, n, E] of each observation."""
        return embed(self.features, memory, self.steps.ended, self.steps.valid)[0]

    def next_embedded(self, embed: Embed, memory: Array | None) -> Array:
        """The embedding [L, n, E] of each next observation. A final observation uses the memory of its episode."""
        if memory is not None:
            memory = embed(self.features, memory, self.steps.ended, self.steps.valid)[1]
        return embed(self.next_features, memory)[0]
