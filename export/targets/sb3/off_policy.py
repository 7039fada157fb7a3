"""Writing a squashed Gaussian policy as Stable-Baselines3's SAC, and a squashed deterministic one as its TD3."""

import warnings
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from jaxrl import spaces
from jaxrl._base import PyTree
from jaxrl.core import Trained, TrainingParts
from jaxrl.policies import Policy

from ... import adam, folding, layers, q_networks, weights
from ...formats import pickle_writer, sb3_zip
from ...verification import Inputs, Outputs, in_env_units
from ...weights import StateDict
from . import classes, keys, writing
from .off_policy_modules import OffPolicy
from .units import Units

_LEARNING_RATES = {"sac": 3e-4, "td3": 1e-3}
_NOISE_SCALE = 0.1


def adapt(policy: Policy, parts: TrainingParts) -> Policy:
    """Keep a running reward scale for `VecNormalize`, and fold any fixed scale into the critics and the temperature."""
    policy = folding.with_state_std(policy)
    if policy.q_function is None:
        return policy.replace(value_scale=1.0)
    scale = float(policy.value_scale) if parts.settings.get("normalize_rewards", True) else 1.0
    if parts.settings.get("normalize_rewards"):
        scale *= float(parts.settings["reward_strength"]) or 1.0
    policy = policy.replace(q_function=q_networks.of_env_rewards(policy.q_function, "sb3"))
    return folding.with_q_scale(policy, scale)


def module(policy: Policy) -> OffPolicy:
    in_file = Units.of(policy.model)
    theirs = in_file.theirs(_completed(policy))
    assert theirs.q_function is not None
    state = keys.off_policy_actor(policy.model, theirs.params) | keys.q_function(policy.model, theirs.q_function)
    return layers.build(lambda: OffPolicy(theirs, in_file), state)


def run(module: Any, policy: Policy, inputs: Inputs) -> Outputs:
    model = policy.model
    obs = spaces.join(model.observation_space, map(layers.tensor, inputs.obs))
    outputs = Outputs(in_env_units(model, module(obs, True), 1.0))
    if _kind(policy) == "sac":
        mean, log_std, _ = module.actor.get_action_dist_params(obs)
        outputs = outputs._replace(mean=mean, log_std=log_std)
    if not hasattr(module, "critic"):  # TorchScript has only the actor.
        return outputs
    action = layers.tensor(q_networks.probe(model, len(inputs.obs[0])))
    values = torch.cat([*module.critic(obs, action), *module.critic_target(obs, action)], 1)
    return outputs._replace(q_values=values * float(policy.value_scale))


def agent(policy: Policy, parts: TrainingParts, text: str) -> bytes:
    """Return the agent's zip, with the description `text`."""
    model, kind, built = policy.model, _kind(policy), module(policy)
    if policy.q_function is None:
        warnings.warn(
            f"The policy has no Q-networks that {kind.upper()} can hold, so the zip gets untrained ones. It acts as "
            "the policy does, but further training will first make it worse.",
            stacklevel=2,
        )
    state = {key: tensor.numpy() for key, tensor in built.state_dict().items()}
    has_run = parts.q_ensemble is not None

    def optimizer(written: StateDict, arrange: Callable[[PyTree], StateDict], trained: Trained | None) -> Any:
        return adam.state_dict(written, arrange, trained, parts.steps, _LEARNING_RATES[kind])

    actor, critic = (weights.prefixed(name, weights.unprefixed(state, name)) for name in ("actor", "critic"))
    others = {
        "actor.optimizer": optimizer(
            actor, lambda params: keys.off_policy_actor(model, params), parts.actors[0] if has_run else None
        ),
        "critic.optimizer": optimizer(critic, lambda params: keys.critic("critic", model, params), parts.q_ensemble),
    }
    options = writing.policy_kwargs(policy, "qf", shares=False) | {"n_critics": len(built.critic.q_networks)}
    data = writing.attributes(policy, parts, kind, options, others["actor.optimizer"]) | _settings(parts, kind)
    if kind == "td3":
        data["action_noise"] = _action_noise(policy, parts)
    else:
        attributes, variables = _temperature(policy, parts)
        data, others[sb3_zip.VARIABLES] = data | attributes, variables
        if "log_ent_coef" in variables:
            others["ent_coef_optimizer"] = optimizer(variables, lambda x: {"log_ent_coef": x}, parts.temperature)
    return sb3_zip.write(sb3_zip.Saved(data, state, writing.normalizer(policy, parts)), others, text)


def _kind(policy: Policy) -> classes.Kind:
    return "td3" if policy.model.network.std == "none" else "sac"


def _completed(policy: Policy) -> Policy:
    """Add new critics if the policy has none. TD3 gets a target actor, and SAC gets none."""
    q_function = policy.q_function or q_networks.new(policy.model, 2)
    actor_target = (q_function.actor_target or policy.params) if _kind(policy) == "td3" else None
    return policy.replace(q_function=q_function.replace(actor_target=actor_target))


def _temperature(policy: Policy, parts: TrainingParts) -> tuple[dict[str, Any], StateDict]:
    """Return SAC's attributes and variables for the temperature. Without a run, it is taken to be learned."""
    given = parts.settings if parts.q_ensemble else {}
    wanted = given.get("target_entropy")
    attributes = {"target_entropy": float(-policy.model.continuous_size if wanted is None else wanted)}
    if given.get("temperature") is not None:
        fixed = adam.value_at(given["temperature"], parts.steps) / (float(given["reward_strength"]) or 1.0)
        return attributes | {"ent_coef": fixed}, {"ent_coef_tensor": np.array(fixed, np.float32)}
    learned = None if policy.q_function is None else policy.q_function.log_temperature
    variable = np.zeros(1, np.float32) if learned is None else np.asarray(learned)
    return attributes | {"ent_coef": "auto"}, {"log_ent_coef": variable}


def _action_noise(policy: Policy, parts: TrainingParts) -> dict[str, str]:
    """Return TD3's `action_noise`. Without one, Stable-Baselines3 would not explore at all."""
    scale = adam.value_at(parts.settings["noise_scale"], parts.steps) if parts.q_ensemble else _NOISE_SCALE
    shape = spaces.leaves(policy.model.action_space)[0].shape
    arguments = pickle_writer.shaped(np.zeros(shape)), pickle_writer.shaped(np.full(shape, scale))
    return sb3_zip.pickled(pickle_writer.Call("stable_baselines3.common.noise.NormalActionNoise", arguments))


def _settings(parts: TrainingParts, kind: classes.Kind) -> dict[str, Any]:
    """Return a run's settings as the agent's attributes, with each schedule's current value. Without a run, none."""
    if parts.q_ensemble is None:
        return {}
    given = parts.settings

    def now(name: str) -> float:
        return adam.value_at(given[name], parts.steps)

    usual = {"critic_learning_rate": None, "max_grad_norm": None} | ({"target_period": 1} if kind == "td3" else {})
    if lost := [name for name, value in usual.items() if given[name] != value]:
        warnings.warn(
            f"Stable-Baselines3 has no {' or '.join(lost)}, so further training there will not use that.", stacklevel=2
        )
    settings = {name: given[name] for name in ("buffer_size", "batch_size", "learning_starts")}
    settings |= {"n_envs": given["num_envs"], "gamma": now("gamma"), "tau": now("tau")}
    settings |= {"_n_updates": parts.gradient_steps} | _rhythm(parts, given["target_period"] if kind == "sac" else 1)
    if kind == "sac":
        return settings | {"target_update_interval": given["target_period"]}
    noise, clip = now("target_noise"), now("target_noise_clip")
    noise, clip = (noise, clip) if noise else (0.1, 0.0)  # As its DDPG does: older PyTorch draws no noise of size 0.
    return settings | {"policy_delay": given["policy_delay"], "target_policy_noise": noise, "target_noise_clip": clip}


def _rhythm(parts: TrainingParts, target_period: int) -> dict[str, int]:
    """Return the `train_freq` and `gradient_steps` that keep the run's ratio of updates to env steps.

    Stable-Baselines3 counts one step of all envs as one. Its SAC restarts the count towards a target update each time
    that it trains, so `gradient_steps` must be a multiple of `target_period`.
    """
    each = Fraction(parts.settings["gradient_steps"], parts.settings["update_period"])
    if each == 1 and target_period == 1:
        return {"train_freq": 1, "gradient_steps": -1}  # One for each transition, with any number of envs.
    periods = each * parts.settings["num_envs"] / target_period
    return {"train_freq": periods.denominator, "gradient_steps": periods.numerator * target_period}
