"""Environments: built-in JAX tasks, your own, those of other JAX libraries, and host envs that run in Python."""

from jaxrl.envs import probes
from jaxrl.envs.checker import check
from jaxrl.envs.protocol import Env, EnvSpec
from jaxrl.envs.registry import AnyEnv, make

__all__ = ["Env", "check", "make", "probes"]
