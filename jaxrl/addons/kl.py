"""PyTorchRL's loss terms that pull a policy towards frozen behaviours, or push it away from them."""

import functools
from collections.abc import Sequence
from dataclasses import KW_ONLY, MISSING
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl import schedules
from jaxrl._base import PyTree, UsageError, checks, records, settings
from jaxrl._base.settings import flag, number, setting
from jaxrl.backend import forms
from jaxrl.core import LossTerm
from jaxrl.distributions import Categorical, Gaussian, Hybrid, sum_over_branches
from jaxrl.experience import Minibatch, Rollout, carried_over
from jaxrl.losses import masked_mean
from jaxrl.networks import Model
from jaxrl.policies import Policy, adapt
from jaxrl.schedules import Coefficient
from jaxrl.spaces import encoding

_LOWEST_LOG_PROB = -87.0  # Of the smallest float32. Below it, `epsilon` times the logarithm would swamp the KL.
_Memories = tuple[Array | None, ...]


class _Units(NamedTuple):
    """A continuous output x means the action center + scale·x. Both are [C]."""

    center: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(cls, model: Model, output_range: encoding.ActionRange) -> "_Units":
        center, scale, _, _ = encoding.action_scaling(model.action_space, output_range)
        return cls(center, scale + (scale == 0))

    def convert(self, gaussian: Gaussian, to: "_Units") -> Gaussian:
        factor, shift = self.scale / to.scale, (self.center - to.center) / to.scale
        factor, shift = (jnp.broadcast_to(array, gaussian.loc.shape) for array in (factor, shift))
        return Gaussian(gaussian.loc * factor + shift, gaussian.log_std + jnp.log(factor))


def _behaviors(name: str, behaviors: object) -> tuple[Policy, ...]:
    if not isinstance(behaviors, list | tuple) or not behaviors:
        raise UsageError(f"{name} must be a list of at least one policy, such as [run.policy].")
    return tuple(behaviors)


class _BehaviorKL(LossTerm):
    """The base of both terms. It computes D_k, the mean of KL(behaviour k ‖ policy) over a minibatch."""

    _reads_next_obs: ClassVar[bool] = False

    behaviors: Sequence[Policy] = setting(
        MISSING,
        _behaviors,
        "the frozen policies to compare with. Each keeps its own architecture, normaliser and memory.",
    )
    weights: Sequence[float] = setting(
        None,
        lambda _, weights: weights,
        "a weight w for each behaviour. They are normalised to sum to 1. None makes them equal.",
    )
    coefficient: Coefficient = schedules.coefficient(1.0, "the weight c of the term, as a number or a schedule.")
    _: KW_ONLY
    joint: bool = flag(
        False, "sum the KLs of the continuous dimensions, which gives the true KL. PyTorchRL averages them."
    )
    epsilon: float = number(
        1e-8, "clip a behaviour's probabilities to [ε, 1 − ε] where they weight the sum in a discrete KL.", high=0.5
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        count = len(self.behaviors)
        given = [1.0] * count if self.weights is None else self.weights
        if not (isinstance(given, list | tuple) or getattr(given, "ndim", 0) == 1) or len(given) != count:
            raise UsageError(f"weights={self.weights!r} must have one entry for each of the {count} behaviours.")
        weights = tuple(checks.number(f"weights[{k}]", weight) for k, weight in enumerate(given))
        if all(isinstance(weight, float) and weight == 0 for weight in weights):
            raise UsageError(f"weights={list(weights)} are all zero; make one positive, or set coefficient=0.")
        vars(self).update(weights=weights)

    def set_up(self, model: Model, name: str) -> Self:
        behaviors = []
        for k, behavior in enumerate(self.behaviors):
            label = f"behaviour {k} of {name!r}"
            behaviors.append(adapt.fit_to_spaces(behavior, model.observation_space, model.action_space, label))
            own, other = model.network, behavior.model.network
            if model.continuous_size and own.squash != other.squash and "none" not in (own.std, other.std):
                raise UsageError(
                    f"The KL between a squashed and an unsquashed Gaussian has no closed form, and {label} has "
                    f"squash={other.squash}; train with Network(squash={other.squash})."
                )
        return self.replace(behaviors=behaviors)

    def init(self, key: Array, model: Model, num_envs: int) -> _Memories:
        return tuple(behavior.initial_memory(num_envs) for behavior in self.behaviors)

    def prepare(self, state: _Memories, model: Model, rollout: Rollout) -> tuple[_Memories, tuple[Hybrid, ...]]:
        """Each behaviour's distributions [T, B], with its memory following the learner's episodes."""
        memories, distributions, steps = [], [], (rollout.obs, rollout.mask, rollout.ended, rollout.valid)
        for behavior, memory in zip(self.behaviors, carried_over(rollout, state), strict=True):
            distribution, after = forms.map_sequences(functools.partial(_distribution, behavior), steps, memory)
            memories.append(None if after is None else jnp.where(rollout.ended[-1][:, None], 0.0, after[-1]))
            distributions.append(distribution)
        return tuple(memories), jax.lax.stop_gradient(tuple(distributions))

    def divergences(self, model: Model, distribution: Hybrid, prepared: Sequence[Hybrid], valid: Array | None) -> Array:
        """D [K], from the learner's `distribution` and those of the behaviours over the same rows."""
        pairs = zip(self.behaviors, prepared, strict=True)
        rows = [self._rows(behavior.model, theirs, model, distribution) for behavior, theirs in pairs]
        return jnp.stack([masked_mean(row, valid) for row in rows])

    def _shares(self) -> Array:
        weights = jnp.stack(self.weights)
        return weights / weights.sum()

    def _rows(self, behavior: Model, theirs: Hybrid, learner: Model, ours: Hybrid) -> Array:
        parts = []
        if learner.continuous_size:
            columns = _continuous_kl(behavior, theirs, learner, ours)
            parts.append(columns.sum(-1) if self.joint else columns.mean(-1))
        if theirs.discrete is not None and ours.discrete is not None:
            parts.append(sum_over_branches(self._discrete_kl, theirs.discrete, ours.discrete))
        return jnp.stack(parts).sum(0)

    def _discrete_kl(self, prior: Categorical, own: Categorical) -> Array:
        # The mask is the same on both sides, and what it forbids adds nothing.
        difference = jnp.where(own.forbidden, 0.0, jnp.maximum(prior.logits, _LOWEST_LOG_PROB) - own.logits)
        return (jnp.clip(prior.probs, self.epsilon, 1 - self.epsilon) * difference).sum(-1)


def _distribution(behavior: Policy, steps: PyTree, memory: Array | None) -> tuple[Hybrid, Array | None]:
    obs, mask, ended, valid = steps
    return behavior.distribution(obs, mask, memory, ended, valid)


def _continuous_kl(behavior: Model, theirs: Hybrid, learner: Model, ours: Hybrid) -> Array:
    """[..., C]. If either side is deterministic, each is a unit Gaussian around its action in [−1, 1] units."""
    assert theirs.gaussian and ours.gaussian and theirs.continuous and ours.continuous
    their_units, our_units = (_Units.of(model, model.network.output_range) for model in (behavior, learner))
    if "none" not in (behavior.network.std, learner.network.std):
        return their_units.convert(theirs.gaussian, our_units).kl_columns(ours.gaussian)
    sides = [(their_units, theirs.continuous), (our_units, ours.continuous)]
    prior, own = (units.convert(Gaussian(side.mode(), 0.0), _Units.of(learner, 1.0)) for units, side in sides)
    return 0.5 * (prior.loc - own.loc) ** 2


@records.register("attraction_kl")
@settings.documented
class AttractionKL(_BehaviorKL):
    """A loss term that pulls the policy towards the nearest of some frozen policies, the behaviours.

    It adds c·min_k (D_k − ln w_k) to the loss, where D_k is the mean of KL(behaviour k ‖ policy) over the minibatch.
    One behaviour is chosen for the whole minibatch, and never one of weight zero (Liu et al. 2021, arXiv 2105.12196).
    """

    def loss(self, policy: Policy, minibatch: Minibatch, distribution: Hybrid, prepared: Sequence[Hybrid]) -> Array:
        costs = self.divergences(policy.model, distribution, prepared, minibatch.valid) - jnp.log(self._shares())
        return schedules.current(self.coefficient) * costs[jnp.argmin(costs)]


@records.register("repulsion_kl")
@settings.documented
class RepulsionKL(_BehaviorKL):
    """A loss term that pushes the policy away from some frozen policies, the behaviours.

    It adds −c·Σ_k w_k·min(D_k, cap) to the loss, where D_k is the mean of KL(behaviour k ‖ policy) over the minibatch.
    """

    cap: float | None = number(
        None,
        "the KL past which a behaviour pushes no further. Without one the term can swamp the task's loss.",
        above=True,
        kw_only=True,
    )
    weighted: bool = flag(
        True, "use the weights. False takes the plain sum of the D_k, as PyTorchRL does.", kw_only=True
    )

    def loss(self, policy: Policy, minibatch: Minibatch, distribution: Hybrid, prepared: Sequence[Hybrid]) -> Array:
        divergences = self.divergences(policy.model, distribution, prepared, minibatch.valid)
        if self.cap is not None:  # Each on its own: being far from one behaviour does not excuse copying another.
            divergences = jnp.minimum(divergences, self.cap)
        return (
            -schedules.current(self.coefficient)
            * (divergences * self._shares() if self.weighted else divergences).sum()
        )
