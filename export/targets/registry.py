"""The targets by name."""

from .base import Target
from .maddpg.target import Maddpg
from .mlagents.target import LegacyMLAgents, MLAgents
from .mushroom.target import Mushroom
from .policies.target import Policies
from .pytorchrl.target import PyTorchRL
from .rsl_rl.target import RslRl
from .sb3.target import StableBaselines3
from .torch_target import Torch

TARGETS: dict[str, Target] = {
    "torch": Torch(),
    "mlagents": MLAgents(),
    "mlagents-legacy": LegacyMLAgents(),
    "mushroom": Mushroom(),
    "pytorchrl": PyTorchRL(),
    "policies": Policies(),
    "maddpg": Maddpg(),
    "sb3": StableBaselines3(),
    "rsl_rl": RslRl(5),
    **{f"rsl_rl-{version}": RslRl(version) for version in (2, 3, 4)},
}
