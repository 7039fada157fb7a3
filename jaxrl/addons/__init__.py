"""Parts that plug into an agent: reward signals and loss terms."""

from jaxrl.addons.cloning import BehaviorCloning
from jaxrl.addons.gail import GAIL
from jaxrl.addons.icm import ICM
from jaxrl.addons.kl import AttractionKL, RepulsionKL
from jaxrl.addons.rnd import RND
from jaxrl.core import LossTerm, RewardSignal
from jaxrl.experience import Minibatch
from jaxrl.experience.demonstrations import Demonstrations

__all__ = [
    "GAIL",
    "ICM",
    "RND",
    "AttractionKL",
    "BehaviorCloning",
    "Demonstrations",
    "LossTerm",
    "Minibatch",
    "RepulsionKL",
    "RewardSignal",
]
