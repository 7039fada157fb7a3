"""What is acted on: built-in JAX tasks, your own, other libraries' and host envs."""

from jaxrl.envs import probes
from jaxrl.envs.checker import check
from jaxrl.envs.protocol import Env, EnvSpec
from jaxrl.envs.registry import AnyEnv, make

__all__ = ["Env", "check", "make", "probes"]
