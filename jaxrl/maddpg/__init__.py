"""Multi-agent DDPG, alone or with self-imitation."""

from jaxrl.maddpg.agent import standard
from jaxrl.maddpg.imitation import gasil

__all__ = ["gasil", "standard"]
