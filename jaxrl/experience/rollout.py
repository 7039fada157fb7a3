"""`Rollout`, the batch of experience that every algorithm learns from."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl import spaces
from jaxrl._base import Action, Observation, PyTree, UsageError, checks, trees
from jaxrl.distributions import Hybrid, Sample
from jaxrl.envs import EnvSpec
from jaxrl.experience.next_values import NextValues
from jaxrl.spaces import encoding

_LARGE_BYTES = 2**25
_OPTIONAL: Any = None  # The default of a field that users may leave out, and that is filled in before it is read.


class Rollout(struct.PyTreeNode):
    """T steps of experience from B envs.

    `collect` returns one. To make your own for `update`, give the first six fields.

    Attributes:
        obs: raw observations [T, B, ...], in the structure of their space.
        action: what the env received, [T, B, ...].
        reward: [T, B], unscaled. With N agents it is [T, B, N].
        next_obs: the observations after each step. At the end of an episode this is its final observation, not the
            first one after the reset.
        terminated: [T, B], true where the episode reached a terminal state.
        truncated: [T, B], true where the episode was cut off, as by a time limit, so its value is bootstrapped. If both
            flags are true, the step counts as terminated.
        sample: the policy's raw sample, before it was squashed, scaled or clipped into `action`. If None, it is
            recovered from `action`, which is exact unless the action was clipped or rounded.
        mask: [T, B, N], nonzero for the discrete actions that were allowed.
        valid: [T, B], false for padding, which is left out of every loss, statistic and count. An env's episode and
            memory continue at its next valid step. None means that every step is valid.
        memory: [T, B, M], the policy's recurrent state before each step. A recurrent policy needs it.
        log_prob: the log-probability of `sample`, as [T, B] or per action column as [T, B, C + K]. Give it if the
            policy that acted is not the one in the state.
        restarted: [B], true where an env was reset since the last rollout without its episode having ended.
        episode_metrics: the env's own metrics [T, B] by name. They are NaN except at the last step of an episode.
        next_mask: [T, B, N], the mask that goes with `next_obs`. SAC needs it wherever there is a `mask`.
        present: [T, B, N] for N agents, true for those that acted. The entries of the others are ignored. None means
            that all acted.
        next_present: [T, B, N], true for the agents that are still there in `next_obs`. An agent that is `present` but
            not `next_present` has terminated.
        critic_memory: [T, B, M], the recurrent state of a separate critic before each step. Give it only if a column
            holds steps of several envs. Otherwise the update works it out.
    """

    obs: Observation
    action: Action
    reward: Array
    next_obs: Observation
    terminated: Array
    truncated: Array
    sample: Sample = _OPTIONAL
    mask: Array | None = None
    valid: Array = _OPTIONAL
    memory: Array | None = None
    log_prob: Array = _OPTIONAL
    restarted: Array | None = None
    episode_metrics: dict[str, Array] | None = None
    next_mask: Array | None = None
    present: Array = _OPTIONAL
    next_present: Array = _OPTIONAL
    critic_memory: Array | None = None

    @property
    def ended(self) -> Array:
        """[T, B], true where the episode terminated or was truncated."""
        return jnp.logical_or(self.terminated, self.truncated)

    @property
    def breaks(self) -> Array:
        """[T, B], true where a run of consecutive steps stops: at the end of an episode, and at padding."""
        return self.ended | ~self.valid


class Minibatch(Rollout):
    """The data that a loss term receives: n sequences of L steps. Every field is [L, n, ...].

    L is 1 unless the policy is recurrent. A minibatch has the fields of a `Rollout` and those below, of which the
    off-policy algorithms fill in only `embedding`. For the log of PPO's ratio, compute
    `distribution.log_prob(minibatch.sample) - minibatch.old_log_prob`. The field `log_prob` is [L, n, C + K], with one
    entry for each action column.

    Attributes:
        embedding: [L, n, E], the features that the actor's body gives. Gradients flow through them into the body.
        old_log_prob: [L, n], the log-probability of `sample` under the policy that acted.
        old_distribution: the action distribution of the policy that acted, as it was before this update.
        advantages: [L, n], as the policy loss receives them: combined over all reward streams, and standardised if that
            is turned on.
        returns: [L, n], the critic's targets for the env's reward, in the critic's own units.
        old_values: [L, n], the critic's estimates of `returns` before this update.
    """

    embedding: Array = _OPTIONAL
    old_log_prob: Array = _OPTIONAL
    old_distribution: Hybrid = _OPTIONAL
    advantages: Array = _OPTIONAL
    returns: Array = _OPTIONAL
    old_values: Array = _OPTIONAL


def blank(spec: EnvSpec, batch: tuple[int, ...] = ()) -> Rollout:
    """Zeros [*batch, ...] in the first six fields."""
    obs = encoding.zeros(spec.observation_space, batch, encoding.observed_dtype)
    action = encoding.zeros(spec.action_space, batch)
    flags = jnp.zeros(batch, bool)
    return Rollout(obs, action, jnp.zeros(batch + spec.reward_shape, jnp.float32), obs, flags, flags)


def observation_bytes(spec: EnvSpec) -> int:
    """The size of one observation in a rollout."""
    return sum(leaf.size * encoding.observed_dtype(leaf).itemsize for leaf in spaces.leaves(spec.observation_space))


def is_large(spec: EnvSpec, shape: tuple[int, int]) -> bool:
    """Whether the observations of a rollout of `shape` (T, B) take so much memory that a copy is worth avoiding."""
    return shape[0] * shape[1] * observation_bytes(spec) > _LARGE_BYTES


def checked(rollout: Rollout, spec: EnvSpec, num_envs: int) -> Rollout:
    """Check the shapes of `rollout`, convert its dtypes, fill in `valid`, and zero its padding."""
    batch = encoding.batch_shape(spec.observation_space, rollout.obs, "rollout.obs")
    if batch[1:] != (num_envs,):
        raise UsageError(f"rollout.obs has the leading axes {batch}, but (steps, num_envs={num_envs}) is needed.")
    for name, space in [("next_obs", spec.observation_space), ("action", spec.action_space)]:
        value = getattr(rollout, name)
        found = batch if isinstance(value, NextValues) else encoding.batch_shape(space, value, f"rollout.{name}")
        if found != batch:
            raise UsageError(f"rollout.{name} has the leading axes {found}, but rollout.obs has {batch}.")
    shapes = {"terminated": batch, "truncated": batch, "valid": batch, "restarted": batch[1:]}
    shapes["mask"] = shapes["next_mask"] = (*batch, sum(spaces.branches(spec.action_space)))
    shapes |= dict.fromkeys(("present", "next_present"), batch + spec.reward_shape)
    flags = {}
    for name, shape in shapes.items():
        if getattr(rollout, name) is not None:
            checks.shape(f"rollout.{name}", getattr(rollout, name), shape)
            flags[name] = jnp.asarray(getattr(rollout, name)) != 0
    checks.shape("rollout.reward", rollout.reward, batch + spec.reward_shape)
    rollout = jax.tree.map(jnp.asarray, rollout.replace(**flags, reward=jnp.asarray(rollout.reward, jnp.float32)))
    if rollout.present is not None or rollout.next_present is not None:
        rollout = _without_the_absent(rollout, spec)
    if rollout.valid is None:
        return rollout.replace(valid=jnp.ones(batch, bool))
    # A mask on a loss does not keep a NaN out of its gradient, so filler is zeroed here.
    kept = rollout.replace(restarted=None)
    zeroed = trees.zero_rows(~rollout.valid, kept)
    if is_large(spec, (batch[0], num_envs)):  # Bytes are always finite, and to zero frames is to copy them.
        zeroed = jax.tree.map(lambda old, new: old if old.dtype == jnp.uint8 and old.ndim > 3 else new, kept, zeroed)
    return zeroed.replace(restarted=rollout.restarted)


def _without_the_absent(rollout: Rollout, spec: EnvSpec) -> Rollout:
    """Zero the entries of absent agents. An agent that has just left keeps its last observation."""
    if not spec.agents or rollout.present is None or rollout.next_present is None:
        raise UsageError("rollout.present and rollout.next_present are for several agents; give both, or neither.")
    obs, action, next_obs = {}, {}, {}
    for k, name in enumerate(spec.agents):
        obs[name], action[name] = trees.zero_rows(~rollout.present[..., k], (rollout.obs[name], rollout.action[name]))
        next_obs[name] = trees.select_rows(rollout.next_present[..., k], rollout.next_obs[name], obs[name])
    reward = jnp.where(rollout.present, rollout.reward, 0.0)
    return rollout.replace(obs=obs, action=action, next_obs=next_obs, reward=reward)


def carried_over(rollout: Rollout, running: PyTree) -> PyTree:
    """`running` [B, ...], a pytree of values that last for an episode, with zeros for the envs that `restarted`."""
    return running if rollout.restarted is None else trees.zero_rows(rollout.restarted, running)
