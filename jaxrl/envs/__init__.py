"""What is acted on: built-in JAX tasks, your own, and host envs."""

from jaxrl.envs.protocol import Env
from jaxrl.envs.registry import make

__all__ = ["Env", "make"]
