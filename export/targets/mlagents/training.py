"""What a run adds to an ML-Agents checkpoint: its reward streams, Adam's moments and the curiosity module."""

import collections
import dataclasses
import math
import warnings

import jax
import numpy as np

from jaxrl._base import Params
from jaxrl.addons import ICM
from jaxrl.core import TrainingParts, targets
from jaxrl.networks import EXTRINSIC, Model
from jaxrl.policies import Policy

from ... import adam, folding, weights
from ...weights import StateDict
from . import keys

_STREAMS = (EXTRINSIC, "curiosity", "gail", "rnd")
_LEARNING_RATE = 3e-4


def with_reward_streams(policy: Policy, parts: TrainingParts, separate: bool) -> Policy:
    """With a critic for the streams that ML-Agents has names for, in the units that its trainer would learn."""
    strength = float(parts.settings.get("reward_strength", 1.0)) or 1.0
    scale = float(policy.value_scale) * strength
    policy = policy.replace(value_scale=1.0 if math.isclose(scale, 1, rel_tol=1e-6) else scale)
    policy = folding.with_critic(policy, separate, all_streams=True)
    names = _stream_names(policy.model, parts)
    columns = [policy.model.streams.index(own) for own in names]
    value = {name: array[..., columns] for name, array in policy.params["value"].items()}
    model = dataclasses.replace(policy.model, streams=tuple(names.values()))
    return Policy(model, policy.params | {"value": value}, policy.normalizers, 1 / strength)


def optimizer(policy: Policy, parts: TrainingParts) -> dict[str, object]:
    """The state_dict of the one Adam that steps the exported actor and critic."""
    written = keys.constants(policy.model) | _parameters(policy.model, policy.params)
    model = parts.model or policy.model
    names = _stream_names(model, parts)
    model = dataclasses.replace(model, streams=tuple(names.get(name, f"unknown {name}") for name in model.streams))

    def arrange(params: Params) -> StateDict:
        # A group may train only some of the networks. NaN stands for the others, and equals nothing that is written.
        others = jax.tree.map(lambda leaf: np.full(leaf.shape, np.nan), weights.param_shapes(model))
        return _parameters(model, others | params)

    groups = [adam.state_dict(written, arrange, x, parts.steps, _LEARNING_RATE) for x in parts.policy_groups or [None]]
    return groups[0] | {"state": dict(collections.ChainMap(*(group["state"] for group in groups)))}


def curiosity(policy: Policy, parts: TrainingParts) -> StateDict | None:
    """The state_dict of the run's `ICM`, which reads actions in the units of `policy`."""
    if (name := _curiosity_name(parts)) is None or (model := parts.model) is None:
        return None
    icm = parts.settings["addons"][name]
    encoders = {icm.dynamics(model).model.network.encoder_for(image.image_shape) for image in model.images}
    if len(encoders) > 1 or not encoders <= set(targets.LIMITS["mlagents"].encoders):
        warnings.warn(
            f"ML-Agents has no curiosity with the image encoder {' beside '.join(sorted(encoders))}, so the checkpoint "
            "leaves the module out; ICM(encoder='match3') or 'simple' would fit.",
            stacklevel=2,
        )
        return None
    params = folding.to_numpy(parts.addon_states[name].params)
    if model.continuous_size and not model.network.squash:
        ratio, shift = folding.change_of_units(model, keys.ACTION_RANGE)
        kernel, rows = params["forward_hidden"]["kernel"], slice(icm.feature_size, icm.feature_size + len(ratio))
        kernel[rows] /= ratio[:, None]
        params["forward_hidden"]["bias"] -= shift @ kernel[rows]
        params["inverse_continuous"] = folding.scaled(params["inverse_continuous"], ratio, shift)
    shapes = weights.feature_shapes(model)
    clips = [keys.identity(*shape, 1) if icm.clip_observations and len(shape) == 1 else None for shape in shapes]
    return keys.curiosity_state(policy.model, params, keys.statistics_of(tuple(clips)))


def _curiosity_name(parts: TrainingParts) -> str | None:
    return min((name for name in parts.addon_states if isinstance(parts.settings["addons"][name], ICM)), default=None)


def _stream_names(model: Model, parts: TrainingParts) -> dict[str, str]:
    """The original's name for each of our streams that has one. A run's `ICM` is "curiosity" under any name."""
    icm = _curiosity_name(parts) or "curiosity"
    known = {name: name for name in _STREAMS if name != "curiosity"} | {icm: "curiosity"}
    return {stream: known[stream] for stream in model.streams if stream in known}


def _parameters(model: Model, params: Params) -> StateDict:
    """In the optimiser's order: the actor's and then a separate critic's, each of them once."""
    state = keys.actor_state(model, params)
    if not model.shared_critic:
        state |= weights.prefixed("critic", keys.critic_state(model, params))
    return {key: array for key, array in state.items() if f"network_body.{keys.PROCESSORS[1]}." not in key}
