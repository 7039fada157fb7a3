"""Building a policy from the tensors of an rsl_rl agent and the user's hints."""

import dataclasses
import itertools
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxrl import spaces
from jaxrl._base import UsageError, checks
from jaxrl.networks import EXTRINSIC, Model, Network
from jaxrl.networks.spec import MEMORY_STATES, SMALLEST_LINEAR_STD
from jaxrl.policies import Policy

from ... import description, weights
from ...formats.checkpoint import Contents
from ...weights import StateDict
from .. import vector
from ..base import missing_hint
from . import layouts, statistics

ACTIVATIONS = {
    **{x: x for x in ("elu", "selu", "relu", "tanh", "sigmoid", "softplus", "gelu", "swish", "mish", "identity")},
    "crelu": "elu",  # It is torch's CELU, which at α = 1 is ELU.
    "lrelu": "leaky_relu",
    "leaky_relu": "leaky_relu",
}
"""Our name for each of rsl_rl's activations."""
DEPLOYED = "deployed"
"""The entry that only a TorchScript file's contents have: its `activation`, and whether σ follows the mean (`paired`).
"""


class _Sizes(NamedTuple):
    """The sizes of the actor or the critic. `memory` has the `Network` fields for its recurrent layers."""

    inputs: int
    hidden: tuple[int, ...]
    outputs: int
    memory: dict[str, Any]


def infer(contents: Contents, hints: Mapping[str, object]) -> Model:
    state, others = layouts.parts_of(contents)
    if stray := [key for key in state if "_state_dict." in key]:
        raise UsageError(
            f"it has {stray[0]!r}, and only rsl_rl's own MLPs, LSTMs and GRUs are read; for another network of "
            "ordinary layers, build it and use export.from_torch"
        )
    if others:
        warnings.warn(f"A policy cannot hold the file's {', '.join(others)}, which is left out.", stacklevel=2)
    deployed: Any = contents.get(DEPLOYED)
    actor = _sizes(state, "actor")
    actions, head = _head(state, actor.outputs, deployed, hints)
    network = Network(actor.hidden, _activation(deployed, hints), initializer="torch", **actor.memory, **head)
    model = Model(spaces.Box((actor.inputs,)), actions, network, ())
    keys = None if "observation_keys" not in hints else _keys(hints["observation_keys"])
    if weights.unprefixed(state, "critic.mlp") and (whole := _with_critic(model, _sizes(state, "critic"), keys)):
        return whole
    return model if keys is None else dataclasses.replace(model, observation_space=_dict(keys[:1], [actor.inputs]))


def _keys(keys: object) -> tuple[str, str]:
    """Check the hint `observation_keys`."""
    match keys:
        case [str(actor), str(critic)]:
            return actor, critic
    raise UsageError(
        f"observation_keys={keys!r} must name the actor's key and the critic's, as in ['policy', 'critic']"
    )


def read(contents: Contents, model: Model, details: Mapping[str, object]) -> Policy:
    state, sides = layouts.parts_of(contents)[0], ("actor", "critic")[: 1 + bool(model.streams)]
    if "initial_std" in details and (model.network.std != "free" or "std" in state or "log_std" in state):
        raise UsageError("it has a σ of its own; leave initial_std out")
    if "observation_keys" in details:
        own_keys = getattr(model.observation_space, "keys", ())
        if _keys(details["observation_keys"])[0] not in own_keys:
            raise UsageError(
                f"it says that it takes {spaces.describe(model.observation_space)}; leave observation_keys out"
            )
    layers = weights.without(state, "std", "log_std", "range_", "actor.normalizer.", "critic.normalizer.")
    layers = layers if model.streams else weights.without(layers, "critic.")
    params = weights.gather(layouts.networks, weights.param_shapes(model), layers)
    if model.network.std == "free":
        params["action"]["log_std"] = _log_std(state, model.continuous_size, details.get("initial_std"))
    found = {side: statistics.read(state, side, _sizes(state, side).inputs) for side in sides}
    own, shared = found.get("critic"), statistics.seen(model, "critic") == statistics.seen(model, "actor")
    if "obs_norm_state_dict" in contents and shared and own and not own.mean.any():
        found["critic"] = found["actor"]  # Release 2 then gives the critic what the actor's normaliser gave.
    return statistics.with_statistics(_clipped(model, details.get("action_clip")), params, found)


def _sizes(state: StateDict, side: str) -> _Sizes:
    weights.entry(state, f"{side}.mlp.0.weight")
    keys = itertools.takewhile(state.__contains__, (f"{side}.mlp.{k}.weight" for k in itertools.count(0, 2)))
    shapes = [weights.shape_of(state, key, 2) for key in keys]
    description.check_limits({"layers": len(shapes)})
    *hidden, outputs = (shape[0] for shape in shapes)
    if not hidden:
        raise UsageError(f"its {side} has no hidden layer, or has layers that rsl_rl's MLP does not have")
    if not (count := sum(key.startswith(f"{side}.rnn.weight_ih_l") for key in state)):
        return _Sizes(shapes[0][1], tuple(hidden), outputs, {})
    description.check_limits({"layers": count})
    gates, size = weights.shape_of(state, f"{side}.rnn.weight_hh_l0", 2)
    cell = "gru" if gates == 3 * size else "lstm"
    memory = {"memory_size": MEMORY_STATES[cell] * size * count, "memory_cell": cell, "memory_layers": count}
    inputs = weights.shape_of(state, f"{side}.rnn.weight_ih_l0", 2)[1]
    return _Sizes(inputs, tuple(hidden), outputs, memory | {"memory_first": True})


def _activation(deployed: Mapping[str, Any] | None, hints: Mapping[str, object]) -> str:
    given = hints.get("activation")
    given = None if given is None else ACTIVATIONS[checks.choice("activation", given, ACTIVATIONS)]
    if deployed is not None:
        if given not in (None, deployed["activation"]):
            raise UsageError(f"it says that activation={deployed['activation']!r}, not {given!r}; leave the hint out")
        return deployed["activation"]
    if given is None:
        clip = "" if "action_clip" in hints else " Actions are not clipped, unless you give action_clip."
        warnings.warn(
            f"The file does not say its activation, so rsl_rl's default is assumed; give activation='elu' to confirm "
            f"it, or the one that you trained with.{clip}",
            stacklevel=2,
        )
    return given or "elu"


def _head(
    state: StateDict, outputs: int, deployed: Mapping[str, Any] | None, hints: Mapping[str, object]
) -> tuple[spaces.Box, dict[str, Any]]:
    """Return the action space, and the `Network` fields that say what the last layer's `outputs` mean."""
    kind = hints.get("noise_std_type")
    kind = None if kind is None else checks.choice("noise_std_type", kind, vector.NOISE_STD_TYPES)
    is_plain = deployed is not None and not deployed["paired"]
    if is_plain:
        return spaces.Box((outputs,)), {"std": "free" if "initial_std" in hints else "none"}
    if "std" in state or "log_std" in state:
        return spaces.Box((outputs,)), {}
    if outputs % 2:
        raise UsageError(f"it has no σ, and its {outputs} outputs cannot be pairs of a mean and a σ")
    if "range_scale" in state:
        center, scale = (np.broadcast_to(weights.entry(state, f"range_{x}"), outputs // 2) for x in ("offset", "scale"))
        return vector.bounded_box(center - scale, center + scale, "of its actions"), {"std": "tanh", "squash": True}
    if kind is None and deployed is None:
        what = f"what its {outputs} outputs are: a Beta, which is not read, or a Gaussian whose σ depends on the state"
        raise missing_hint(what, "noise_std_type='scalar'", "noise_std_type='log' that the Gaussian was trained with")
    if kind is None:
        warnings.warn(
            "The file does not say whether its second outputs are σ or log σ, which matters only for sampling. σ is "
            "assumed; give noise_std_type='scalar' to confirm it, or 'log'.",
            stacklevel=2,
        )
    return spaces.Box((outputs // 2,)), {"std": vector.NOISE_STD_TYPES[kind or "scalar"]}


def _with_critic(model: Model, critic: _Sizes, keys: tuple[str, str] | None) -> Model | None:
    """Add the critic to the model. If it does not fit the actor, warn and return None."""
    network, inputs = model.network, vector.observation_size(model)
    is_apart = keys is not None and keys[0] != keys[1]
    if critic.inputs != inputs and not is_apart:
        if keys is not None:
            raise UsageError(f"its actor takes {inputs} numbers and its critic {critic.inputs}; give each its own key")
        warnings.warn(
            f"The critic takes {critic.inputs} numbers and the actor {inputs}, so the critic is left out. To keep it, "
            "name their keys in a Dict observation, as in observation_keys=['policy', 'critic'].",
            stacklevel=2,
        )
        return None
    size = critic.memory.get("memory_size", 0)
    if size and any(critic.memory[name] != getattr(network, name) for name in critic.memory if name != "memory_size"):
        warnings.warn("The critic has another kind of memory than the actor, so it is left out.", stacklevel=2)
        return None
    fields: dict[str, Any] = {
        "shared_critic": False,
        "critic_hidden": None if critic.hidden == network.hidden else critic.hidden,
        "critic_memory_size": None if size == network.memory_size else size,
    }
    observed = model.observation_space
    if keys is not None:
        observed = _dict(keys, [inputs, critic.inputs])
        fields |= {"actor_only": keys[:1], "critic_only": keys[1:]} if is_apart else {}
    return Model(observed, model.action_space, dataclasses.replace(network, **fields), (EXTRINSIC,))


def _dict(keys: tuple[str, ...], sizes: list[int]) -> spaces.Dict:
    """Make a Dict space of vectors, with its keys sorted as Gymnasium sorts them."""
    parts = dict(sorted(zip(keys, sizes, strict=True)))
    return spaces.Dict(tuple(parts), tuple(spaces.Box((size,)) for size in parts.values()))


def _log_std(state: StateDict, size: int, initial_std: object) -> np.ndarray:
    if initial_std is not None:
        return np.full(size, np.log(checks.number("initial_std", initial_std, above=True)), np.float32)
    stored = vector.checked_std(weights.entry(state, "log_std" if "log_std" in state else "std"), size)
    return stored if "log_std" in state else np.log(np.maximum(stored, SMALLEST_LINEAR_STD))  # As rsl_rl clamps it.


def _clipped(model: Model, limit: object) -> Model:
    if limit is None:
        return model
    limit = float(np.float32(checks.number("action_clip", limit, above=True)))
    clipped = spaces.Box((model.continuous_size,), low=(-limit,), high=(limit,))
    if model.action_space not in (clipped, spaces.Box(clipped.shape)):
        raise UsageError(
            f"its actions have bounds already, {spaces.describe(model.action_space)}; leave action_clip out"
        )
    return dataclasses.replace(model, action_space=clipped)
