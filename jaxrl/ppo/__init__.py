"""Proximal policy optimisation: one core, and four recipes for it."""

from jaxrl.ppo.mlagents_recipe import mlagents
from jaxrl.ppo.multiagent_recipe import multiagent
from jaxrl.ppo.mushroom_recipe import mushroom
from jaxrl.ppo.standard_recipe import standard

__all__ = ["mlagents", "multiagent", "mushroom", "standard"]
