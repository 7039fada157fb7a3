"""ML-Agents' modules for curiosity, GAIL and RND, to and from the states of our add-ons, in NumPy alone."""

import dataclasses
from typing import ClassVar

import numpy as np

from jaxrl._base import Params, PyTree
from jaxrl.addons import GAIL, ICM, RND
from jaxrl.networks import Model, Network

from ... import folding, weights
from ...weights import StateDict
from . import keys

_CURIOSITY_LAYERS = {
    "inverse_hidden": "inverse_model_action_encoding.0.seq_layers.0",
    "inverse_continuous": "continuous_action_prediction",
    "inverse_discrete": "discrete_action_prediction",
    "forward_hidden": "forward_model_next_state_prediction.0.seq_layers.0",
    "forward_output": "forward_model_next_state_prediction.1",
}


@dataclasses.dataclass(frozen=True)
class Signal:
    """The `addon` of a run whose policy has `model`. ML-Agents calls its reward stream `stream`.

    A tree is what ML-Agents stores of the add-on's state, in ML-Agents' units but in the shapes of our parameters.
    """

    stream: ClassVar[str]
    addon: ICM | GAIL | RND
    model: Model

    def tree(self, state: PyTree) -> PyTree:
        """The tree of an add-on's `state` of NumPy arrays."""
        raise NotImplementedError

    def entries(self, tree: PyTree) -> dict[str, StateDict]:
        """The checkpoint's entries. This only moves numbers, so that `weights.gather` can invert it."""
        raise NotImplementedError

    def state(self, fresh: PyTree, tree: PyTree) -> PyTree:
        """The add-on's state `fresh`, with the numbers of `tree`."""
        raise NotImplementedError

    @property
    def encoders(self) -> set[str]:
        """The kinds of its image encoders."""
        return {Network(encoder=self.addon.encoder).encoder_for(image.image_shape) for image in self.model.images}

    @property
    def converts_actions(self) -> bool:
        """Whether actions may need converting. A squashed one lies within [−1, 1] in both libraries."""
        return bool(self.model.continuous_size) and not self.model.network.squash


class Curiosity(Signal):
    """Curiosity sees the policy's raw output. ML-Agents never updates its normalisers, so they only clip."""

    stream = "curiosity"
    addon: ICM

    def tree(self, state: PyTree) -> PyTree:
        params = dict(state.params)
        if self.converts_actions:
            ratio, shift = folding.change_of_units(self.model, keys.ACTION_RANGE)
            first = _with_scaled_rows(params["forward_hidden"], self.addon.feature_size, 1 / ratio, -shift / ratio)
            last = folding.scaled(params["inverse_continuous"], ratio, shift)
            params |= {"forward_hidden": first, "inverse_continuous": last}
        shapes, clips = weights.feature_shapes(self.model), self.addon.clip_observations
        return params, keys.statistics_of(
            tuple(keys.identity(*x, 1) if clips and len(x) == 1 else None for x in shapes)
        )

    def entries(self, tree: PyTree) -> dict[str, StateDict]:
        return {"Module:Curiosity": curiosity_state(self.model, *tree)}

    def state(self, fresh: PyTree, tree: PyTree) -> PyTree:
        """This needs a policy whose outputs are in ML-Agents' units already."""
        return fresh.replace(params=tree[0])


class Imitation(Signal):
    """Our discriminator sees an action within [−1, 1], and ML-Agents' sees the policy's raw output.

    The weights are scaled so that the policy's steps get the same rewards from both.
    """

    stream = "gail"
    addon: GAIL

    def tree(self, state: PyTree) -> PyTree:
        return self._scaled(state.params, 1 / keys.ACTION_RANGE), keys.statistics_of(state.normalizers), state.beta

    def entries(self, tree: PyTree) -> dict[str, StateDict]:
        params, statistics, beta = tree
        state = keys.body("encoder", self.model, params["encoder"], statistics)
        if self.addon.use_vail:
            state = {"_z_sigma": params["std"], "_beta": beta} | state | weights.dense("_z_mu_layer", params["mean"])
        return {"Module:GAIL": state | weights.dense("_estimator.0", params["logit"])}

    def state(self, fresh: PyTree, tree: PyTree) -> PyTree:
        params, statistics, beta = tree
        # Our statistics never move, so those of all demonstrations stay if the checkpoint's have seen nothing yet.
        seen = [entries if entries and entries["normalization_steps"] > 1 else None for entries in statistics]
        normalizers = keys.with_statistics(fresh.normalizers, seen)
        return fresh.replace(params=self._scaled(params, keys.ACTION_RANGE), normalizers=normalizers, beta=beta)

    def _scaled(self, params: Params, factor: float) -> Params:
        """Multiply the first layer's weights for the continuous actions by `factor`."""
        if not (self.addon.use_actions and self.converts_actions):
            return params
        body, size = params["encoder"], self.model.continuous_size
        start = len(body["dense_0"]["kernel"]) - (size + sum(self.model.branches) + 1)  # The last input is the end.
        first = _with_scaled_rows(body["dense_0"], start, np.full(size, factor), np.zeros(size))
        return params | {"encoder": body | {"dense_0": first}}


class Novelty(Signal):
    """ML-Agents keeps the same statistics in each of the two networks, and we keep them once."""

    stream = "rnd"
    addon: RND

    def tree(self, state: PyTree) -> PyTree:
        return tuple((params, keys.statistics_of(state.normalizers)) for params in (state.params, state.target))

    def entries(self, tree: PyTree) -> dict[str, StateDict]:
        names = "Module:RND-pred", "Module:RND-target"
        return {name: keys.body("_encoder", self.model, *part) for name, part in zip(names, tree, strict=True)}

    def state(self, fresh: PyTree, tree: PyTree) -> PyTree:
        (params, statistics), (target, _) = tree
        normalizers = keys.with_statistics(fresh.normalizers, statistics)
        return fresh.replace(params=params, target=target, normalizers=normalizers)


def of_run(addons: dict[str, object], model: Model) -> dict[str, Signal]:
    """The add-ons that ML-Agents has a module for, by their own names. It has room for one of each kind."""
    found: dict[str, Signal] = {}
    for kind, signal in [(ICM, Curiosity), (GAIL, Imitation), (RND, Novelty)]:
        if names := [name for name, addon in addons.items() if isinstance(addon, kind)]:
            name = signal.stream if signal.stream in names else min(names)
            found[name] = signal(addons[name], model)  # type: ignore[arg-type]
    return found


def curiosity_state(model: Model, params: Params, statistics: weights.Statistics = ()) -> StateDict:
    """`CuriosityNetwork`, for the parameters of an `ICM`."""
    layers = (weights.dense(key, params[name]) for name, key in _CURIOSITY_LAYERS.items() if name in params)
    return weights.merge(keys.body("_state_encoder", model, params["encoder"], statistics), *layers)


def _with_scaled_rows(layer: Params, start: int, scale: np.ndarray, shift: np.ndarray) -> Params:
    """`folding.with_scaled_inputs` for the inputs from `start` on, as many as `scale` has."""
    others = start, len(layer["kernel"]) - start - len(scale)
    return folding.with_scaled_inputs(layer, np.pad(scale, others, constant_values=1), np.pad(shift, others))
