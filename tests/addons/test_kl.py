"""The KL terms for every head, against closed forms in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import jaxrl
from jaxrl import spaces
from jaxrl.addons import AttractionKL, RepulsionKL
from jaxrl.normalizer import Normalizer
from tests.support.policies import constant_policy, random_policy

VECTOR, BOX = spaces.Box((2,)), spaces.Box((2,), low=(0.0,), high=(12.0,))
CHOICE, CHOICES = spaces.Discrete((3,), (0,)), spaces.Discrete((3, 2), (0, 0), (2,))
OURS = {"mean": [0.3, -0.5], "log_std": [-0.2, 0.1], "logits": [0.5, -1.0, 0.2, 1.5, 0.0]}
THEIRS = {"mean": [-0.4, 0.9], "log_std": [0.3, -0.6], "logits": [-0.7, 2.0, 0.4, 0.1, 0.8]}
HYBRID = spaces.Tuple((BOX, CHOICES))


def steps_of(obs, ended=None, mask=None):
    no = np.zeros(obs.shape[:2], bool)
    return jaxrl.Rollout(obs, None, None, obs, no if ended is None else ended, no, mask=mask, valid=~no)


@jax.jit
def _value_and_gradient(term, policy, steps):
    _, prepared = term.prepare(term.init(None, policy.model, 1), policy.model, steps)

    def loss(params):
        learner = policy.replace(params=params)
        return term.loss(learner, steps, learner.distribution(steps.obs, steps.mask)[0], prepared)

    return jax.value_and_grad(loss)(policy.params)


def score(term, policy, mask=None):
    """The term on one row, and its gradient in the action head."""
    steps = steps_of(np.zeros((1, 1, 2), np.float32), mask=None if mask is None else np.array([[mask]]))
    value, grads = jax.device_get(_value_and_gradient(term.set_up(policy.model, "term"), policy, steps))
    return value, grads["action"]


def gaussian_kl(scale=1.0, center=0.0):
    """KL(theirs ‖ ours) for each dimension, where their output x stands for our center + scale·x."""
    mean, std = center + scale * np.array(THEIRS["mean"]), scale * np.exp(THEIRS["log_std"])
    our_std = np.exp(OURS["log_std"])
    return np.log(our_std / std) + (std**2 + (mean - OURS["mean"]) ** 2) / (2 * our_std**2) - 0.5


def discrete_kl(*branches):
    logits = [np.array(side["logits"]) for side in (THEIRS, OURS)]
    return sum(stats.entropy(*(special.softmax(side[allowed]) for side in logits)) for allowed in branches)


def distance(theirs, ours):
    return 0.5 * np.mean((theirs - ours) ** 2)


SQUASHED, DETERMINISTIC = {"squash": True}, {"std": "none", "squash": True}
HEADS = {
    "categorical": (CHOICES, {}, {}, None, discrete_kl([0, 1, 2], [3, 4])),
    "masked": (CHOICES, {}, {}, [1, 0, 1, 0, 1], discrete_kl([0, 2])),
    "gaussian": (BOX, {}, {}, None, gaussian_kl().mean()),
    "state_dependent_std": (BOX, {"std": "state"}, {}, None, gaussian_kl().mean()),
    "other_units": (BOX, {"action_range": 3.0}, {}, None, gaussian_kl(2.0, 6.0).mean()),
    "squashed": (BOX, SQUASHED, SQUASHED, None, gaussian_kl().mean()),
    "hybrid": (HYBRID, {}, {}, [1, 0, 1, 1, 1], gaussian_kl().mean() + discrete_kl([0, 2], [3, 4])),
    "deterministic": (BOX, DETERMINISTIC, DETERMINISTIC, None, distance(*np.tanh([THEIRS["mean"], OURS["mean"]]))),
    "deterministic_prior": (
        BOX,
        DETERMINISTIC,
        {},
        None,
        distance(np.tanh(THEIRS["mean"]), np.array(OURS["mean"]) / 6 - 1),
    ),
}
"""The action space, the behaviour's network, the learner's, the mask, and KL(behaviour ‖ learner)."""


@pytest.mark.parametrize("head", HEADS)
def test_attraction_is_the_kl_from_the_behaviour_and_has_a_gradient(head):
    acted, theirs, ours, mask, expected = HEADS[head]
    prior, learner = constant_policy(VECTOR, acted, THEIRS, **theirs), constant_policy(VECTOR, acted, OURS, **ours)
    value, grads = score(AttractionKL([prior], coefficient=0.5), learner, mask)
    assert value == pytest.approx(0.5 * expected, rel=1e-5)
    if head == "deterministic_prior":  # It has no spread to copy.
        assert not grads.pop("log_std").any()
    assert all(np.isfinite(leaf).all() and leaf.any() for leaf in jax.tree.leaves(grads))


def test_joint_adds_the_dimensions_up():
    prior, learner = (constant_policy(VECTOR, BOX, side) for side in (THEIRS, OURS))
    assert score(RepulsionKL([prior], joint=True), learner)[0] == pytest.approx(-gaussian_kl().sum(), rel=1e-5)


def choosing(*probabilities):
    return constant_policy(VECTOR, CHOICE, {"logits": np.log(probabilities)})


LEARNER, NEAR, FAR = (0.5, 0.3, 0.2), (0.4, 0.4, 0.2), (0.05, 0.05, 0.9)


@pytest.mark.parametrize(
    ("weights", "winner", "share"), [([1, 1], NEAR, 0.5), ([1, 9], FAR, 0.9), ([0, 2], FAR, 1.0), ([2, 0], NEAR, 1.0)]
)
def test_only_the_cheapest_behaviour_attracts(weights, winner, share):
    value, grads = score(AttractionKL([choosing(*NEAR), choosing(*FAR)], np.array(weights)), choosing(*LEARNER))
    assert value == pytest.approx(stats.entropy(winner, LEARNER) - np.log(share), abs=1e-6)
    assert_allclose(grads["logits"]["bias"], np.subtract(LEARNER, winner), atol=1e-6)


def test_a_behaviour_past_the_cap_repels_no_further_while_the_others_still_do():
    value, grads = score(RepulsionKL([choosing(*NEAR), choosing(*FAR)], [1, 3], cap=0.5), choosing(*LEARNER))
    assert value == pytest.approx(-0.25 * stats.entropy(NEAR, LEARNER) - 0.75 * 0.5, abs=1e-6)
    assert_allclose(grads["logits"]["bias"], -0.25 * np.subtract(LEARNER, NEAR), atol=1e-6)


@pytest.mark.parametrize("kind", [AttractionKL, RepulsionKL])
@pytest.mark.parametrize(
    ("theirs", "mask", "probabilities"),
    [
        (np.log(NEAR), [1, 0, 1], (2 / 3, 0, 1 / 3)),
        ([1e9, 0, 0], [1, 1, 1], (1, 0, 0)),
        ([0, -np.inf, -np.inf], [1, 0, 1], (1, 0, 0)),
    ],
)
def test_zero_probabilities_give_a_finite_value_and_gradient(kind, theirs, mask, probabilities):
    value, grads = score(kind([constant_policy(VECTOR, CHOICE, {"logits": theirs})]), choosing(*LEARNER), mask)
    sign, own = 1 if kind is AttractionKL else -1, np.multiply(LEARNER, mask) / np.dot(LEARNER, mask)
    assert value == pytest.approx(sign * stats.entropy(probabilities, own), abs=1e-5)
    assert_allclose(grads["logits"]["bias"], sign * (own - probabilities), atol=1e-6)


def test_the_cap_bounds_repulsion_of_a_policy_that_has_fled():
    learner = constant_policy(VECTOR, CHOICE, {"logits": [0, 1e9, 0]})
    value, grads = score(RepulsionKL([choosing(*NEAR), choosing(*FAR)], cap=5.0), learner)
    assert value == -5
    assert not grads["logits"]["bias"].any()


def test_each_behaviour_has_its_own_architecture_normaliser_and_memory():
    """Two rollouts, with episodes that end inside them and run across them, against stepping by hand."""
    rng = np.random.default_rng(0)
    obs, ended = rng.normal(3, 2, (8, 2, 2)).astype(np.float32), np.zeros((8, 2), bool)
    ended[[1, 6], 0] = ended[3, 1] = True
    mean, variance = np.float32([3, 1]), np.float32([4, 9])
    normalizer = Normalizer.create((2,)).replace(mean=mean, variance=variance)
    recurrent = random_policy(VECTOR, CHOICE, seed=1, hidden=(5,), activation="relu", memory_size=6)
    plain, learner = random_policy(VECTOR, CHOICE, seed=2, hidden=(2, 3)), random_policy(VECTOR, CHOICE, seed=3)

    @jax.jit
    def probabilities(policy, obs, memory=None):
        distribution, memory = policy.distribution(obs, None, memory)
        return distribution.discrete.branches[0].probs, memory

    expected, memory = [], np.zeros((2, 6), np.float32)
    for row, is_last in zip(obs, ended, strict=True):
        remembering, memory = probabilities(recurrent, (row - mean) / np.sqrt(variance), memory)
        memory = np.where(is_last[:, None], np.float32(0), memory)
        sides = remembering, probabilities(plain, row)[0]
        expected.append([stats.entropy(side, probabilities(learner, row)[0], axis=1).mean() for side in sides])

    term = RepulsionKL([recurrent.replace(normalizers=(normalizer,)), plain], [3, 1]).set_up(learner.model, "term")

    @jax.jit
    def follow(state, steps):
        state, prepared = term.prepare(state, learner.model, steps)
        return state, term.loss(learner, steps, learner.distribution(steps.obs)[0], prepared)

    state = term.init(None, learner.model, 2)
    for half in (slice(0, 4), slice(4, 8)):
        state, value = follow(state, steps_of(obs[half], ended[half]).replace(restarted=jnp.zeros(2, bool)))
        assert value == pytest.approx(-np.mean(expected[half], 0) @ [0.75, 0.25], rel=1e-4)
    # Envs that were reset between two rollouts start from no memory.
    _, value = follow(state, steps_of(obs[:4], ended[:4]).replace(restarted=jnp.ones(2, bool)))
    assert value == pytest.approx(-np.mean(expected[:4], 0) @ [0.75, 0.25], rel=1e-4)
