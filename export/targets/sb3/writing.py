"""An on-policy agent as Stable-Baselines3 saves one, and what any of its agents has. Only stock classes are named."""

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
from ...formats.pickles import Global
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
"""Our settings, and the attributes of its PPO that mean the same."""


def shares_extractor(params: Params) -> bool:
    """Whether the actor and the critic have the same image encoders, which they then go on sharing."""
    actor, critic = (
        {k: x for k, x in params[name].items() if k.startswith("encoder_")} for name in ("actor", "critic")
    )
    return jax.tree.all(jax.tree.map(np.array_equal, actor, critic))


def state_dict(policy: Policy, params: Params) -> StateDict:
    """The entries for those of the actor and the critic that `params`, which are laid out as `policy`'s, hold."""
    network, space = policy.model.network, policy.model.observation_space
    depths = len(network.hidden), len(network.of_critic.hidden)
    actor, critic = keys.actor_critic(shares_extractor(policy.params), bool(network.memory_size), depths)
    state = critic.arrange(space, params["critic"], {"value": params["value"]}) if "critic" in params else {}
    return state | (actor.arrange(space, params["actor"], params["action"]) if "actor" in params else {})


def normalizer(policy: Policy, parts: TrainingParts) -> bytes | None:
    """The pickle of the `VecNormalize` that the agent needs, if any."""
    gamma = _settings(parts).get("gamma", _GAMMA)
    gamma = adam.value_at(parts.settings["gamma"], parts.steps) if parts.q_ensemble else gamma
    in_file = Units.of(policy.model)
    # Its replay buffer takes raw observations from VecNormalize, so any image has to be transposed before that.
    space = in_file.space if sb3_limits.is_off_policy(policy.model) else policy.model.observation_space
    return vec_normalize.write(in_file.theirs(policy), space, gamma, parts.steps)


def agent(policy: Policy, parts: TrainingParts, order: Sequence[str], text: str) -> bytes:
    """The zip. `order` has the keys of the parameters as the optimiser counts them."""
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
    """Those that every agent needs. `options` are its `policy_kwargs`, and `optimizer` is the actor's state_dict."""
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
    """`critic` is the name of the critic's widths, and `shares` whether it has the actor's features extractor."""
    model, network = policy.model, policy.model.network
    options: dict[str, Any] = {"net_arch": {"pi": list(network.hidden), critic: list(network.of_critic.hidden)}}
    if network.activation in classes.ACTIVATIONS:  # Any other is that of a network without hidden layers.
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
    """Those of an on-policy run, with each schedule's present value. Without a run, its PPO takes its own defaults."""
    if not parts.policy_groups:
        return {}
    given = parts.settings
    clocks = {"gae_lambda": parts.updates, "num_epochs": parts.updates, "batch_size": parts.epochs}

    def now(name: str) -> float:
        count = clocks.get(name, parts.gradient_steps) if name in parts.own_clocks else parts.steps
        # As with the learning rate, a clip range that has run down to zero would stop all learning.
        return (adam.learning_rate if name.endswith("clip_range") else adam.value_at)(given[name], count)

    settings = {theirs: now(ours) for ours, theirs in _COEFFICIENTS.items() if given[ours] is not None}
    if given["target_kl"] is not None:  # It stops at one and a half times its target.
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
