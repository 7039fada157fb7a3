"""The source of experience for each kind of env."""

from jaxrl.envs import AnyEnv, EnvSpec
from jaxrl.envs.host.host_env import HostEnv
from jaxrl.experience.host_source import HostSource
from jaxrl.experience.jax_source import JaxSource
from jaxrl.experience.source import Source


def source_of(env: AnyEnv, spec: EnvSpec) -> Source:
    return HostSource(env, spec) if isinstance(env, HostEnv) else JaxSource(env, spec)
