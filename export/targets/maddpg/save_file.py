"""The save file: the constructor's keywords, and six state_dicts for each agent."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxrl.maddpg.core import MADDPG

from jaxrl._base.types import Params
from jaxrl.maddpg.imitation import GASIL
from jaxrl.networks.spec import BATCH_NORM_EPSILON
from jaxrl.policies.policy import Policy
from jaxrl.training.run import Run

from ... import adam, folding, layers, weights
from ...adam import Adam
from ...weights import State
from .. import vector

COUNT = "in_fn.num_batches_tracked"
STATISTICS = ("in_fn.running_mean", "in_fn.running_var", COUNT)
_DEFAULTS = {"gamma": 0.95, "tau": 0.01, "lr": 0.01}


def identity_norm(size: int) -> State:
    """The batch norm that stands for none, since the original's loader insists on one."""
    ones, zeros = np.ones(size, np.float32), np.zeros(size, np.float32)
    variance = np.full(size, 1 - BATCH_NORM_EPSILON, np.float32)
    statistics = dict(zip(STATISTICS, (zeros, variance, np.array(0)), strict=True))
    return {"in_fn.weight": ones, "in_fn.bias": zeros} | statistics


def actor_parameters(params: Params) -> State:
    return _parameters(params["actor"], weights.head(params))


def critic_parameters(params: Params) -> State:
    return _parameters(params["body"], params["value"])


def actor_state(policy: Policy, target: bool = False) -> State:
    """Of the policy or of its target network, which has the same statistics."""
    state = _with_norm(actor_parameters(policy.params.get("target", policy.params) if target else policy.params))
    if (normalizer := policy.normalizers[0]) is None:
        return state
    statistics: Any = normalizer.mean, normalizer.variance, weights.batches_tracked(normalizer)
    return state | dict(zip(STATISTICS, statistics, strict=True))


def contents(team: Sequence[Policy], run: Run | None) -> dict[str, Any]:
    """Without a MADDPG run, critics and optimisers are new, and target networks are copies."""
    learners, agent = vector.q_learners(run, "maddpg", batch_norm=True), run.agent if run else None
    settings = _settings(team, agent, run.steps if run else 0)

    def trained(role: str, index: int) -> tuple[Any, Adam]:
        """The learner, if the run has one, and its optimiser. A shared one serves every agent."""
        if not (run and learners and (group := getattr(learners, f"{role}s"))):
            return None, Adam(settings["lr"])
        learner, optimizer = folding.on_host(group[index % len(group)]), getattr(agent, f"{role}_optimizer")
        return learner, Adam.of(optimizer, learner.opt_state, learner.params, run.steps)

    def of_agent(index: int, policy: Policy) -> dict[str, Any]:
        (_, actor_adam), (critic, critic_adam) = trained("actor", index), trained("critic", index)
        if critic is None:
            critics = [_new_critic(settings["agent_init_params"][index]["num_in_critic"], settings["hidden_dim"])] * 2
        else:
            critics = [critic_parameters(critic.params), critic_parameters(critic.target)]
        state, (critic_state, target_critic) = actor_state(policy), map(_with_norm, critics)
        return {
            "policy": state,
            "critic": critic_state,
            "target_policy": actor_state(policy, target=True),
            "target_critic": target_critic,
            "policy_optimizer": actor_adam.state_dict(_learned(state), actor_parameters),
            "critic_optimizer": critic_adam.state_dict(_learned(critic_state), critic_parameters),
        }

    def of_discriminator(index: int) -> dict[str, Any]:
        learner, optimizer = trained("discriminator", index)
        state = critic_parameters(learner.params)
        return {"discriminator": state, "optimizer": optimizer.state_dict(state, critic_parameters)}

    tree = {"init_dict": settings, "agent_params": [of_agent(*pair) for pair in enumerate(team)]}
    count = len(learners.discriminators) if learners else 0
    return tree | ({"discriminators": list(map(of_discriminator, range(count)))} if count else {})


def _settings(team: Sequence[Policy], agent: Any, steps: int) -> dict[str, Any]:
    """The variant's own keywords appear only where they matter, since maddpg-pytorch refuses them."""
    sizes = [(vector.observation_size(each.model), vector.output_size(each.model)) for each in team]
    centralized = agent.centralized if isinstance(agent, MADDPG) else (True,) * len(team)
    settings = _DEFAULTS | {
        "hidden_dim": team[0].model.network.hidden[0],
        "alg_types": ["MADDPG" if sees_all else "DDPG" for sees_all in centralized],
        "agent_init_params": [
            {"num_in_pol": own[0], "num_out_pol": own[1], "num_in_critic": sum(map(sum, sizes if sees_all else [own]))}
            for own, sees_all in zip(sizes, centralized, strict=True)
        ],
        "discrete_action": bool(team[0].model.branches),
    }
    if agent is not None:
        settings["gamma"] = adam.value_at(agent.gamma, steps)
    if isinstance(agent, MADDPG):
        settings |= {"tau": adam.value_at(agent.tau, steps), "lr": adam.learning_rate(agent.learning_rate, steps)}
        settings |= {"stochastic": True} if agent.stepwise else {}
    if isinstance(agent, GASIL):
        settings |= {
            "gasil": True,
            "dlr": adam.learning_rate(agent.discriminator_learning_rate, steps),
            "lambda_disc": adam.value_at(agent.reward_weight, steps),
            "batch_size_disc": agent.batch_size,
            "dynamic": agent.dynamic,
        }
    return settings


def _parameters(body: Params, last: Params) -> State:
    norm = {"in_fn.weight": body["input_scale"], "in_fn.bias": body["input_shift"]} if "input_scale" in body else {}
    return norm | vector.perceptron(body, last)


def _with_norm(parameters: State) -> State:
    return identity_norm(parameters["fc1.weight"].shape[1]) | parameters


def _learned(state: State) -> State:
    return {key: array for key, array in state.items() if key not in STATISTICS}


def _new_critic(inputs: int, hidden: int) -> State:
    shapes = {"fc1.weight": (hidden, inputs), "fc2.weight": (hidden, hidden), "fc3.weight": (1, hidden)}
    with layers.own_randomness():
        critic = vector.Perceptron({key: np.empty(shape) for key, shape in shapes.items()}).float()
    return {key: tensor.numpy() for key, tensor in critic.state_dict().items()}
