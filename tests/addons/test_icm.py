"""Curiosity for every action space, and what its reward does to returns."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrl
from jaxrl import ppo, spaces
from jaxrl.addons import ICM, RewardSignal
from jaxrl.distributions import Sample
from jaxrl.networks import Model
from tests.support.addon_envs import Corridor
from tests.support.parity.harness import StandIn

KEY = jax.random.key(0)
BOX, CHOICE = spaces.Box((2,), low=(-1.0,), high=(1.0,)), spaces.Discrete((3,), (0,))
CHOICES = spaces.Discrete((2, 3), (5, -1), (2,))
ACTIONS = {
    "box": (BOX, {}),
    "squashed": (BOX, {"squash": True}),
    "discrete": (CHOICE, {}),
    "multi_discrete": (CHOICES, {}),
    "hybrid": (spaces.Dict(("a", "b"), (CHOICES, BOX)), {}),
}


def with_random_weights(icm, model):
    rng, shapes = np.random.default_rng(0), jax.eval_shape(lambda: icm.init(KEY, model, 1))
    state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    params = jax.tree.map(lambda leaf: np.float32(rng.normal(0, len(leaf) ** -0.5, leaf.shape)), state.params)
    return state.replace(params=params)


def moves(model, seed):
    """32 steps [1, 32] from the origin, whose next observation shows the action that the env got."""
    rng = np.random.default_rng(seed)
    continuous = np.float32(rng.normal(size=(1, 32, model.continuous_size)) * (3 if model.network.squash else 1))
    discrete = np.int32(rng.integers(0, model.branches or 1, (1, 32, len(model.branches))))
    shown = np.concatenate([np.tanh(continuous) if model.network.squash else continuous, discrete - 1], -1)
    next_obs = np.float32(np.pad(shown, [(0, 0), (0, 0), (0, 4 - shown.shape[-1])]))
    sample, valid = Sample(continuous, discrete), np.ones((1, 32), bool)
    return jaxrl.Rollout(0 * next_obs, None, None, next_obs, None, None, sample, valid=valid)


@pytest.mark.parametrize("kind", ACTIONS)
def test_the_inverse_model_learns_to_tell_the_action(kind):
    acted, network = ACTIONS[kind]
    icm, model = (
        ICM(learning_rate=3e-3, feature_size=8, num_layers=1),
        Model(spaces.Box((4,)), acted, jaxrl.Network(**network)),
    )
    update, state = jax.jit(lambda state, steps: icm.update(state, model, steps)), with_random_weights(icm, model)
    losses = []
    for seed in range(150):  # Each minibatch is new, so nothing can be learned by heart.
        state, metrics = update(state, moves(model, seed))
        losses.append(metrics["inverse_loss"])
    assert np.mean(losses[-10:]) < 0.1 * losses[0]


def test_the_reward_is_zero_until_the_first_update_and_then_at_most_one():
    model, icm = Model(spaces.Box((4,)), BOX, jaxrl.Network()), ICM(feature_size=2)
    state, steps = with_random_weights(icm, model), moves(model, 0)
    paid = jax.jit(lambda icm, state: icm.strength * icm.reward(state, model, steps))
    assert not paid(icm, state).any()
    state = state.replace(updated=np.ones((), bool))
    errors = np.asarray(paid(icm.replace(strength=1e-3), state)) * 1e3
    strength = 1 / np.median(errors)
    assert errors.min() > 0
    assert_allclose(paid(icm.replace(strength=strength), state), np.minimum(strength * errors, 1), rtol=1e-5)
    assert (paid(icm.replace(strength=0.0), state) == 0).all()


def test_a_minibatch_of_filler_gives_zero_losses_and_no_nan():
    model, icm = Model(spaces.Box((4,)), BOX, jaxrl.Network()), ICM(feature_size=2)
    steps = moves(model, 0).replace(valid=np.zeros((1, 32), bool))
    state, metrics = jax.jit(lambda state: icm.update(state, model, steps))(with_random_weights(icm, model))
    assert metrics == {"forward_loss": 0, "inverse_loss": 0}
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))


class NextObservation(RewardSignal):
    def reward(self, state, model, rollout):
        return rollout.next_obs[..., 0]


def test_each_stream_has_its_own_strength_discount_and_treatment_of_terminations():
    """One step of reward 1 that terminates in the observation 3, where every value head says 10."""
    addons = {"endless": NextObservation(strength=2.0, gamma=0.5), "mortal": NextObservation(ignore_done=False)}
    settings = {"num_envs": 1, "rollout_length": 1, "num_minibatches": 1, "normalize_advantages": False}
    agent = ppo.standard(StandIn(spaces.Box((1,)), CHOICE), network=jaxrl.Network(()), addons=addons, **settings)
    state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), jax.eval_shape(jaxrl.init, agent, KEY))
    state.params["value"]["bias"][:] = 10
    yes, one = jnp.ones((1, 1), bool), jnp.ones((1, 1, 1))
    steps = jaxrl.Rollout(2 * one, None, one[0], 3 * one, yes, ~yes, valid=yes, log_prob=0 * one)
    _, batch, metrics = jax.jit(type(agent).estimate)(agent, state, steps)
    assert_allclose(batch.returns[0, 0], [1, 2 * 3 + 0.5 * 10, 3])
    assert batch.advantages[0, 0] == pytest.approx(np.mean([1, 11, 3]) - 10)
    assert (metrics["endless/reward"], metrics["mortal/reward"]) == (6, 3)


@pytest.mark.heavy
def test_a_bonus_that_is_never_negative_does_not_keep_the_agent_from_finishing():
    sizes = {"num_envs": 8, "rollout_length": 16, "num_minibatches": 1, "network": jaxrl.Network((16,))}
    agent = ppo.standard(Corridor(), learning_rate=0.01, addons={"icm": ICM(feature_size=4)}, **sizes)
    for seed in range(3):
        state, history = jaxrl.init(agent, jax.random.key(seed)), []
        for _ in range(60):
            state, metrics = jaxrl.step(agent, state)
            history.append([metrics["icm/reward"], metrics["episode_return"]])
        bonuses, returns = np.transpose(history)
        assert bonuses[1:].min() > 0
        assert np.nanmean(returns[30:]) > 0.9
