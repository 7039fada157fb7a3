"""The real MushroomRL and ML-Agents, set up to do the work of one of our agents."""

import itertools
import tempfile
from typing import Any

import gymnasium
import jax
import numpy as np
import torch

import jaxrl
from jaxrl import spaces
from tests.support.originals import import_mlagents

_ACTIVATIONS = {"tanh": torch.nn.Tanh, "relu": torch.nn.ReLU}


def mushroom_core(agent: Any, seed: int) -> Any:
    """MushroomRL's run loop, with the settings of the `ppo.mushroom` `agent`, on Gymnasium's env of the same name."""
    from mushroom_rl.core import Core, Environment, MDPInfo
    from mushroom_rl.utils.spaces import Box, Discrete

    env, is_gaussian = gymnasium.make(agent.env_spec.name), bool(agent.model.continuous_size)
    observed, acted = env.observation_space, env.action_space

    class Task(Environment):
        def reset(self, state: None = None) -> np.ndarray:
            return env.reset()[0]

        def step(self, action: np.ndarray) -> tuple[Any, ...]:
            obs, reward, terminated, _, info = env.step(action if is_gaussian else int(action[0]))
            return obs, reward, terminated, info

    env.reset(seed=seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    actions = Box(acted.low, acted.high) if is_gaussian else Discrete(acted.n)
    info = MDPInfo(Box(observed.low, observed.high), actions, agent.gamma, env.spec.max_episode_steps)
    return Core(mushroom_agent(agent, info), Task(info))


def mushroom_agent(agent: Any, info: Any, **changes: Any) -> Any:
    """MushroomRL's PPO with the settings of `agent`. `changes` are arguments of its constructor."""
    from mushroom_rl.algorithms.actor_critic import PPO
    from mushroom_rl.policy import BoltzmannTorchPolicy, GaussianTorchPolicy

    model, inputs = agent.model, info.observation_space.shape

    class Layers(torch.nn.Sequential):
        def __init__(self, input_shape: tuple[int], output_shape: tuple[int], **_: Any) -> None:
            widths, layers = [*input_shape, *model.network.hidden, *output_shape], []
            for pair in itertools.pairwise(widths):
                layers += [torch.nn.Linear(*pair), _ACTIVATIONS[model.network.activation]()]
            super().__init__(*layers[:-1])

    def adam(rate: float) -> dict[str, Any]:
        return {"class": torch.optim.Adam, "params": {"lr": rate}}

    if model.continuous_size:
        policy = GaussianTorchPolicy(Layers, inputs, (model.continuous_size,), np.exp(model.network.initial_log_std))
    else:
        policy = BoltzmannTorchPolicy(Layers, inputs, model.branches, model.network.inverse_temperature)
    settings = {
        "actor_optimizer": adam(agent.learning_rate),
        "critic_params": {
            "network": Layers,
            "input_shape": inputs,
            "output_shape": (1,),
            "loss": torch.nn.functional.mse_loss,
            "optimizer": adam(agent.critic_learning_rate),
            "batch_size": agent.critic_batch_size or 0,
        },
        "critic_fit_params": {
            "n_epochs": agent.critic_epochs,
            "epsilon": agent.critic_tolerance,
            "patience": agent.critic_patience,
            "validation_split": agent.critic_validation_split,
        },
        "n_epochs_policy": agent.num_epochs,
        "batch_size": agent.batch_size,
        "eps_ppo": agent.clip_range,
        "lam": agent.gae_lambda,
        "ent_coeff": agent.entropy_coefficient,
    }
    return PPO(info, policy, **settings | changes)


def mlagents_trainer(agent: Any) -> Any:
    """ML-Agents' trainer with its default settings and curiosity, for the spaces and the buffer size of `agent`."""
    import_mlagents()
    from mlagents.trainers import settings
    from mlagents.trainers.behavior_id_utils import BehaviorIdentifiers
    from mlagents.trainers.ppo.trainer import PPOTrainer
    from mlagents_envs import base_env

    kinds, chosen = settings.RewardSignalType, settings.TrainerSettings(summary_freq=10**9, checkpoint_interval=10**9)
    chosen.hyperparameters.buffer_size = agent.steps_per_update
    chosen.reward_signals[kinds.CURIOSITY] = settings.CuriositySettings()
    observed = [
        base_env.ObservationSpec(leaf.shape, (base_env.DimensionProperty.NONE,), base_env.ObservationType.DEFAULT, "")
        for leaf in spaces.leaves(agent.model.observation_space)
    ]
    spec = base_env.BehaviorSpec(observed, base_env.ActionSpec(agent.model.continuous_size, agent.model.branches))
    with tempfile.TemporaryDirectory() as folder:
        trainer = PPOTrainer("task", 1, chosen, True, False, 0, folder)
        identifiers = BehaviorIdentifiers.from_name_behavior_id("task")
        trainer.add_policy(identifiers, trainer.create_policy(identifiers, spec))
    return trainer


def mlagents_trajectories(rollout: jaxrl.Rollout, log_prob: np.ndarray, time_horizon: int) -> list[Any]:
    """`rollout` [T, B] of one vector and hybrid actions, cut as ML-Agents cuts it. `log_prob` is [T, B, C + K]."""
    from mlagents.trainers.torch_entities.action_log_probs import LogProbsTuple
    from mlagents.trainers.trajectory import AgentExperience, Trajectory
    from mlagents_envs.base_env import ActionTuple

    rollout, trajectories = jax.device_get(rollout), []
    length, width, size = rollout.sample.continuous.shape
    for env in range(width):
        steps = []
        for time in range(length):
            at = time, env
            action, scores = ActionTuple(), LogProbsTuple()
            # The original keeps one agent's row in each of these, without a batch axis.
            action._continuous, action._discrete = (part[at] for part in rollout.sample)
            scores._continuous, scores._discrete = np.split(log_prob[at], [size])
            ended, interrupted = bool(rollout.ended[at]), bool(rollout.truncated[at])
            experience = [rollout.obs[at]], float(rollout.reward[at]), ended, action, scores, [~rollout.mask[at]]
            steps.append(AgentExperience(*experience, 0 * action.discrete, interrupted, None, [], 0.0))
            if ended or len(steps) == time_horizon or time == length - 1:
                trajectories.append(Trajectory(steps, [rollout.next_obs[at]], [], str(env), "task"))
                steps = []
    return trajectories
