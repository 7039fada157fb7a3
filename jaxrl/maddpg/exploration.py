"""Acting while collecting: Ornstein-Uhlenbeck noise on continuous outputs, and Gumbel noise on logits."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxrl._base import Action, Observation
from jaxrl.backend import stacking
from jaxrl.maddpg.actors import output_bounds
from jaxrl.networks import Model
from jaxrl.policies import Noise, Policy, Team
from jaxrl.spaces import encoding

_REVERSION, _VOLATILITY = 0.15, 0.2


class NoisyActor(struct.PyTreeNode):
    """All agents' policies with noise. Its memory is the noise n [B, C] of all continuous outputs, joined.

    Each step takes n ← n − 0.15·n + 0.2·ξ and adds `scale`·n, in units of half the distance between the bounds.
    """

    team: Team = struct.field(pytree_node=False)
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

    def draw_noise(self, key: Array, batch: tuple[int, ...]) -> Noise:
        normal_key, gumbel_key = jax.random.split(key)
        normal = jax.random.normal(normal_key, (*batch, sum(self._continuous_sizes)), jnp.float32)
        return normal, jax.random.gumbel(gumbel_key, (*batch, sum(self._logit_sizes)), jnp.float32)

    def explore(
        self, obs: Observation, mask: Array | None, memory: Array | None, noise: Noise
    ) -> tuple[Action, None, Array | None]:
        """The env's action and the next memory. There is no raw sample: replay holds what the env received."""
        normal, gumbel = noise
        memory = None if memory is None else memory - _REVERSION * memory + _VOLATILITY * normal
        offsets = stacking.split(normal if memory is None else self.scale * memory, self._continuous_sizes)
        gumbels = stacking.split(gumbel, self._logit_sizes)
        models = [policy.model for policy in self.policies]
        actions = stacking.map_alike(_act, models, self.policies, self.team.split(obs), offsets, gumbels)
        return self.team.join(actions), None, memory


def _act(_: int, policy: Policy, obs: Observation, offset: Array, gumbel: Array) -> Action:
    return policy.explore(obs, None, None, (jnp.zeros_like(offset), gumbel), offset * _half_width(policy.model))[0]


def _half_width(model: Model) -> np.ndarray:
    """[1, C], half the distance between the bounds in the units of the outputs, or 1 where there are none."""
    low, high = output_bounds(model)
    return np.where(encoding.is_bounded(low, high), high / 2 - low / 2, np.float32(1))
