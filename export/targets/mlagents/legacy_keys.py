"""The state_dict of release 0.22, which joins all vectors into one and puts it before the images."""

import dataclasses

import numpy as np

from jaxrl import spaces
from jaxrl._base import Params, UsageError
from jaxrl.networks import Model
from jaxrl.normalizer import Normalizer
from jaxrl.policies import Policy

from ... import weights
from ...folding import std_of
from ...weights import StateDict
from . import keys

VERSION = 2


def constants(model: Model) -> StateDict:
    """The entries with which the state_dict starts."""
    named = output_constants(model)
    own = {"is_continuous_int": named["is_continuous_control"], "act_size_vector": named["action_output_shape"]}
    return {"version_number": named["version_number"]} | own


def output_constants(model: Model) -> StateDict:
    """What `forward` returns after the action."""
    values = {
        "version_number": VERSION,
        "memory_size": model.network.memory_size,
        "is_continuous_control": not model.branches,
        "action_output_shape": model.continuous_size + sum(model.branches),
    }
    return {key: np.array([value], np.float32) for key, value in values.items()}


def state(model: Model, params: Params, statistics: weights.Statistics) -> StateDict:
    """The state_dict of `SeparateActorCritic` without the `constants`, for a `joined` model."""

    def body(part: Params) -> StateDict:
        encoders = (part[f"encoder_{k}"] for k in range(len(statistics)) if f"encoder_{k}" in part)
        inner = [weights.encoder(f"visual_processors.{k}", encoder) for k, encoder in enumerate(encoders)]
        layers = weights.mlp("linear_encoder.seq_layers", part) | weights.lstm("lstm.lstm", part)
        normalizer = weights.prefixed("vector_processors.0.normalizer", statistics[0] or {})
        return weights.prefixed("network_body", weights.merge(*inner, normalizer, layers))

    actor = body(params["actor"]) | keys.heads("distribution", "distribution", model, params)
    if not model.streams:
        return actor
    return actor | weights.prefixed("critic", body(params["critic"]) | keys.value_heads(model, params))


def read_policy(model: Model, given: StateDict) -> Policy:
    """Read the policy from a state_dict, and divide its one vector as the spaces of `model` do."""
    inner = joined_model(model)
    template = weights.param_shapes(inner), keys.blank_statistics(inner, given)
    rest = _without_constants(given, constants(model))
    params, statistics = weights.gather(lambda tree: state(inner, *tree), template, rest)

    normalizers: list[Normalizer | None] = []
    start = 0
    for shape in weights.feature_shapes(model):
        if len(shape) == 1 and statistics[0]:
            own = {key: x[start : start + shape[0]] if x.ndim else x for key, x in statistics[0].items()}
            normalizers.append(keys.normalizer_from(own))
            start += shape[0]
        else:
            normalizers.append(None)
    names, rows = _order(model)
    params = _rearranged(params, {new: old for old, new in names.items()}, np.argsort(rows))
    return Policy(model, params, tuple(normalizers))


def joined_model(model: Model) -> Model:
    """`model` with the observations that `join_features` gives."""
    shapes = weights.feature_shapes(model)
    size = sum(shape[0] for shape in shapes if len(shape) == 1)
    parts = [(size,)] * bool(size) + [shape for shape in shapes if len(shape) == 3]
    # Encoded images have their channels last, and the mask is an input of its own.
    network = dataclasses.replace(model.network, image_layout=None, action_mask=None)
    return dataclasses.replace(model, observation_space=spaces.Tuple(tuple(map(spaces.Box, parts))), network=network)


def joined(policy: Policy) -> Policy:
    """The policy that acts the same on what `join_features` gives."""
    model, given = joined_model(policy.model), [each for each in policy.normalizers if each is not None]
    normalizers: list[Normalizer | None] = [None] * len(weights.feature_shapes(model))
    if given:
        mean, std = np.concatenate([each.mean for each in given]), np.concatenate(list(map(std_of, given)))
        normalizers[0] = weights.normalizer(mean, std**2, int(given[0].count), 0.0, keys.CLIP)
    return Policy(model, _rearranged(policy.params, *_order(policy.model)), tuple(normalizers), policy.value_scale)


def join_features(features: list[np.ndarray]) -> list[np.ndarray]:
    """Join all vectors into one, and put the images after it."""
    vectors = [each for each in features if each.ndim == 2]
    return ([np.concatenate(vectors, 1)] if vectors else []) + [each for each in features if each.ndim == 4]


def _without_constants(given: StateDict, expected: StateDict) -> StateDict:
    """The rest of `given`, once its constants agree with its layers. This release resumes only if all layers fit."""
    for key, value in expected.items():
        if not np.array_equal(weights.entry(given, key), value):
            raise UsageError(f"{key!r} is {given[key].ravel()[:8].tolist()}, but the layers say {value.tolist()}")
    return {key: array for key, array in given.items() if key not in expected}


def _order(model: Model) -> tuple[dict[str, str], np.ndarray]:
    """The legacy name of each image encoder, and for each legacy input of the first layer its row in ours."""
    shapes = weights.feature_shapes(model)
    images = [index for index, shape in enumerate(shapes) if len(shape) == 3]
    names = {f"encoder_{old}": f"encoder_{new}" for new, old in enumerate(images, len(images) < len(shapes))}
    widths = [shape[0] if len(shape) == 1 else model.network.hidden[0] for shape in shapes]
    return names, np.argsort(np.repeat([len(shape) for shape in shapes], widths), kind="stable")


def _rearranged(params: Params, names: dict[str, str], rows: np.ndarray) -> Params:
    def body(part: Params) -> Params:
        first = part["dense_0"] | {"kernel": part["dense_0"]["kernel"][rows]}
        return {names.get(name, name): layer for name, layer in part.items()} | {"dense_0": first}

    return {name: body(part) if name in ("actor", "critic") else part for name, part in params.items()}
