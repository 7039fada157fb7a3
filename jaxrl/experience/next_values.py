"""The critic's values of next observations, which a rollout of large images holds in place of a second set of frames.

A next observation is the observation of the next step, except at the end of an episode or of the rollout. Any number
of episodes may end, so no buffer smaller than the rollout could hold their last frames. Their values take no room.
"""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl._base import Observation, PyTree
from jaxrl.backend import forms
from jaxrl.envs.jax.batched import Outcome
from jaxrl.policies import Policy


class NextValues(struct.PyTreeNode):
    """What stands in for `Rollout.next_obs` between `collect` and `update` inside a step. Users never see it.

    Attributes:
        values: [T, B, streams], where they are `given` [T, B]. The others are unused, or are those of the next step.
        is_bad: [T, B], whether the next observation had a NaN or an infinity.
    """

    values: Array
    given: Array
    is_bad: Array

    def completed(self, now: Array) -> Array:
        """The next values [T, B, streams], from the values `now` at the rollout's observations."""
        return jnp.where(self.given[..., None], self.values, jnp.roll(now, -1, 0))


class Critic(struct.PyTreeNode):
    """The critic of `policy`, for use during collection. It has no memory, or shares the actor's.

    `at_terminations` says whether final observations after a termination are evaluated too.
    """

    policy: Policy
    at_terminations: bool = struct.field(pytree_node=False)

    @jax.jit
    def __call__(self, outcome: Outcome, memory: Array | None, is_last: Array) -> NextValues:
        """Evaluate one step of B envs. `memory` [B, M] is the actor's after it, and `is_last` ends the rollout."""
        given = (outcome.terminated | outcome.truncated | is_last) & (~outcome.terminated | self.at_terminations)
        unused = jnp.zeros((len(given), len(self.policy.model.streams)), jnp.float32)
        values = forms.fill_rows(_values, self.policy, (outcome.next_obs, memory), given, unused)
        return NextValues(values, given, is_bad(outcome.next_obs, given.shape))


def _values(policy: Policy, rows: tuple[Observation, Array | None]) -> Array:
    embedding, _ = policy.model.embed(policy.params, "critic", policy.features(rows[0]), rows[1])
    return policy.model.values(policy.params, embedding)


def is_bad(tree: PyTree, batch: tuple[int, ...]) -> Array:
    """[*batch], whether any float of a row of `tree` is not finite."""
    if isinstance(tree, NextValues):
        return tree.is_bad
    floats = [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(jnp.result_type(leaf), jnp.floating)]
    rows = [jnp.reshape(leaf, (*batch, -1)) for leaf in floats if jnp.size(leaf)]
    return ~jnp.isfinite(jnp.concatenate(rows, axis=-1)).all(-1) if rows else jnp.zeros(batch, bool)
