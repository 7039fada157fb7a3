"""The Q-networks that a policy of SAC or TD3 carries, laid out as `core.actor_critic.QEnsemble` has them."""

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
    """Each network in turn, with its `body` and its `values` by stream."""
    return [ensemble[f"q_{index}"] for index in range(len(ensemble) - 1)]


def streams(ensemble: Params) -> tuple[str, ...]:
    """The env's first."""
    return EXTRINSIC, *sorted(set(ensemble["q_0"]["values"]) - {EXTRINSIC})


def map_members(change: Callable[[Params], Params], ensemble: Params) -> Params:
    return ensemble | {f"q_{index}": change(member) for index, member in enumerate(members(ensemble))}


def map_ensembles(change: Callable[[Params], Params], q_function: QFunction) -> QFunction:
    """With the same `change` to the critics and to their targets."""
    return q_function.replace(params=change(q_function.params), target=change(q_function.target))


@functools.lru_cache(maxsize=16)
def shapes(model: Model, size: int, streams: tuple[str, ...] = (EXTRINSIC,)) -> Params:
    """Those of an ensemble of `size`, which may come from a file."""
    description.check_limits({"layers": size * (len(model.network.of_critic.hidden) + len(streams))})
    one = jax.eval_shape(lambda: QEnsemble(model, 1, streams).init(jax.random.key(0)))
    return one | {f"q_{index}": one["q_0"] for index in range(size)}


def new(model: Model, size: int) -> QFunction:
    """Untrained critics, drawn as PyTorch draws a layer, and targets that equal them."""
    random = np.random.default_rng(0)

    def draw(layer: Params) -> Params:
        bound = math.prod(layer["kernel"].shape[:-1]) ** -0.5
        return {name: random.uniform(-bound, bound, x.shape).astype(np.float32) for name, x in layer.items()}

    params = jax.tree.map(draw, shapes(model, size), is_leaf=lambda node: "kernel" in node)
    return QFunction(params, params)


def of_env_rewards(q_function: QFunction, target: str) -> QFunction:
    """Without the last layers for the add-ons' rewards, for which `target` has no room."""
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
    """The action [rows, C], within [−1, 1], at which an export's critics are verified."""
    return np.tile(np.linspace(-0.7, 0.9, model.continuous_size, dtype=np.float32), (rows, 1))


def probed(policy: Policy, obs: Observation) -> Array | None:
    """[B, 2 × critics], what the critics and then their targets give to the `probe`, in the env's reward units.

    None unless the policy has critics of continuous actions alone, which are all that a module holds.
    """
    if (q_function := policy.q_function) is None or policy.model.branches:
        return None
    ensemble, features = QEnsemble(policy.model, len(members(q_function.params))), policy.features(obs)
    action = jnp.asarray(probe(policy.model, len(features[0])))
    both = q_function.params, q_function.target
    values = [ensemble(params, ensemble.embed(params, features)[0], action, None)[..., 0] for params in both]
    return jnp.concatenate(values).T * policy.value_scale
