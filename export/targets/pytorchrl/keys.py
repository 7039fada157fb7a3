"""The keys of the actors' state_dict, and working out the network from them."""

import dataclasses
import re
from typing import NamedTuple

import numpy as np

from jaxrl import spaces
from jaxrl._base import Params, UsageError
from jaxrl.networks import EXTRINSIC, Model, Network
from jaxrl.spaces import encoding

from ... import description, weights
from ...weights import StateDict
from .. import vector

_DIST = "policy_net.dist"
_INDEX = re.compile(r"(?<=extractor\.)\d+(?=\.)")


class Layout(NamedTuple):
    """Where the layers are. With `dropout`, an MLP's Sequential has one more module after each layer but the last."""

    off_policy: bool
    dropout: bool = False

    @classmethod
    def of(cls, state: StateDict) -> "Layout":
        layout = cls(any(re.match(r"policy_net\.common_feature_extractor\.|q\d+\.", key) for key in state))
        # After the first linear layer comes a layer norm at 1 or a linear layer at 2, and dropout moves either by one.
        second = list(_indices(state, layout.mlp("policy_net")).items())[1:2]
        return layout._replace(dropout=any(index == 1 + weight.ndim for index, weight in second))

    def mlp(self, owner: str) -> str:
        return f"{owner}.{'common_' * self.off_policy}feature_extractor.feature_extractor"

    def actor(self, params: Params) -> StateDict:
        """Return the state_dict of the policy and of any state-value critic."""
        action, state = params["action"], self._body("policy_net", params["actor"])
        names = {"logits": "linear", "mean": "mean" if "log_std" in action else "action_output", "log_std": "log_std"}
        for name, part in action.items():
            key = f"{_DIST}.{names[name]}"
            state |= weights.dense(key, part) if isinstance(part, dict) else {key: part[None]}
        if "value" in params:
            state |= self.critic("value_net1", {"body": params.get("critic", {}), "value": params["value"]})
        return state

    def critic(self, name: str, params: Params) -> StateDict:
        return self._body(name, params["body"]) | weights.dense(f"{name}.predictor", params["value"])

    def _body(self, owner: str, body: Params) -> StateDict:
        period = 3 if "norm_0" in body else 2

        def shifted(index: re.Match[str]) -> str:
            layer, place = divmod(int(index[0]), period)
            return str(int(index[0]) + self.dropout * (layer + bool(place)))

        return {_INDEX.sub(shifted, key): array for key, array in weights.mlp(self.mlp(owner), body).items()}


def bounds(model: Model) -> StateDict:
    """Return the buffers that map [−1, 1] to the env's actions. An unbounded action gets [−1, 1]."""
    if not model.continuous_size:
        return {}
    _, _, low, high = encoding.action_scaling(model.action_space, None)
    bounded = encoding.is_bounded(low, high)
    sides = {"low": np.where(bounded, low, np.float32(-1)), "high": np.where(bounded, high, np.float32(1))}
    return weights.prefixed("scale", sides) | weights.prefixed("unscale", sides)


def q_shapes(model: Model) -> Params:
    """Return the shapes of a Q-network with the policy's MLP. With discrete actions, it has one output for each."""
    inputs = spaces.Box((vector.observation_size(model) + model.continuous_size,))
    shapes = weights.param_shapes(dataclasses.replace(model, observation_space=inputs, streams=()))
    features, outputs = weights.head(shapes)["kernel"].shape[0], sum(model.branches) or 1
    value = {"kernel": weights.placeholder(features, outputs), "bias": weights.placeholder(outputs)}
    return {"body": shapes["actor"], "value": value}


def infer(state: StateDict, activation: str) -> Model:
    if found := next((key for key in state if re.search(r"memory_net|(obs|act)_feature_extractor", key)), None):
        raise UsageError(f"it has {found!r}, and only actors with one MLP and no memory can be read")
    layout = Layout.of(state)
    prefix = layout.mlp("policy_net")
    found_layers = _indices(state, prefix)
    linear = [weights.shape_of(state, f"{prefix}.{k}.weight", 2) for k, x in found_layers.items() if x.ndim != 1]
    description.check_limits({"layers": len(linear)})

    def has(name: str) -> bool:
        return any(key.startswith(name) for key in state)

    head = next((name for name in ("linear", "action_output") if has(f"{_DIST}.{name}.")), "mean")
    size, features = weights.shape_of(state, f"{_DIST}.{head}.weight", 2)
    std = "none" if head == "action_output" else "state" if has(f"{_DIST}.log_std.") else "free"
    network = Network(
        tuple(outputs for outputs, _ in linear),
        activation,
        shared_critic=not has("value_net1.feature_extractor.") if has("value_net1.") else None,
        layer_norm=len(linear) < len(found_layers),
        std=std,
        squash=std != "free",
        action_range=1.0,
    )
    if head == "linear":
        actions: spaces.Space = vector.one_choice(size)
    else:
        for side in ("low", "high"):
            if (shape := weights.shape_of(state, f"unscale.{side}", 1)) != (size,):
                raise UsageError(f"'unscale.{side}' has shape {shape}, but '{_DIST}.{head}.weight' needs {(size,)}")
        actions = vector.bounded_box(state["unscale.low"], state["unscale.high"], "in 'unscale.low' and 'unscale.high'")
    observed = spaces.Box((linear[0][1] if linear else features,))
    return Model(observed, actions, network, (EXTRINSIC,) if has("value_net1.") else ())


def _indices(state: StateDict, prefix: str) -> dict[int, np.ndarray]:
    """Return the weights in the Sequential `prefix`, by their index in it."""
    names = {key.partition(".")[0] for key in weights.unprefixed(state, prefix)}
    places = sorted(map(int, filter(str.isdecimal, names)))
    return {place: weights.entry(state, f"{prefix}.{place}.weight") for place in places}
