"""Rewriting a policy into the form that a target needs, without changing what it computes.

For example, a target without normalisers gets a policy whose first layer does the normalising. The policies here hold
NumPy arrays, and new weights are computed in float64.
"""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl import spaces
from jaxrl._base import Params, UsageError
from jaxrl.networks import EXTRINSIC, Model
from jaxrl.networks.spec import LOG_STD_BOUNDS
from jaxrl.normalizer import Normalizer
from jaxrl.policies import Policy, QFunction
from jaxrl.spaces import encoding

from . import q_networks, weights

_Tree = TypeVar("_Tree")

ChangeFor = Callable[[str, Params], Callable[[Params], Params]]
"""Given "actor" or "critic" and that side's parameters, it returns the function that rewrites its first layer."""


def with_network(policy: Policy, params: Params | None = None, **fields: Any) -> Policy:
    """Return `policy` with these `fields` of its `Network`, and these top-level `params`, replaced."""
    model = dataclasses.replace(policy.model, network=dataclasses.replace(policy.model.network, **fields))
    return policy.replace(model=model, params=policy.params | (params or {}))


def with_critic(policy: Policy, separate: bool = False, all_streams: bool = False) -> Policy:
    """Give the policy a critic whose first output is in the env's reward units.

    A policy without a critic gets a copy of the actor's body with a value head of zeros. Any Q-networks are dropped.

    Args:
        separate: whether a critic that shares the actor's body gets its own copy.
        all_streams: whether to keep the value heads of the add-ons' rewards.
    """
    model, params = policy.model, dict(policy.params)
    shared = model.shared_critic and bool(model.streams) and not separate
    if not shared and "critic" not in params:
        params["critic"] = params["actor"]
        policy = with_network(policy, critic_hidden=None, critic_memory_size=None, actor_only=())
    if not model.streams:
        width = len(weights.head(params)["kernel"])
        params["value"] = {"kernel": np.zeros((width, 1), np.float32), "bias": np.zeros(1, np.float32)}
    streams = (model.streams or (EXTRINSIC,))[: None if all_streams else 1]
    scale = np.array([policy.value_scale] + [1.0] * (len(streams) - 1))
    params["value"] = scaled({name: array[..., : len(streams)] for name, array in params["value"].items()}, scale)
    model = dataclasses.replace(with_network(policy, shared_critic=shared).model, streams=streams)
    return Policy(model, params, policy.normalizers)


def with_q_scale(policy: Policy, value_scale: float) -> Policy:
    """Change the policy's `value_scale`, and rescale its Q-networks and temperature to make up for it."""
    q_function, factor = policy.q_function, float(policy.value_scale) / value_scale
    assert q_function is not None
    if math.isclose(factor, 1, rel_tol=1e-6):
        return policy.replace(value_scale=value_scale)

    def rescaled(member: Params) -> Params:
        return member | {"values": member["values"] | {EXTRINSIC: scaled(member["values"][EXTRINSIC], factor)}}

    q_function = q_networks.map_ensembles(functools.partial(q_networks.map_members, rescaled), q_function)
    if q_function.log_temperature is not None:
        q_function = q_function.replace(log_temperature=q_function.log_temperature + np.float32(math.log(factor)))
    return policy.replace(q_function=q_function, value_scale=value_scale)


def in_units(policy: Policy, action_range: encoding.ActionRange) -> Policy:
    """Rescale the unsquashed continuous outputs, so that the policy acts the same with another `action_range`."""
    model = policy.model
    if not model.continuous_size or model.network.squash:
        return policy
    ratio, shift = change_of_units(model, action_range)
    action = policy.params["action"] | {"mean": scaled(policy.params["action"]["mean"], ratio, shift)}
    if model.network.std == "free":
        action["log_std"] = (action["log_std"] + np.log(ratio)).astype(np.float32)
    elif model.network.std == "state" and (ratio != 1).any():
        action["log_std"] = scaled(action["log_std"], 1.0, np.log(ratio))
        warnings.warn(
            f"The target clips log σ to {list(LOG_STD_BOUNDS)} in the env's units, and the policy does so before "
            f"action_range={model.network.action_range!r} scales it. Their noise differs wherever either clips it; the "
            "deterministic actions are the same. To avoid that, train with action_range=None.",
            stacklevel=2,
        )
    return with_network(policy, {"action": action}, action_range=action_range)


def change_of_units(model: Model, action_range: encoding.ActionRange) -> tuple[np.ndarray, np.ndarray]:
    """Return the ratio and the shift [C] that convert an unsquashed output of `model` to another `action_range`."""
    own, theirs = (encoding.action_scaling(model.action_space, x) for x in (model.network.action_range, action_range))
    unit = nonzero(theirs.scale).astype(np.float64)
    return nonzero(own.scale) / unit, (own.center.astype(np.float64) - theirs.center) / unit


def without_temperature(policy: Policy) -> Policy:
    """Multiply the inverse temperature into the layer that gives the logits."""
    action = dict(policy.params["action"])
    if "logits" in action:
        action["logits"] = scaled(action["logits"], policy.model.network.inverse_temperature)
    return with_network(policy, {"action": action}, inverse_temperature=1.0)


def with_state_std(policy: Policy) -> Policy:
    """Turn a free log σ into a layer with zero weights, for a target whose σ depends on the state."""
    action = policy.params["action"]
    if not policy.model.continuous_size or policy.model.network.std != "free":
        return policy
    if not np.array_equal(action["log_std"], np.clip(action["log_std"], *LOG_STD_BOUNDS)):
        raise UsageError(
            f"The policy's log σ is {action['log_std'].round(2).tolist()}, and this target clips it to "
            f"{list(LOG_STD_BOUNDS)}; use target='torch'."
        )
    layer = {"kernel": np.zeros_like(action["mean"]["kernel"]), "bias": action["log_std"]}
    return with_network(policy, {"action": action | {"log_std": layer}}, std="state")


def without_input_layers(policy: Policy, clip: float | None = None) -> Policy:
    """Fold any batch norm, and every normaliser that does not clip, into the first layers.

    Given a `clip`, each remaining normaliser is rescaled to clip there instead of at its own c. This uses clip(z, ±c) =
    (c / clip)·clip(z·clip / c, ±clip).
    """
    model = policy.model
    scales, shifts, normalizers = [], [], []
    for leaf, normalizer in zip(spaces.leaves(model.observation_space), policy.normalizers, strict=True):
        shape = encoding.feature_shape(leaf)
        scale = np.ones(shape if len(shape) == 1 else 0)
        shift = np.zeros_like(scale)
        if normalizer is not None and math.isinf(normalizer.clip):
            scale = 1 / std_of(normalizer)
            shift, normalizer = -normalizer.mean * scale, None
        elif normalizer is not None and clip not in (None, normalizer.clip):
            scale *= normalizer.clip / clip
            variance = ((std_of(normalizer) * scale) ** 2).astype(np.float32)
            normalizer = normalizer.replace(variance=variance, epsilon=0.0, clip=clip)
        scales.append(scale)
        shifts.append(shift)
        normalizers.append(normalizer)

    def folded(name: str, body: Params) -> Callable[[Params], Params]:
        seen = model.seen_by_actor if name == "actor" else model.seen_by_critic

        def joined(parts: list[np.ndarray], of_image: float) -> np.ndarray:
            """Join `parts` into one number for each input [D] of the first layer. Image features get `of_image`."""
            columns = []
            for index, part in enumerate(seen(tuple(parts))):
                encoder = body.get(f"encoder_{index}")
                columns.append(np.full(len(encoder["dense"]["bias"]), of_image) if encoder else part)
            return np.concatenate(columns)

        gain = body.get("input_scale", 1.0)
        scale, shift = gain * joined(scales, 1.0), gain * joined(shifts, 0.0) + body.get("input_shift", 0.0)
        return lambda layer: with_scaled_inputs(layer, scale, shift)

    policy = with_first_layers(policy, folded)
    params = policy.params
    for name in {"actor", "critic"} & set(params):
        params[name] = {key: part for key, part in params[name].items() if not key.startswith("input_")}
    return with_network(policy.replace(normalizers=tuple(normalizers)), params, batch_norm=False)


def with_first_layers(policy: Policy, change_for: ChangeFor) -> Policy:
    """Rewrite every layer that takes the observation's features, including those of Q-networks and target networks."""
    params, network = dict(policy.params), policy.model.network
    for name in {"actor", "critic"} & set(params):
        change, body, cell = change_for(name, params[name]), params[name], network.memory_cell
        if cell in body and (network.memory_first or "dense_0" not in body):
            layer = change({"kernel": body[cell]["kernel_ih"], "bias": body[cell]["bias_ih"]})
            params[name] = body | {cell: body[cell] | {f"{key}_ih": array for key, array in layer.items()}}
        elif "dense_0" in body:
            params[name] = body | {"dense_0": change(body["dense_0"])}
        else:  # Without hidden layers, the heads are the first layers.
            if name == "actor":
                params["action"] = {key: change(x) if isinstance(x, dict) else x for key, x in params["action"].items()}
            if "value" in params and (name == "critic" or policy.model.shared_critic):
                params["value"] = change(params["value"])
    return policy.replace(params=params, q_function=_q_with_first_layers(policy, change_for))


def _q_with_first_layers(policy: Policy, change_for: ChangeFor) -> QFunction | None:
    """Rewrite the first layer of each Q-network. Its last rows take the action, and stay as they are."""
    if (q_function := policy.q_function) is None:
        return None
    assert not policy.model.network.memory_size, "No target that folds has room for Q-networks with memory."

    def of_ensemble(ensemble: Params) -> Params:
        change = change_for("critic", ensemble["encoder"])

        def of_layer(layer: Params) -> Params:
            observed, acted = np.split(layer["kernel"], [len(layer["kernel"]) - policy.model.continuous_size])
            changed = change(layer | {"kernel": observed})
            return changed | {"kernel": np.concatenate([changed["kernel"], acted])}

        def of_member(member: Params) -> Params:
            if "dense_0" in (body := member["body"]):
                return member | {"body": body | {"dense_0": of_layer(body["dense_0"])}}
            return member | {"values": {stream: of_layer(layer) for stream, layer in member["values"].items()}}

        return q_networks.map_members(of_member, ensemble)

    if q_function.actor_target is not None:
        target = with_first_layers(policy.replace(params=q_function.actor_target, q_function=None), change_for)
        q_function = q_function.replace(actor_target=target.params)
    return q_networks.map_ensembles(of_ensemble, q_function)


def std_of(normalizer: Normalizer) -> np.ndarray:
    """Compute `Normalizer.std` in NumPy, which avoids a compilation."""
    return np.sqrt(np.maximum(np.asarray(normalizer.variance, np.float64) + normalizer.epsilon, 1e-30))


def nonzero(scale: np.ndarray) -> np.ndarray:
    """Replace zeros with ones, so that it is safe to divide by the scale of an action whose bounds are equal."""
    return np.where(scale == 0, 1, scale)


def to_numpy(tree: _Tree) -> _Tree:
    """Copy the arrays of `tree` to NumPy."""
    return jax.tree.map(np.array, tree)


def to_jax(tree: _Tree) -> _Tree:
    """Turn the NumPy arrays of `tree` into JAX arrays."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf) if isinstance(leaf, np.ndarray) else leaf, tree)


def scaled(layer: Params, scale: np.ndarray | float, shift: np.ndarray | float = 0.0) -> Params:
    """Return the layer that computes scale·layer(x) + shift."""
    kernel, bias = (layer[name].astype(np.float64) for name in ("kernel", "bias"))
    return {"kernel": (kernel * scale).astype(np.float32), "bias": (bias * scale + shift).astype(np.float32)}


def with_scaled_inputs(layer: Params, scale: np.ndarray, shift: np.ndarray) -> Params:
    """Return the layer that computes layer(scale·x + shift)."""
    kernel, bias = scale[:, None] * layer["kernel"], layer["bias"] + shift @ layer["kernel"]
    return {"kernel": kernel.astype(np.float32), "bias": bias.astype(np.float32)}


def composed(first: Params, second: Params) -> Params:
    """Return the linear layer that computes second(first(x))."""
    kernel = second["kernel"].astype(np.float64)
    joined = {"kernel": first["kernel"] @ kernel, "bias": first["bias"] @ kernel + second["bias"]}
    return {name: array.astype(np.float32) for name, array in joined.items()}
