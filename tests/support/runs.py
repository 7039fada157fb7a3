"""Short training runs, each compiled once and shared by the tests."""

import functools

import jax

import jaxrl
from jaxrl import Network, maddpg, ppo
from jaxrl.schedules import Linear, Power

SMALL = Network(hidden=(8, 8))
_REPLAY = {"num_envs": 2, "rollout_length": 25, "buffer_size": 200, "batch_size": 16, "update_period": 25}


def trained(agent, updates=3):
    state, step = jaxrl.init(agent, jax.random.key(0)), jax.jit(jaxrl.step)
    for _ in range(updates):
        state, _ = step(agent, state)
    return jaxrl.Run(agent, state)


@functools.cache
def pendulum():
    """MushroomRL's recipe with schedules and a normaliser that clips: 3 updates of 2 epochs of 2 minibatches."""
    schedules = {"clip_range": Linear(0.3, 0.1, 40), "entropy_coefficient": Power(0.1, 0.001, 0.5)}
    sizes = {"num_envs": 2, "rollout_length": 16, "num_epochs": 2, "batch_size": 16, "critic_epochs": 3}
    rates = {"learning_rate": 0.01, "critic_learning_rate": 0.02, "gamma": 0.9}
    return trained(
        ppo.mushroom("Pendulum-v1", normalize_observations=True, network=SMALL, **schedules, **sizes, **rates)
    )


@functools.cache
def cartpole():
    """The standard recipe with both normalisers, and a learning rate that has run down to zero."""
    sizes = {"num_envs": 2, "rollout_length": 16, "num_epochs": 2, "num_minibatches": 2}
    scaling = {"normalize_observations": True, "normalize_rewards": True, "learning_rate": Linear(0.01, 0.0, 96)}
    return trained(ppo.standard("CartPole-v1", network=SMALL, target="pytorchrl", **sizes, **scaling))


@functools.cache
def ddpg():
    return trained(maddpg.standard("Pendulum-v1", network=SMALL, tau=0.3, critic_learning_rate=0.02, **_REPLAY))


@functools.cache
def gasil():
    """Three agents that share one actor and one critic, both with batch norm."""
    network = Network(hidden=(8, 8), batch_norm=True)
    return trained(maddpg.gasil("simple_spread", shared=True, network=network, best_episodes=2, **_REPLAY))
