"""Acting while collecting: Ornstein-Uhlenbeck noise on continuous outputs, and Gumbel noise on logits."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxrl.distributions import split_branches
from jaxrl.maddpg.networks import output_bounds
from jaxrl.policies.policy import Policy
from jaxrl.spaces import encoding

_REVERSION, _VOLATILITY = 0.15, 0.2


class NoisyActor(struct.PyTreeNode):
    """All agents' policies with noise. Its memory is the noise n [B, C] of all continuous outputs, joined.

    Each step takes n ← n − 0.15·n + 0.2·ξ and adds `scale`·n, in units of half the distance between the bounds.

    Attributes:
        agents: the keys of observations and actions; empty for a single-agent env, which has no dicts.
    """

    agents: tuple[str, ...] = struct.field(pytree_node=False)
    policies: tuple[Policy, ...]
    scale: Array

    @property
    def _continuous_sizes(self) -> list[int]:
        return [policy.model.continuous_size for policy in self.policies]

    @property
    def _logit_sizes(self) -> list[int]:
        return [sum(policy.model.branches) for policy in self.policies]

    def initial_memory(self, batch: int) -> Array | None:
        size = sum(self._continuous_sizes)
        return jnp.zeros((batch, size), jnp.float32) if size else None

    def draw_noise(self, key: Array, batch: tuple[int, ...]) -> tuple[Array, Array]:
        """Standard normal [*batch, C] and Gumbel [*batch, N] noise."""
        normal_key, gumbel_key = jax.random.split(key)
        normal = jax.random.normal(normal_key, (*batch, sum(self._continuous_sizes)), jnp.float32)
        return normal, jax.random.gumbel(gumbel_key, (*batch, sum(self._logit_sizes)), jnp.float32)

    def explore(
        self, obs: Any, mask: None, memory: Array | None, noise: tuple[Array, Array]
    ) -> tuple[Any, None, Array | None]:
        """The env's action and the next memory. There is no raw sample: replay holds what the env received."""
        normal, gumbel = noise
        memory = None if memory is None else memory - _REVERSION * memory + _VOLATILITY * normal
        offsets = split_branches(normal if memory is None else self.scale * memory, self._continuous_sizes)
        observed = [obs[name] for name in self.agents] if self.agents else [obs]
        actions = list(map(_act, self.policies, observed, offsets, split_branches(gumbel, self._logit_sizes)))
        action = dict(zip(self.agents, actions, strict=True)) if self.agents else actions[0]
        return action, None, memory


def _act(policy: Policy, obs: Any, offset: Array, gumbel: Array) -> Any:
    """One agent's action, with `offset` [B, C] on its continuous outputs and `gumbel` [B, N] on its logits."""
    model, (distribution, _) = policy.model, policy.distribution(obs)
    sample = distribution.from_noise(jnp.zeros_like(offset), gumbel)
    if distribution.continuous is not None:
        low, high = output_bounds(model)
        half_width = np.where(encoding.is_bounded(low, high), high / 2 - low / 2, np.float32(1))
        sample = sample._replace(continuous=distribution.continuous.mode() + offset * half_width)
    return encoding.decode_action(model.action_space, sample, model.network.output_range)
