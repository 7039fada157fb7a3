"""Stacked branches against each branch by itself."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxrl import UsageError
from jaxrl.distributions import Branches, Categorical, Epsilons, MultiCategorical, split_branches

MIXED = (2, 40, 3, 1, 33, 2)  # Padded stacks whose branches alternate.


@pytest.mark.parametrize(("sizes", "delta"), [((3, 3, 3), 0.0), (MIXED, 0.0), (MIXED, 1e-7)])
def test_stacked_branches_give_what_each_gives_alone(sizes, delta):
    random, epsilons = np.random.default_rng(0), Epsilons(delta)
    logits, others, noise = random.normal(size=(3, 5, sum(sizes))).astype(np.float32)
    mask = random.random(logits.shape) < np.array([[0], [0.3], [0.6], [1], [1]])
    choices = np.stack([*(random.integers(sizes) for _ in range(3)), sizes, [-1] * len(sizes)])

    def stacked(logits):
        own, other = (MultiCategorical(x, sizes, mask, epsilons) for x in (logits, others))
        probs = jnp.concatenate([branch.probs for branch in own.branches], -1)
        return own.log_prob_columns(choices), own.entropy(), own.kl_divergence(other), own.from_noise(noise), probs

    def alone(logits):
        masks, noises = split_branches(mask, sizes), split_branches(noise, sizes)
        own, other = (
            [Categorical(*pair, epsilons) for pair in zip(split_branches(x, sizes), masks, strict=True)]
            for x in (logits, others)
        )
        return (
            jnp.stack([branch.log_prob(choices[:, k]) for k, branch in enumerate(own)], -1),
            sum(branch.entropy() for branch in own),
            sum(map(Categorical.kl_divergence, own, other)),
            jnp.stack(list(map(Categorical.from_noise, own, noises)), -1),
            jnp.concatenate([branch.probs for branch in own], -1),
        )

    def with_gradient(function):
        gradient = jax.grad(lambda x: sum(part.sum() for part in function(x)[:3]))
        return jax.jit(lambda x: (*function(x), gradient(x)))(logits)

    for actual, expected in zip(with_gradient(stacked), with_gradient(alone), strict=True):
        assert_allclose(actual, expected, rtol=1e-5, atol=1e-6, equal_nan=False)


def test_one_hot_vectors_and_reductions_keep_the_order_of_the_branches():
    branches, choices = Branches(MIXED), np.array([1, 37, 0, 0, 32, 1])
    expected = np.concatenate([np.eye(size)[choice] for size, choice in zip(MIXED, choices, strict=True)])
    assert_array_equal(jax.jit(branches.one_hot)(choices), expected)
    assert_array_equal(jax.jit(lambda x: branches.reduce(jnp.argmax, x, -np.inf))(expected - 2), choices)


@pytest.mark.parametrize("sizes", [tuple(range(1, 121)), (1000, *[2] * 119)])
def test_stacks_are_few_and_mostly_choices(sizes):
    stacks = jax.eval_shape(lambda x: Branches(sizes).stack(x, 0), np.zeros(sum(sizes), np.float32))
    assert len(stacks) <= 5 and sum(stack.size for stack in stacks) <= 1.5 * sum(sizes)


def test_branches_of_other_sizes_have_no_kl():
    first, second = (MultiCategorical(np.zeros(5), sizes) for sizes in [(2, 3), (3, 2)])
    with pytest.raises(UsageError, match=r"sizes \(2, 3\) cannot be compared with \(3, 2\)"):
        first.kl_divergence(second)
