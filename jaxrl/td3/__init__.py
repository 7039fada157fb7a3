"""Twin delayed DDPG, for continuous actions. DDPG is a setting of it."""

from jaxrl.td3.agent import standard

__all__ = ["standard"]
