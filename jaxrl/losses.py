"""PPO's losses (Schulman et al. 2017, arXiv 1707.06347). Arrays in, a scalar out."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl._base import checks

__all__ = ["clipped_policy_loss", "clipped_value_loss", "masked_mean"]


def clamp(values: Array, low: ArrayLike, high: ArrayLike) -> Array:
    """`jnp.clip` with PyTorch's derivative at the bounds: 1, where JAX's is ½."""
    return jnp.where(values < low, low, jnp.where(values > high, high, values))


def masked_mean(values: ArrayLike, mask: ArrayLike | None) -> Array:
    """Average the entries of `values` [B, ...] that `mask` keeps. The mask covers the leading axes, such as [B].

    Computes sum(mask * values) / max(sum(mask), 1) with the mask spread over the other axes, so an empty mask gives
    zero. A dropped entry cannot reach the result, even if it is NaN. No mask keeps everything.

    >>> float(masked_mean(jnp.array([[2.0, 9.0]]), jnp.array([[True, False]])))
    2.0
    """
    values = jnp.asarray(values, jnp.float32)
    if mask is None:
        return values.mean()
    weights = jnp.asarray(mask, jnp.float32)
    values = values if values.ndim else jnp.broadcast_to(values, weights.shape)
    checks.shape("mask", weights, values.shape[: weights.ndim])
    total = weights.sum() * (values.size // max(weights.size, 1))
    weights = jnp.expand_dims(weights, range(weights.ndim, values.ndim))
    return (jnp.where(weights != 0, values, 0.0) * weights).sum() / jnp.maximum(total, 1.0)


def clipped_policy_loss(
    log_prob: Array, old_log_prob: Array, advantages: Array, clip_range: ArrayLike, mask: Array | None = None
) -> Array:
    """The clipped surrogate: −mean min(r·A, clip(r, 1 − ε, 1 + ε)·A), with r = exp(log_prob − old_log_prob).

    Args:
        log_prob: [B] for one joint ratio, or [B, columns] for one ratio per action column.
        old_log_prob: the same shape, under the policy that acted.
        advantages: [B].
        clip_range: ε.
        mask: [B], nonzero for the rows that count.

    >>> round(float(clipped_policy_loss(jnp.log(jnp.array([2.0])), jnp.zeros(1), jnp.ones(1), 0.2)), 4)
    -1.2
    """
    checks.shape("old_log_prob", old_log_prob, log_prob.shape)
    checks.shape("advantages", advantages, log_prob.shape[: max(advantages.ndim, 1)])
    advantages = jnp.expand_dims(advantages, range(advantages.ndim, log_prob.ndim))
    ratio = probability_ratio(log_prob - old_log_prob)
    plain, clipped = ratio * advantages, clamp(ratio, 1 - clip_range, 1 + clip_range) * advantages
    # Here and below, `where` and not `minimum`, whose gradient spends two divisions on sharing out ties.
    return -masked_mean(jnp.where(plain <= clipped, plain, clipped), mask)


def td_target(reward: Array, next_value: Array, terminated: Array, gamma: ArrayLike) -> Array:
    """r + γ·(1 − terminated)·`next_value`, for arrays of one shape."""
    return reward + gamma * jnp.where(terminated, 0.0, next_value)


def probability_ratio(log_ratio: Array) -> Array:
    """exp(`log_ratio`), held at e^20: an overflow would turn even a clipped row's zero gradient into NaN."""
    return jnp.exp(jnp.where(log_ratio > 20, 20.0, log_ratio))


def clipped_value_loss(
    values: Array, old_values: Array, returns: Array, clip_range: ArrayLike | None, mask: Array | None = None
) -> Array:
    """The mean over rows and heads of max((R − v)², (R − v_old − clip(v − v_old, −ε, ε))²), with no factor ½.

    Args:
        values: [B], or [B, heads] with one head for each reward stream.
        old_values: the same shape, from before the update.
        returns: the same shape, the targets R.
        clip_range: ε. None gives the plain mean squared error.
        mask: [B] or [B, heads], nonzero for the entries that count.

    >>> float(clipped_value_loss(jnp.ones(1), jnp.zeros(1), jnp.ones(1), 0.5))
    0.25
    """
    checks.shape("old_values", old_values, values.shape)
    checks.shape("returns", returns, values.shape)
    errors = (returns - values) ** 2
    if clip_range is not None:
        clipped = old_values + clamp(values - old_values, -1 * clip_range, clip_range)
        errors = jnp.maximum(errors, (returns - clipped) ** 2)
    return masked_mean(errors, mask)
