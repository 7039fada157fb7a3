"""From an agent's class to the function that users call, and the table of algorithms by name."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from jaxrl._base import UsageError, checks, settings, x64
from jaxrl.core.agent import Agent
from jaxrl.envs import registry
from jaxrl.experience import source_of

_Agent = TypeVar("_Agent", bound=Agent)

ALGORITHMS: dict[str, type[Agent]] = {}
ALIASES: dict[str, tuple[str, dict[str, Any]]] = {}
"""Further names for `--algo` and the presets. Each stands for an algorithm with some of its settings."""


def builder(cls: type[_Agent], name: str) -> Callable[..., _Agent]:
    """Register an algorithm. The result is its public function `name`, with a keyword for each of its settings."""

    def function(env: object, **given: object) -> _Agent:
        return build(cls, env, given)

    defaults, types, parameter = settings.defaults(cls), cls.__dataclass_fields__, inspect.Parameter
    keywords = [
        parameter(key, parameter.KEYWORD_ONLY, default=defaults[key], annotation=types[key].type)
        for key in settings.declared(cls)
    ]
    signature = inspect.Signature([parameter("env", parameter.POSITIONAL_OR_KEYWORD), *keywords])
    function.__signature__ = signature  # type: ignore[attr-defined]
    function.__doc__ = settings.docstring(
        cls, 'env: an id such as "CartPole-v1", or anything else that `jaxrl.envs.make` takes.'
    )
    function.__module__, function.__name__, function.__qualname__ = cls.__module__, name, name
    ALGORITHMS[cls.algorithm] = cls
    return function


@x64.off
def build(cls: type[_Agent], env: object, given: Mapping[str, Any], **others: Any) -> _Agent:
    """A checked agent from a user's `env` and settings. `others` are fields that are not settings."""
    checks.known_settings(cls.algorithm, given, ["env", *settings.declared(cls)])
    made = registry.make(env)
    spec = registry.describe(made)
    if (count := source_of(made, spec).fixed_num_envs) is not None:
        given = {"num_envs": count, **given}
        if given["num_envs"] != count:
            raise UsageError(f"num_envs={given['num_envs']}, but the vector env has {count}; leave it out.")
    agent = cls(env=made, env_spec=spec, **given, **others)
    agent = agent.replace(**settings.checked(agent)).completed()
    agent.check()
    registry.warn_of_wrappers(made, "training")
    return agent


def resolve(name: object) -> tuple[str, dict[str, Any]]:
    """The algorithm that `name` stands for, and the settings that the name implies."""
    name = checks.choice("algorithm", name, [*ALGORITHMS, *ALIASES])
    return ALIASES.get(name, (name, {}))


def class_of(algorithm: object) -> type[Agent]:
    return ALGORITHMS[checks.choice("algorithm", algorithm, ALGORITHMS)]


def settings_of(agent: Agent, defaults: bool = False) -> dict[str, Any]:
    """The arguments that build `agent` again, or their `defaults`. A function that is the default is left out."""
    usual = settings.defaults(type(agent))
    values = {"env": agent.env} | {
        x: usual[x] if defaults else getattr(agent, x) for x in settings.declared(type(agent))
    }
    return {name: x for name, x in values.items() if not (inspect.isfunction(x) and x is usual.get(name))}
