"""The source of experience for each kind of env."""

from jaxrl.envs import AnyEnv, EnvSpec, registry
from jaxrl.envs.host.host_env import HostEnv
from jaxrl.envs.unity.env import UnityEnv
from jaxrl.experience.host_source import HostSource
from jaxrl.experience.jax_source import JaxSource
from jaxrl.experience.source import Source
from jaxrl.experience.unity.source import UnitySource
from jaxrl.networks import Network
from jaxrl.networks.spec import given_fields
from jaxrl.spaces import masks


def source_of(env: AnyEnv, spec: EnvSpec) -> Source:
    if isinstance(env, UnityEnv):
        return UnitySource(env, spec)
    return HostSource(env, spec) if isinstance(env, HostEnv) else JaxSource(env, spec)


def source_for(env: AnyEnv, spec: EnvSpec, network: Network) -> Source:
    """`env` as a source that takes its mask from where the trained `network` did, if it has one there."""
    mask = network.action_mask
    if masks.is_beside_observation(mask) or "action_mask" not in given_fields(network):
        mask = mask if masks.key_in("obs", mask) or mask is False else registry.offered_mask(env, mask)
    return source_of(*registry.with_mask(env, spec, mask))
