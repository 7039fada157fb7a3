"""rsl_rl's normalisers, which give (x − mean) / (std + 0.01). Its actor and its critic each have one."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxrl import spaces
from jaxrl._base import Params, UsageError
from jaxrl.networks import Model
from jaxrl.normalizer import Normalizer
from jaxrl.policies import Policy

from ... import folding, weights
from ...weights import StateDict

OFFSET = 0.01
_ROUNDING = 2e-7  # Relative, of a divisor that has been through float32.
_LAST_COUNT = 10**8  # Where rsl_rl stops updating. It stands in for a count that a file lacks.


class Statistics(NamedTuple):
    """One normaliser, which maps x [..., D] to (x − mean) / divisor. It has seen `rows` observations."""

    mean: np.ndarray
    divisor: np.ndarray
    rows: int = 0

    @classmethod
    def identity(cls, size: int) -> "Statistics":
        return cls(np.zeros(size), np.ones(size))

    def state_dict(self) -> StateDict:
        """Return rsl_rl's buffers. `_var` must match `_std`, since rsl_rl recomputes `_std` when it trains."""
        std = np.maximum(self.divisor - OFFSET, 0)
        arrays = {"_mean": self.mean, "_var": std**2, "_std": std}
        state = {key: array[None].astype(np.float32) for key, array in arrays.items()}
        return state | {"count": np.array(min(self.rows, 2**63 - 1), np.int64)}

    def normalizer(self, columns: slice) -> Normalizer:
        """Convert some `columns` to our normaliser. With ε = 0.01², its divisor stays above 0.01 in later training."""
        divisor = self.divisor[columns]
        epsilon = min(OFFSET, divisor.min()) ** 2
        return weights.normalizer(self.mean[columns], divisor**2 - epsilon, self.rows, epsilon, math.inf)


def read(state: StateDict, side: str, size: int) -> Statistics | None:
    """Read the normaliser of the "actor" or the "critic", which takes `size` numbers."""
    if not (own := weights.unprefixed(state, f"{side}.normalizer")):
        return None
    if extra := sorted(set(own) - {"_mean", "_var", "_std", "count"}):
        raise UsageError(f"the normaliser of its {side} has {extra[0]!r}, which rsl_rl's does not have")
    mean, std = (weights.entry(state, f"{side}.normalizer.{key}").astype(np.float64) for key in ("_mean", "_std"))
    if not mean.shape == std.shape == (1, size):
        raise UsageError(f"its {side} takes {size} numbers, but has a normaliser of shape {mean.shape}")
    if not weights.is_finite(mean, std**2) or (std <= -OFFSET).any():
        raise UsageError(f"the normaliser of its {side} holds a NaN, an infinity or a negative deviation")
    return Statistics(mean[0], std[0] + OFFSET, int(own.get("count", _LAST_COUNT)))


def seen(model: Model, side: str) -> tuple[int, ...]:
    """Return the indices of the observation's leaves that the "actor" or the "critic" takes, in order."""
    indices = tuple(range(len(spaces.leaves(model.observation_space))))
    return model.seen_by_actor(indices) if side == "actor" else model.seen_by_critic(indices)


def of_policy(policy: Policy, side: str) -> Statistics:
    """Concatenate the normalisers of the leaves that the "actor" or the "critic" takes."""
    leaves, parts = spaces.leaves(policy.model.observation_space), []
    for index in seen(policy.model, side):
        own = policy.normalizers[index]
        identity = Statistics.identity(leaves[index].size)
        parts.append(Statistics(np.asarray(own.mean), folding.std_of(own), int(own.count)) if own else identity)
    means, divisors, counts = zip(*parts, strict=True)
    return Statistics(np.concatenate(means), np.concatenate(divisors), max(counts))


def with_statistics(model: Model, params: Params, by_side: dict[str, Statistics | None]) -> Policy:
    """Build the policy.

    It has one normaliser for each leaf, so any difference in the critic's goes into its first layer.
    """
    leaves = spaces.leaves(model.observation_space)
    normalizers: dict[int, Normalizer | None] = {}
    for side, own in by_side.items():
        start = 0
        for index in seen(model, side):
            normalizers.setdefault(index, own and own.normalizer(slice(start, start + leaves[index].size)))
            start += leaves[index].size
    policy = Policy(model, params, tuple(normalizers.get(index) for index in range(len(leaves))))
    if "critic" not in by_side:
        return policy
    wanted = by_side["critic"] or Statistics.identity(len(of_policy(policy, "critic").mean))
    return _refitted(policy, {"critic": wanted})


def within_range(policy: Policy) -> Policy:
    """Raise every divisor to at least 0.01, which is rsl_rl's minimum, and correct the first layers for it."""

    def widened(own: Normalizer | None) -> Normalizer | None:
        if own is None or folding.std_of(own).min() >= OFFSET * (1 - _ROUNDING):
            return own
        divisor = np.maximum(folding.std_of(own), OFFSET)
        return Statistics(np.asarray(own.mean), divisor, int(own.count)).normalizer(slice(None))

    changed = policy.replace(normalizers=tuple(map(widened, policy.normalizers)))
    return _refitted(changed, {side: of_policy(policy, side) for side in ("actor", "critic")})


def _refitted(policy: Policy, trained_on: dict[str, Statistics]) -> Policy:
    """Rewrite first layers that were `trained_on` other statistics, so that they work with the policy's normalisers."""

    def change_for(side: str, _: Params) -> Callable[[Params], Params]:
        given = of_policy(policy, side)
        wanted = trained_on.get(side, given)
        scale, shift = given.divisor / wanted.divisor, (given.mean - wanted.mean) / wanted.divisor
        is_same = np.abs(scale - 1).max() <= _ROUNDING and not shift.any()
        return lambda layer: layer if is_same else folding.with_scaled_inputs(layer, scale, shift)

    return folding.with_first_layers(policy, change_for)
