"""Acting while collecting: at random during the warm-up, and then by the policy."""

import math

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl._base import Action, Observation, Scalar
from jaxrl.distributions import MultiCategorical, Sample
from jaxrl.policies import Noise, Policy
from jaxrl.spaces import encoding


class Explorer(struct.PyTreeNode):
    """A policy that draws its own actions, or a deterministic one with Gaussian noise.

    Attributes:
        is_random: act uniformly within the bounds and among the allowed choices. The memory is still updated.
        noise_scale: the noise's standard deviation, as a fraction of half the action range. None samples from the
            policy instead.
    """

    policy: Policy
    is_random: Array
    noise_scale: Scalar | None = None

    def as_policy(self) -> Policy | None:
        """The policy, if the actions are currently its own samples, and else None. Call this outside `jit` only."""
        return self.policy if self.noise_scale is None and not self.is_random else None

    def initial_memory(self, batch: int) -> Array | None:
        return self.policy.initial_memory(batch)

    def draw_noise(self, key: Array, batch: tuple[int, ...]) -> Noise:
        model, (normal_key, gumbel_key) = self.policy.model, jax.random.split(key)
        normal = jax.random.normal(normal_key, (*batch, model.continuous_size), jnp.float32)
        return normal, jax.random.gumbel(gumbel_key, (*batch, sum(model.branches)), jnp.float32)

    def explore(
        self, obs: Observation, mask: Array | None, memory: Array | None, noise: Noise
    ) -> tuple[Action, None, Array | None]:
        """The env's action and the next memory. There is no raw sample: replay holds what the env received."""
        model, (normal, gumbel) = self.policy.model, noise
        distribution, memory = self.policy.distribution(obs, mask, memory)
        continuous, discrete = distribution.from_noise(*noise) if self.noise_scale is None else distribution.mode()
        continuous = jnp.tanh(continuous) + (0.0 if self.noise_scale is None else self.noise_scale * normal)
        continuous = jnp.where(self.is_random, jax.lax.erf(normal / math.sqrt(2)), continuous)
        if model.branches:
            uniform = MultiCategorical(jnp.zeros_like(gumbel), model.branches, model.allowed(obs, mask))
            discrete = jnp.where(self.is_random, uniform.from_noise(gumbel), discrete)
        return encoding.decode_action(model.action_space, Sample(continuous, discrete), 1.0), None, memory
