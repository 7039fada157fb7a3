"""Starting PPO from a trained policy."""

import dataclasses

import jax.numpy as jnp

from jaxrl.experience import RewardScaler
from jaxrl.networks import EXTRINSIC
from jaxrl.policies import Policy


def without_q_networks(source: Policy) -> Policy:
    """`source` without the Q-networks of SAC or TD3, which PPO cannot use, and without their widths."""
    if source.q_function is None:
        return source
    network = dataclasses.replace(source.model.network, critic_hidden=None)
    return Policy(dataclasses.replace(source.model, network=network), source.params, source.normalizers)


def from_policy(fresh: Policy, source: Policy, reward_strength: float) -> Policy:
    """The weights and statistics of `source`. A critic, a value head or a normaliser that it lacks stays `fresh`."""
    params = fresh.params | {part: source.params[part] for part in ("actor", "action")}
    if source.model.streams:
        params |= {part: source.params[part] for part in fresh.params if part == "critic"}
        for column, stream in enumerate(fresh.model.streams):
            if stream in source.model.streams:
                index = source.model.streams.index(stream)
                scale = source.value_scale * reward_strength if stream == EXTRINSIC else 1.0
                params["value"] = {
                    name: array.at[..., column].set(scale * source.params["value"][name][..., index])
                    for name, array in params["value"].items()
                }
    pairs = zip(source.normalizers, fresh.normalizers, strict=True)
    return Policy(fresh.model, params, tuple(new if given is None else given for given, new in pairs))


def with_reward_scale(policy: Policy, fresh: RewardScaler, source: Policy) -> tuple[Policy, RewardScaler]:
    """For a run that normalises rewards: continue from the reward scale of `source`, and convert the critic to it.

    `policy` comes from `from_policy`, so its critic is in the env's units. A `source` without a scale changes nothing.
    """
    scale = jnp.asarray(source.value_scale if source.model.streams else 1.0, jnp.float32)
    value = {name: array.at[..., 0].divide(scale) for name, array in policy.params["value"].items()}
    return policy.replace(params=policy.params | {"value": value}), fresh.continuing(scale, source.normalizers)
