"""Reading agents that use generalised state-dependent exploration (Raffin, Kober and Stulp 2021, arXiv 2005.05719)."""

import math
import warnings

import jax
import numpy as np

from jaxrl import spaces
from jaxrl.policies import Policy

from ... import folding, probing

_PROBES = 256
_EPSILON = 1e-6


def with_plain_noise(policy: Policy, uses_expln: bool) -> Policy:
    """Replace gSDE's log σ matrix [H, A or 1] with an ordinary free log σ [A].

    gSDE's noise has the variance embedding² · σ². The new variance is the average of that over observations like those
    that the agent has seen.
    """
    model, matrix = policy.model, policy.params["action"]["log_std"].astype(np.float64)
    std = np.where(uses_expln & (matrix > 0), np.log1p(np.abs(matrix)) + 1, np.exp(matrix))
    space = model.observation_space
    obs = spaces.join(space, probing.draw_all(space, policy.normalizers, _PROBES, np.random.default_rng(0)))
    variance = (np.asarray(_embedding(policy, obs), np.float64) ** 2).mean(0) @ std**2 + _EPSILON
    log_std = np.broadcast_to(np.log(variance) / 2, model.continuous_size).astype(np.float32)
    warnings.warn(
        "The agent explores with gSDE. Its deterministic actions are exact, but samples get independent Gaussian noise "
        f"of the same average size in place of the {matrix.shape} matrix log_std.",
        stacklevel=2,
    )
    return policy.replace(params=policy.params | {"action": policy.params["action"] | {"log_std": log_std}})


@jax.jit
def _embedding(policy: Policy, obs: jax.Array) -> jax.Array:
    return policy.model.embed(policy.params, "actor", policy.features(obs))[0]


def with_clipped_mean(policy: Policy, limit: float) -> Policy:
    """Clip the mean to ±`limit` by adding a hidden layer: clip(m, ±c) = relu(m + c) − relu(m − c) − c."""
    network, action = policy.model.network, policy.params["action"]
    critics = {} if policy.q_function is None else {"critic_hidden": network.of_critic.hidden}
    if (network.hidden or any(critics.values())) and network.activation != "relu":
        warnings.warn(
            f"The agent clips its mean to ±{limit:g} before tanh, which a network with activation="
            f"{network.activation!r} cannot, so actions near a bound may differ by {(1 - math.tanh(limit)) / 2:.1%} of "
            "their range.",
            stacklevel=2,
        )
        return policy
    size, (kernel, bias) = policy.model.continuous_size, (action["mean"][name] for name in ("kernel", "bias"))
    both = {"kernel": np.tile(kernel, 2), "bias": np.concatenate([bias + limit, bias - limit])}
    identity = np.eye(size, dtype=np.float32)
    mean = {"kernel": np.concatenate([identity, -identity]), "bias": np.full(size, -limit, np.float32)}
    params = {
        "actor": policy.params["actor"] | {f"dense_{len(network.hidden)}": both},
        "action": action | {"mean": mean},
    }
    return folding.with_network(policy, params, hidden=(*network.hidden, 2 * size), activation="relu", **critics)
