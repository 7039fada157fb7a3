"""What is acted on: built-in JAX tasks, your own, other libraries' and host envs."""

from jaxrl.envs import probes
from jaxrl.envs.checker import check
from jaxrl.envs.protocol import Env
from jaxrl.envs.registry import make

__all__ = ["Env", "check", "make", "probes"]
