"""The state_dict of the two policies, whose last layer gives the mean and log σ side by side."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl import spaces
from jaxrl._base import checks
from jaxrl._base.errors import UsageError
from jaxrl._base.types import Params
from jaxrl.core.training_parts import TrainingParts
from jaxrl.networks.model import Model
from jaxrl.networks.spec import Network
from jaxrl.policies.policy import Policy

from ... import folding, layers, weights
from ...description import Description, Port
from ...formats import checkpoint
from ...verification import Inputs, Outputs, in_env_units
from ...weights import State
from .. import vector
from ..base import Target
from .modules import DeterministicContinuousPolicy, GaussianPolicy


class Policies(Target):
    hints = ("action_squashing", "deterministic")

    def adapt(self, policy: Policy, parts: TrainingParts) -> Policy:
        policy = folding.without_input_layers(policy.actor_only())
        return folding.with_state_std(folding.in_units(policy, None))

    def details(self, policy: Policy) -> dict[str, Any]:
        network = policy.model.network
        return {"action_squashing": "tanh" if network.squash else "none", "deterministic": network.std == "none"}

    def module(self, policy: Policy) -> layers.Exported:
        kind = DeterministicContinuousPolicy if policy.model.network.std == "none" else GaussianPolicy
        state = _state(policy.params)
        return layers.filled(lambda: kind(policy.model, weights.section(state, "network")), state)

    def signature(self, policy: Policy) -> tuple[list[Port], list[Port]]:
        model, size = policy.model, policy.model.continuous_size
        output = vector.port("action", size) if model.network.std == "none" else vector.port("logits", 2 * size)
        return [vector.port("obs", vector.observation_size(model))], [output]

    def outputs(self, module: Any, policy: Policy, inputs: Inputs) -> Outputs:
        obs = vector.observed(inputs)
        action = in_env_units(policy.model, module.act(obs, sample=False, return_log_pi=False), None)
        if policy.model.network.std == "none":
            return Outputs(action, mean=module(obs))
        mean, log_std = module.get_mean_logstd_from_logits(module(obs))
        return Outputs(action, mean=mean, log_std=log_std)

    def contents(self, policy: Policy, parts: TrainingParts, original: Policy) -> Mapping[str, Any]:
        return _state(policy.params)

    def recognises(self, contents: Any) -> bool:
        return isinstance(contents, dict) and any(str(key).startswith("network.fc") for key in contents)

    def infer(self, contents: Any, action_squashing: Any = None, deterministic: Any = None, **_: Any) -> Model:
        state = checkpoint.state_dict(contents, "the state_dict")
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
            raise UsageError(f"its {outputs} outputs are no pairs of a mean and a log σ; give only deterministic=True")
        elif action_squashing is None:
            warnings.warn(
                f"The file does not say what its {outputs} outputs stand for. They are read as the unsquashed Gaussian "
                "of the original's PPO; give action_squashing='tanh' for its SAC, or deterministic=True.",
                stacklevel=2,
            )
        size, std = (outputs, "none") if deterministic else (outputs // 2, "state")
        network = Network((hidden, hidden), "relu", std=std, squash=squash, initializer="torch", epsilons="policies")
        return Model(spaces.Box((observed,)), vector.unit_box(size) if squash else spaces.Box((size,)), network, ())

    def read(self, contents: Any, description: Description) -> Policy:
        model: Any = description.models
        state = checkpoint.state_dict(contents, "the state_dict")
        return Policy(model, weights.gather(_state, weights.param_shapes(model), state), (None,))


def _state(params: Params) -> State:
    halves = [params["action"][name] for name in ("mean", "log_std") if name in params["action"]]
    last = {name: np.concatenate([half[name] for half in halves], -1) for name in ("kernel", "bias")}
    return weights.under("network", vector.perceptron(params["actor"], last))
