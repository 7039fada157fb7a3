"""Soft actor-critic, for continuous, discrete and hybrid actions."""

from jaxrl.sac.agent import standard

__all__ = ["standard"]
