"""Helpers for the Q-networks that a SAC or TD3 policy carries, in the layout of `core.actor_critic.QEnsemble`."""

import functools
import math
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl._base import Observation, Params
from jaxrl.core.actor_critic import QEnsemble
from jaxrl.networks import EXTRINSIC, Model
from jaxrl.policies import Policy, QFunction

from . import description


def members(ensemble: Params) -> list[Params]:
    """Return the parameters of each Q-network: its `body`, and in `values` a last layer for each reward stream."""
    return [ensemble[f"q_{index}"] for index in range(len(ensemble) - 1)]


def streams(ensemble: Params) -> tuple[str, ...]:
    """Return the names of the reward streams, starting with the env's own."""
    return EXTRINSIC, *sorted(set(ensemble["q_0"]["values"]) - {EXTRINSIC})


def map_members(change: Callable[[Params], Params], ensemble: Params) -> Params:
    return ensemble | {f"q_{index}": change(member) for index, member in enumerate(members(ensemble))}


def map_ensembles(change: Callable[[Params], Params], q_function: QFunction) -> QFunction:
    """Apply `change` to the critics and to their target networks."""
    return q_function.replace(params=change(q_function.params), target=change(q_function.target))


@functools.lru_cache(maxsize=16)
def shapes(model: Model, size: int, streams: tuple[str, ...] = (EXTRINSIC,)) -> Params:
    """Return the parameter shapes of an ensemble of `size` networks. `size` may come from a file, so it is checked."""
    description.check_limits({"layers": size * (len(model.network.of_critic.hidden) + len(streams))})
    one = jax.eval_shape(lambda: QEnsemble(model, 1, streams).init(jax.random.key(0)))
    return one | {f"q_{index}": one["q_0"] for index in range(size)}


def new(model: Model, size: int) -> QFunction:
    """Make `size` untrained critics with PyTorch's default initialisation, and target networks equal to them."""
    random = np.random.default_rng(0)

    def draw(layer: Params) -> Params:
        bound = math.prod(layer["kernel"].shape[:-1]) ** -0.5
        return {name: random.uniform(-bound, bound, x.shape).astype(np.float32) for name, x in layer.items()}

    params = jax.tree.map(draw, shapes(model, size), is_leaf=lambda node: "kernel" in node)
    return QFunction(params, params)


def of_env_rewards(q_function: QFunction, target: str) -> QFunction:
    """Drop the outputs that value the add-ons' rewards, with a warning that `target` cannot store them."""
    if others := streams(q_function.params)[1:]:
        warnings.warn(
            f"The critics of the {target} target value only the env's rewards, so their outputs for "
            f"{', '.join(map(repr, others))} are left out.",
            stacklevel=2,
        )

    def alone(member: Params) -> Params:
        return member | {"values": {EXTRINSIC: member["values"][EXTRINSIC]}}

    return map_ensembles(functools.partial(map_members, alone), q_function)


def probe(model: Model, rows: int) -> np.ndarray:
    """Return the action [rows, C], within [−1, 1], at which an export's critics are verified."""
    return np.tile(np.linspace(-0.7, 0.9, model.continuous_size, dtype=np.float32), (rows, 1))


def probed(policy: Policy, obs: Observation) -> Array | None:
    """Return the Q-values [B, 2 × critics] of the `probe` action, in the env's reward units.

    The critics come first and then their target networks. The result is None if the policy has no critics or has
    discrete actions, since no exported module holds such critics.
    """
    if (q_function := policy.q_function) is None or policy.model.branches:
        return None
    ensemble, features = QEnsemble(policy.model, len(members(q_function.params))), policy.features(obs)
    action = jnp.asarray(probe(policy.model, len(features[0])))
    both = q_function.params, q_function.target
    values = [ensemble(params, ensemble.embed(params, features)[0], action, None)[..., 0] for params in both]
    return jnp.concatenate(values).T * policy.value_scale
