"""What acts: a model, its parameters and its observation statistics."""

import dataclasses
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxrl import spaces
from jaxrl._base import Action, AnyArray, Observation, Params, Scalar, UsageError, checks, records, x64
from jaxrl.distributions import Hybrid, Sample
from jaxrl.networks import Model
from jaxrl.normalizer import Normalizer
from jaxrl.spaces import encoding, masks
from jaxrl.spaces.encoding import Features

Normalizers = tuple[Normalizer | None, ...]
"""One for each leaf of the observation space, over its flat features; None where there is none."""

Noise = tuple[Array, Array]
"""Standard normal noise [..., C] for the continuous actions, and Gumbel noise [..., N] for the discrete ones."""


@records.register("q_function")
class QFunction(struct.PyTreeNode):
    """The critics of SAC or TD3. They play no part in acting, but let another run continue from this policy.

    Attributes:
        params: the weights of a `core.QEnsemble`. They see observations through the policy's normalisers, and the
            policy's `value_scale` turns their values into the environment's reward units.
        target: the weights of its target networks.
        log_temperature: SAC's log temperatures: one for the continuous actions if there are any, and then one for each
            branch.
        actor_target: the weights of TD3's target actor.
    """

    params: Params
    target: Params
    log_temperature: Array | None = None
    actor_target: Params | None = None


@records.register("policy")
class Policy(struct.PyTreeNode):
    """A trained policy. It is a pytree, and works under `jit` and `vmap`.

    Attributes:
        model: the spaces and the network.
        params: the weights.
        normalizers: the observation statistics, which acting never changes.
        value_scale: the factor that converts the critic's first output to the env's reward units.
        q_function: the critics of SAC or TD3, for `init_from` and for Stable-Baselines3's files.
    """

    model: Model = struct.field(pytree_node=False)
    params: Params
    normalizers: Normalizers
    value_scale: Scalar = 1.0
    q_function: QFunction | None = None

    @x64.off
    def act(
        self, obs: Observation, key: Array | None = None, mask: AnyArray | None = None, memory: AnyArray | None = None
    ) -> tuple[Action, Array | None]:
        """Choose actions for a batch of observations, as in `action, memory = policy.act(obs)`.

        Args:
            obs: raw observations [B, ...], in the structure of their space. NumPy observations give NumPy actions, in
                the env's own dtype. Entries that only the critic sees may be left out.
            key: a JAX key to sample the actions with. Without one they are deterministic.
            mask: [B, N], nonzero for the allowed discrete actions, with the branches joined in the space's order. A
                mask that is part of the observation is applied without this.
            memory: [B, M], from the previous call of a recurrent policy. Pass None or zeros at the start of an episode.

        Returns:
            Actions [B, ...] in the structure of their space, and memory [B, M] or None.
        """
        if isinstance(key, int | np.integer):
            raise UsageError(
                f"key={key} is not a random key; pass jax.random.key({int(key)}), or None for no sampling."
            )
        actor = self.actor_only() if self.model.critic_only else self
        action, next_memory = _act(
            actor, actor._checked(obs, mask, memory, actor.model.network.memory_size), key, mask, memory
        )
        on_host = not any(isinstance(array, jax.Array) for array in jax.tree.leaves(obs))
        if on_host and not isinstance(jax.tree.leaves(action)[0], jax.core.Tracer):
            action = spaces.map_leaves(lambda leaf, x: np.array(x, leaf.dtype), self.model.action_space, action)
        return action, next_memory

    def value(self, obs: Observation, memory: AnyArray | None = None) -> Array:
        """The expected discounted return [B] from `obs` [B, ...], in the environment's raw reward units.

        If the critic shares the actor's body, as it does by default in `ppo.standard`, `memory` [B, M] is the one that
        `act` takes. A separate critic has its own memory, which `value_and_memory` advances.
        """
        return self.value_and_memory(obs, memory)[0]

    @x64.off
    def value_and_memory(self, obs: Observation, memory: AnyArray | None = None) -> tuple[Array, Array | None]:
        """`value`, and the critic's next memory [B, M] or None."""
        if not self.model.streams:
            raise UsageError("This policy has no state-value critic, so it can only act.")
        return _value(self, self._checked(obs, None, memory, self.model.network.of_critic.memory_size), memory)

    def actor_only(self) -> "Policy":
        """This policy without its critic, and without the entries of the observation that only the critic sees."""
        model = self.model
        network = model.network
        if model.critic_only:
            network = dataclasses.replace(network, critic_only=(), actor_only=())
        params = {part: self.params[part] for part in ("actor", "action")}
        return Policy(
            Model(model.actor_space, model.action_space, network, ()), params, model.seen_by_actor(self.normalizers)
        )

    def features(self, obs: Observation) -> Features:
        """`obs` [..., *shape] encoded and normalised, as the network sees it."""
        return self.normalize(self.model.encode(obs))

    def normalize(self, features: Features) -> Features:
        pairs = zip(self.normalizers, features, strict=True)
        return tuple(part if normalize is None else normalize(part) for normalize, part in pairs)

    def distribution(
        self,
        obs: Observation,
        mask: Array | None = None,
        memory: Array | None = None,
        ended: Array | None = None,
        valid: Array | None = None,
    ) -> tuple[Hybrid, Array | None]:
        """The distribution of raw samples at `obs` [..., *shape], and the memory after each step.

        With `ended` [T, B], `obs` holds sequences [T, B, ...] that start from `memory` [B, M]. The memory passes
        through steps that are not `valid` [T, B].
        """
        embedding, memory = self.model.embed(self.params, "actor", self.features(obs), memory, ended, valid)
        return self.model.distribution(self.params, embedding, self.model.allowed(obs, mask)), memory

    def initial_memory(self, batch: int) -> Array | None:
        """Zeros [batch, M], or None for a policy without memory."""
        size = self.model.network.memory_size
        return jnp.zeros((batch, size), jnp.float32) if size else None

    def draw_noise(self, key: Array, batch: tuple[int, ...]) -> Noise:
        is_hybrid = self.model.continuous_size and self.model.branches
        normal_key, gumbel_key = jax.random.split(key) if is_hybrid else (key, key)
        normal = jax.random.normal(normal_key, (*batch, self.model.continuous_size), jnp.float32)
        gumbel = jax.random.gumbel(gumbel_key, (*batch, sum(self.model.branches)), jnp.float32)
        return jnp.zeros_like(normal) if self.model.network.std == "none" else normal, gumbel

    def explore(
        self,
        obs: Observation,
        mask: Array | None,
        memory: Array | None,
        noise: Noise | None,
        offset: Array | None = None,
    ) -> tuple[Action, Sample, Array | None]:
        """The env's action, the raw sample and the next memory. All acting in JAX comes through here.

        Without `noise` the sample is the mode. `Model.to_action` explains `offset`.
        """
        distribution, memory = self.distribution(obs, mask, memory)
        sample = distribution.mode() if noise is None else distribution.from_noise(*noise)
        return self.model.to_action(sample, offset), sample, memory

    def _checked(self, obs: Observation, mask: AnyArray | None, memory: AnyArray | None, size: int) -> Observation:
        """Check that `obs`, the mask and the memory of width `size` fit together, and return `obs` as arrays."""
        model = self.model
        obs = spaces.map_leaves(
            lambda _, x: x if isinstance(x, jax.Array) else np.asarray(x), model.observation_space, obs
        )
        obs = encoding.without_wide_integers(model.observation_space, obs)
        batch = encoding.batch_shape(model.observation_space, obs)
        if mask is not None:
            if not model.branches:
                raise UsageError("A mask was given, but this policy has no discrete actions; leave it out.")
            checks.shape("mask", mask, (*batch, sum(model.branches)))
            if isinstance(mask, np.ndarray):
                masks.check_values(mask, "mask")
        if memory is not None:
            if not size:
                whose = "policy's critic" if model.network.memory_size else "policy"
                raise UsageError(f"A memory was given, but this {whose} has none; leave it out.")
            checks.shape("memory", memory, (*batch, size))
        return obs

    def __repr__(self) -> str:
        model = self.model
        observes, acts = spaces.describe(model.observation_space), spaces.describe(model.action_space)
        return f"Policy({observes} -> {acts}, {model.network})"


def create_normalizers(space: spaces.Space, **settings: Any) -> Normalizers:
    """A fresh `Normalizer` for each Box of `space` that is not an image."""
    return tuple(Normalizer.create((x.size,), **settings) if is_normalized(x) else None for x in spaces.leaves(space))


def is_normalized(leaf: spaces.Leaf) -> bool:
    """Whether `leaf` is a vector, which running statistics can standardise."""
    return isinstance(leaf, spaces.Box) and not leaf.is_image


def update_normalizers(
    normalizers: Normalizers, space: spaces.Space, obs: Observation, valid: Array | None
) -> Normalizers:
    """Take in the rows of `obs` [..., *shape] that `valid` [...] keeps."""
    pairs = zip(normalizers, encoding.encode_observation(space, obs), strict=True)
    return tuple(None if normalizer is None else normalizer.update(part, valid) for normalizer, part in pairs)


def _full_precision() -> AbstractContextManager[None]:
    """Float32 products unless the caller has chosen: a GPU's default would make a policy differ from its export."""
    return jax.default_matmul_precision(jax.default_matmul_precision.value or "highest")


@jax.jit
def _act(
    policy: Policy, obs: Observation, key: Array | None, mask: Array | None, memory: Array | None
) -> tuple[Action, Array | None]:
    batch = encoding.batch_shape(policy.model.observation_space, obs)
    with _full_precision():
        action, _, memory = policy.explore(obs, mask, memory, None if key is None else policy.draw_noise(key, batch))
    return action, memory


@jax.jit
def _value(policy: Policy, obs: Observation, memory: Array | None) -> tuple[Array, Array | None]:
    with _full_precision():
        embedding, memory = policy.model.embed(policy.params, "critic", policy.features(obs), memory)
        return policy.model.values(policy.params, embedding)[..., 0] * policy.value_scale, memory
