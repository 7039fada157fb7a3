"""Running statistics, and the exact count beneath them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxrl import UsageError
from jaxrl._base.counter import Counter
from jaxrl.normalizer import Normalizer

update = jax.jit(Normalizer.update)
ROWS = np.random.default_rng(0).normal([1000, 0, -3], [1, 1e-4, 50], (4, 16, 3)).astype(np.float32)


def test_batches_merge_into_the_statistics_of_all_kept_rows(transform):
    kept = np.random.default_rng(1).random((4, 16)) < 0.7
    kept[2] = False

    def merged(batches, masks):
        normalizer = Normalizer.create((3,))
        for batch, mask in zip(batches, masks, strict=True):
            normalizer = normalizer.update(batch, mask)
        return normalizer

    normalizer, rows = transform(merged)(np.where(kept[..., None], ROWS, np.nan), kept), np.float64(ROWS[kept])
    assert int(normalizer.count) == len(rows)
    assert_allclose(normalizer.mean, rows.mean(0), rtol=1e-5)
    assert_allclose(normalizer.variance, rows.var(0), rtol=1e-4)


def test_values_are_standardised_and_clipped():
    normalizer = update(Normalizer.create((1,), clip=3.0), np.array([[0.0], [10.0]]))
    assert_allclose(normalizer(np.array([[-100.0], [0.0], [15.0], [100.0]])), [[-3], [-1], [2], [3]], rtol=1e-6)


def test_a_feature_that_never_varies_gives_zero_even_without_an_epsilon():
    normalizer = update(Normalizer.create((1,), epsilon=0.0), np.ones((2, 1)))
    assert_array_equal(normalizer(np.ones((1, 1))), [[0]])


def test_no_gradient_reaches_the_statistics():
    grad = jax.jit(jax.grad(lambda rows: Normalizer.create((3,)).update(rows)(ROWS[1]).sum()))(ROWS[0])
    assert not grad.any()


@pytest.mark.parametrize("count", [2**24, 2**31 - 1, 2**32 - 2])
def test_single_rows_keep_counting_and_moving_the_mean_at_a_large_count(count):
    def add_rows(normalizer):
        return jax.lax.fori_loop(0, 10_000, lambda _, each: each.update(jnp.full((1, 1), 2.0)), normalizer)

    normalizer = jax.jit(add_rows)(Normalizer.create((1,), count).replace(mean=jnp.ones(1)))
    assert int(normalizer.count) == count + 10_000
    # Each row's share is below half of float32's spacing at 1, so a plain sum would never move.
    assert_allclose(np.float64(normalizer.mean) - 1, 10_000 / (count + 10_000), atol=1.2e-7)


def test_huge_observations_at_a_huge_count_stay_finite():
    start = Normalizer.create((1,), 10**12).replace(variance=jnp.full(1, 1e28))
    normalizer = update(start, np.array([[1e14], [3e14]], np.float32))
    assert_allclose(normalizer.variance, [1e28], rtol=1e-6)
    assert_allclose(normalizer.mean, [400], rtol=1e-5)
    assert_allclose(normalizer(np.array([[1e14]], np.float32)), [[1]], rtol=1e-5)


def test_rows_of_another_width_are_refused():
    with pytest.raises(UsageError, match=r"values has shape \(16, 3\), but \(16, 2\)"):
        Normalizer.create((2,)).update(ROWS[0])


@pytest.mark.parametrize("start", [0, 2**24, 2**31 - 10, 2**32 - 1, 10**12, 2**63])
@pytest.mark.parametrize("amount", [0, 1, 2**31 - 1])
def test_a_counter_adds_exactly(start, amount):
    counter = jax.jit(Counter.add)(Counter.of(start), amount)
    assert int(counter) == start + amount
    assert float(counter.as_float()) == pytest.approx(start + amount, rel=2e-7)
