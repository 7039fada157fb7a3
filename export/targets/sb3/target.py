"""The `sb3` target. It writes and reads Stable-Baselines3's PPO, MaskablePPO, RecurrentPPO, SAC and TD3."""

import math
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch

from jaxrl import spaces
from jaxrl._base import UsageError, checks
from jaxrl.core import TrainingParts, sb3_limits
from jaxrl.networks import Model
from jaxrl.policies import Normalizers, Policy

from ... import folding, layers
from ...description import Description, Signature, TensorSpec
from ...formats import archive, sb3_zip
from ...formats.checkpoint import Contents
from ...formats.sb3_zip import Saved
from ...verification import Inputs, Outputs, in_env_units
from ..base import Target
from . import off_policy, reading, vec_normalize, writing
from .modules import ActorCriticPolicy, RecurrentActorCriticPolicy
from .reading import Agent
from .units import Units


class StableBaselines3(Target[Policy, layers.TargetModule]):
    suffixes: ClassVar[Mapping[str, str]] = {".zip": "checkpoint", ".onnx": "onnx"}
    key_prefixes = (sb3_zip.ROOT,)
    hints = ("normalizer", "image_layout")
    q_formats = ("checkpoint", "module")

    def adapt(self, policy: Policy, parts: TrainingParts) -> Policy:
        for key in getattr(policy.model.observation_space, "keys", ()):
            if not key or "." in key or hasattr(torch.nn.ModuleDict(), key):
                raise UsageError(
                    f"Stable-Baselines3 names a module after each observation key, and {key!r} is not a valid name; "
                    "rename it."
                )
        clip = min((normalizer.clip for normalizer in policy.normalizers if normalizer), default=math.inf)
        common_clip = clip if math.isfinite(clip) else None
        if sb3_limits.is_off_policy(policy.model):
            return off_policy.adapt(folding.without_input_layers(policy, common_clip), parts)
        if policy.q_function is not None:
            warnings.warn(
                "The SAC of Stable-Baselines3 has no discrete actions, so the actor is written as that of a PPO agent "
                "whose critic gives zeros. The Q-networks and the temperature are left out.",
                stacklevel=2,
            )
            policy = policy.replace(q_function=None, value_scale=1.0)
        # A running scale of the rewards goes into VecNormalize, so that the critic keeps its units.
        scale = float(policy.value_scale) if parts.settings.get("normalize_rewards", True) else 1.0
        policy = _with_mask(policy.replace(value_scale=policy.value_scale / scale), parts)
        policy = folding.without_input_layers(policy, common_clip)
        policy = folding.with_critic(folding.in_units(folding.without_temperature(policy), None), separate=True)
        return policy.replace(value_scale=scale)

    def details(self, policy: Policy) -> Mapping[str, object]:
        is_moved = any(map(sb3_limits.is_transposed, spaces.leaves(policy.model.observation_space)))
        return {"image_layout": "hwc" if is_moved else "chw"}

    def module(self, policy: Policy) -> layers.TargetModule:
        if sb3_limits.is_off_policy(policy.model):
            return off_policy.module(policy)
        in_file, is_shared = Units.of(policy.model), writing.shares_extractor(policy.params)
        theirs = in_file.theirs(policy)
        kind = RecurrentActorCriticPolicy if policy.model.network.memory_size else ActorCriticPolicy
        return layers.build(lambda: kind(theirs, in_file, is_shared), writing.state_dict(policy, theirs.params))

    def signature(self, policy: Policy) -> Signature:
        model, network = policy.model, policy.model.network
        observed = spaces.by_path(model.observation_space).items()
        inputs = [TensorSpec.batch(spaces.label("obs", path), *x.shape, dtype=x.dtype) for path, x in observed]
        if sb3_limits.is_off_policy(model):
            return inputs, [TensorSpec.batch("actions", model.continuous_size)]
        is_whole = model.branches and not Units.of(model).bernoulli
        shape, dtype = spaces.leaves(model.action_space)[0].shape, "int64" if is_whole else "float32"
        outputs = [TensorSpec.batch("actions", *shape, dtype=dtype), TensorSpec.batch("values", 1)]
        outputs.append(TensorSpec.batch("log_prob"))
        if not network.memory_size:
            return inputs, outputs
        size = network.memory_layers, "batch", network.memory_size // (2 * network.memory_layers)
        states = [TensorSpec(f"lstm_states.{side}.{part}", "float32", size) for side in ("pi", "vf") for part in "hc"]
        return [*inputs, *states, TensorSpec.batch("episode_starts")], outputs + states

    def run_one(self, module: Any, policy: Policy, inputs: Inputs) -> Outputs:
        if sb3_limits.is_off_policy(policy.model):
            return off_policy.run(module, policy, inputs)
        model, rows = policy.model, len(inputs.obs[0])
        arguments = [spaces.join(model.observation_space, map(layers.tensor, inputs.obs))]
        if inputs.memory is not None:  # Ours has h and then c for each layer in turn.
            hidden, cell = (
                layers.tensor(inputs.memory).reshape(rows, model.network.memory_layers, 2, -1).permute(2, 1, 0, 3)
            )
            arguments += [((hidden, cell), (hidden, cell)), torch.zeros(rows)]
        mask = model.allowed(spaces.join(model.observation_space, inputs.obs), inputs.mask)  # type: ignore[arg-type]
        actions, values, _, *states = module(*arguments, True, None if mask is None else layers.tensor(mask))
        memory = torch.stack(states[0][0]).permute(2, 1, 0, 3).reshape(rows, -1) if states else None
        outputs = Outputs(memory=memory, value=values[:, 0] * float(policy.value_scale))
        actions, output = actions.reshape(rows, -1), module._outputs(*arguments)[0]
        if model.continuous_size:
            return outputs._replace(
                action=in_env_units(model, actions, None), mean=output, log_std=module.log_std.detach()
            )
        # One logit for a bit is the difference of our two, so only the choices can be compared.
        return outputs._replace(choices=actions, scores=None if Units.of(model).bernoulli else output)

    def write(self, policy: Policy, parts: TrainingParts, text: str) -> bytes:
        if sb3_limits.is_off_policy(policy.model):
            return off_policy.agent(policy, parts, text)
        return writing.agent(policy, parts, [key for key, _ in self.module(policy).named_parameters()], text)

    def companions(self, policy: Policy, parts: TrainingParts) -> Mapping[str, bytes | None]:
        return {"_vecnormalize.pkl": writing.normalizer(policy, parts)}

    def infer(self, contents: Contents, hints: Mapping[str, object]) -> Model:
        layout = checks.choice("image_layout", hints.get("image_layout", "chw"), ("chw", "hwc"))
        return reading.infer(Agent.of(_saved(contents)), channels_last=layout == "hwc")

    def read(self, contents: Contents, description: Description) -> Policy:
        saved, model, given = _saved(contents), description.model, description.details.get("normalizer")
        agent, space = Agent.of(saved), model.observation_space
        statistics: tuple[Normalizers, float] = (None,) * len(spaces.leaves(space)), 1.0
        if isinstance(given, str | os.PathLike):
            try:
                statistics = vec_normalize.read(archive.read_bytes(Path(given).expanduser()), space)
            except UsageError as error:
                raise UsageError(f"normalizer={os.fspath(given)!r} cannot be used, since {error}") from error
        elif given is None and saved.normalizer is not None:
            statistics = vec_normalize.read(saved.normalizer, space)
        elif given is None:
            vec_normalize.check_is_not_needed(saved, agent.observation_space, agent.is_off_policy)
        elif given is not False:
            raise UsageError(f"normalizer={given!r} must be the file that VecNormalize.save wrote, or False for none")
        return reading.read(agent, model, *statistics)


def _saved(contents: Contents) -> Saved:
    if not isinstance(saved := contents.get(sb3_zip.ROOT), Saved):
        raise UsageError("it is not a zip that Stable-Baselines3 has saved")
    return saved


def _with_mask(policy: Policy, parts: TrainingParts) -> Policy:
    """Set `action_mask` if the run's env gives masks, since that field decides between PPO and MaskablePPO."""
    network, spec = policy.model.network, parts.settings.get("env_spec")
    if network.action_mask is None and spec is not None and spec.masked:
        policy = folding.with_network(policy, action_mask="info.action_mask")
    if policy.model.network.action_mask and network.memory_size:
        warnings.warn(
            "The policy was trained with an action mask, and RecurrentPPO takes none, so it may choose forbidden "
            "actions; use target='torch'.",
            stacklevel=2,
        )
    return policy
