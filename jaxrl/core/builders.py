"""What all agent builders share: their arguments' first checks, and a table of them by algorithm name."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from jaxrl._base import checks
from jaxrl._base.errors import UsageError
from jaxrl.core.agent import PRECISIONS, Agent
from jaxrl.envs import registry
from jaxrl.envs.host.host_env import HostEnv

_Arguments = ParamSpec("_Arguments")
_Agent = TypeVar("_Agent", bound=Agent)

BUILDERS: dict[str, Callable[..., Agent]] = {}


def builder(algorithm: str) -> Callable[[Callable[_Arguments, _Agent]], Callable[_Arguments, _Agent]]:
    """Register a builder. It receives its env made, and a vector env's own count as `num_envs`."""

    def decorate(build: Callable[_Arguments, _Agent]) -> Callable[_Arguments, _Agent]:
        signature = inspect.signature(build)

        @functools.wraps(build)
        def checked(*args: Any, **kwargs: Any) -> _Agent:
            checks.known_settings(algorithm, kwargs, signature.parameters)
            given = signature.bind(*args, **kwargs).arguments
            given["env"] = env = registry.make(given["env"])
            if isinstance(env, HostEnv) and env.is_prebuilt:
                count = env.source.num_envs
                if given.setdefault("num_envs", count) != count:
                    raise UsageError(f"num_envs={given['num_envs']}, but the vector env has {count}; leave it out.")
            return build(**given)  # type: ignore[call-arg]

        BUILDERS[algorithm] = checked
        return checked

    return decorate


def common_fields(settings: dict[str, Any]) -> dict[str, Any]:
    """The checked fields of `Agent`, from a builder's arguments."""
    return {
        "env": settings["env"],
        "env_spec": registry.describe(settings["env"]),
        "num_envs": checks.count("num_envs", settings["num_envs"]),
        "rollout_length": checks.count("rollout_length", settings["rollout_length"]),
        "precision": checks.choice("precision", settings["precision"], PRECISIONS),
    }


def defaults_of(algorithm: str) -> dict[str, Any]:
    """Each setting of an algorithm, with its default."""
    parameters = inspect.signature(BUILDERS[checks.choice("algorithm", algorithm, BUILDERS)]).parameters
    return {name: parameter.default for name, parameter in parameters.items()}


def settings_of(agent: Agent) -> dict[str, Any]:
    """The arguments that build `agent` again."""
    return {name: getattr(agent, name) for name in defaults_of(agent.algorithm)}
