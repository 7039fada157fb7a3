"""A policy and its run as the contents of an ML-Agents checkpoint, in NumPy alone."""

import collections
import dataclasses
import math
import warnings
from collections.abc import Sequence

import jax
import numpy as np

from jaxrl._base import Params
from jaxrl.core import TrainingParts, targets
from jaxrl.networks import EXTRINSIC, Model
from jaxrl.policies import Policy

from ... import adam, folding, weights
from ...weights import StateDict
from . import keys, signals

_STREAMS = (EXTRINSIC, "curiosity", "gail", "rnd")
_LEARNING_RATE = 3e-4


def adapted(policy: Policy, parts: TrainingParts, separate_critic: bool = False) -> Policy:
    """The same behaviour in ML-Agents' units, with its kind of normaliser and with a critic for its reward streams."""
    policy = _with_reward_streams(policy, parts, separate_critic)
    policy = folding.without_temperature(folding.in_units(policy, keys.ACTION_RANGE))
    policy = folding.without_input_layers(policy, keys.CLIP)
    if not (counts := [int(each.count) for each in policy.normalizers if each is not None]):
        return policy
    # ML-Agents normalises every vector or none. Those without statistics are one-hot, so the clip never acts on them.
    pairs = zip(weights.feature_shapes(policy.model), policy.normalizers, strict=True)
    normalizers = (each or (keys.identity(*shape, max(counts)) if len(shape) == 1 else None) for shape, each in pairs)
    return policy.replace(normalizers=tuple(normalizers))


def details(policy: Policy, observation_shapes: Sequence[tuple[int, ...]]) -> dict[str, object]:
    """What a file's description says in place of the hints of `export.load`."""
    return {
        "observation_shapes": observation_shapes,
        "action_squashing": "tanh" if policy.model.network.squash else "none",
        "reward_strength": np.float32(1 / policy.value_scale),
    }


def contents(policy: Policy, parts: TrainingParts, streams: Sequence[str] | None = None) -> dict[str, object]:
    """The checkpoint of ML-Agents' PPO for an `adapted` policy.

    It has the value heads of `streams`, in that order, which must be the trainer file's: ML-Agents matches Adam's
    moments to the parameters by position. None takes all that the policy has.
    """
    streams = policy.model.streams if streams is None else streams
    actor = _with_heads(keys.actor_entry(policy), streams)
    critic = actor if policy.model.shared_critic else _with_heads(keys.critic_entry(policy), streams)
    trained = {keys.OPTIMIZER: _optimizer(policy, parts, streams), keys.CRITIC: critic}
    return {keys.ACTOR: actor, **step_entry(parts.steps), **trained, **_modules(parts)}


def step_entry(steps: int) -> dict[str, StateDict]:
    return {keys.STEP: {keys.STEP_KEY: np.array([steps], np.int64)}}


def stream_names(model: Model, parts: TrainingParts) -> dict[str, str]:
    """ML-Agents' name for each stream of `model` that has one. A run's `ICM`, `GAIL` or `RND` may have any name."""
    names = {name: signal.stream for name, signal in signals_of(parts).items()}
    names |= {name: name for name in _STREAMS if name not in names and name not in names.values()}
    return {stream: names[stream] for stream in model.streams if stream in names}


def with_stream_names(model: Model, parts: TrainingParts) -> Model:
    """`model` with ML-Agents' names for its streams. A stream that has none keeps its own, behind a "_"."""
    names = stream_names(model, parts)
    return dataclasses.replace(model, streams=tuple(names.get(name, f"_{name}") for name in model.streams))


def signals_of(parts: TrainingParts) -> dict[str, signals.Signal]:
    """The add-ons of an on-policy run that have a place in the checkpoint."""
    addons = {name: parts.settings["addons"][name] for name in parts.addon_states}
    return {} if parts.model is None else signals.of_run(addons, parts.model)


def parameters(model: Model, params: Params) -> StateDict:
    """The actor's and then a separate critic's, under the names of their entries."""
    state = weights.prefixed(keys.ACTOR, keys.actor_state(model, params))
    if not model.shared_critic:
        state |= weights.prefixed(keys.CRITIC, keys.critic_state(model, params))
    return state


def optimized(state: StateDict) -> StateDict:
    """What Adam has a place for, in its order: every parameter once, the constants too, and no normaliser."""
    left_out = f".network_body.{keys.PROCESSORS[1]}.", ".normalizer."
    return {key: array for key, array in state.items() if not any(part in key for part in left_out)}


def _with_reward_streams(policy: Policy, parts: TrainingParts, separate_critic: bool) -> Policy:
    """With a critic for the streams that ML-Agents has names for, in the units that its trainer would learn."""
    strength = float(parts.settings.get("reward_strength", 1.0)) or 1.0
    scale = float(policy.value_scale) * strength
    policy = policy.replace(value_scale=1.0 if math.isclose(scale, 1, rel_tol=1e-6) else scale)
    policy = folding.with_critic(policy, separate_critic, all_streams=True)
    names = stream_names(policy.model, parts)
    columns = [policy.model.streams.index(own) for own in names]
    value = {name: array[..., columns] for name, array in policy.params["value"].items()}
    model = dataclasses.replace(policy.model, streams=tuple(names.values()))
    return Policy(model, policy.params | {"value": value}, policy.normalizers, 1 / strength)


def _with_heads(state: StateDict, streams: Sequence[str]) -> StateDict:
    """`state`, which ends with any value heads, with those of `streams` in that order."""
    heads = {key: state[key] for stream in streams for key in state if f"{keys.VALUE_HEADS}.{stream}." in key}
    return {key: array for key, array in state.items() if keys.VALUE_HEADS not in key} | heads


def _optimizer(policy: Policy, parts: TrainingParts, streams: Sequence[str]) -> dict[str, object]:
    """The state_dict of the one Adam that steps the exported actor and critic."""
    constants = weights.prefixed(keys.ACTOR, keys.constants(policy.model))
    written = optimized(constants | _with_heads(parameters(policy.model, policy.params), streams))
    model = with_stream_names(parts.model or policy.model, parts)
    # A group may train only some of the networks. NaN stands for the others, and equals nothing that is written.
    every = weights.merge(*(group.params for group in parts.policy_groups))
    unknown = jax.tree.map(lambda leaf: np.broadcast_to(np.nan, leaf.shape), every)

    def arrange(params: Params) -> StateDict:
        return parameters(model, unknown | params)

    groups = [adam.state_dict(written, arrange, x, parts.steps, _LEARNING_RATE) for x in parts.policy_groups or [None]]
    return groups[0] | {"state": dict(collections.ChainMap(*(group["state"] for group in groups)))}


def _modules(parts: TrainingParts) -> dict[str, StateDict]:
    entries: dict[str, StateDict] = {}
    for name, signal in signals_of(parts).items():
        if len(signal.encoders) > 1 or not signal.encoders <= set(targets.LIMITS["mlagents"].encoders):
            warnings.warn(
                f"ML-Agents has no {signal.stream} with the image encoder {' beside '.join(sorted(signal.encoders))}, "
                f"so the checkpoint leaves the module out; {type(signal.addon).__name__}(encoder='match3') or 'simple' "
                "would fit.",
                stacklevel=2,
            )
        else:
            entries |= signal.entries(signal.tree(folding.to_numpy(parts.addon_states[name])))
    return entries
