"""The `maddpg` target. It holds one or more agents, whose networks each start with a batch norm."""

import dataclasses
import math
from collections.abc import Mapping
from typing import TypeVar

import numpy as np
from torch import Tensor

from jaxrl import spaces
from jaxrl._base import Params, UsageError, checks
from jaxrl.core import TrainingParts, targets
from jaxrl.networks import Model, Network
from jaxrl.networks.spec import BATCH_NORM_EPSILON
from jaxrl.policies import AnyPolicy, Policy

from ... import folding, layers, weights
from ...description import Description, Signature, TensorSpec, check_limits
from ...formats.checkpoint import Contents
from ...verification import Inputs, Outputs, in_env_units
from ...weights import StateDict
from .. import vector
from ..base import Target
from . import modules, save_file
from .save_file import COUNT, STATISTICS

_T = TypeVar("_T")


class Maddpg(Target[AnyPolicy, modules.MADDPG]):
    key_prefixes = ("agent_params",)
    q_formats = ("checkpoint",)

    def adapt(self, policy: AnyPolicy, parts: TrainingParts) -> AnyPolicy:
        team = list(map(_adapted, targets.members(policy)))
        if parts.target_policies:
            pairs = zip(team, map(_adapted, folding.to_numpy(parts.target_policies)), strict=True)
            team = [own.replace(params=own.params | {"target": target.params}) for own, target in pairs]
        if not isinstance(policy, Policy):
            return policy.replace(policies=tuple(team))
        return team[0].replace(params=team[0].params | _of_q_function(policy))

    def module(self, policy: AnyPolicy) -> modules.MADDPG:
        team = targets.members(policy)
        state: StateDict = {}
        states = list(map(save_file.actor_state, team))
        for index, member in enumerate(team):
            state |= weights.prefixed(f"agents.{index}.policy", states[index])
            state |= weights.prefixed(f"agents.{index}.target_policy", save_file.actor_state(member, target=True))
        return layers.build(lambda: modules.MADDPG(states, bool(team[0].model.branches)), state)

    def signature(self, policy: AnyPolicy) -> Signature:
        models = list(enumerate(member.model for member in targets.members(policy)))
        inputs = [TensorSpec.batch(f"observations.{k}", vector.observation_size(model)) for k, model in models]
        return inputs, [TensorSpec.batch(f"actions.{k}", vector.output_size(model)) for k, model in models]

    def run(self, module: modules.MADDPG, policy: AnyPolicy, team: list[Inputs]) -> list[Outputs]:
        def outputs(agent: modules.Agent, member: Policy, inputs: Inputs, action: Tensor) -> Outputs:
            if not member.model.branches:
                return Outputs(in_env_units(member.model, action, 1.0))
            scores = agent.policy(vector.observed(inputs))
            return Outputs(choices=vector.choices(scores, action.argmax(-1), inputs.mask), scores=scores)

        actions = module.step(list(map(vector.observed, team)))
        return list(map(outputs, module.agents.children(), targets.members(policy), team, actions))

    def contents(self, policy: AnyPolicy, parts: TrainingParts) -> Contents:
        return save_file.contents(targets.members(policy), parts)

    def infer(self, contents: Contents, hints: Mapping[str, object]) -> dict[str, Model]:
        settings, states = _entry(contents, "init_dict", dict, "the file"), _states(contents)
        discrete = _entry(settings, "discrete_action", bool, "'init_dict'")
        hidden = checks.count("hidden_dim", _entry(settings, "hidden_dim", int, "'init_dict'"))
        batch_norm = not all(map(_is_unnormalized, states))
        network = Network((hidden, hidden), "relu", batch_norm=batch_norm, std="none", squash=True, initializer="torch")

        def sizes(agent: object) -> list[int]:
            names = "num_in_pol", "num_out_pol"
            return [checks.count(name, _entry(agent, name, int, "'agent_init_params'")) for name in names]

        team = list(map(sizes, _entry(settings, "agent_init_params", list, "'init_dict'")))
        check_limits({"layers": 2 * len(team), "numbers in its spaces": sum(map(sum, team))})
        actions = vector.one_choice if discrete else vector.unit_box
        return {
            f"agent_{index}": Model(spaces.Box((observed,)), actions(outputs), network, ())
            for index, (observed, outputs) in enumerate(team)
        }

    def read(self, contents: Contents, description: Description) -> AnyPolicy:
        team, states = description.team, _states(contents)
        if len(states) != len(team):
            raise UsageError(f"it is for {len(team)} agents, but 'agent_params' has {len(states)}")
        return description.combine(list(map(_policy, team, states, range(len(team)))))


def _adapted(policy: Policy) -> Policy:
    """Turn any normaliser into a batch norm. Its scale corrects for the difference between their epsilons."""
    policy = folding.without_temperature(policy.actor_only())
    if (normalizer := policy.normalizers[0]) is None:
        return policy
    body, tracked = policy.params["actor"], normalizer.replace(epsilon=BATCH_NORM_EPSILON)
    scale = body.get("input_scale", 1.0) * (folding.std_of(tracked) / folding.std_of(normalizer))
    shift = body.get("input_shift", np.zeros_like(tracked.mean))
    norm = {"input_scale": scale.astype(np.float32), "input_shift": shift}
    return folding.with_network(policy.replace(normalizers=(tracked,)), {"actor": body | norm}, batch_norm=True)


def _of_q_function(policy: Policy) -> Params:
    """Return the target actor of a TD3 policy, and its first critic with that critic's target network."""
    pairs = vector.own_critics(policy, "maddpg", room=1)
    params: Params = {"critics": pairs[0]} if pairs else {}
    if policy.q_function is not None and policy.q_function.actor_target is not None:
        params["target"] = _adapted(policy.replace(params=policy.q_function.actor_target)).params
    return params


def _entry(tree: object, key: str, kind: type[_T], owner: str) -> _T:
    if not isinstance(tree, dict) or not isinstance(tree.get(key), kind):
        raise UsageError(f"{key!r} in {owner} is missing or is not of type {kind.__name__}")
    return tree[key]


def _states(contents: Contents) -> list[StateDict]:
    agents = _entry(contents, "agent_params", list, "the file")
    if not agents:
        raise UsageError("'agent_params' has no agents")
    return [
        weights.checked(_entry(agent, "policy", dict, f"agent_params[{index}]"), f"agent_params[{index}].policy")
        for index, agent in enumerate(agents)
    ]


def _is_unnormalized(state: StateDict) -> bool:
    """Whether the network has no batch norm, or only `identity_norm`."""
    norm = {key: array for key, array in state.items() if key.startswith("in_fn.")}
    identity = save_file.identity_norm(norm.get("in_fn.weight", np.zeros(0)).size)
    return not norm or (norm.keys() == identity.keys() and all(np.array_equal(norm[k], identity[k]) for k in norm))


def _policy(model: Model, state: StateDict, index: int) -> Policy:
    prefix, size = f"agent_params[{index}].policy", vector.observation_size(model)

    def arrange(tree: tuple[Params, list[np.ndarray]]) -> StateDict:
        statistics = dict(zip(STATISTICS, tree[1], strict=False))
        return weights.prefixed(prefix, save_file.actor_parameters(tree[0]) | statistics)

    if not model.network.batch_norm and _is_unnormalized(state):
        state = weights.prefixed(prefix, weights.without(state, "in_fn."))
        return Policy(model, weights.gather(arrange, (weights.param_shapes(model), []), state)[0], (None,))
    model, state = dataclasses.replace(model, network=dataclasses.replace(model.network, batch_norm=True)), dict(state)
    count = state.pop(COUNT, 0)  # PyTorch 0.3, which the original was written for, lacks this key.
    template = weights.param_shapes(model), [weights.placeholder(size)] * 2
    params, (mean, variance) = weights.gather(arrange, template, weights.prefixed(prefix, state))
    return Policy(model, params, (weights.normalizer(mean, variance, int(count), BATCH_NORM_EPSILON, math.inf),))
