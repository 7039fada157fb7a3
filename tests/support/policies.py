"""Policies with random weights, made without compiling anything."""

import jax
import numpy as np

from jaxrl import Network, Policy, spaces
from jaxrl.networks import Model


def random_policy(observed, acted, seed=0, streams=(), **network):
    model, rng = Model(observed, acted, Network(**{"hidden": (4,), **network}), streams), np.random.default_rng(seed)
    shapes = jax.eval_shape(model.init, jax.random.key(0))
    params = jax.tree.map(lambda leaf: rng.normal(0, 0.5, leaf.shape).astype(np.float32), shapes)
    return Policy(model, params, (None,) * len(spaces.leaves(model.observation_space)))


def constant_policy(observed, acted, head, **network):
    """A policy that ignores what it sees. `head` has the biases of its output layers, and any free `log_std`."""
    policy = random_policy(observed, acted, **network)
    action = {
        name: {"kernel": 0 * layer["kernel"], "bias": np.float32(head[name])}
        if isinstance(layer, dict)
        else np.float32(head[name])
        for name, layer in policy.params["action"].items()
    }
    return policy.replace(params=policy.params | {"action": action})
