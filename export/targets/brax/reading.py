"""Building a policy from the parameters of Brax's PPO or SAC."""

import dataclasses
import itertools
import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl import spaces
from jaxrl._base import Params, UsageError, checks, suggest
from jaxrl.networks import EXTRINSIC, Model, Network
from jaxrl.networks.spec import SMALLEST_LINEAR_STD
from jaxrl.normalizer import Normalizer
from jaxrl.policies import Policy

from ... import description, weights
from ...weights import StateDict
from .. import vector
from ..vector import NOISE_STD_TYPES
from .files import Checkpoint

HINTS = ("activation", "normalize_observations", "observation_keys", "noise_std_type")
ACTIVATIONS = {
    **{
        x: x for x in ("swish", "tanh", "relu", "elu", "selu", "leaky_relu", "sigmoid", "softplus", "mish", "gelu_tanh")
    },
    "silu": "swish",
    "celu": "elu",
    "gelu": "gelu_tanh",  # flax's default.
    "linear": "identity",
}
"""Our name for each of Brax's activations."""
_FREE_STDS = ("std_param.value", "std_logparam.log_value")
_SMALLEST_STD = 1e-6  # Of Brax's normaliser.


class _Settings:
    """Looks a setting up in the checkpoint and then in the hints. Failing that it assumes one, and `warn` says so."""

    def __init__(self, stored: Mapping[str, Any], hints: Mapping[str, object]) -> None:
        self._stored, self._hints = dict(stored), hints
        self._assumed: dict[str, object] = {}
        if "policy_obs_key" in stored:
            self._stored["observation_keys"] = [stored["policy_obs_key"], stored.get("value_obs_key", "state")]

    def knows(self, name: str) -> bool:
        return name in self._stored or name in self._hints

    def get(self, name: str, default: object) -> Any:
        def comparable(value: Any) -> object:
            return ACTIVATIONS.get(value, value) if isinstance(value, str) else np.asarray(value).tolist()

        if name not in self._stored:
            return self._hints[name] if name in self._hints else self._assumed.setdefault(name, default)
        if comparable(self._hints.get(name, self._stored[name])) != comparable(self._stored[name]):
            raise UsageError(
                f"it says that {name}={self._stored[name]!r}, not {self._hints[name]!r}; leave the hint out"
            )
        return self._stored[name]

    def warn(self) -> None:
        if assumed := ", ".join(f"{name}={value!r}" for name, value in self._assumed.items()):
            warnings.warn(
                f"The file does not hold its settings, so {assumed} is assumed, as is usual for PPO in MuJoCo "
                "Playground. Give these hints to confirm them, or give the values that you trained with. Brax's SAC "
                "uses activation='relu'.",
                stacklevel=2,
            )


def read(checkpoint: Checkpoint, hints: Mapping[str, object]) -> Policy:
    if unused := [hint for hint in hints if hint not in HINTS]:
        raise UsageError(f"a brax checkpoint takes no hint {unused[0]}; leave it out")
    _check_is_mlp(checkpoint)
    settings, own, value = _Settings(checkpoint.settings, hints), checkpoint.policy, _expected_value(checkpoint.value)
    is_squashed = "hidden_0.kernel" in own
    widths = _widths(own if is_squashed else weights.unprefixed(own, "MLP_0"))
    activation = ACTIVATIONS[checks.choice("activation", settings.get("activation", "swish"), ACTIVATIONS)]
    if is_squashed:
        actions = vector.unit_box(widths[-1] // 2)
        network = Network(widths[1:-1], activation, std="softplus", squash=True)
    else:
        kind = settings.get("noise_std_type", "scalar") if "Dense_1.kernel" in own else None
        std = "free" if kind is None else NOISE_STD_TYPES[checks.choice("noise_std_type", kind, NOISE_STD_TYPES)]
        actions = spaces.Box(weights.shape_of(own, "Dense_0.kernel", 2)[1:])
        network = Network(widths[1:], activation, std=std)
    critic = _widths(value) if value else ()
    observed, fields = _observations(checkpoint, settings, [sizes[0] for sizes in (widths, critic) if sizes])
    if value:
        fields |= {"shared_critic": False, "critic_hidden": None if critic[1:-1] == network.hidden else critic[1:-1]}
    model = Model(observed, actions, dataclasses.replace(network, **fields), (EXTRINSIC,) * bool(value))

    state = weights.prefixed("policy", weights.without(own, *_FREE_STDS)) | weights.prefixed("value", value)
    params = weights.gather(lambda tree: _arranged(tree, is_squashed), weights.param_shapes(model), state)
    if network.std == "free":
        params["action"]["log_std"] = _log_std(own, model.continuous_size)
    normalizes = checks.flag("normalize_observations", settings.get("normalize_observations", True))
    paths = [(key,) for key in observed.keys] if isinstance(observed, spaces.Dict) else [()]
    normalizers = tuple(_normalizer(checkpoint, path) if normalizes else None for path in paths)
    settings.warn()
    if not is_squashed and not checkpoint.settings:
        warnings.warn(
            "The file does not say whether the policy has a mean_clip_scale, and none is assumed; load Brax's "
            "checkpoint folder to be sure.",
            stacklevel=2,
        )
    return Policy(model, params, normalizers)


def _check_is_mlp(checkpoint: Checkpoint) -> None:
    for key in (*checkpoint.policy, *checkpoint.value):
        if not key.removeprefix("MLP_0.").startswith(("hidden_", "Dense_", *_FREE_STDS)):
            raise UsageError(
                f"it has {key[:60]!r}, and only Brax's plain MLPs are read; load it with Brax, and export its network "
                "with export.Function"
            )
    if (scale := checkpoint.settings.get("mean_clip_scale")) is not None and "Dense_0.kernel" in checkpoint.policy:
        raise UsageError(
            f"it has mean_clip_scale={scale}, which a Network cannot express; load it with Brax, and export its "
            "network with export.Function"
        )


def _widths(mlp: StateDict) -> tuple[int, ...]:
    """Return the width of the input, and then of each layer."""
    inputs = weights.shape_of(mlp, "hidden_0.kernel", 2)[0]
    keys = list(itertools.takewhile(mlp.__contains__, (f"hidden_{k}.kernel" for k in itertools.count())))
    description.check_limits({"layers": len(keys)})
    return inputs, *(weights.shape_of(mlp, key, 2)[1] for key in keys)


def _expected_value(value: StateDict) -> StateDict:
    """Replace a distributional critic's last layer with the linear layer that gives the mean of its quantiles."""
    if not (quantiles := weights.unprefixed(value, "MLP_0")) or len(quantiles) < len(value):
        return value
    last = f"hidden_{len(_widths(quantiles)) - 2}."
    return {key: x.mean(-1, keepdims=True) if key.startswith(last) else x for key, x in quantiles.items()}


def _observations(
    checkpoint: Checkpoint, settings: _Settings, inputs: list[int]
) -> tuple[spaces.Space, dict[str, Any]]:
    """Return the observation space, and the `Network` fields that say which key the actor and the critic see.

    `inputs` has the input width of the actor, and of the critic if there is one.
    """
    shapes = {path[1:]: array.shape for path, array in sorted(checkpoint.normalizer.items()) if path[:1] == ("mean",)}
    if not shapes or any(len(path) > 1 or not math.prod(shape) for path, shape in shapes.items()):
        raise UsageError("its first part is not Brax's normaliser of a vector, or of a dict of them")
    if () in shapes:
        if any(shapes[()] != (size,) for size in inputs):
            raise UsageError(f"its normaliser has shape {shapes[()]}, but its networks take {inputs} numbers")
        return spaces.Box(shapes[()]), {}
    by_key = {path[0]: shape for path, shape in shapes.items()}
    fitting = [[key for key in by_key if by_key[key] == (size,)] or list(by_key) for size in inputs]
    keys = [own[0] if "state" not in own else "state" for own in fitting]
    if settings.knows("observation_keys") or any(len(own) > 1 for own in fitting):  # Otherwise the widths say it.
        keys = settings.get("observation_keys", [keys[0], keys[-1]])
    if not isinstance(keys, list | tuple) or len(keys) < len(inputs):
        raise UsageError(f"observation_keys={keys!r} must name the actor's key and the critic's")
    for key, size in zip(keys, inputs, strict=False):
        if key not in by_key:
            raise UsageError(f"its observation has no key {key!r}; {suggest(key, by_key)}")
        if by_key[key] != (size,):
            raise UsageError(f"its observation {key!r} has shape {by_key[key]}, but the network takes {size} numbers")
    unseen = [tuple(other for other in by_key if other != key) for key in keys[: len(inputs)]]
    space = spaces.Dict(tuple(by_key), tuple(spaces.Box(shape) for shape in by_key.values()))
    return space, dict(zip(("critic_only", "actor_only"), unseen, strict=False))


def _arranged(params: Params, is_squashed: bool) -> StateDict:
    """Put our parameters under Brax's names. The last layer of a squashed policy gives the mean and then σ."""

    def mlp(prefix: str, body: Params, *last: Params) -> dict[str, Params]:
        hidden = [body[f"dense_{k}"] for k in range(len(body))]
        return {f"{prefix}.hidden_{k}": layer for k, layer in enumerate([*hidden, *last])}

    if is_squashed:
        layers = mlp("policy", params["actor"], weights.joined_head(params))
    else:
        heads = [x for name in ("mean", "log_std") if isinstance(x := params["action"][name], dict)]
        layers = mlp("policy.MLP_0", params["actor"]) | {f"policy.Dense_{k}": head for k, head in enumerate(heads)}
    layers |= mlp("value", params["critic"], params["value"]) if "value" in params else {}
    return weights.merge(*(weights.prefixed(name, layer) for name, layer in layers.items()))


def _log_std(state: StateDict, size: int) -> np.ndarray:
    plain, logarithm = _FREE_STDS
    stored = vector.checked_std(weights.entry(state, logarithm if logarithm in state else plain), size)
    return stored if logarithm in state else np.log(np.maximum(np.abs(stored), SMALLEST_LINEAR_STD))


def _normalizer(checkpoint: Checkpoint, path: tuple[str, ...]) -> Normalizer:
    """Read Brax's normaliser, which computes (x − mean) / std and does not clip."""
    stored = checkpoint.normalizer
    mean, std = (stored[name, *path].astype(np.float64) for name in ("mean", "std"))
    if mean.shape != std.shape or not weights.is_finite(mean, std**2) or (std <= 0).any():
        raise UsageError("its normaliser holds a NaN, an infinity or a deviation that is not positive")
    count = (
        stored["count",] if ("count",) in stored else (int(stored["count", "hi"]) << 32) + int(stored["count", "lo"])
    )
    epsilon = min(max(float(stored.get(("std_eps",), 0.0)), _SMALLEST_STD**2), std.min() ** 2)
    return weights.normalizer(mean.ravel(), std.ravel() ** 2 - epsilon, int(count), epsilon, math.inf)
