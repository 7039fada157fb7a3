"""The save file: the constructor's keywords, and six state_dicts for each agent."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxrl._base import Params, PyTree
from jaxrl.core import Trained, TrainingParts
from jaxrl.networks.spec import BATCH_NORM_EPSILON
from jaxrl.policies import Policy

from ... import adam, folding, layers, weights
from ...formats.checkpoint import Contents
from ...weights import StateDict
from .. import vector

COUNT = "in_fn.num_batches_tracked"
STATISTICS = ("in_fn.running_mean", "in_fn.running_var", COUNT)
_GAMMA, _TAU, _LEARNING_RATE = 0.95, 0.01, 0.01


def identity_norm(size: int) -> StateDict:
    """Return a batch norm that changes nothing. The original's loader needs one in every network."""
    ones, zeros = np.ones(size, np.float32), np.zeros(size, np.float32)
    variance = np.full(size, 1 - BATCH_NORM_EPSILON, np.float32)
    statistics = dict(zip(STATISTICS, (zeros, variance, np.array(0)), strict=True))
    return {"in_fn.weight": ones, "in_fn.bias": zeros} | statistics


def actor_parameters(params: Params) -> StateDict:
    return _parameters(params["actor"], weights.head(params))


def critic_parameters(params: Params) -> StateDict:
    return _parameters(params["body"], params["value"])


def actor_state(policy: Policy, target: bool = False) -> StateDict:
    """Return the state_dict of the actor, or of its `target` network. Both have the same statistics."""
    state = _with_norm(actor_parameters(policy.params.get("target", policy.params) if target else policy.params))
    if (normalizer := policy.normalizers[0]) is None:
        return state
    statistics: PyTree = normalizer.mean, normalizer.variance, weights.batches_tracked(normalizer)
    return state | dict(zip(STATISTICS, statistics, strict=True))


def contents(team: Sequence[Policy], parts: TrainingParts) -> Contents:
    """Build the save file. Missing critics and optimisers are new, and missing target networks are copies."""
    settings, parts = _settings(team, parts), vector.with_fitting_critics(parts, "maddpg", batch_norm=True)

    def optimizer(state: StateDict, arrange: Callable[[Params], StateDict], trained: Trained | None) -> Contents:
        parameters = {key: array for key, array in state.items() if key not in STATISTICS}
        return adam.state_dict(parameters, arrange, trained, parts.steps, settings["lr"])

    def of_agent(index: int, policy: Policy) -> Contents:
        # A network that the agents share is written once for each of them.
        actor, critic = (group[index % len(group)] if group else None for group in (parts.actors, parts.q_networks))
        if "critics" in policy.params:
            critics = list(map(critic_parameters, policy.params["critics"]))
        elif critic is None:
            critics = [_new_critic(settings["agent_init_params"][index]["num_in_critic"], settings["hidden_dim"])] * 2
        else:
            critics = list(map(critic_parameters, folding.to_numpy([critic.params, critic.target or critic.params])))
        state, (critic_state, target_critic) = actor_state(policy), map(_with_norm, critics)
        return {
            "policy": state,
            "critic": critic_state,
            "target_policy": actor_state(policy, target=True),
            "target_critic": target_critic,
            "policy_optimizer": optimizer(state, actor_parameters, actor),
            "critic_optimizer": optimizer(critic_state, critic_parameters, critic),
        }

    def of_discriminator(trained: Trained) -> Contents:
        state = critic_parameters(folding.to_numpy(trained.params))
        return {"discriminator": state, "optimizer": optimizer(state, critic_parameters, trained)}

    tree = {"init_dict": settings, "agent_params": [of_agent(*pair) for pair in enumerate(team)]}
    discriminators = list(map(of_discriminator, parts.discriminators))
    return tree | ({"discriminators": discriminators} if discriminators else {})


def _settings(team: Sequence[Policy], parts: TrainingParts) -> dict[str, Any]:
    """Return `init_dict`. The GASIL variant's keywords appear only when needed, since maddpg-pytorch refuses them."""
    sizes = [(vector.observation_size(each.model), vector.output_size(each.model)) for each in team]
    ours, steps = parts.settings, parts.steps
    centralized = [kind == "maddpg" for kind in ours.get("critics", ["maddpg"] * len(team))]
    settings = {
        "gamma": adam.value_at(ours.get("gamma", _GAMMA), steps),
        "tau": adam.value_at(ours.get("tau", _TAU), steps),
        "lr": adam.learning_rate(parts.actors[0].optimizer.learning_rate, steps) if parts.actors else _LEARNING_RATE,
        "hidden_dim": team[0].model.network.hidden[0],
        "alg_types": ["MADDPG" if sees_all else "DDPG" for sees_all in centralized],
        "agent_init_params": [
            {"num_in_pol": own[0], "num_out_pol": own[1], "num_in_critic": sum(map(sum, sizes if sees_all else [own]))}
            for own, sees_all in zip(sizes, centralized, strict=True)
        ],
        "discrete_action": bool(team[0].model.branches),
    }
    if ours.get("stepwise"):
        settings["stochastic"] = True
    if parts.discriminators:
        settings |= {
            "gasil": True,
            "dlr": adam.learning_rate(parts.discriminators[0].optimizer.learning_rate, steps),
            "lambda_disc": adam.value_at(ours["reward_weight"], steps),
            "batch_size_disc": ours["batch_size"],
            "dynamic": ours["dynamic"],
        }
    return settings


def _parameters(body: Params, last: Params) -> StateDict:
    norm = {"in_fn.weight": body["input_scale"], "in_fn.bias": body["input_shift"]} if "input_scale" in body else {}
    return norm | vector.perceptron(body, last)


def _with_norm(parameters: StateDict) -> StateDict:
    return identity_norm(parameters["fc1.weight"].shape[1]) | parameters


def _new_critic(inputs: int, hidden: int) -> StateDict:
    shapes = {"fc1.weight": (hidden, inputs), "fc2.weight": (hidden, hidden), "fc3.weight": (1, hidden)}
    with layers.fixed_seed():
        critic = vector.Perceptron({key: np.empty(shape) for key, shape in shapes.items()}).float()
    return {key: tensor.numpy() for key, tensor in critic.state_dict().items()}
