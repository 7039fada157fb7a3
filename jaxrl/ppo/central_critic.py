"""A critic that sees the whole team: what it sees, and PPO with such a critic.

An agent's view has its own observation first, then those of the rest of its group, then all others. One critic can
therefore give each agent of a group a different value. Each observation has a flag that says whether the agent is
present, and an absent agent is all zeros.
"""

import collections
import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl import spaces
from jaxrl._base import Metrics, Observation, Params, trees
from jaxrl.core import static
from jaxrl.experience import Rollout
from jaxrl.networks import Model
from jaxrl.policies import Policy
from jaxrl.policies.groups import Groups
from jaxrl.ppo import preparation
from jaxrl.ppo.batch import Batch
from jaxrl.ppo.objectives import Objective
from jaxrl.ppo.standard_recipe import StandardPPO
from jaxrl.ppo.state import PPOState
from jaxrl.spaces import Box, encoding

View = tuple[Array, ...]
"""All agents' normalised vectors as one, and then a stack of their raw images for each kind of image."""


class CentralPPO(StandardPPO):
    """One group's PPO. Its critic has a body of its own, and takes a `View` in place of the observation.

    Attributes:
        views: the views [T, B·n, ...] of `obs` and of `next_obs` in the rollout that is being learned from.
    """

    view_space: spaces.Tuple = static()
    views: tuple[View, View] | None = None

    @property
    def critic_model(self) -> Model:
        unused = {"body": None, "critic_only": (), "actor_only": (), "action_mask": False, "image_layout": None}
        network = dataclasses.replace(self.network, **unused)  # type: ignore[arg-type]
        return dataclasses.replace(self.model, observation_space=self.view_space, network=network)

    def first_policy(self, key: Array) -> Policy:
        policy, central = super().first_policy(key), self.critic_model.init(key)
        return policy.replace(params=policy.params | {part: central[part] for part in ("critic", "value")})

    def estimate(self, state: PPOState, rollout: Rollout) -> tuple[PPOState, Batch, Metrics]:
        return preparation.estimate(self, self._critic(state.params), state, rollout, self.views)

    def objective(self, state: PPOState) -> Objective:
        return super().objective(state)._replace(critic=self._critic(state.params))

    def actor(self, state: PPOState) -> Policy:
        return without_critic(self.policy(state))

    def _critic(self, params: Params) -> Policy:
        return Policy(self.critic_model, params, (None,) * len(self.view_space.parts))


def without_critic(policy: Policy) -> Policy:
    """`policy` without its critic. Unlike `Policy.actor_only`, this keeps the observation space."""
    params = {part: policy.params[part] for part in ("actor", "action")}
    return Policy(dataclasses.replace(policy.model, streams=()), params, policy.normalizers)


def view_space(models: Sequence[Model]) -> spaces.Tuple:
    """The space of a `View`, for a team that has one of `models` for each agent."""
    leaves = [leaf for model in models for leaf in spaces.leaves(model.critic_space)]
    size = len(models) + sum(math.prod(encoding.feature_shape(leaf)) for leaf in leaves if not _is_image(leaf))
    images = collections.Counter(leaf for leaf in leaves if isinstance(leaf, Box) and leaf.is_image)
    stacks = [dataclasses.replace(x, shape=(count, *x.shape), layout=f"t{x.axes}") for x, count in images.items()]
    return spaces.Tuple((Box((size,)), *stacks))


def views(
    groups: Groups, policies: Sequence[Policy], obs: Sequence[Observation], present: Sequence[Array]
) -> list[View]:
    """Each group's views [T, B·n, ...], from all groups' `obs` [T, B·n, ...] and who is `present` [T, B·n] in them."""
    seen = (leaf for policy in policies for leaf in spaces.leaves(policy.model.critic_space))
    kinds = list(dict.fromkeys(filter(_is_image, seen)))
    parts = [_own_parts(*own, kinds) for own in zip(policies, obs, present, strict=True)]
    by_kind = (_with_the_others(groups, same_kind) for same_kind in zip(*parts, strict=True))
    return list(zip(*by_kind, strict=True))


def _own_parts(policy: Policy, obs: Observation, present: Array, kinds: Sequence[spaces.Leaf]) -> list[Array]:
    """What each column adds to a view: a vector [T, B·n, w], and its images [T, B·n, w, ...] of each of the `kinds`."""
    model, leaves = policy.model, spaces.leaves(policy.model.critic_space)
    features = zip(leaves, model.seen_by_critic(policy.features(obs)), strict=True)
    parts = [
        jnp.concatenate([*(x for leaf, x in features if not _is_image(leaf)), present[..., None]], -1, jnp.float32)
    ]
    raw = spaces.split(model.critic_space, obs)
    for kind in kinds:
        nothing = jnp.zeros((*present.shape, 0, *kind.shape), encoding.observed_dtype(kind))
        frames = [x[:, :, None] for leaf, x in zip(leaves, raw, strict=True) if leaf == kind]
        parts.append(jnp.concatenate([nothing, *frames], 2))
    return trees.zero_rows(~present, parts)


def _with_the_others(groups: Groups, parts: Sequence[Array]) -> list[Array]:
    """From each group's `parts` [T, B·n, w, ...] to [T, B·n, W, ...], where W is the sum of w over the team."""
    pairs = zip(parts, map(len, groups.members), strict=True)
    blocks = [x.reshape(len(x), x.shape[1] // count, count, *x.shape[2:]) for x, count in pairs]
    everyone, end, results = jnp.concatenate([jax.lax.collapse(x, 2, 4) for x in blocks], 2), 0, []
    for block in blocks:
        count, width = block.shape[2:4]
        start, end = end, end + count * width
        in_turn = jax.lax.collapse(block[:, :, (np.arange(count)[:, None] + np.arange(count)) % count], 3, 5)
        others = jnp.concatenate([everyone[:, :, None, :start], everyone[:, :, None, end:]], 3)
        results.append(jax.lax.collapse(jnp.concatenate([in_turn, others.repeat(count, 2)], 3), 1, 3))
    return results


def _is_image(leaf: spaces.Leaf) -> bool:
    return isinstance(leaf, Box) and leaf.is_image
