"""What a run adds to an ML-Agents checkpoint: its reward streams, Adam's moments and the curiosity module."""

import dataclasses
import math
import warnings
from typing import Any

import jax
import numpy as np
from jaxrl.ppo.core import PPO

from jaxrl._base.types import Params
from jaxrl.addons import ICM
from jaxrl.core import targets
from jaxrl.networks.model import EXTRINSIC, Model
from jaxrl.policies.policy import Policy
from jaxrl.training.run import Run

from ... import folding, weights
from ...adam import Adam
from ...weights import State
from . import keys

_STREAMS = (EXTRINSIC, "curiosity", "gail", "rnd")
_LEARNING_RATE = 3e-4


def with_known_streams(policy: Policy, run: Run | None, separate: bool) -> Policy:
    """With a critic for the streams that ML-Agents has names for, in the units that its trainer would learn."""
    strength = (float(run.agent.reward_strength) or 1.0) if run and _is_ppo(run) else 1.0
    scale = float(policy.value_scale) * strength
    policy = policy.replace(value_scale=1.0 if math.isclose(scale, 1, rel_tol=1e-6) else scale)
    policy = folding.with_critic(policy, separate, all_streams=True)
    names = _stream_names(policy.model, run)
    columns = [policy.model.streams.index(own) for own in names]
    value = {name: array[..., columns] for name, array in policy.params["value"].items()}
    model = dataclasses.replace(policy.model, streams=tuple(names.values()))
    return Policy(model, policy.params | {"value": value}, policy.normalizers, 1 / strength)


def adam(policy: Policy, run: Run | None) -> dict[str, Any]:
    """The state_dict of the one Adam that steps the exported actor and critic."""
    written = keys.constants(policy.model) | _parameters(policy.model, policy.params)
    if run is None or not _is_ppo(run):
        return Adam(_LEARNING_RATE).state_dict(written, dict)
    names, model, params = _stream_names(run.agent.model, run), run.agent.model, run.state.params
    model = dataclasses.replace(model, streams=tuple(names.get(name, f"unknown {name}") for name in model.streams))
    # A phase has moments for only some parts. The others equal nothing that is written.
    others = jax.tree.map(lambda array: np.full(array.shape, np.nan), params)
    by_phase = {}
    for phase, trainee in run.agent.param_groups().items():
        own = Adam.of(trainee.optimizer, run.state.phases[phase].opt_state, trainee.select(params), run.steps)
        by_phase[phase] = own.state_dict(written, lambda parts: _parameters(model, others | parts))
    return by_phase["policy"] | {"state": {k: x for each in by_phase.values() for k, x in each["state"].items()}}


def curiosity(policy: Policy, run: Run | None) -> State | None:
    """The state_dict of the run's `ICM`, which reads actions in the units of the exported `policy`."""
    if run is None or (name := _curiosity_name(run)) is None:
        return None
    icm, model = run.agent.addons[name], run.agent.model
    encoders = {icm.dynamics(model).model.network.encoder_for(image.shape) for image in model.images}
    if len(encoders) > 1 or not encoders <= set(targets.LIMITS["mlagents"].encoders):
        warnings.warn(
            f"ML-Agents has no curiosity with the image encoder {' beside '.join(sorted(encoders))}, so the checkpoint "
            "leaves the module out; ICM(encoder='match3') or 'simple' would fit.",
            stacklevel=2,
        )
        return None
    params = folding.on_host(run.state.addons[name].params)
    if model.continuous_size and not model.network.squash:
        ratio, shift = folding.change_of_units(model, keys.ACTION_RANGE)
        kernel, rows = params["forward_hidden"]["kernel"], slice(icm.feature_size, icm.feature_size + len(ratio))
        kernel[rows] /= ratio[:, None]
        params["forward_hidden"]["bias"] -= shift @ kernel[rows]
        params["inverse_continuous"] = folding.scaled(params["inverse_continuous"], ratio, shift)
    shapes = weights.feature_shapes(model)
    clips = [keys.identity(*shape, 1) if icm.clip_observations and len(shape) == 1 else None for shape in shapes]
    return keys.curiosity_state(policy.model, params, keys.statistics_of(tuple(clips)))


def _is_ppo(run: Run) -> bool:
    return isinstance(run.agent, PPO)


def _curiosity_name(run: Run | None) -> str | None:
    signals = run.agent.reward_signals if run and _is_ppo(run) else {}
    return next((name for name, signal in signals.items() if isinstance(signal, ICM)), None)


def _stream_names(model: Model, run: Run | None) -> dict[str, str]:
    """The original's name for each of our streams that has one. A run's `ICM` is "curiosity" under any name."""
    icm = _curiosity_name(run) or "curiosity"
    known = {name: name for name in _STREAMS if name != "curiosity"} | {icm: "curiosity"}
    return {stream: known[stream] for stream in model.streams if stream in known}


def _parameters(model: Model, params: Params) -> State:
    """In the optimiser's order: the actor's and then a separate critic's, each of them once."""
    state = keys.actor_state(model, params)
    if not model.shared_critic:
        state |= weights.under("critic", keys.critic_state(model, params))
    return {key: array for key, array in state.items() if f"network_body.{keys.PROCESSORS[1]}." not in key}
