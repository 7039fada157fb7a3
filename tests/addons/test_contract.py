"""What every add-on promises in every recipe.

Each recipe has one agent that holds all the add-ons. Their weights are leaves, so switching one on compiles nothing.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose, assert_array_equal

import jaxrl
from jaxrl import ppo, spaces
from jaxrl.addons import ICM, AttractionKL, RepulsionKL, RewardSignal
from jaxrl.envs.jax.tasks import CueRecall
from tests.support.policies import random_policy

ENV, KEY, EPOCHS, MINIBATCHES = CueRecall(delay=2), jax.random.key(0), 3, 2
SPACES = spaces.from_gymnasium(ENV.observation_space), spaces.from_gymnasium(ENV.action_space)
PRIORS = [random_policy(*SPACES, seed=1, memory_size=2), random_policy(*SPACES, seed=2, hidden=(3, 3))]


class Counting(RewardSignal):
    """A user's own signal, which pays for the cue and counts its updates and their rows."""

    def init(self, key, model, num_envs):
        return jnp.zeros(2, jnp.int32)

    def reward(self, state, model, rollout):
        return rollout.obs[..., 0] ** 2

    def update(self, state, model, minibatch):
        return state + jnp.stack([1, minibatch.valid.sum()]), {"rows": minibatch.valid.sum()}


ADDONS = {
    "attraction": (lambda weight: AttractionKL(PRIORS, [1, 3], weight), ["loss"]),
    "counting": (lambda weight: Counting(strength=weight), ["reward", "rows"]),
    "curiosity": (lambda weight: ICM(weight, feature_size=2), ["reward", "forward_loss", "inverse_loss"]),
    "repulsion": (lambda weight: RepulsionKL(PRIORS, [1, 3], weight), ["loss"]),
}
"""Each add-on as a function of its weight, and its metrics."""

each_recipe = pytest.mark.parametrize(
    "recipe", ["standard", *(pytest.param(name, marks=pytest.mark.heavy) for name in ("mushroom", "mlagents"))]
)
each_addon = pytest.mark.parametrize("name", ADDONS)


def build(recipe, addons):
    sizes = {"num_envs": 2, "rollout_length": 8, "num_epochs": EPOCHS, "num_minibatches": MINIBATCHES}
    return getattr(ppo, recipe)(ENV, network=jaxrl.Network((4,)), addons=addons, learning_rate=0.01, **sizes)


def holding_all(recipe, *switched_on):
    return build(recipe, {name: make(float(name in switched_on)) for name, (make, _) in ADDONS.items()})


@functools.cache
def start(recipe):
    agent = holding_all(recipe)
    return jaxrl.collect(agent, jaxrl.init(agent, KEY))


def two_updates(agent, state, rollout):
    """Curiosity pays nothing in the first."""
    return jax.device_get(jaxrl.update(agent, jaxrl.update(agent, state, rollout)[0], rollout))


@functools.cache
def outcome(recipe, *switched_on):
    return two_updates(holding_all(recipe, *switched_on), *start(recipe))


def actor_weights(state):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves([state.params[p] for p in ("actor", "action")])])


@each_addon
@each_recipe
def test_an_addon_moves_the_policy_and_is_logged_apart_from_the_return(recipe, name):
    (state, metrics), (idle_state, idle_metrics) = outcome(recipe, name), outcome(recipe)
    assert abs(actor_weights(state) - actor_weights(idle_state)).max() > 1e-4
    assert not state.fault.found
    assert metrics["episode_return"] == idle_metrics["episode_return"]
    own = ADDONS[name][1]
    assert {key for key in metrics if key.startswith(f"{name}/")} == {f"{name}/{metric}" for metric in own}
    assert all(np.isfinite(metrics[f"{name}/{metric}"]) and metrics[f"{name}/{metric}"] != 0 for metric in own)
    assert idle_metrics[f"{name}/{own[0]}"] == 0


@each_recipe
def test_each_signal_is_updated_once_for_each_minibatch_of_the_policy(recipe):
    state, metrics = outcome(recipe, *ADDONS)
    assert_array_equal(state.addons["counting"], [2 * EPOCHS * MINIBATCHES, 2 * EPOCHS * 16])
    assert state.addons["curiosity"].opt_state[0].count == 2 * EPOCHS * MINIBATCHES
    assert metrics["counting/rows"] == 16 / MINIBATCHES


@each_recipe
def test_the_state_keeps_its_form_so_that_nothing_compiles_twice(recipe):
    state, rollout = start(recipe)
    after, _ = jaxrl.update(holding_all(recipe, *ADDONS), state, rollout)
    assert jax.tree.map(jax.typeof, after) == jax.tree.map(jax.typeof, state)
    assert jax.tree.structure(holding_all(recipe)) == jax.tree.structure(holding_all(recipe, *ADDONS))


@each_recipe
def test_a_saved_run_goes_on_as_it_would_have(recipe, tmp_path):
    agent, rollout = holding_all(recipe, *ADDONS), start(recipe)[1]
    state, _ = jaxrl.update(agent, *start(recipe))
    jaxrl.Run(agent, state).save(tmp_path / "run")
    loaded = jaxrl.load(tmp_path / "run", agent=agent)
    jax.tree.map(assert_array_equal, jaxrl.update(agent, loaded.state, rollout)[0], outcome(recipe, *ADDONS)[0])


@each_recipe
def test_addons_of_weight_zero_leave_no_trace(recipe):
    plain = build(recipe, {})
    state, metrics = two_updates(plain, jaxrl.init(plain, KEY), start(recipe)[1])
    idle_state, idle_metrics = outcome(recipe)
    assert_allclose(actor_weights(idle_state), actor_weights(state), atol=1e-5)
    assert_allclose(*(ravel_pytree(each.params["critic"])[0] for each in (idle_state, state)), atol=1e-5)
    for name, value in metrics.items():
        assert idle_metrics[name] == pytest.approx(value, abs=1e-5), name


@each_recipe
def test_a_row_with_every_action_masked_is_counted_and_gives_no_nan(recipe):
    state, rollout = start(recipe)
    mask = np.array(rollout.mask)
    mask[[1, 5], 0] = False
    state, metrics = two_updates(holding_all(recipe, *ADDONS), state, rollout.replace(mask=mask))
    assert metrics["empty_masks"] == 2
    assert not state.fault.found
    assert all(np.isfinite(value) for value in metrics.values())


@each_recipe
def test_filler_reaches_no_addon(recipe):
    state, rollout = start(recipe)
    valid = np.broadcast_to(np.arange(8)[:, None] < 6, (8, 2))

    def with_filler(value):
        obs, next_obs = (np.where(valid[..., None], x, np.float32(value)) for x in (rollout.obs, rollout.next_obs))
        return two_updates(
            holding_all(recipe, *ADDONS), state, rollout.replace(obs=obs, next_obs=next_obs, valid=valid)
        )

    (clean, metrics), (spoilt, _) = with_filler(0.5), with_filler(np.nan)
    jax.tree.map(assert_array_equal, clean, spoilt)
    assert not spoilt.fault.found
    assert clean.addons["counting"][1] == 2 * EPOCHS * 12
    assert metrics["counting/reward"] == pytest.approx(1 / 3)


def test_built_in_addons_are_stored_whole(tmp_path):
    agent = build("standard", {name: make(0.5) for name, (make, _) in ADDONS.items() if name != "counting"})
    state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), jax.eval_shape(jaxrl.init, agent, KEY))
    jaxrl.Run(agent, state).save(tmp_path / "run")
    jax.tree.map(assert_allclose, jaxrl.load(tmp_path / "run").agent.addons, agent.addons)
