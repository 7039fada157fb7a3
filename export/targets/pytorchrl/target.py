"""Categorical and Gaussian policies become an on-policy actor, and squashed ones an off-policy actor."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl._base import Params, UsageError, checks
from jaxrl.core import TrainingParts
from jaxrl.networks import Model
from jaxrl.networks.spec import ACTIVATIONS
from jaxrl.policies import Policy
from jaxrl.spaces import encoding

from ... import folding, layers, weights
from ...description import Description, Signature
from ...formats.checkpoint import Contents
from ...verification import Inputs, Outputs, in_env_units
from ...weights import StateDict
from .. import vector
from ..base import Target, missing_hint
from . import keys
from .keys import Layout
from .modules import Actor, OffPolicyActor, OnPolicyActor

_AUXILIARY_KEYS = ("ivalue_net", "rnd_target_net.", "rnd_predictor_net.", "reward_predictor.", "error_threshold")


class PyTorchRL(Target[Policy, Actor]):
    key_prefixes = ("policy_net.",)
    hints = ("activation", "final_activation")
    q_formats = ("checkpoint", "torchscript", "module")

    def adapt(self, policy: Policy, parts: TrainingParts) -> Policy:
        policy = folding.without_temperature(folding.without_input_layers(policy))
        if not _is_off_policy(policy.model):
            return folding.with_critic(folding.in_units(policy, 1.0))
        critics = [critic for critic, _ in vector.own_critics(policy, "pytorchrl", room=2)]
        of_run = vector.with_fitting_critics(parts, "pytorchrl", batch_norm=False).q_networks
        critics = critics or [folding.to_numpy(critic.params) for critic in of_run[:1]]
        policy = folding.with_state_std(policy.actor_only())
        if not critics:
            return policy
        first, second = (_taking_env_units(critics[index], policy.model) for index in (0, -1))
        return policy.replace(params=policy.params | {"q1": first, "q2": second})

    def details(self, policy: Policy) -> Mapping[str, object]:
        return {"activation": policy.model.network.activation, "final_activation": True}

    def module(self, policy: Policy) -> Actor:
        model, layout = policy.model, Layout(_is_off_policy(policy.model))
        state = keys.bounds(model) | layout.actor(policy.params)
        if not layout.off_policy:
            return layers.build(lambda: OnPolicyActor(policy), state)
        if "q1" in policy.params:
            state |= layout.critic("q1", policy.params["q1"]) | layout.critic("q2", policy.params["q2"])
        return layers.build(lambda: OffPolicyActor(policy, keys.q_shapes(model)), state, fresh=("q1.", "q2."))

    def signature(self, policy: Policy) -> Signature:
        if policy.model.branches:
            return vector.signature(policy.model, "obs", "action", 1, "int64")
        return vector.signature(policy.model, "obs", "action", policy.model.continuous_size)

    def run_one(self, module: Any, policy: Policy, inputs: Inputs) -> Outputs:
        obs = vector.observed(inputs)
        action, parameters = module(obs), module._act(obs, True, None)[-1]
        value = None if _is_off_policy(policy.model) else module.get_value(*module.actor_initial_states(obs))
        outputs = Outputs(value=value and value["value_net1"][:, 0])
        if (scores := parameters.get("logits")) is not None:
            return outputs._replace(choices=vector.choices(scores, action[:, 0], inputs.mask), scores=scores)
        action = in_env_units(policy.model, action, None)
        return outputs._replace(action=action, mean=parameters.get("mean"), log_std=parameters.get("log_std"))

    def infer(self, contents: Contents, hints: Mapping[str, object]) -> Model:
        model = keys.infer(_state(contents), checks.choice("activation", hints.get("activation", "relu"), ACTIVATIONS))
        if "activation" not in hints and model.network.hidden:
            raise missing_hint("which activation its MLP has", "activation='relu', the MLP's default,", "another")
        return model

    def read(self, contents: Contents, description: Description) -> Policy:
        model, state = description.model, _state(contents)
        layout, bounds = Layout.of(state), keys.bounds(model)
        critics = sorted({key.partition(".")[0] for key in state if re.match(r"q\d+\.", key)})

        def arrange(tree: tuple[Params, list[Params], StateDict]) -> StateDict:
            return weights.merge(layout.actor(tree[0]), *map(layout.critic, critics, tree[1]), tree[2])

        template = weights.param_shapes(model), [keys.q_shapes(model) for _ in critics], bounds
        params, _, stored = weights.gather(arrange, template, state)
        for key, wanted in bounds.items():
            if not np.array_equal(stored[key], wanted):
                raise UsageError(
                    f"{key!r} is {stored[key].tolist()[:8]}, but its action space needs {wanted.tolist()[:8]}"
                )
        policy = Policy(model, params, (None,))
        final_activation = checks.flag("final_activation", description.details.get("final_activation", True))
        return policy if final_activation or not model.network.hidden else _without_last_layer(policy)


def _is_off_policy(model: Model) -> bool:
    return bool(model.continuous_size and model.network.squash)


def _state(contents: Contents) -> StateDict:
    """Return the state_dict without the networks of RND and the reward predictors, which acting does not need."""
    return weights.without(weights.checked(contents, "the state_dict"), *_AUXILIARY_KEYS)


def _taking_env_units(critic: Params, model: Model) -> Params:
    """Rewrite a Q-network that takes actions in [−1, 1], so that it takes them in the env's units."""
    center, scale, _, _ = encoding.action_scaling(model.action_space, 1.0)
    observed = vector.observation_size(model)
    factor = np.concatenate([np.ones(observed), 1 / folding.nonzero(scale).astype(np.float64)])
    shift, body = -factor * np.concatenate([np.zeros(observed), center]), critic["body"]
    if "dense_0" not in body:
        return critic | {"value": folding.with_scaled_inputs(critic["value"], factor, shift)}
    return critic | {"body": body | {"dense_0": folding.with_scaled_inputs(body["dense_0"], factor, shift)}}


def _without_last_layer(policy: Policy) -> Policy:
    """Multiply each MLP's last layer, which has no activation, into the heads that follow it."""
    network, params = policy.model.network, dict(policy.params)
    if network.layer_norm:
        raise UsageError("a jaxrl.Network cannot have layer norms together with final_activation=False")
    name = f"dense_{len(network.hidden) - 1}"
    last = {part: params[part][name] for part in ("actor", "critic") if part in params}
    params |= {part: {key: layer for key, layer in params[part].items() if key != name} for part in last}
    heads = params["action"].items()
    params["action"] = {key: folding.composed(last["actor"], x) if isinstance(x, dict) else x for key, x in heads}
    if "value" in params:
        params["value"] = folding.composed(last.get("critic", last["actor"]), params["value"])
    return folding.with_network(policy, params, hidden=network.hidden[:-1])
