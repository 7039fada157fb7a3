"""Parts that plug into an agent: reward signals and loss terms."""

from jaxrl.addons.icm import ICM
from jaxrl.addons.kl import AttractionKL, RepulsionKL
from jaxrl.core import LossTerm, RewardSignal
from jaxrl.experience import Minibatch

__all__ = ["ICM", "AttractionKL", "LossTerm", "Minibatch", "RepulsionKL", "RewardSignal"]
