"""Writing an on-policy agent's zip, and the attributes that every agent has. The zip names only stock classes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl import spaces
from jaxrl._base import Params
from jaxrl.core import TrainingParts, sb3_limits
from jaxrl.policies import Policy

from ... import adam
from ...formats import sb3_zip
from ...formats.pickle_writer import Global
from ...weights import StateDict
from . import classes, gym_spaces, keys, units, vec_normalize
from .units import Units

_LEARNING_RATE, _GAMMA = 3e-4, 0.99
_COEFFICIENTS = {
    "gamma": "gamma",
    "gae_lambda": "gae_lambda",
    "clip_range": "clip_range",
    "value_clip_range": "clip_range_vf",
    "entropy_coefficient": "ent_coef",
    "value_coefficient": "vf_coef",
    "max_grad_norm": "max_grad_norm",
}
"""Our settings, and the attributes of Stable-Baselines3's PPO that mean the same."""


def shares_extractor(params: Params) -> bool:
    """Whether the actor and the critic have equal image encoders. If so, they share one in the export."""
    actor, critic = (
        {k: x for k, x in params[name].items() if k.startswith("encoder_")} for name in ("actor", "critic")
    )
    return jax.tree.all(jax.tree.map(np.array_equal, actor, critic))


def state_dict(policy: Policy, params: Params) -> StateDict:
    """Return the state_dict for `params`, which may hold only the actor or the critic. `policy` gives the layout."""
    network, space = policy.model.network, policy.model.observation_space
    depths = len(network.hidden), len(network.of_critic.hidden)
    actor, critic = keys.actor_critic(shares_extractor(policy.params), bool(network.memory_size), depths)
    state = critic.arrange(space, params["critic"], {"value": params["value"]}) if "critic" in params else {}
    return state | (actor.arrange(space, params["actor"], params["action"]) if "actor" in params else {})


def normalizer(policy: Policy, parts: TrainingParts) -> bytes | None:
    """Return the pickle of the agent's `VecNormalize`, or None if it needs none."""
    gamma = _settings(parts).get("gamma", _GAMMA)
    gamma = adam.value_at(parts.settings["gamma"], parts.steps) if parts.q_ensemble else gamma
    in_file = Units.of(policy.model)
    # Its replay buffer takes raw observations from VecNormalize, so any image has to be transposed before that.
    space = in_file.space if sb3_limits.is_off_policy(policy.model) else policy.model.observation_space
    return vec_normalize.write(in_file.theirs(policy), space, gamma, parts.steps)


def agent(policy: Policy, parts: TrainingParts, order: Sequence[str], text: str) -> bytes:
    """Return the agent's zip. `order` lists the keys of the parameters in the optimiser's order."""
    model, in_file = policy.model, Units.of(policy.model)
    kind: classes.Kind = "recurrent" if model.network.memory_size else "maskable" if units.is_maskable(model) else "ppo"
    state = state_dict(policy, in_file.theirs(policy).params)
    trained = parts.policy_groups[0] if parts.policy_groups else None
    parameters = {key: state[key] for key in order}
    optimizer = adam.state_dict(parameters, lambda tree: state_dict(policy, tree), trained, parts.steps, _LEARNING_RATE)
    data = attributes(policy, parts, kind, policy_kwargs(policy, "vf", shares_extractor(policy.params)), optimizer)
    saved = sb3_zip.Saved(data | _settings(parts), state, normalizer(policy, parts))
    return sb3_zip.write(saved, {"policy.optimizer": optimizer}, text)


def attributes(
    policy: Policy, parts: TrainingParts, kind: classes.Kind, options: dict[str, Any], optimizer: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the attributes that every agent needs.

    `options` are its `policy_kwargs`, and `optimizer` is the actor's.
    """
    model, in_file = policy.model, Units.of(policy.model)
    policy_class = classes.policy_class(kind, bool(model.images), isinstance(model.observation_space, spaces.Dict))
    return {
        "policy_class": sb3_zip.pickled(Global(policy_class)),
        "observation_space": sb3_zip.pickled(gym_spaces.write(in_file.space)),
        "action_space": sb3_zip.pickled(gym_spaces.write(model.action_space)),
        "policy_kwargs": sb3_zip.pickled(options),
        "verbose": 0,
        "n_envs": 1,
        "num_timesteps": parts.steps,
        "learning_rate": optimizer["param_groups"][0]["lr"],
    }


def policy_kwargs(policy: Policy, critic: str, shares: bool) -> dict[str, Any]:
    """Return `policy_kwargs`. `critic` is "vf" or "qf", and `shares` says whether it uses the actor's extractor."""
    model, network = policy.model, policy.model.network
    options: dict[str, Any] = {"net_arch": {"pi": list(network.hidden), critic: list(network.of_critic.hidden)}}
    if network.activation in classes.ACTIVATIONS:  # Another can occur only without hidden layers.
        options["activation_fn"] = Global(classes.ACTIVATIONS[network.activation])
    if model.images:
        width = "cnn_output_dim" if isinstance(model.observation_space, spaces.Dict) else "features_dim"
        options["features_extractor_kwargs"] = {width: network.encoder_size or network.hidden[0]}
        options["share_features_extractor"] = shares
        options["normalize_images"] = Units.of(model).normalize_images
    if network.memory_size:
        depth = network.memory_layers
        options |= {"lstm_hidden_size": network.memory_size // (2 * depth), "n_lstm_layers": depth}
    return options


def _settings(parts: TrainingParts) -> dict[str, Any]:
    """Return a run's settings as PPO's attributes, with each schedule's current value. Without a run, none."""
    if not parts.policy_groups:
        return {}
    given = parts.settings
    clocks = {"gae_lambda": parts.updates, "num_epochs": parts.updates, "batch_size": parts.epochs}

    def now(name: str) -> float:
        count = clocks.get(name, parts.gradient_steps) if name in parts.own_clocks else parts.steps
        # As with the learning rate, a clip range that has run down to zero would stop all learning.
        return (adam.learning_rate if name.endswith("clip_range") else adam.value_at)(given[name], count)

    settings = {theirs: now(ours) for ours, theirs in _COEFFICIENTS.items() if given[ours] is not None}
    if given["target_kl"] is not None:  # Stable-Baselines3 stops at 1.5 times its target.
        settings["target_kl"] = now("target_kl") / 1.5
    rows, minibatches = given["num_envs"] * given["rollout_length"], given["num_minibatches"]
    return {
        "n_envs": given["num_envs"],
        "n_steps": given["rollout_length"],
        "n_epochs": int(now("num_epochs")),
        "batch_size": rows // minibatches if minibatches else int(now("batch_size")),
        "normalize_advantage": given["normalize_advantages"],
        "max_grad_norm": math.inf,
        **settings,
    }
