"""Faults that other RL libraries have shipped, where they cut across several features."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete
from numpy.testing import assert_array_equal

import jaxrl
from jaxrl import maddpg, ppo
from jaxrl.addons import ICM, RewardSignal
from jaxrl.core.stepping import state_shapes
from jaxrl.training import engines
from jaxrl.training.history import Tally
from tests.support import agents as toys
from tests.support.teams import zeros

LINEAR = jaxrl.Network(hidden=())


class StepCount(jaxrl.Env):
    observation_space, action_space = Box(0, 3, (1,)), Discrete(2)
    max_episode_steps = 3

    def reset(self, key):
        return jnp.zeros(1), jnp.zeros(1)

    def step(self, key, time, action):
        return time + 1, time + 1, 0.0, False, False


class Witness(RewardSignal):
    """Its state is the rewards of the last minibatch, in the order in which they came."""

    def init(self, key, model, num_envs):
        return jnp.zeros((1, 12))

    def reward(self, state, model, rollout):
        return rollout.reward

    def update(self, state, model, minibatch):
        return minibatch.reward, {}


def witnessed():
    sizes = {"num_envs": 1, "rollout_length": 12, "num_minibatches": 1, "num_epochs": 1}
    agent = ppo.standard(StepCount(), **sizes, network=LINEAR, addons={"witness": Witness()})
    return agent, *jaxrl.collect(agent, zeros(state_shapes(agent)))


def test_curiosity_and_replay_get_the_last_observation_of_a_time_limit():
    agent, _, rollout = witnessed()
    learner = maddpg.standard(StepCount(), num_envs=1, network=LINEAR, buffer_size=12, batch_size=1)
    replay = jax.jit(type(learner).store)(learner, zeros(state_shapes(learner)), rollout).replay
    assert_array_equal(np.ravel(replay.rows.next_obs), [1, 2, 3] * 4)

    # With a forward model that predicts 0 and φ(s) = swish(s), the error is ½·swish(s′)².
    icm = ICM(1e-3, feature_size=1, num_layers=1)
    state = zeros(jax.eval_shape(lambda: icm.init(jax.random.key(0), agent.model, 1)))
    state.params["encoder"]["dense_0"]["kernel"][:] = 1
    paid = jax.jit(lambda state: icm.reward(state, agent.model, rollout))(state.replace(updated=True))
    after = np.array([1, 2, 3] * 4)
    np.testing.assert_allclose(np.ravel(paid), 0.5 * (after / (1 + np.exp(-after))) ** 2, rtol=1e-6)


def test_successive_updates_shuffle_differently():
    agent, state, rollout = witnessed()
    orders = []
    for _ in range(2):
        state, _ = jaxrl.update(agent, state, rollout.replace(reward=np.arange(12, dtype=np.float32)[:, None]))
        orders.append(np.ravel(state.addons["witness"]).tolist())
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(12))
    assert orders[0] != orders[1]


def test_what_64_seeds_return_from_a_hundred_million_steps_is_no_larger_than_what_they_took():
    agent = toys.cartpole()
    state = state_shapes(agent)
    tally = Tally.empty(len(engines.metric_names(agent, state)))
    taken = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((64, *leaf.shape), leaf.dtype), (state, tally))
    chunk = jax.vmap(lambda state, tally: engines.run_updates(agent, state, tally, 10**8 // agent.steps_per_update))
    assert jax.tree.map(np.shape, jax.eval_shape(chunk, *taken)) == jax.tree.map(np.shape, taken)
