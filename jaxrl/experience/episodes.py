"""Raw episode returns and lengths, counted across rollouts."""

import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl._base import AnyArray
from jaxrl.envs import EnvSpec
from jaxrl.experience.rollout import Rollout, carried_over

ENV_METRICS = "env"


def env_metrics(rollout: Rollout) -> dict[str, tuple[AnyArray, AnyArray]]:
    """The sum of each of the env's own metrics over the episodes that gave it, and their number."""
    totals: dict[str, tuple[AnyArray, AnyArray]] = {}
    for name, values in (rollout.episode_metrics or {}).items():
        given = values == values
        totals[f"{ENV_METRICS}/{name}"] = values.__array_namespace__().where(given, values, 0).sum(), given.sum()
    return totals


class EpisodeTotals(struct.PyTreeNode):
    """Totals [..., 1 + N] hold an episode's length, then the return of each of N agents.

    Attributes:
        running: [B, 1 + N], of the episodes under way.
        latest: [1 + N], the mean over the last rollout in which any episode ended; NaN until then.
    """

    running: Array
    latest: Array

    @classmethod
    def create(cls, spec: EnvSpec, num_envs: int) -> "EpisodeTotals":
        width = 1 + max(len(spec.agents), 1)
        return cls(jnp.zeros((num_envs, width), jnp.float32), jnp.full(width, jnp.nan, jnp.float32))

    def update(self, spec: EnvSpec, rollout: Rollout) -> tuple["EpisodeTotals", dict[str, Array]]:
        """Take in a checked `rollout`, and give the metrics of the episodes that ended in it."""
        ended, running = rollout.ended, carried_over(rollout, self.running)
        steps = jnp.concatenate([rollout.valid[..., None], rollout.reward.reshape(*ended.shape, -1)], axis=-1)
        time = jnp.arange(len(ended))[:, None]
        last_end = jnp.where(ended, time, -1).max(0)
        is_finished, any_ended = (time <= last_end[None])[..., None], (last_end >= 0)[:, None]
        finished = jnp.where(is_finished, steps, 0.0).sum(0) + jnp.where(any_ended, running, 0.0)
        running = jnp.where(is_finished, 0.0, steps).sum(0) + jnp.where(any_ended, 0.0, running)
        count = ended.sum().astype(jnp.float32)
        latest = jnp.where(count > 0, finished.sum(0) / jnp.maximum(count, 1), self.latest)
        metrics = {"episodes": count, "episode_length": latest[0], "episode_return": latest[1:].sum()}
        if spec.agents:
            metrics |= {"episode_return/team": latest[1:].sum(), "episode_return/per_agent": latest[1:].mean()}
            metrics |= {f"episode_return/agent/{name}": latest[1 + k] for k, name in enumerate(spec.agents)}
        return EpisodeTotals(running, latest), metrics
