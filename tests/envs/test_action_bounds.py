"""With the defaults, PPO explores within any finite action bounds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box

import jaxrl
from jaxrl import Network, ppo
from tests.support.ordinary_envs import Showing

INF = np.inf


def box(low, high):
    return Box(np.float32(low), np.float32(high))


def first_actions(agent):
    return jaxrl.collect(agent, jaxrl.init(agent, jax.random.key(0)))[1].action.reshape(512, -1)


def test_the_first_actions_spread_over_finite_bounds_and_leave_the_others_alone():
    acted = box([15, -900, 0, -INF, 40, -INF, 7], [30, 900, 0.001, INF, INF, 1, 7])
    actions = first_actions(ppo.standard(lambda: Showing(acted=acted)))
    quartiles = np.quantile(actions, [0.25, 0.75], axis=0)  # Those of a unit normal are ±0.674.
    center, scale = np.array([22.5, 0, 0.0005, 0, 40, 0, 7]), np.array([3.75, 450, 0.00025, 1, 1, 1, 0])
    expected = np.clip(center + np.array([[-0.674], [0.674]]) * scale, acted.low, acted.high)
    assert (np.abs(quartiles - expected) <= 0.2 * scale).all()
    assert actions[:, 3].max() > 2


@pytest.mark.parametrize(
    ("acted", "fitted"),
    [
        (box([15], [30]), 2.0),
        (box([-0.4], [0.4]), 2.0),
        (box([-2, -1], [2, 1]), None),
        (box([-1], [1]), None),
        (box([-INF, 0], [INF, INF]), None),
        (box([-3e38], [3e38]), None),
        (Box(np.iinfo(np.int64).min, np.iinfo(np.int64).max, (1,), np.int64), None),
        (box([-INF, 15], [INF, 30]), "fit"),
    ],
)
def test_the_range_that_a_builder_chooses(acted, fitted):
    assert ppo.standard(lambda: Showing(acted=acted)).network.action_range == fitted


def test_a_given_range_and_the_originals_recipes_mean_what_they_did():
    def make():
        return Showing(acted=box([15], [30]))

    with pytest.warns(UserWarning, match=r"lies in \[15, 30\], but the network's outputs start near 0"):
        assert (first_actions(ppo.standard(make, network=Network(action_range=None))) == 15).all()
    with pytest.warns(UserWarning, match="train a new network with action_range='fit'"):
        assert ppo.mushroom(make).network.action_range is None
    with pytest.warns(UserWarning, match="outputs start near 0"):  # Its log σ is clipped in the env's units.
        assert ppo.standard(make, target="policies").network.action_range is None
    assert ppo.standard(make, network=Network(action_range=1)).network.action_range == 1
    assert ppo.standard(make, target="mlagents").network.action_range == 3
    assert ppo.standard(make, target="mushroom").network.action_range == 2
    assert ppo.mlagents(make).network.action_range == 3


class Aim(jaxrl.Env):
    """Pays for being near an action that lies 47%, 85% and 20% of the way between the bounds of three axes."""

    observation_space = Box(0, 1, (1,))
    action_space = box([15, -900, 0], [30, 900, 0.001])
    max_episode_steps = 10

    def reset(self, key):
        return jnp.zeros(1), jnp.zeros(1)

    def step(self, key, state, action):
        return state, state, -self.miss(action).mean(), False, False

    def miss(self, action):
        low, high = self.action_space.low, self.action_space.high
        return abs((action - low) / (high - low) - np.float32([7 / 15, 0.85, 0.2]))


@pytest.mark.heavy
def test_the_defaults_learn_a_best_action_within_far_wide_and_narrow_bounds():
    run = jaxrl.train(ppo.standard(Aim()), 200_000, progress=False)
    assert Aim().miss(run.policy.act(np.zeros((1, 1), np.float32))[0][0]).max() < 0.05
