"""The targets by name."""

from .base import Target
from .maddpg.target import Maddpg
from .mlagents.target import Current, Legacy
from .mushroom.target import Mushroom
from .plain.target import Plain
from .policies.target import Policies
from .pytorchrl.target import PyTorchRL

TARGETS: dict[str, Target] = {
    "torch": Plain(),
    "mlagents": Current(),
    "mlagents-legacy": Legacy(),
    "mushroom": Mushroom(),
    "pytorchrl": PyTorchRL(),
    "policies": Policies(),
    "maddpg": Maddpg(),
}
