"""A policy as a MushroomRL policy, and a run as its PPO agent."""

from collections.abc import Mapping
from typing import Any, ClassVar

from jaxrl._base.errors import UsageError
from jaxrl.core.training_parts import TrainingParts
from jaxrl.networks.model import Model
from jaxrl.policies.policy import Policy

from ... import folding, layers, weights
from ...description import Description, Port
from ...formats import msh
from ...verification import Inputs, Outputs, in_env_units
from .. import vector
from ..base import Target
from . import reading, writing
from .modules import BoltzmannTorchPolicy, GaussianTorchPolicy


class Mushroom(Target):
    suffixes: ClassVar[Mapping[str, str]] = {".msh": "checkpoint", ".onnx": "onnx"}
    hints = ("activation",)

    def adapt(self, policy: Policy, parts: TrainingParts) -> Policy:
        policy = folding.without_input_layers(policy) if policy.model.network.batch_norm else policy
        return folding.with_critic(folding.in_units(policy, None), separate=True)

    def details(self, policy: Policy) -> dict[str, Any]:
        return {"activation": policy.model.network.activation}

    def module(self, policy: Policy) -> layers.Exported:
        critic = weights.section(writing.critic_state(policy.params), "network")
        state = writing.actor_state(policy.params) | weights.under("critic", critic)
        if (normalizer := policy.normalizers[0]) is not None:
            state |= {f"normalizer.{name}": getattr(normalizer, name) for name in ("mean", "variance")}
        return layers.filled(
            lambda: (BoltzmannTorchPolicy if policy.model.branches else GaussianTorchPolicy)(policy), state
        )

    def signature(self, policy: Policy) -> tuple[list[Port], list[Port]]:
        model = policy.model
        output = vector.port("logits" if model.branches else "mean", vector.output_size(model))
        return [vector.port("state", vector.observation_size(model))], [output]

    def outputs(self, module: Any, policy: Policy, inputs: Inputs) -> Outputs:
        state = vector.observed(inputs)
        output, value = module(state), module.value_t(state)[:, 0]
        if policy.model.branches:
            return Outputs(choices=vector.choices(output, output.argmax(-1), inputs.mask), scores=output, value=value)
        action = in_env_units(policy.model, output, None)
        return Outputs(action, mean=output, log_std=module._log_sigma.detach(), value=value)

    def write(self, policy: Policy, parts: TrainingParts, original: Policy, text: str) -> bytes:
        return msh.write(writing.agent(policy, parts), text)

    def recognises(self, contents: Any) -> bool:
        return isinstance(contents, msh.Saved)

    def infer(self, contents: Any, activation: Any = None, **_: Any) -> Model:
        return reading.infer(self._saved(contents), activation)

    def read(self, contents: Any, description: Description) -> Policy:
        model: Any = description.models
        return reading.read(self._saved(contents), model)

    def _saved(self, contents: Any) -> msh.Saved:
        if not self.recognises(contents):
            raise UsageError("it is not an object that MushroomRL has saved")
        return contents
