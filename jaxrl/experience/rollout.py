"""The one record of experience that every algorithm learns from."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl import spaces
from jaxrl._base import checks
from jaxrl._base.errors import UsageError
from jaxrl.envs.jax.batched import select_rows
from jaxrl.envs.protocol import EnvSpec
from jaxrl.spaces import encoding


class Rollout(struct.PyTreeNode):
    """T steps of B envs. `collect` fills one, and so can you: the first six fields are enough.

    Attributes:
        obs: raw observations [T, B, ...], in the structure of their space.
        action: what the env received, [T, B, ...].
        reward: [T, B], raw; [T, B, N] for N agents.
        next_obs: the true next observations, never those after a reset.
        terminated: [T, B], the episode is over and nothing more can be earned.
        truncated: [T, B], the episode was cut off, so its value is bootstrapped. `terminated` wins if both hold.
        sample: the raw draw behind `action`. If None it is worked out from `action`, which is exact unless the
            action was clipped or rounded.
        mask: [T, B, N], nonzero for the choices that were allowed.
        valid: [T, B], false for filler, which reaches no loss, statistic or count. Filler lies between episodes or
            after a column's last real step. None means that there is none.
        memory: [T, B, M], the policy's memory before each step. Needed if it has one.
        log_prob: [T, B], or [T, B, C + K] by action column, of `sample`. Give it if the policy that acted was not
            the one in the state.
        restarted: [B], true where an env was reset since the last rollout without its episode having ended.
    """

    obs: Any
    action: Any
    reward: Array
    next_obs: Any
    terminated: Array
    truncated: Array
    sample: Any = None
    mask: Any = None
    valid: Any = None
    memory: Any = None
    log_prob: Any = None
    restarted: Any = None

    @property
    def ended(self) -> Array:
        """[T, B], whether the episode ended at this step, in either way."""
        return jnp.logical_or(self.terminated, self.truncated)

    @property
    def breaks(self) -> Array:
        """[T, B], whether the next row starts afresh: after an episode's end, and after filler."""
        return self.ended | ~self.valid


def checked(rollout: Rollout, spec: EnvSpec, num_envs: int) -> Rollout:
    """`rollout` with its shapes verified, its dtypes settled, `valid` filled in and its filler made harmless."""
    batch = encoding.batch_shape(spec.observation_space, rollout.obs, "rollout.obs")
    if batch[1:] != (num_envs,):
        raise UsageError(f"rollout.obs has the leading axes {batch}, but (steps, num_envs={num_envs}) is needed.")
    for name, space in [("next_obs", spec.observation_space), ("action", spec.action_space)]:
        if (found := encoding.batch_shape(space, getattr(rollout, name), f"rollout.{name}")) != batch:
            raise UsageError(f"rollout.{name} has the leading axes {found}, but rollout.obs has {batch}.")
    shapes = {"terminated": batch, "truncated": batch, "valid": batch, "restarted": batch[1:]}
    shapes["mask"] = (*batch, sum(spaces.branches(spec.action_space)))
    flags = {}
    for name, shape in shapes.items():
        if getattr(rollout, name) is not None:
            checks.shape(f"rollout.{name}", getattr(rollout, name), shape)
            flags[name] = jnp.asarray(getattr(rollout, name)) != 0
    checks.shape("rollout.reward", rollout.reward, batch + spec.reward_shape)
    rollout = jax.tree.map(jnp.asarray, rollout.replace(**flags, reward=jnp.asarray(rollout.reward, jnp.float32)))
    if rollout.valid is None:
        return rollout.replace(valid=jnp.ones(batch, bool))
    # A mask on a loss does not keep a NaN out of its gradient, so filler is zeroed here.
    steps = rollout.replace(restarted=None)
    return select_rows(rollout.valid, steps, jax.tree.map(jnp.zeros_like, steps)).replace(restarted=rollout.restarted)


def carried_over(rollout: Rollout, running: Any) -> Any:
    """`running` [B, ...], a pytree of values that last for an episode, with zeros for the envs that `restarted`."""
    if rollout.restarted is None:
        return running
    return select_rows(rollout.restarted, jax.tree.map(jnp.zeros_like, running), running)
