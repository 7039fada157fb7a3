"""A team's acting and its rollouts, in terms of groups that each look like one agent."""

from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl._base import Action, Observation, PyTree, checks
from jaxrl.backend.stacking import map_alike
from jaxrl.distributions import Sample
from jaxrl.experience import Rollout
from jaxrl.networks import Model
from jaxrl.policies import Noise, Policy
from jaxrl.policies.groups import Groups


class TeamActor(struct.PyTreeNode):
    """A policy for each group. Masks, memories and samples are [B, W], with the agents one after another."""

    allows_absence: ClassVar[bool] = True

    groups: Groups = struct.field(pytree_node=False)
    policies: tuple[Policy, ...]

    def initial_memory(self, batch: int) -> Array | None:
        size = len(self.groups.team.names) * self.policies[0].model.network.memory_size
        return jnp.zeros((batch, size), jnp.float32) if size else None

    def draw_noise(self, key: Array, batch: tuple[int, ...]) -> Noise:
        models = self.groups.for_each_agent([policy.model for policy in self.policies])
        continuous, choices = sum(x.continuous_size for x in models), sum(sum(x.branches) for x in models)
        normal_key, gumbel_key = jax.random.split(key) if continuous and choices else (key, key)
        normal = jax.random.normal(normal_key, (*batch, continuous), jnp.float32)
        return normal, jax.random.gumbel(gumbel_key, (*batch, choices), jnp.float32)

    def explore(
        self, obs: Observation, mask: Array | None, memory: Array | None, noise: Noise
    ) -> tuple[Action, Sample, Array | None]:
        groups, models = self.groups, [policy.model for policy in self.policies]
        normals = groups.split(noise[0], [model.continuous_size for model in models])
        gumbels = groups.split(noise[1], [sum(model.branches) for model in models])
        inputs = groups.columns(obs, 0), _masks(groups, models, mask), _memories(groups, models, memory)
        results = map_alike(_explore, models, self.policies, *inputs, normals, gumbels)
        actions, *others = zip(*results, strict=True)
        sample, memory = (jax.tree.map(lambda *parts: groups.join(parts), *by_group) for by_group in others)
        return groups.for_env(actions), sample, memory


def _explore(
    _: int, policy: Policy, obs: Observation, mask: Array | None, memory: Array | None, normal: Array, gumbel: Array
) -> tuple[Action, Sample, Array | None]:
    return policy.explore(obs, mask, memory, (normal, gumbel))


def rollouts_by_group(groups: Groups, models: Sequence[Model], rollout: Rollout) -> list[Rollout]:
    """A team's checked `rollout` [T, B] as one [T, B·n] for each group. An absent agent's rows are not `valid`."""
    rows, count = rollout.valid.shape, len(groups.team.names)
    fields: dict[str, list[PyTree]] = {
        name: groups.columns(getattr(rollout, name), 1) for name in ("obs", "action", "next_obs")
    }
    numbers = _flags(rollout, count) | {"reward": rollout.reward.reshape(*rows, count)}
    if (log_prob := rollout.log_prob) is not None:
        columns = models[0].continuous_size + len(models[0].branches)
        if rollout.reward.shape == rows and log_prob.shape == (*rows, columns):
            log_prob = log_prob.sum(-1)  # A single agent's may be given by action column, as for any PPO.
        checks.shape("rollout.log_prob", log_prob, rollout.reward.shape)
        numbers["log_prob"] = log_prob.reshape(*rows, count)
    if rollout.memory is not None:
        checks.shape("rollout.memory", rollout.memory, (*rows, count * models[0].network.memory_size))
    if rollout.sample is not None:
        continuous = groups.split(rollout.sample.continuous, [model.continuous_size for model in models])
        discrete = groups.split(rollout.sample.discrete, [len(model.branches) for model in models])
        fields["sample"] = list(map(Sample, continuous, discrete))
    fields |= {name: numbers_by_group(groups, array) for name, array in numbers.items()}
    fields |= {name: _masks(groups, models, getattr(rollout, name)) for name in ("mask", "next_mask")}
    fields["memory"] = _memories(groups, models, rollout.memory)
    return [Rollout(**dict(zip(fields, own, strict=True))) for own in zip(*fields.values(), strict=True)]


def numbers_by_group(groups: Groups, array: Array) -> list[Array]:
    """`array` [..., B, N] as [..., B·n] for each group."""
    return [part[..., 0] for part in groups.split(array, [1] * len(groups.members))]


def _flags(rollout: Rollout, count: int) -> dict[str, Array]:
    """Each agent's own `valid`, `terminated` and `truncated` [T, B, N], and any `restarted` [B, N]."""
    shared = {name: getattr(rollout, name) for name in ("valid", "terminated", "truncated", "restarted")}
    flags = {name: jnp.repeat(flag[..., None], count, -1) for name, flag in shared.items() if flag is not None}
    if (present := rollout.present) is None:
        return flags
    # An agent that is in `next_obs` but never acts on it was truncated. If that happens in the last step, only the next
    # rollout's `restarted` shows it.
    is_cut = jnp.concatenate([~present[1:] & flags["valid"][1:], jnp.zeros_like(present[:1])])
    return {
        "valid": present,
        "terminated": flags["terminated"] | ~rollout.next_present,
        "truncated": flags["truncated"] | is_cut,
        "restarted": flags.get("restarted", False) | (~present[0] & flags["valid"][0]),
    }


def _masks(groups: Groups, models: Sequence[Model], mask: Array | None) -> list[Array | None]:
    parts = groups.split(mask, [sum(model.branches) for model in models])
    return [part if model.branches else None for part, model in zip(parts, models, strict=True)]


def _memories(groups: Groups, models: Sequence[Model], memory: Array | None) -> list[Array | None]:
    return groups.split(memory, [model.network.memory_size for model in models])
