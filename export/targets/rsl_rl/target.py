"""The `rsl_rl` targets. Their checkpoint is the `model_N.pt` of rsl_rl's on-policy runner."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl.core import TrainingParts
from jaxrl.networks import Model
from jaxrl.policies import Policy

from ... import adam, folding, layers, weights
from ...description import Description, Signature, TensorSpec
from ...formats.checkpoint import Contents
from ...verification import Inputs, Outputs
from ..base import Target
from . import layouts, modules, reading, statistics

_LEARNING_RATE = 1e-3  # rsl_rl's default.


class RslRl(Target[Policy, modules.Deployed]):
    """Writes the layout of one `version` of rsl_rl, and reads the layouts of all."""

    hints = ("activation", "action_clip", "observation_keys", "noise_std_type", "initial_std")

    def __init__(self, version: int) -> None:
        self.version = version

    def adapt(self, policy: Policy, parts: TrainingParts) -> Policy:
        policy = folding.without_input_layers(policy) if policy.model.network.batch_norm else policy
        return statistics.within_range(folding.with_critic(folding.in_units(policy, None), separate=True))

    def details(self, policy: Policy) -> Mapping[str, object]:
        return {"activation": policy.model.network.activation, "noise_std_type": "scalar"}

    def module(self, policy: Policy) -> modules.Deployed:
        with layers.fixed_seed():
            return modules.Deployed(policy).float().eval()

    def signature(self, policy: Policy) -> Signature:
        observed = len(statistics.of_policy(policy, "actor").mean)
        return [TensorSpec.batch("x", observed)], [TensorSpec.batch("actions", policy.model.continuous_size)]

    def run_one(self, module: Any, policy: Policy, inputs: Inputs) -> Outputs:
        model, network = policy.model, policy.model.network
        obs = {
            side: layers.tensor(np.concatenate([inputs.features[k] for k in statistics.seen(model, side)], -1))
            for side in ("actor", "critic")
        }
        memory = None if inputs.memory is None else layers.tensor(inputs.memory)
        mean = module.actor(obs["actor"], memory)[0]
        if memory is not None and len(memory) > 1:
            action, after = module.step(obs["actor"], memory)
        else:
            module.fixed_memory = module.fixed_memory if memory is None else memory
            action, after = module(obs["actor"]), None if memory is None else module.fixed_memory
        critic_memory = memory if network.of_critic.memory_size == network.memory_size else None
        value = modules.Side(policy, "critic")(obs["critic"], critic_memory)[0][:, 0]
        return Outputs(action, mean=mean, log_std=policy.params["action"]["log_std"], memory=after, value=value)

    def contents(self, policy: Policy, parts: TrainingParts) -> Contents:
        learned = {"std": np.exp(policy.params["action"]["log_std"])} | layouts.networks(policy.params)
        learned, state = layouts.in_order(self.version, learned), dict(learned)
        for side in ("actor", "critic") if any(policy.normalizers) else ():
            state |= weights.prefixed(f"{side}.normalizer", statistics.of_policy(policy, side).state_dict())
        trained = next(iter(parts.policy_groups), None)
        optimizer = adam.state_dict(learned, layouts.networks, trained, parts.steps, _LEARNING_RATE)
        rest = {"optimizer_state_dict": optimizer, "iter": parts.updates, "infos": None}
        return layouts.sections_of(self.version, state) | rest

    def recognises(self, contents: Contents) -> bool:
        return layouts.is_checkpoint(contents)

    def infer(self, contents: Contents, hints: Mapping[str, object]) -> Model:
        return reading.infer(contents, hints)

    def read(self, contents: Contents, description: Description) -> Policy:
        return reading.read(contents, description.model, description.details)
