"""Helpers for the targets whose observation is one vector."""

import warnings

import numpy as np
from torch import Tensor, nn

from jaxrl import spaces
from jaxrl._base import Params, UsageError
from jaxrl.core import TrainingParts
from jaxrl.networks import EXTRINSIC, Model
from jaxrl.policies import Policy

from .. import folding, layers, q_networks, weights
from ..description import Signature, TensorSpec
from ..verification import Inputs
from ..weights import StateDict

NOISE_STD_TYPES = {"scalar": "linear", "log": "state"}
"""The `Network.std` for each `noise_std_type` of rsl_rl and Brax, where σ depends on the state."""


class Perceptron(nn.Module):
    """An MLP of an optional `in_fn` and the layers `fc1`, `fc2` and `fc3`, with ReLUs between.

    `state` gives its sizes.
    """

    def __init__(self, state: StateDict, in_fn: nn.Module | None = None, squash: bool = False) -> None:
        super().__init__()
        self.in_fn, self.squash = in_fn, squash
        self.fc1, self.fc2, self.fc3 = (nn.Linear(*state[f"fc{k}.weight"].shape[::-1]) for k in (1, 2, 3))

    def forward(self, values: Tensor) -> Tensor:
        if self.in_fn is not None:
            values = self.in_fn(values)
        values = self.fc3(self.fc2(self.fc1(values).relu()).relu())
        return values.tanh() if self.squash else values


def perceptron(body: Params, last: Params) -> StateDict:
    """Return the state_dict of a `Perceptron`, from two hidden layers and the `last` one."""
    return weights.merge(*map(weights.dense, ("fc1", "fc2", "fc3"), (body["dense_0"], body["dense_1"], last)))


def unit_box(size: int) -> spaces.Box:
    return spaces.Box((size,), low=(-1.0,), high=(1.0,))


def bounded_box(low: np.ndarray, high: np.ndarray, where: str) -> spaces.Box:
    """Make a float32 Box from a file's bounds [A]. `where` names their place in the file, for the error."""
    if low.ndim != 1 or low.shape != high.shape or not low.size or not (low <= high).all():
        raise UsageError(
            f"the bounds {where}, {str(low.tolist())[:60]} to {str(high.tolist())[:60]}, are not those of a Box"
        )
    with np.errstate(over="ignore"):
        sides = [side.astype(np.float32).tolist() for side in (low, high)]
    lows, highs = (tuple(side[:1] if len(set(side)) == 1 else side) for side in sides)
    return spaces.Box(low.shape, "float32", lows, highs)


def checked_std(stored: np.ndarray, size: int) -> np.ndarray:
    """Return a file's σ or log σ as float32 [size]."""
    if stored.shape != (size,) or not weights.is_finite(stored):
        raise UsageError(
            f"its σ must be {size} finite numbers, one for each action, and is {str(stored.tolist())[:60]}"
        )
    return stored.astype(np.float32)


def one_choice(size: int) -> spaces.Discrete:
    return spaces.Discrete((size,), (0,))


def observation_size(model: Model) -> int:
    return weights.feature_shapes(model)[0][0]


def output_size(model: Model) -> int:
    return model.continuous_size + sum(model.branches)


def signature(model: Model, observation: str, output: str, size: int, dtype: str = "float32") -> Signature:
    """Describe a module with one vector as its input and one vector of `size` as its output."""
    return [TensorSpec.batch(observation, observation_size(model))], [TensorSpec.batch(output, size, dtype=dtype)]


def observed(inputs: Inputs) -> Tensor:
    return layers.tensor(inputs.features[0])


def choices(scores: Tensor, chosen: Tensor, mask: np.ndarray | None) -> np.ndarray:
    """Return `chosen` [B] as [B, 1]. These modules take no mask, so a forbidden choice becomes the best allowed one."""
    allowed = np.ones(scores.shape, bool) if mask is None else mask
    best, own = np.where(allowed, scores.numpy(), -np.inf).argmax(-1), chosen.numpy()
    return np.where(allowed[np.arange(len(own)), own], own, best)[:, None]


def own_critics(policy: Policy, target: str, room: int) -> list[tuple[Params, Params]]:
    """Return up to `room` of the policy's Q-networks, each with its target network, if they have the actor's widths.

    They have the layout of `QNetwork`, take observations that are not normalised, and give values in the env's reward
    units.
    """
    if policy.q_function is None:
        return []
    network, size = policy.model.network, len(q_networks.members(policy.q_function.params))
    if policy.model.branches or network.of_critic.hidden != network.hidden:
        kind = "of discrete SAC" if policy.model.branches else f"with critic_hidden={network.critic_hidden}"
        warnings.warn(f"The {target} target cannot store critics {kind}, so it gets new ones.", stacklevel=2)
        return []
    if size > room:
        warnings.warn(f"The {target} target can store only {room} of the {size} critics.", stacklevel=2)
    policy = policy.replace(q_function=q_networks.of_env_rewards(policy.q_function, target))
    q_function = folding.with_q_scale(folding.without_input_layers(policy), 1.0).q_function
    assert q_function is not None
    critics, targets = (
        [{"body": member["body"], "value": member["values"][EXTRINSIC]} for member in q_networks.members(ensemble)]
        for ensemble in (q_function.params, q_function.target)
    )
    return list(zip(critics, targets, strict=True))[:room]


def with_fitting_critics(parts: TrainingParts, target: str, batch_norm: bool) -> TrainingParts:
    """Drop a run's Q-networks and discriminators if `target` cannot store them.

    `batch_norm` says whether it has those.
    """
    if not parts.q_networks:
        return parts
    network = parts.settings["network"]
    if network.critic_hidden in (None, network.hidden) and (batch_norm or not network.batch_norm):
        return parts
    setting = "batch_norm=True" if network.batch_norm and not batch_norm else f"critic_hidden={network.critic_hidden}"
    warnings.warn(f"The {target} target cannot store critics with {setting}, so it gets new ones.", stacklevel=2)
    return parts._replace(q_networks=(), discriminators=())
