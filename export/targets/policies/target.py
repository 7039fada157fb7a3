"""The `policies` target. Its checkpoint is a state_dict whose last layer gives the mean and log σ side by side."""

import warnings
from collections.abc import Mapping
from typing import Any

from jaxrl import spaces
from jaxrl._base import Params, UsageError, checks
from jaxrl.core import TrainingParts
from jaxrl.networks import Model, Network
from jaxrl.policies import Policy

from ... import folding, layers, weights
from ...description import Description, Signature
from ...formats.checkpoint import Contents
from ...verification import Inputs, Outputs, in_env_units
from ...weights import StateDict
from .. import vector
from ..base import Target
from .modules import ContinuousPolicy, DeterministicContinuousPolicy, GaussianPolicy


class Policies(Target[Policy, ContinuousPolicy]):
    key_prefixes = ("network.fc",)
    hints = ("action_squashing", "deterministic")

    def adapt(self, policy: Policy, parts: TrainingParts) -> Policy:
        policy = folding.without_input_layers(policy.actor_only())
        return folding.with_state_std(folding.in_units(policy, None))

    def details(self, policy: Policy) -> Mapping[str, object]:
        network = policy.model.network
        return {"action_squashing": "tanh" if network.squash else "none", "deterministic": network.std == "none"}

    def module(self, policy: Policy) -> ContinuousPolicy:
        kind = DeterministicContinuousPolicy if policy.model.network.std == "none" else GaussianPolicy
        state = _state(policy.params)
        return layers.build(lambda: kind(policy.model, weights.unprefixed(state, "network")), state)

    def signature(self, policy: Policy) -> Signature:
        if policy.model.network.std == "none":
            return vector.signature(policy.model, "obs", "action", policy.model.continuous_size)
        return vector.signature(policy.model, "obs", "logits", 2 * policy.model.continuous_size)

    def run_one(self, module: Any, policy: Policy, inputs: Inputs) -> Outputs:
        obs = vector.observed(inputs)
        action = in_env_units(policy.model, module.act(obs, sample=False, return_log_pi=False), None)
        if policy.model.network.std == "none":
            return Outputs(action, mean=module(obs))
        mean, log_std = module.get_mean_logstd_from_logits(module(obs))
        return Outputs(action, mean=mean, log_std=log_std)

    def infer(self, contents: Contents, hints: Mapping[str, object]) -> Model:
        action_squashing, deterministic = hints.get("action_squashing"), hints.get("deterministic")
        state = weights.checked(contents, "the state_dict")
        hidden, observed = weights.shape_of(state, "network.fc1.weight", 2)
        outputs = weights.shape_of(state, "network.fc3.weight", 2)[0]
        if action_squashing is not None:
            action_squashing = checks.choice("action_squashing", action_squashing, ("tanh", "none"))
        if deterministic is None:
            deterministic = action_squashing is None and outputs % 2 == 1
        squash = action_squashing == "tanh"
        if checks.flag("deterministic", deterministic):
            if squash:
                raise UsageError("a deterministic policy has no tanh; leave action_squashing out")
        elif outputs % 2:
            raise UsageError(
                f"its {outputs} outputs cannot be pairs of a mean and a log σ; give only deterministic=True"
            )
        elif action_squashing is None:
            warnings.warn(
                f"The file does not say what its {outputs} outputs stand for. They are read as the unsquashed Gaussian "
                "of the original's PPO; give action_squashing='tanh' for its SAC, or deterministic=True.",
                stacklevel=2,
            )
        size, std = (outputs, "none") if deterministic else (outputs // 2, "state")
        network = Network((hidden, hidden), "relu", std=std, squash=squash, initializer="torch", epsilons="policies")
        return Model(spaces.Box((observed,)), vector.unit_box(size) if squash else spaces.Box((size,)), network, ())

    def read(self, contents: Contents, description: Description) -> Policy:
        model, state = description.model, weights.checked(contents, "the state_dict")
        return Policy(model, weights.gather(_state, weights.param_shapes(model), state), (None,))


def _state(params: Params) -> StateDict:
    return weights.prefixed("network", vector.perceptron(params["actor"], weights.joined_head(params)))
