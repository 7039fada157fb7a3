"""Reinforcement learning as pure, jit-compiled functions. The `export` package hands the results to PyTorch."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jaxrl import (
        addons,
        advantages,
        distributions,
        envs,
        losses,
        maddpg,
        normalizer,
        ppo,
        presets,
        sac,
        schedules,
        td3,
        unity,
    )
    from jaxrl._base.errors import NonFiniteError, StopTraining, UsageError
    from jaxrl.backend.devices import use_all_cores
    from jaxrl.core.stepping import collect, init, step, update
    from jaxrl.envs import Env
    from jaxrl.experience.rollout import Rollout
    from jaxrl.networks import Model, Network
    from jaxrl.policies.multiagent import MultiAgentPolicy
    from jaxrl.policies.policy import Policy
    from jaxrl.training.api import sweep, train
    from jaxrl.training.evaluation import evaluate
    from jaxrl.training.run import Run, Sweep, load, plot

__version__ = "0.2.0"

__all__ = [
    "Env",
    "Model",
    "MultiAgentPolicy",
    "Network",
    "NonFiniteError",
    "Policy",
    "Rollout",
    "Run",
    "StopTraining",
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
    "maddpg",
    "normalizer",
    "plot",
    "ppo",
    "presets",
    "sac",
    "schedules",
    "step",
    "sweep",
    "td3",
    "train",
    "unity",
    "update",
    "use_all_cores",
]

_HOMES = {
    "Env": "envs",
    "MultiAgentPolicy": "policies.multiagent",
    **dict.fromkeys(("Model", "Network"), "networks"),
    "Policy": "policies.policy",
    "Rollout": "experience.rollout",
    "evaluate": "training.evaluation",
    "use_all_cores": "backend.devices",
    **dict.fromkeys(("NonFiniteError", "StopTraining", "UsageError"), "_base.errors"),
    **dict.fromkeys(("collect", "init", "step", "update"), "core.stepping"),
    **dict.fromkeys(("sweep", "train"), "training.api"),
    **dict.fromkeys(("Run", "Sweep", "load", "plot"), "training.run"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Import on first use, so that `jaxrl --help` does not wait for JAX."""
        if name not in __all__:
            raise AttributeError(f"module 'jaxrl' has no attribute {name!r}")
        module = importlib.import_module(f"jaxrl.{_HOMES.get(name, name)}")
        globals()[name] = value = getattr(module, name) if name in _HOMES else module
        return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
