"""Demonstrations from a policy that plays an env of any kind."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxrl._base import Action, Observation, PyTree, UsageError, keys, trees
from jaxrl.envs import registry
from jaxrl.envs.unity.demo import Recording
from jaxrl.experience.demonstrations import storage
from jaxrl.experience.rollout import observation_bytes
from jaxrl.experience.source import Actor, Collector, Source
from jaxrl.experience.sources import source_for, source_of
from jaxrl.policies import Noise, Policy

_CHUNK, _LONGEST_EPISODE = 100, 100_000


class _Deterministic(struct.PyTreeNode):
    policy: Policy

    def initial_memory(self, batch: int) -> Array | None:
        return self.policy.initial_memory(batch)

    def draw_noise(self, key: Array, batch: tuple[int, ...]) -> Noise:
        return jnp.zeros((*batch, 0)), jnp.zeros((*batch, 0))

    def explore(
        self, obs: Observation, mask: Array | None, memory: Array | None, noise: Noise
    ) -> tuple[Action, PyTree, Array | None]:
        return self.policy.explore(obs, mask, memory, None)


def play(policy: Policy, env: object, episodes: int, seed: int, sample: bool) -> Recording:
    """A JAX env plays the episodes side by side, a vector env shares them out, and any other plays them in turn."""
    made = registry.make(env)
    spec = registry.describe(made)
    if spec.agents:
        raise UsageError(f"{spec.name} has {len(spec.agents)} agents, and demonstrations are those of one.")
    fitted = spec.team.fit(policy, "the policy")
    assert isinstance(fitted, Policy)
    source = source_for(made, spec, fitted.model.network)
    count = source.fixed_num_envs or (episodes if source.is_traceable else 1)
    quotas = np.array([len(range(column, episodes, count)) for column in range(count)])
    with contextlib.ExitStack() as stack, jax.default_matmul_precision("highest"):
        if source.fixed_num_envs is None:  # Envs that were running before belong to the user.
            source = stack.enter_context(contextlib.closing(source_of(source.open(count), source.spec)))
        steps = _collect(source, fitted if sample else _Deterministic(fitted), quotas, seed)
    return Recording(*steps, spec.observation_space, spec.action_space)


def _collect(source: Source, actor: Actor, quotas: np.ndarray, seed: int) -> tuple[Observation, Action, np.ndarray]:
    """The first `quotas` [B] episodes of each env. Taking the first to end in any env would favour the short ones."""
    count, (own_key, reset_key) = len(quotas), jax.random.split(keys.from_seed(seed))
    first = source.first_episodes(jax.random.split(reset_key, count))
    collector, chunks, columns = Collector(keys.store(own_key), first, actor.initial_memory(count)), [], []
    left, idle = quotas.copy(), np.zeros(count, int)
    while left.any():
        collector, rollout = source.collect(actor, collector, (_CHUNK, count))
        ended = np.asarray(rollout.ended & rollout.valid)
        kept = np.asarray(rollout.valid) & (ended.cumsum(0) - ended < left)
        chunks.append(trees.take(jax.device_get((rollout.obs, rollout.action, ended)), kept))
        columns.append(kept.nonzero()[1])
        left, idle = np.maximum(left - ended.sum(0), 0), np.where(ended.any(0), 0, idle + _CHUNK)
        if (idle[left > 0] >= _LONGEST_EPISODE).any():
            raise UsageError(
                f"An episode of {source.spec.name} did not end in {_LONGEST_EPISODE:,} steps; give it a time limit."
            )
        storage.check_size("The demonstrations", 2 * sum(map(len, columns)) * observation_bytes(source.spec))
    order = np.argsort(np.concatenate(columns), kind="stable")
    return jax.tree.map(lambda *parts: np.concatenate(parts)[order], *chunks)
