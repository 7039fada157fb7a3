"""The losses and GAE against plain loops in float64."""

import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxrl import UsageError
from jaxrl.advantages import explained_variance, gae, non_episodic_gae, standardize
from jaxrl.losses import clipped_policy_loss, clipped_value_loss, masked_mean

A, B, C = np.random.default_rng(0).normal(size=(3, 8, 3)).astype(np.float32)
KEPT = np.array([1, 1, 0, 1, 1, 1, 0, 1], bool)


def test_masked_mean_ignores_what_it_drops_even_a_nan(transform):
    values = np.where(KEPT[:, None], A, np.nan)
    assert_allclose(transform(masked_mean)(values, KEPT), A[KEPT].mean(), rtol=1e-5)
    assert transform(masked_mean)(values, np.zeros_like(KEPT)) == 0


def test_policy_loss_is_the_clipped_surrogate(transform):
    terms = []
    for row, column in itertools.product(np.flatnonzero(KEPT), range(3)):
        ratio, advantage = np.exp(np.float64(A[row, column]) - B[row, column]), C[row, 0]
        terms.append(advantage * (min(ratio, 1.2) if advantage > 0 else max(ratio, 0.8)))
    assert_allclose(transform(clipped_policy_loss)(A, B, C[:, 0], 0.2, KEPT), -np.mean(terms), rtol=1e-5)


def test_a_ratio_past_the_clip_has_a_gradient_only_towards_it():
    log_ratio, advantages = np.log([2.0, 2.0, 0.5, 0.5, 1.0]), np.array([1.0, -1.0, 1.0, -1.0, 1.0])
    grad = jax.jit(jax.grad(clipped_policy_loss))(log_ratio, np.zeros(5), advantages, 0.2)
    assert_allclose(5 * grad, [0, 2, -0.5, 0, -1], rtol=1e-6)


def test_a_ratio_that_would_overflow_leaves_the_loss_and_gradient_finite():
    loss = jax.jit(jax.value_and_grad(clipped_policy_loss))
    value, grad = loss(np.full(3, 500.0), np.zeros(3), np.array([1.0, -1.0, 0.0]), 0.2)
    assert np.isfinite([value, *grad]).all()


def test_value_loss_takes_the_worse_of_the_plain_and_the_clipped_error(transform):
    errors = [
        max((target - value) ** 2, (target - min(max(value, old - 0.3), old + 0.3)) ** 2)
        for value, old, target in zip(A[KEPT].flat, B[KEPT].flat, C[KEPT].flat, strict=True)
    ]
    assert_allclose(transform(clipped_value_loss)(A, B, C, 0.3, KEPT), np.mean(errors), rtol=1e-5)
    assert_allclose(transform(clipped_value_loss)(A, B, C, None, None), np.mean((A - C) ** 2), rtol=1e-5)


def test_gae_is_the_weighted_sum_of_later_errors_in_the_episode(transform):
    terminated, truncated = np.random.default_rng(3).random((2, 8, 3)) < 0.25
    terminated[4, 0] = truncated[4, 0] = True
    expected = np.zeros((8, 3))
    for start, env in np.ndindex(8, 3):
        for time in range(start, 8):
            error = A[time, env] + (0 if terminated[time, env] else 0.9 * C[time, env]) - B[time, env]
            expected[start, env] += (0.9 * 0.8) ** (time - start) * error
            if terminated[time, env] or truncated[time, env]:
                break
    advantages, targets = transform(gae)(A, B, np.where(terminated, np.nan, C), terminated, truncated, 0.9, 0.8)
    assert_allclose(advantages, expected, rtol=1e-5, atol=1e-6)
    assert_allclose(targets, expected + B, rtol=1e-5, atol=1e-6)


def test_an_endless_stream_is_one_long_episode_without_its_filler(transform):
    """Rows 1, 4 and 7 terminate, row 3 is truncated, and rows 2 and 6 are filler."""
    terminated, truncated = np.isin(np.arange(8), [1, 4, 7]), np.isin(np.arange(8), [1, 3, 5])
    rewards, values, next_values = A[:, 0], B[:, 0], C[:, 0]
    errors = (
        rewards
        + 0.9 * np.array([next_values[0], values[3], 0, next_values[3], values[5], next_values[5], 0, values[7]])
        - values
    )
    expected = [
        sum(0.45**k * errors[row] for k, row in enumerate(rows)) for rows in ([0, 1, 3], [1, 3], [3], [4, 5], [5], [7])
    ]
    advantages, targets = transform(non_episodic_gae)(
        rewards, values, next_values, terminated, truncated, 0.9, 0.5, KEPT
    )
    assert_allclose(advantages[KEPT], expected, rtol=1e-5)
    assert_allclose(targets, advantages + values, rtol=1e-5)


def test_a_constant_endless_reward_gives_the_same_advantages_wherever_episodes_end():
    ones, never = np.ones(8, np.float32), np.zeros(8, bool)
    estimate = jax.jit(
        lambda ends: non_episodic_gae(ones, 3 * ones, np.where(KEPT, 3, 0) * ones, ends, ends, 0.9, 0.5, ~never)
    )
    assert_allclose(estimate(~KEPT)[0], 0.7 * (1 - 0.45 ** np.arange(8, 0, -1)) / 0.55, rtol=1e-5)


def test_standardize_uses_the_population_std_of_the_kept_entries(transform):
    assert_allclose(transform(standardize)(A, KEPT), (A - A[KEPT].mean()) / A[KEPT].std(), rtol=1e-5, atol=1e-6)
    assert_array_equal(transform(standardize)(np.full_like(A, 2), KEPT), np.zeros_like(A))


def test_explained_variance(transform):
    expected = 1 - np.var((B - A)[KEPT]) / np.var(B[KEPT])
    assert_allclose(transform(explained_variance)(A, B, KEPT), expected, rtol=1e-5)
    assert transform(explained_variance)(A, np.ones_like(B), KEPT) == 0


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: masked_mean(A, KEPT[:, None]), "mask"),
        (lambda: masked_mean(A, KEPT[:3]), "mask"),
        (lambda: clipped_policy_loss(A[:, 0], B[:, :1], C[:, 0], 0.2), "old_log_prob"),
        (lambda: clipped_policy_loss(A[:, 0], B[:, 0], C[:, :1], 0.2), "advantages"),
        (lambda: clipped_value_loss(A[:, :1], B[:, :1], C[:, 0], None), "returns"),
        (lambda: gae(A[:, 0], B[:, :1], C[:, 0], KEPT, KEPT, 0.9, 0.9), "values"),
    ],
)
def test_a_shape_that_would_broadcast_by_accident_is_refused(call, name):
    with pytest.raises(UsageError, match=f"^{name} has shape"):
        call()
