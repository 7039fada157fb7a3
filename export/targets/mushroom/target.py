"""The `mushroom` target. Its module is a MushroomRL policy, and its checkpoint is a PPO agent."""

from collections.abc import Mapping
from typing import ClassVar

from jaxrl._base import UsageError
from jaxrl.core import TrainingParts
from jaxrl.networks import Model
from jaxrl.policies import Policy

from ... import folding, layers, weights
from ...description import Description, Signature
from ...formats import msh
from ...formats.checkpoint import Contents
from ...verification import Inputs, Outputs, in_env_units
from .. import vector
from ..base import Target
from . import reading, writing
from .modules import BoltzmannTorchPolicy, GaussianTorchPolicy, TorchPolicy


class Mushroom(Target[Policy, TorchPolicy]):
    suffixes: ClassVar[Mapping[str, str]] = {".msh": "checkpoint", ".onnx": "onnx"}
    key_prefixes = (msh.ROOT,)
    hints = ("activation",)

    def adapt(self, policy: Policy, parts: TrainingParts) -> Policy:
        policy = folding.without_input_layers(policy) if policy.model.network.batch_norm else policy
        return folding.with_critic(folding.in_units(policy, None), separate=True)

    def details(self, policy: Policy) -> Mapping[str, object]:
        return {"activation": policy.model.network.activation}

    def module(self, policy: Policy) -> TorchPolicy:
        critic = weights.unprefixed(writing.critic_state(policy.params), "network")
        state = writing.actor_state(policy.params) | weights.prefixed("critic", critic)
        if (normalizer := policy.normalizers[0]) is not None:
            state |= {f"normalizer.{name}": getattr(normalizer, name) for name in ("mean", "variance")}
        kind = BoltzmannTorchPolicy if policy.model.branches else GaussianTorchPolicy
        return layers.build(lambda: kind(policy), state)

    def signature(self, policy: Policy) -> Signature:
        model = policy.model
        return vector.signature(model, "state", "logits" if model.branches else "mean", vector.output_size(model))

    def run_one(self, module: TorchPolicy, policy: Policy, inputs: Inputs) -> Outputs:
        state = vector.observed(inputs)
        output, value = module(state), module.value_t(state)[:, 0]
        if policy.model.branches:
            return Outputs(choices=vector.choices(output, output.argmax(-1), inputs.mask), scores=output, value=value)
        action = in_env_units(policy.model, output, None)
        return Outputs(action, mean=output, log_std=module.state_dict()["_log_sigma"], value=value)

    def write(self, policy: Policy, parts: TrainingParts, text: str) -> bytes:
        return msh.write(writing.agent(policy, parts), text)

    def infer(self, contents: Contents, hints: Mapping[str, object]) -> Model:
        return reading.infer(_root(contents), hints.get("activation"))

    def read(self, contents: Contents, description: Description) -> Policy:
        return reading.read(_root(contents), description.model)


def _root(contents: Contents) -> msh.Serializable:
    if not isinstance(root := contents.get(msh.ROOT), msh.Serializable):
        raise UsageError("it is not an object that MushroomRL has saved")
    return root
