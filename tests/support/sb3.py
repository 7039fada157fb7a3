"""Agents of the real Stable-Baselines3 on any spaces, and how a policy of ours compares with one."""

import gymnasium
import jax
import numpy as np
import torch
from gymnasium.vector.utils import batch_space
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from jaxrl import spaces
from tests.support.q_functions import q_values, unit_actions

ROWS, STEPS = 6, 3


class Noise(gymnasium.Env):
    """Random observations and rewards. Its mask allows everything."""

    def __init__(self, observed, acted):
        self.observation_space, self.action_space = observed, acted
        observed.seed(0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 5 * self.np_random.random(), self.np_random.random() < 0.2, False, {}

    def action_masks(self):
        return np.ones(sum(spaces.branches(spaces.from_gymnasium(self.action_space))), bool)


def vec_env(observed, acted):
    return DummyVecEnv([lambda: Noise(observed, acted)])


def saved_agent(folder, algorithm, observed, acted, policy="MlpPolicy", normalize=None, use_sde=False, **options):
    """An agent that has taken a few steps, with noise on its weights, and the hints that load `folder / model.zip`."""
    env, is_off_policy = vec_env(observed, acted), algorithm.__name__ in ("SAC", "TD3", "DDPG", "TQC")
    env = algorithm._wrap_env(env) if is_off_policy else env  # Its replay needs images transposed first.
    env = env if normalize is None else VecNormalize(env, **normalize)
    sizes = {"buffer_size": 16} if is_off_policy else {"n_steps": 8}
    sizes |= {"batch_size": 8, "n_epochs": 1} if "PPO" in algorithm.__name__ else {}
    options = {"net_arch": [5]} | options | ({} if is_off_policy else {"ortho_init": False})
    agent = algorithm(policy, env, seed=0, policy_kwargs=options, **sizes, **({"use_sde": True} if use_sde else {}))
    agent.learn(8)
    with torch.no_grad():
        for weight in agent.policy.parameters():
            weight += torch.randn_like(weight) * (0.02 if weight.numel() > 1000 else 0.3)
    agent.save(folder / "model.zip")
    if normalize is None:
        return agent, {}
    env.save(folder / "vecnormalize.pkl")
    return agent, {"normalizer": folder / "vecnormalize.pkl"}


def observations(space):
    batch = batch_space(space, ROWS)
    batch.seed(1)
    return [batch.sample() for _ in range(STEPS)]


def assert_same_behaviour(policy, agent, space, masked=False):
    """The same deterministic actions and, with any critics, values in the env's units, over several steps."""
    normalizer, random = agent.get_vec_normalize_env(), np.random.default_rng(0)
    memory, state = policy.initial_memory(ROWS), None
    for step, obs in enumerate(observations(space)):
        seen = obs if normalizer is None else normalizer.normalize_obs(obs)
        mask = _mask(policy.model.branches, random) if masked else None
        if policy.model.streams and not step:
            np.testing.assert_allclose(policy.value(obs), _values(agent, seen, normalizer), rtol=2e-4, atol=2e-4)
        if policy.q_function is not None and not step:
            ours, theirs = q_values(policy, obs), _q_values(agent, seen, normalizer)
            np.testing.assert_allclose(ours, theirs, rtol=2e-4, atol=2e-4)
        expected, state = agent.predict(seen, state, deterministic=True, **({"action_masks": mask} if masked else {}))
        action, memory = policy.act(obs, mask=mask, memory=memory)
        np.testing.assert_allclose(action, expected, atol=5e-5)
        if memory is not None:
            np.testing.assert_allclose(memory, np.stack(state).transpose(2, 1, 0, 3).reshape(ROWS, -1), atol=5e-5)


def _mask(branches, random):
    scores = [random.random((ROWS, size)) for size in branches]
    return np.concatenate([(x > 0.6) | (x == x.max(1, keepdims=True)) for x in scores], 1)


@torch.no_grad()
def _values(agent, seen, normalizer):
    arguments = [agent.policy.obs_to_tensor(seen)[0]]
    if lstm := getattr(agent.policy, "lstm_actor", None):
        arguments += [(torch.zeros(lstm.num_layers, ROWS, lstm.hidden_size),) * 2, torch.zeros(ROWS)]
    values = agent.policy.predict_values(*arguments).numpy()[:, 0]
    return values if normalizer is None else normalizer.unnormalize_reward(values)


@torch.no_grad()
def _q_values(agent, seen, normalizer):
    obs = agent.policy.obs_to_tensor(seen)[0]
    action = torch.as_tensor(unit_actions(ROWS, int(np.prod(agent.action_space.shape))))
    values = torch.stack([torch.cat(critic(obs, action), 1).T for critic in (agent.critic, agent.critic_target)])
    return values.numpy() if normalizer is None else normalizer.unnormalize_reward(values.numpy())


def as_tensors(obs):
    return jax.tree.map(torch.as_tensor, obs)
