"""Policies that carry Q-networks, as those of SAC and TD3 do, made without compiling anything."""

import jax
import numpy as np

from jaxrl.core.actor_critic import QEnsemble
from jaxrl.policies import QFunction
from tests.support.exports import make_policy


def with_q_function(*spaces, size=2, q_streams=("extrinsic",), **settings):
    """SAC's policy, or with `std="none"` TD3's. `make_policy` takes the other arguments."""
    settings = {"activation": "relu", "std": "state", "squash": True, "streams": (), **settings}
    policy, random = make_policy(*spaces, **settings), np.random.default_rng(1)
    model = policy.model
    shapes = jax.eval_shape(QEnsemble(model, size, q_streams).init, jax.random.key(0))

    def draw(leaf):
        spread = 0.3 if leaf.ndim == 1 else np.prod(leaf.shape[:-1]) ** -0.5
        return random.normal(0, spread, leaf.shape).astype(np.float32)

    q_function = QFunction(jax.tree.map(draw, shapes), jax.tree.map(draw, shapes))
    if settings["std"] == "none":
        return policy.replace(q_function=q_function.replace(actor_target=jax.tree.map(draw, policy.params)))
    temperatures = np.float32([-1.5] * (bool(model.continuous_size) + len(model.branches)))
    return policy.replace(q_function=q_function.replace(log_temperature=temperatures))


def unit_actions(rows, size):
    return np.random.default_rng(2).uniform(-1, 1, (rows, size)).astype(np.float32)


@jax.jit
def q_values(policy, obs):
    """[2, critics, B]: what the critics and their targets give to `unit_actions`, in the env's reward units."""
    q_function, features = policy.q_function, policy.features(obs)
    ensemble = QEnsemble(policy.model, len(q_function.params) - 1)
    action = unit_actions(len(features[0]), policy.model.continuous_size)
    both = q_function.params, q_function.target
    values = [ensemble(params, ensemble.embed(params, features)[0], action, None)[..., 0] for params in both]
    return policy.value_scale * jax.numpy.stack(values)


def target_actor(policy):
    return policy.replace(params=policy.q_function.actor_target, q_function=None)
