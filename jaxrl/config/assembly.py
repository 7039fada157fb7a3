"""From a layer of settings to an agent."""

import dataclasses
import os
import sys
import warnings
from typing import Any

from jaxrl import schedules
from jaxrl._base import Json, UsageError, checks, records, settings
from jaxrl.config import limits, scalars, sources
from jaxrl.config.layers import Layer
from jaxrl.config.mlagents_start import Start
from jaxrl.config.scalars import Scalar, interpret, is_nothing
from jaxrl.core import Agent, builders
from jaxrl.core.addon import Addon
from jaxrl.envs import AnyEnv, Env, registry
from jaxrl.envs.host.host_env import HostEnv
from jaxrl.envs.jax import adapters
from jaxrl.experience.demonstrations import Demonstrations
from jaxrl.networks import Network
from jaxrl.training.watching import OwnEnv

RUN_SETTINGS = ("algorithm", "steps", "seed")
"""What a layer holds beside the builder's arguments."""


def check_names(algorithm: str, layer: Layer) -> None:
    checks.known_settings(algorithm, layer, ["env", *settings.declared(builders.class_of(algorithm)), *RUN_SETTINGS])


def make_agent(algorithm: str, layer: Layer, env: AnyEnv | None = None) -> Agent:
    """Build the agent that `layer` describes. Pass `env` if the layer's env has been made already."""
    check_names(algorithm, layer)
    cls = builders.class_of(algorithm)
    arguments = arguments_of(cls, layer)
    env = make_env(layer.get("env")) if env is None else env
    if isinstance(start := arguments.get("init_from"), Start):
        arguments["init_from"] = start.policy(env)
    return builders.build(cls, env, arguments)


def arguments_of(cls: type[Agent], layer: Layer) -> dict[str, Any]:
    """The keywords for the builder of `cls`, with the layer's networks, schedules and add-ons built."""
    given = {name: value for name, value in layer.items() if name not in (*RUN_SETTINGS, "env")}
    return {name: _value(name, value, cls.__dataclass_fields__[name]) for name, value in given.items()}


def make_env(section: object) -> AnyEnv:
    """The env of a layer's `env` section."""
    options = scalars.mapping("env", section)
    if "id" not in options:
        raise UsageError("ENV is missing; name an env, as in `jaxrl train CartPole-v1`.")
    env_id = scalars.text("env", options.pop("id"))
    if registry.imports_module(env_id) and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # As under `python -m`, the module may be a file in this folder.
    return with_options(env_id, options)


def named_env(env_id: str, options: Layer, stored: object = None) -> AnyEnv:
    """The env that a flag names. If the id only adds a module to a run's `stored` env, its options are kept."""
    same_ids = (env_id, env_id.rpartition(":")[2]) if registry.imports_module(env_id) else ()
    record = stored.stored if isinstance(stored, OwnEnv) else {}
    source = record.get("source")
    if isinstance(stored, HostEnv) and stored.source in same_ids:
        options = {"subprocesses": stored.subprocesses, **stored.options, **options}
    elif (source.get("name") if isinstance(source, dict) else source) in same_ids:
        options = {"subprocesses": record.get("subprocesses", False)} | _with_stored(options, record.get("options"))
    elif record.get("name") in same_ids and isinstance(env := make_env({"id": env_id}), Env):
        fields = _with_stored({}, record.get("fields"))
        env = env.replace(**{name: fields[name] for name in records.fields(env) if name in fields})
        return with_options(env, options)
    return make_env(options | {"id": env_id})


def _with_stored(options: Layer, stored: Json) -> Layer:
    """`options`, and those of the `stored` ones that they do not replace."""
    options, stored = dict(options), scalars.mapping("The stored env's options", stored)
    for name, value in (stored["items"] if stored.get("type") == "dict" else stored).items():
        try:
            if name not in options:
                options[name] = records.decode(value, {})
        except UsageError:
            warnings.warn(f"The run's env.{name} is not a plain value, so the env gets its default.", stacklevel=2)
    return options


def with_options(env: str | AnyEnv, options: Layer) -> AnyEnv:
    """Make an id or an env with `options`. Those of a host env are passed on unchecked."""
    kind = registry.BUILT_IN.get(env) if isinstance(env, str) else type(env)
    if kind is not None and issubclass(kind, Env):
        largest = {field.name: limits.of_field(field) for field in dataclasses.fields(kind)}
        options = {name: scalars.setting(f"env.{name}", value, largest.get(name)) for name, value in options.items()}
    made = registry.make(env, **interpret(options))
    if isinstance(made, adapters.Adapter):  # Only its library knows which options are counts.
        for name, value in adapters.flattened(options).items():
            if type(made.options.get(name)) is int:
                scalars.count(f"env.{name}", value, minimum=0)
    return made


def _value(path: str, value: object, field: dataclasses.Field[object]) -> object:
    """Convert a setting at the dotted `path` to the builder's argument. A `field` with a text default takes a word."""
    name, default = field.name, field.default
    if isinstance(default, str) and isinstance(value, Scalar):
        return value.strip()  # So `std: none` stays a word, and does not become None.
    if is_nothing(value):
        return None
    if name == "init_from":
        return _policy(path, value)
    if name == "behaviors":
        return [_policy(path, item) for item in (value if isinstance(value, list) else [value])]
    if name == "demonstrations":
        return _demonstrations(path, value)
    if name == "addons":
        addons = {key: addon for key, addon in scalars.mapping(path, value).items() if not is_nothing(addon)}
        return {key: _record(f"{path}.{key}", addon, Addon) for key, addon in addons.items()}
    if name.endswith("network"):
        return _record(path, {"type": "network"} | scalars.mapping(path, value), Network)
    if isinstance(value, dict):
        return (
            interpret(value)
            if isinstance(default, str) or name == "image_layout"
            else _record(path, value, schedules.Schedule)
        )
    if name.endswith("hidden") and isinstance(value, Scalar):
        raise UsageError(f"{path}={value} must list the layers' widths in brackets, such as [64,64].")
    if name == "horizon":  # A float, since it may be infinite.
        scalars.refuse_separators(path, value)
    return scalars.setting(path, value, limits.of_field(field))


def _record(path: str, value: object, base: object) -> object:
    """A registered subclass of `base`, from its `type` and its fields."""
    types, fields = records.types(base), scalars.mapping(path, value)
    if "type" not in fields:
        raise UsageError(f"{path} needs a type ({', '.join(types)}), as in {path}.type={next(iter(types))}.")
    cls = types[checks.choice(f"{path}.type", interpret(fields.pop("type")), types)]
    declared = {field.name: field for field in dataclasses.fields(cls)}
    checks.known_settings(path, fields, declared)
    return records.build(cls, {key: _value(f"{path}.{key}", item, declared[key]) for key, item in fields.items()})


def _policy(name: str, value: object) -> object:
    """The policy at a path, or at `{path: …, run: …}` with any hints. One from a stored run is built already."""
    if dataclasses.is_dataclass(value):
        return value
    hints = dict(value) if isinstance(value, dict) else {"path": value}
    path = scalars.text(f"{name}.path" if isinstance(value, dict) else name, hints.pop("path", None))
    index = scalars.count(f"{name}.run", hints.pop("run"), 0) if "run" in hints else None
    return sources.one_policy(path, index, hints)


def _demonstrations(name: str, value: object) -> object:
    """The demonstrations at a path, or at `{path: …, action_taken: …}`. A stored run's are built already."""
    if isinstance(value, Demonstrations):
        return value
    options = dict(value) if isinstance(value, dict) else {"path": value}
    checks.known_settings(name, options, ("path", "action_taken"))
    path = scalars.text(f"{name}.path" if isinstance(value, dict) else name, options.pop("path", None))
    return Demonstrations.load(path, **interpret(options))
