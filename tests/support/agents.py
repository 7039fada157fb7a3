"""Small envs and agents that the tests of the step and of training share, so that each compiles once."""

import contextlib
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete

import jaxrl
from jaxrl import maddpg, ppo, sac, td3
from jaxrl.addons import ICM, AttractionKL, LossTerm
from jaxrl.losses import masked_mean
from jaxrl.schedules import Linear

TINY = jaxrl.Network(hidden=(8,))
step = jax.jit(jaxrl.step)


class Drift(jaxrl.Env):
    """A noisy walk whose observations keep growing. At the time `at` it adds `in_reward` and `in_obs`, such as NaN."""

    at: float = -1.0
    in_reward: float = 0.0
    in_obs: float = 0.0

    observation_space = Box(-np.inf, np.inf, (2,))
    action_space = Discrete(2)

    def reset(self, key):
        return jnp.zeros(()), jnp.zeros(2)

    def step(self, key, time, action):
        time += 1
        obs = jnp.stack([time + jnp.where(time == self.at, self.in_obs, 0.0), jax.random.normal(key)])
        return time, obs, action + jnp.where(time == self.at, self.in_reward, 0.0), False, False


def worst_half_loss(log_prob, old_log_prob, advantages, clip_range, mask):
    """The mean surrogate over the worse half of a minibatch, which cannot be put together from its parts."""
    return -jnp.sort((jnp.exp(log_prob - old_log_prob) * advantages).ravel())[: mask.size // 2].mean()


def one_step_advantages(rewards, values, next_values, terminated, truncated, gamma, gae_lambda):
    """TD errors. The targets are centred over the whole rollout, so they cannot be worked out env by env."""
    targets = rewards + gamma * (1 - terminated) * next_values
    return targets - values, targets - targets.mean()


class ReturnHead(LossTerm):
    """An auxiliary head that predicts the return from the actor's features."""

    def init(self, key, model, num_envs):
        return nn.Dense(1).init(key, jnp.zeros(model.embedding_size))

    def loss(self, policy, minibatch, distribution, prepared, params):
        errors = nn.Dense(1).apply(params, minibatch.embedding)[..., 0] - minibatch.returns
        return masked_mean(errors**2, minibatch.valid)


def drifting(env=None, **settings):
    sizes = {"num_envs": 2, "rollout_length": 8, "num_minibatches": 2, "num_epochs": 2, "network": TINY}
    return ppo.standard(env or Drift(), **sizes | {"normalize_observations": True, "target_kl": 1e9} | settings)


def cartpole(env="CartPole-v1", **settings):
    """32 steps an update, with annealing and both normalisers."""
    sizes = {"num_envs": 2, "rollout_length": 16, "num_minibatches": 2, "num_epochs": 2, "network": TINY}
    extras = {"learning_rate": Linear(1e-2), "normalize_observations": True, "normalize_rewards": True}
    return ppo.standard(env, **sizes | extras | settings)


@functools.cache
def every_algorithm():
    """One agent of each builder, with as many parts as it takes, and 16 steps an update."""
    sizes = {"num_envs": 2, "rollout_length": 8, "network": TINY}
    replay = {"buffer_size": 64, "batch_size": 8, "update_period": 8}
    remembering = sizes | {"network": jaxrl.Network(hidden=(8,), memory_size=4)}
    curious = {"addons": {"curiosity": ICM(feature_size=4, num_layers=1)}, "learning_rate": Linear(1e-2)}
    model = ppo.standard("Pendulum-v1", network=TINY).model
    weights = jax.tree.map(lambda x: np.full(x.shape, 0.1, x.dtype), jax.eval_shape(model.init, jax.random.key(0)))
    guided = {"prior": AttractionKL([jaxrl.Policy(model, weights, (None,))])}
    normalized = {"normalize_observations": True, "normalize_rewards": True}
    return {
        "ppo": ppo.standard("CueRecall", **remembering, **curious, num_minibatches=1, normalize_observations=True),
        "ppo-mushroom": ppo.mushroom("Pendulum-v1", **sizes, batch_size=8, addons=guided),
        "ppo-mlagents": ppo.mlagents("CartPole-v1", **sizes, batch_size=8, normalize_observations=True),
        "maddpg": maddpg.standard("simple_speaker_listener", **sizes, **replay),
        "gasil": maddpg.gasil("Miscoordination", **sizes, **replay, best_episodes=2, expert_batch_size=4),
        "mappo": ppo.multiagent("simple_speaker_listener", **sizes, num_minibatches=1, num_epochs=1),
        "sac": sac.standard("CueRecall", **remembering, **curious, **replay, learning_starts=16, sequence_length=4),
        "td3": td3.standard("Pendulum-v1", **sizes, **replay, **normalized, learning_starts=16),
    }


ALGORITHMS = ["ppo", "ppo-mushroom", "ppo-mlagents", "maddpg", "gasil", "mappo", "sac", "td3"]


def assert_identical(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, mine), theirs in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(mine, theirs, jax.tree_util.keystr(path), strict=True)


def assert_close(actual, expected, tolerance=1e-5):
    """To float32 rounding, at the scale of each leaf."""
    for (path, mine), theirs in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        margin = tolerance * max(np.abs(np.nan_to_num(np.float64(theirs))).max(initial=0), 1)
        np.testing.assert_allclose(mine, theirs, rtol=0, atol=margin, err_msg=jax.tree_util.keystr(path))


def untimed(metrics):
    return {name: values for name, values in metrics.items() if name not in ("seconds", "steps_per_second")}


@contextlib.contextmanager
def compilations():
    """A list with an entry for each program that is compiled, or fetched from the persistent cache."""
    seen = []

    def listen(event, seconds, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
