"""The distributions against SciPy in float64, distrax and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, special, stats

from jaxrl import UsageError
from jaxrl.distributions import Categorical, Gaussian, Hybrid, MultiCategorical, Sample, SquashedGaussian
from jaxrl.distributions.base import distrax

KEY = jax.random.key(0)
LOC, LOG_STD, OTHER_LOC, OTHER_LOG_STD, VALUE = np.random.default_rng(0).normal(size=(5, 4, 3)).astype(np.float32) / 2
LOGITS, OTHER_LOGITS = np.random.default_rng(1).normal(size=(2, 4, 5)).astype(np.float32)
MASK = np.array([[1, 1, 0, 1, 1], [0, 1, 1, 1, 0], [1, 0, 1, 0, 1], [1, 1, 1, 1, 1]])
CHOICES = np.array([[1, 2], [1, 0], [0, 2], [0, 1]])

BUILDERS = {
    "gaussian": lambda x: Gaussian(x[..., :3], 0.1 * x[..., 2:]),
    "squashed": lambda x: SquashedGaussian(x[..., :3], 0.1 * x[..., 2:] - 1),
    "categorical": lambda x: Categorical(x, x > -1),
    "multi": lambda x: MultiCategorical(x, (2, 3), x > -1),
}


def log_softmax(logits, mask):
    return special.log_softmax(np.where(mask, logits.astype(np.float64), -np.inf), -1)


@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
def test_a_distribution_keeps_distrax_contract_and_crosses_transforms(build):
    @jax.jit
    def use(distribution):
        sample, log_prob = distribution.sample_and_log_prob(seed=KEY, sample_shape=2)
        return sample, log_prob, distribution.log_prob(sample), distribution.kl_divergence(distribution)

    direct = jax.jit(build)(LOGITS)
    assert isinstance(direct, distrax.Distribution)
    assert direct.batch_shape == (4,)
    sample, drawn_log_prob, log_prob, own_kl = use(direct)
    assert sample.shape == (2, 4, *direct.event_shape)
    assert_allclose(log_prob, drawn_log_prob, atol=1e-3)
    assert_allclose(own_kl, np.zeros(4), atol=1e-6)
    for crossed in (jax.jit(jax.vmap(build))(LOGITS), jax.lax.map(build, LOGITS)):
        assert_allclose(use(crossed)[2], log_prob, rtol=1e-5)


def test_gaussian_matches_scipy(transform):
    def results(loc, log_std, value):
        gaussian = Gaussian(loc, log_std)
        return gaussian.log_prob(value), gaussian.entropy(), gaussian.variance(), gaussian.from_noise(value)

    expected = stats.norm(LOC.astype(np.float64), np.exp(LOG_STD.astype(np.float64)))
    wanted = expected.logpdf(VALUE).sum(-1), expected.entropy().sum(-1), expected.var(), LOC + expected.std() * VALUE
    for result, value in zip(transform(results)(LOC, LOG_STD, VALUE), wanted, strict=True):
        assert_allclose(result, value, rtol=1e-5, atol=1e-6)


def test_gaussian_kl_matches_distrax(transform):
    def kl(*arrays):
        return Gaussian(*arrays[:2]).kl_divergence(Gaussian(*arrays[2:]))

    expected = distrax.Normal(LOC, np.exp(LOG_STD)).kl_divergence(distrax.Normal(OTHER_LOC, np.exp(OTHER_LOG_STD)))
    assert_allclose(transform(kl)(LOC, LOG_STD, OTHER_LOC, OTHER_LOG_STD), expected.sum(-1), rtol=1e-5)


def test_gaussian_draws_follow_their_density():
    draws = Gaussian(LOC[0], LOG_STD[0]).sample(seed=KEY, sample_shape=5000)
    standard = (np.asarray(draws) - LOC[0]) / np.exp(LOG_STD[0])
    assert stats.kstest(standard.ravel(), "norm").pvalue > 1e-3
    assert abs(np.corrcoef(standard.T) - np.eye(3)).max() < 0.06


@pytest.mark.parametrize("loc", [0.0, 1.0])
def test_a_tiny_std_on_many_dimensions_scores_its_own_draw_finitely(loc):
    loc, log_std = np.full(17, loc, np.float32), np.full(17, -20.0, np.float32)
    draw = Gaussian(loc, log_std).sample(seed=KEY)
    value, grads = jax.jit(jax.value_and_grad(lambda *p: Gaussian(*p).log_prob(draw), (0, 1)))(loc, log_std)
    z = (np.asarray(draw, np.float64) - loc) * np.exp(20.0)
    assert_allclose(value, (stats.norm.logpdf(z) + 20).sum(), rtol=1e-5)
    assert_allclose(grads[0], z * np.exp(20.0), rtol=1e-4)
    assert_allclose(grads[1], z**2 - 1, rtol=1e-4, atol=1e-5)


def test_squashed_density_is_the_change_of_variables(transform):
    value = np.tanh(VALUE.astype(np.float64))
    expected = stats.norm.logpdf(VALUE, LOC, np.exp(LOG_STD)) - np.log1p(-(value**2))
    result = transform(lambda loc, log_std, x: SquashedGaussian(loc, log_std).log_prob(x))(LOC, LOG_STD, np.tanh(VALUE))
    assert_allclose(result, expected.sum(-1), rtol=1e-4, atol=1e-5)


def test_squashed_density_integrates_to_one():
    grid = np.linspace(-1, 1, 4001, dtype=np.float32)
    density = np.exp(SquashedGaussian(np.array([0.3]), np.array([-0.7])).log_prob(grid[:, None]))
    assert integrate.trapezoid(density, grid) == pytest.approx(1, abs=1e-4)


def test_a_saturated_squash_is_scored_from_the_draw_before_it():
    def score(loc):
        hybrid = Hybrid(SquashedGaussian(loc, jnp.zeros(1)), None)
        return hybrid.log_prob(Sample(jnp.array([20.5]), jnp.zeros(0, int))), hybrid.continuous.log_prob(jnp.ones(1))

    (value, at_the_edge), grad = jax.jit(jax.value_and_grad(score, has_aux=True))(jnp.array([20.0]))
    assert_allclose(value, stats.norm.logpdf(0.5) + 2 * np.log(np.cosh(20.5)), rtol=1e-6)
    assert_allclose(grad, [0.5], rtol=1e-6)
    assert np.isfinite(at_the_edge)


def test_masked_branches_match_scipy(transform):
    def results(logits, other, mask, choices):
        own = MultiCategorical(logits, (2, 3), mask)
        kl = own.kl_divergence(MultiCategorical(other, (2, 3), mask))
        return own.log_prob_columns(choices), own.entropy(), kl, own.mode()

    columns, entropy, kl, mode = transform(results)(LOGITS, OTHER_LOGITS, MASK, CHOICES)
    own, other = (
        [log_softmax(x[:, at], MASK[:, at]) for at in (slice(2), slice(2, 5))] for x in (LOGITS, OTHER_LOGITS)
    )
    assert_allclose(columns, np.transpose([own[k][range(4), CHOICES[:, k]] for k in range(2)]), rtol=1e-5, atol=1e-6)
    assert_allclose(entropy, sum(stats.entropy(np.exp(each), axis=-1) for each in own), rtol=1e-5)
    assert_allclose(kl, sum(map(lambda p, q: stats.entropy(np.exp(p), np.exp(q), axis=-1), own, other)), rtol=1e-4)
    assert_array_equal(mode, np.transpose([each.argmax(-1) for each in own]))


def test_choices_are_drawn_by_their_probabilities_and_independently():
    draws = np.asarray(MultiCategorical(LOGITS[0], (2, 3), MASK[0]).sample(seed=KEY, sample_shape=20_000))
    counts = np.bincount(draws[:, 0] * 3 + draws[:, 1], minlength=6).reshape(2, 3)
    expected = np.outer(special.softmax(np.float64(LOGITS[0, :2])), special.softmax(np.float64(LOGITS[0, 3:])))
    assert not counts[:, 0].any()
    assert stats.chisquare(counts[:, 1:].ravel(), 20_000 * expected.ravel()).pvalue > 1e-3


@pytest.mark.parametrize("dtype", [bool, np.int8, np.float32])
@pytest.mark.parametrize("allowed_logit", [0, -1e9])
def test_a_forbidden_choice_is_never_drawn_however_large_its_logit(dtype, allowed_logit):
    distribution = Categorical(np.array([1e9, allowed_logit, 0]), np.array([0, 1, 0], dtype))
    assert_array_equal(np.unique(distribution.sample(seed=KEY, sample_shape=10_000)), [1])
    assert (distribution.mode(), distribution.log_prob(jnp.array(1)), distribution.entropy()) == (1, 0, 0)


def test_a_row_that_allows_nothing_is_uniform_and_has_no_gradient():
    def score(logits):
        distribution = Categorical(logits, np.zeros(3))
        return distribution.log_prob(jnp.array(2)) + 2 * distribution.entropy()

    logits = np.array([1e9, 0, 0], np.float32)
    value, grad = jax.jit(jax.value_and_grad(score))(logits)
    assert_allclose(value, np.log(3), rtol=1e-6)
    assert_array_equal(grad, np.zeros(3))
    draws = Categorical(logits, np.zeros(3)).sample(seed=KEY, sample_shape=10_000)
    assert stats.chisquare(np.bincount(draws, minlength=3)).pvalue > 1e-3


def test_logits_of_minus_infinity_give_a_finite_entropy_kl_and_gradient():
    def score(logits):
        distribution = Categorical(logits)
        return distribution.entropy() + distribution.kl_divergence(Categorical(jnp.array([0, -jnp.inf, 0])))

    value, grad = jax.jit(jax.value_and_grad(score))(jnp.array([1.0, -jnp.inf, 0.0]))
    assert_allclose(value, np.log(2), rtol=1e-6)
    assert_allclose(grad, np.zeros(3), atol=1e-6)


def test_a_choice_that_does_not_exist_has_no_probability():
    assert_allclose(np.exp(Categorical(np.zeros(2)).log_prob(np.array([-1, 0, 1, 2]))), [0, 0.5, 0.5, 0])


def test_a_hybrid_is_the_product_of_its_parts():
    @jax.jit
    def results(loc, logits):
        parts = Gaussian(loc, LOG_STD), MultiCategorical(logits, (2, 3), MASK)
        others = Gaussian(OTHER_LOC, LOG_STD), MultiCategorical(OTHER_LOGITS, (2, 3), MASK)
        hybrid, sample = Hybrid(*parts), Sample(VALUE, CHOICES)
        return [
            (hybrid.log_prob(sample), sum(part.log_prob(x) for part, x in zip(parts, sample, strict=True))),
            (hybrid.entropy(), parts[0].entropy() + parts[1].entropy()),
            (hybrid.entropy(average_continuous=True), parts[0].entropy() / 3 + parts[1].entropy()),
            (hybrid.kl_divergence(Hybrid(*others)), sum(map(lambda p, q: p.kl_divergence(q), parts, others))),
        ]

    for result, expected in results(LOC, LOGITS):
        assert_allclose(result, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Categorical(LOGITS).log_prob(np.zeros((4, 1), int)), r"value has shape \(4, 1\)"),
        (lambda: Categorical(LOGITS, MASK[:, :4]), r"mask has shape \(4, 4\), but \(4, 5\)"),
        (lambda: MultiCategorical(LOGITS, (2, 2)), r"logits has shape \(4, 5\), but \(4, 4\)"),
        (lambda: MultiCategorical(LOGITS, (2, 3), MASK[0]), r"mask has shape \(5,\)"),
        (lambda: MultiCategorical(LOGITS, (2, 3)).log_prob(CHOICES[:, :1]), r"value has shape \(4, 1\)"),
        (lambda: Gaussian(LOC, LOG_STD).log_prob(VALUE[:, :1]), r"value has shape \(4, 1\)"),
    ],
)
def test_a_shape_that_would_broadcast_by_accident_is_refused(call, message):
    with pytest.raises(UsageError, match=message):
        call()
