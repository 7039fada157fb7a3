"""The shuffle is a bijection, and as far as a minibatch can tell a uniform one."""

import math

import jax
import numpy as np
import pytest
from scipy import stats

from jaxrl.experience.shuffle import permutations


def draw(count, size):
    return np.asarray(jax.jit(permutations, static_argnums=(1, 2))(jax.random.key(0), count, size))


@pytest.mark.parametrize("size", [1, 2, 7, 512, 70_001])
def test_every_index_appears_once(size):
    assert (np.sort(draw(3, size)) == np.arange(size)).all()


def test_all_orders_of_a_short_list_are_about_equally_likely():
    _, counts = np.unique(draw(12_000, 4), axis=0, return_counts=True)
    assert len(counts) == math.factorial(4)
    assert stats.chisquare(counts).pvalue > 1e-3


@pytest.mark.parametrize("size", [37, 64])
def test_places_and_the_gaps_between_neighbours_are_uniform(size):
    orders = draw(8000, size)
    for place in (0, 1, size - 1):
        assert stats.chisquare(np.bincount(orders[:, place], minlength=size)).pvalue > 1e-4
    for other in (1, size // 2):
        assert stats.chisquare(np.bincount((orders[:, other] - orders[:, 0]) % size)[1:]).pvalue > 1e-4
