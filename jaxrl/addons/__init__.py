"""Parts that plug into an agent: reward signals and loss terms."""

from jaxrl.addons.icm import ICM
from jaxrl.addons.kl import AttractionKL, RepulsionKL
from jaxrl.core.addon import LossTerm, RewardSignal

__all__ = ["ICM", "AttractionKL", "LossTerm", "RepulsionKL", "RewardSignal"]
