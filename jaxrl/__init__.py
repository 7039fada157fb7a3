"""Reinforcement learning as pure, jit-compiled functions. The `export` package hands the results to PyTorch."""

from jaxrl import addons, advantages, distributions, envs, losses, normalizer, ppo, schedules
from jaxrl.agent import collect, init, step, update
from jaxrl.envs import Env
from jaxrl.errors import NonFiniteError, UsageError
from jaxrl.networks import Network
from jaxrl.policy import Policy
from jaxrl.rollout import Rollout
from jaxrl.training.api import sweep, train
from jaxrl.training.devices import use_all_cores
from jaxrl.training.evaluation import evaluate
from jaxrl.training.run import Run, Sweep, load

__version__ = "0.1.0"

__all__ = [
    "Env",
    "Network",
    "NonFiniteError",
    "Policy",
    "Rollout",
    "Run",
    "Sweep",
    "UsageError",
    "addons",
    "advantages",
    "collect",
    "distributions",
    "envs",
    "evaluate",
    "init",
    "load",
    "losses",
    "normalizer",
    "ppo",
    "schedules",
    "step",
    "sweep",
    "train",
    "update",
    "use_all_cores",
]
