"""Multi-agent DDPG, alone or with self-imitation."""

from jaxrl.maddpg.recipes import gasil, standard

__all__ = ["gasil", "standard"]
