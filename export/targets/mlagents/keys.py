"""ML-Agents' state_dicts of the actor and the critic, to and from our parameters, in NumPy alone."""

import jax
import numpy as np

from jaxrl import spaces
from jaxrl._base import Params, PyTree, UsageError
from jaxrl.networks import Model
from jaxrl.normalizer import Normalizer
from jaxrl.policies import Normalizers, Policy

from ... import weights
from ...folding import std_of
from ...weights import StateDict, Statistics

VERSION = 3
CLIP = 5.0
ACTION_RANGE = 3.0
DELTA = 1e-7
FORBIDDEN = -1e8
CONTINUOUS, DISCRETE = "action_model._continuous_distribution", "action_model._discrete_distribution"
VALUE_HEADS = "value_heads.value_heads"
PROCESSORS = ("observation_encoder.processors", "processors")
"""ML-Agents reaches each observation's processor by two paths, so its keys appear twice."""

ACTOR, CRITIC, OPTIMIZER, STEP = "Policy", "Optimizer:critic", "Optimizer:value_optimizer", "global_step"
"""The entries of PPO's checkpoint."""
STEP_KEY = "_GlobalSteps__global_step"


def observation_shapes(model: Model) -> list[tuple[int, ...]]:
    """The shapes of the encoded observations, with the channels of an image first."""
    return [(shape[-1], *shape[:-1]) for shape in weights.feature_shapes(model)]


def constants(model: Model) -> StateDict:
    """The six entries with which an actor's state_dict starts."""
    size, branches = model.continuous_size, model.branches
    values = {
        "version_number": [VERSION],
        "is_continuous_int_deprecated": [not branches],
        "continuous_act_size_vector": [size],
        "discrete_act_size_vector": [branches],
        "act_size_vector_deprecated": [size + sum(branches)],
        "memory_size_vector": [model.network.memory_size],
    }
    return {key: np.array(value, np.float32) for key, value in values.items()}


def actor_state(model: Model, params: Params, statistics: Statistics = ()) -> StateDict:
    """The state_dict of `SimpleActor`, or of `SharedActorCritic` for a shared critic, without the `constants`."""
    state = body("network_body", model, params["actor"], statistics) | heads(CONTINUOUS, DISCRETE, model, params)
    return state | value_heads(model, params) if model.shared_critic else state


def critic_state(model: Model, params: Params, statistics: Statistics = ()) -> StateDict:
    """The state_dict of `ValueNetwork`, for a critic with its own body."""
    return body("network_body", model, params["critic"], statistics) | value_heads(model, params)


def actor_entry(policy: Policy) -> StateDict:
    """The actor's whole state_dict."""
    return constants(policy.model) | actor_state(policy.model, policy.params, statistics_of(policy.normalizers))


def critic_entry(policy: Policy) -> StateDict:
    """A separate critic's whole state_dict."""
    return critic_state(policy.model, policy.params, statistics_of(policy.normalizers))


def heads(continuous: str, discrete: str, model: Model, params: Params) -> StateDict:
    """The Gaussian head under the prefix `continuous`, and the branches under `discrete`."""
    action, state = params["action"], {}
    if model.continuous_size:
        state = weights.dense(f"{continuous}.mu", action["mean"])
        if model.network.std == "state":
            state |= weights.dense(f"{continuous}.log_sigma", action["log_std"])
        else:
            state = {f"{continuous}.log_sigma": action["log_std"][None]} | state
    return state | weights.branches(f"{discrete}.branches", action.get("logits", {}), model.branches)


def value_heads(model: Model, params: Params) -> StateDict:
    """One layer for each reward stream, from our one layer with a column for each."""
    streams = enumerate(model.streams)
    return weights.merge(
        *(weights.dense(f"{VALUE_HEADS}.{name}", params["value"], slice(k, k + 1)) for k, name in streams)
    )


def statistics_of(normalizers: Normalizers) -> list[StateDict | None]:
    """Each normaliser's state_dict. ML-Agents keeps a count and a sum of squared deviations, and adds no epsilon."""

    def entries(normalizer: Normalizer) -> StateDict:
        variance = std_of(normalizer) ** 2
        # The count is lowered if the sum would overflow float32.
        count = max(min(int(normalizer.count), int(1e38 / variance.max()), 2**62), 1)
        return {
            "normalization_steps": np.array(count, np.int64),
            "running_mean": np.asarray(normalizer.mean),
            "running_variance": (variance * count).astype(np.float32),
        }

    return [None if normalizer is None else entries(normalizer) for normalizer in normalizers]


def normalizer_from(entries: StateDict) -> Normalizer:
    """The inverse of `statistics_of`, for one observation."""
    count = int(entries["normalization_steps"])
    if count < 1:
        raise UsageError(f"a normaliser has 'normalization_steps' of {count}, and they start at 1")
    return weights.normalizer(entries["running_mean"], entries["running_variance"] / np.float64(count), count, 0, CLIP)


def with_statistics(normalizers: Normalizers, statistics: Statistics) -> Normalizers:
    """A run's `normalizers` with the numbers of `statistics`, where that has any. Each keeps its own epsilon."""

    def filled(own: Normalizer, entries: StateDict) -> Normalizer:
        given = normalizer_from(entries)
        return given.replace(variance=np.maximum(given.variance - own.epsilon, 0), epsilon=own.epsilon)

    pairs = zip(normalizers, statistics, strict=True)
    return tuple(filled(own, entries) if own and entries else own for own, entries in pairs)


def identity(size: int, count: int) -> Normalizer:
    """A normaliser that only clips."""
    return weights.normalizer(np.zeros(size), np.ones(size), count, 0, CLIP)


def blank_statistics(model: Model, state: StateDict) -> PyTree:
    """The shapes of the `Statistics` in `state`. ML-Agents gives a normaliser to every vector or to none."""
    normalizes = any(".normalizer." in key for key in state)

    def entries(size: int) -> dict[str, jax.ShapeDtypeStruct]:
        count, vector = jax.ShapeDtypeStruct((), np.int64), weights.placeholder(size)
        return {"normalization_steps": count, "running_mean": vector, "running_variance": vector}

    return [entries(*shape) if normalizes and len(shape) == 1 else None for shape in weights.feature_shapes(model)]


def read_policy(model: Model, actor: StateDict, critic: StateDict | None = None) -> Policy:
    """Read a policy from its state_dicts. The `critic` is needed only if `model` has a separate one."""
    has_critic = bool(model.streams) and not model.shared_critic
    state = weights.prefixed(ACTOR, without_constants(actor, constants(model)))
    if has_critic:
        state |= weights.prefixed(CRITIC, critic or {})

    def arrange(tree: tuple[Params, Statistics]) -> StateDict:
        own = weights.prefixed(ACTOR, actor_state(model, *tree))
        return own | weights.prefixed(CRITIC, critic_state(model, *tree)) if has_critic else own

    template = weights.param_shapes(model), blank_statistics(model, actor)
    params, statistics = weights.gather(arrange, template, state)
    return Policy(model, params, tuple(entries and normalizer_from(entries) for entries in statistics))


def with_current_names(state: StateDict) -> StateDict:
    """`state` with today's name for the MLP of a body, which release 0.25 calls `linear_encoder`."""
    renamed = {key.replace(".linear_encoder.", "._body_endoder."): array for key, array in state.items()}
    return state if any("._body_endoder." in key for key in state) else renamed


def without_constants(actor: StateDict, expected: StateDict) -> StateDict:
    """The layers of `actor`, once its constants have the right shapes.

    Their values are not checked. ML-Agents loads them like weights, so a run that was resumed with another memory or
    other actions still has those of the first run.
    """
    version = weights.entry(actor, "version_number").tolist()
    if version not in ([2], [VERSION]):
        raise UsageError(f"its 'version_number' is {str(version)[:40]}, and releases 0.25 to 1.1 write [2] or [3]")
    for key, value in expected.items():
        # Release 0.25 has the sum of the branches' sizes.
        shapes = [value.shape, (1,)] if key == "discrete_act_size_vector" and version == [2] else [value.shape]
        if weights.entry(actor, key).shape not in shapes:
            raise UsageError(f"{key!r} has shape {actor[key].shape}, but the layers need {value.shape}")
    return {key: array for key, array in actor.items() if key not in expected}


def body(prefix: str, model: Model, params: Params, statistics: Statistics = ()) -> StateDict:
    """A `NetworkBody` under `prefix`, for the `params` of one of our bodies."""
    processors: StateDict = {}
    for index in range(len(spaces.leaves(model.observation_space))):
        if f"encoder_{index}" in params:
            processors |= weights.encoder(str(index), params[f"encoder_{index}"])
        elif statistics and (entries := statistics[index]):
            processors |= weights.prefixed(f"{index}.normalizer", entries)
    aliases = (weights.prefixed(path, processors) for path in PROCESSORS)
    layers = weights.mlp("_body_endoder.seq_layers", params) | weights.lstm("lstm.lstm", params)
    return weights.prefixed(prefix, weights.merge(*aliases, layers))
