"""Generalised advantage estimation (Schulman et al. 2015, arXiv 1506.02438), and statistics of its results."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl._base import checks, loops
from jaxrl.losses import masked_mean, td_target

__all__ = ["explained_variance", "gae", "standardize"]


def gae(
    rewards: Array,
    values: Array,
    next_values: Array,
    terminated: Array,
    truncated: Array,
    gamma: ArrayLike,
    gae_lambda: ArrayLike,
) -> tuple[Array, Array]:
    """Return the advantages and the value targets. The five arrays and both results are [T, ...], time first.

    δ_t = r_t + γ·(1 − terminated_t)·V(s′_t) − V(s_t) and A_t = δ_t + γλ·(1 − ended_t)·A_{t+1}; the target is A + V.
    Either flag ends the episode, but only `terminated` stops the bootstrap, so `next_values` must be those of the
    true next observations and not of the ones after a reset.

    >>> one, no, yes = jnp.ones(1), jnp.array([False]), jnp.array([True])
    >>> [float(gae(one, 0 * one, 4 * one, *flags, 0.5, 0.95)[1][0]) for flags in [(yes, no), (no, yes)]]
    [1.0, 3.0]
    """
    for name, array in [
        ("values", values),
        ("next_values", next_values),
        ("terminated", terminated),
        ("truncated", truncated),
    ]:
        checks.shape(name, array, jnp.shape(rewards))
    deltas = td_target(rewards, next_values, terminated, gamma) - values
    advantages = loops.in_use.value.discounted_sums(deltas, jnp.logical_or(terminated, truncated), gamma * gae_lambda)
    return advantages, advantages + values


def non_episodic_gae(
    rewards: Array,
    values: Array,
    next_values: Array,
    terminated: Array,
    truncated: Array,
    gamma: ArrayLike,
    gae_lambda: ArrayLike,
    valid: Array,
) -> tuple[Array, Array]:
    """`gae` for a stream that runs on from a termination into the next episode (Burda et al. 2018, arXiv 1810.12894).

    A constant reward then favours no action. Bootstrapping from the final observation is not enough for that: its value
    is never trained, and a cut trace collects fewer of the errors of a critic that is still too low. Rows that are not
    `valid` are passed over, and a termination that no row follows is bootstrapped from its own value.
    """

    def step_back(later: tuple[Array, ...], row: tuple[Array, ...]) -> tuple[tuple[Array, ...], Array]:
        (later_advantage, later_value, follows), (reward, value, next_value, is_over, is_cut, is_valid) = later, row
        next_value = jnp.where(is_over, jnp.where(follows, later_value, value), next_value)
        trace = jnp.where(is_cut & ~is_over, 0.0, later_advantage)
        advantage = reward + gamma * (next_value + gae_lambda * trace) - value
        kept = jnp.where(is_valid, advantage, later_advantage), jnp.where(is_valid, value, later_value)
        return (*kept, follows | is_valid), advantage

    nothing = tuple(jnp.zeros_like(array[0]) for array in (values, values, valid))
    rows = rewards, values, next_values, terminated, truncated, valid
    _, advantages = loops.light_scan(step_back, nothing, rows, reverse=True)
    return advantages, advantages + values


def standardize(values: Array, mask: Array | None = None, epsilon: float = 1e-8) -> Array:
    """Return (x − mean) / (std + ε) for `values` [...], with the population statistics of those that `mask` keeps."""
    centered = values - masked_mean(values, mask)
    return centered / (jnp.sqrt(masked_mean(centered**2, mask)) + epsilon)


def explained_variance(values: Array, returns: Array, mask: Array | None = None) -> Array:
    """Return 1 − Var(returns − values) / Var(returns). It is 1 for a perfect critic, and 0 if no return varies."""

    def variance(array: Array) -> Array:
        return masked_mean((array - masked_mean(array, mask)) ** 2, mask)

    total = variance(returns)
    return jnp.where(total > 0, 1 - variance(returns - values) / jnp.where(total > 0, total, 1.0), 0.0)
