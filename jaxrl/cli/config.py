"""A `--config` file, or a stored run, as a layer of settings."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import gymnasium
import numpy as np

from jaxrl._base import Json, UsageError, checks, records
from jaxrl._base.records import CustomPartError
from jaxrl.config import documents, layers, mlagents, mlagents_file, scalars
from jaxrl.config.layers import Layer
from jaxrl.config.scalars import interpret
from jaxrl.envs import Env, registry
from jaxrl.envs.host.host_env import HostEnv
from jaxrl.training.checkpoint import FORMAT_VERSION
from jaxrl.training.folder import READABLE, Folder

Arrays = Callable[[], Mapping[str, np.ndarray]]


class Config(NamedTuple):
    """A file's settings, and what the user should know about how it was read."""

    layer: Layer
    kind: str = "settings"
    notices: tuple[str, ...] = ()


def read(path: Path, behavior: str | None = None, num_envs: int | None = None) -> Config:
    """Read a settings file (kind "settings"), a run's settings.json ("run") or an ML-Agents file ("mlagents")."""
    try:
        return _recognized(documents.read(path), path, behavior, num_envs)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from error


def of_run(description: Layer, arrays: Arrays) -> Layer:
    """The settings in a checkpoint's description, or in settings.json. `arrays` is called only if one is needed."""
    _restored("agent", description.get("subclass"), arrays)  # Raises if the agent was a user's subclass.
    settings = scalars.mapping("settings", description["settings"])
    env = _stored_env(settings.pop("env", None), arrays)
    layer = {name: _restored(name, value, arrays) for name, value in settings.items()} | {"env": env}
    kept = {
        "algorithm": description.get("algorithm"),
        "seed": description.get("seed"),
        "steps": description.get("goal"),
    }
    return layer | {name: value for name, value in kept.items() if not scalars.is_nothing(value)}


def _recognized(document: object, path: Path, behavior: str | None, num_envs: int | None) -> Config:
    if not isinstance(document, dict):
        raise UsageError("It holds no settings; write one on each line, such as `gamma: 0.99`.")
    if "settings" not in document and mlagents_file.recognizes(document):
        layer, notices = mlagents.translate(document, path, behavior, num_envs)
        return Config(layer, "mlagents", tuple(f"{path}: {notice}" for notice in notices))
    if behavior is not None:
        raise UsageError("It is not an ML-Agents trainer file, so it has no behaviours; leave --behavior out.")
    if "settings" not in document:
        # A network whose lines are all commented out changes nothing, whereas `null` removes the preset's.
        pairs = [(name, value) for name, value in document.items() if (name, value) != ("network", None)]
        return Config(_with_known_case(layers.nest(pairs)))
    checks.known_settings("A run's settings.json", document, ("format", *READABLE))
    if (version := checks.count("format", interpret(document.get("format", FORMAT_VERSION)))) > FORMAT_VERSION:
        raise UsageError(f"It has format version {version}, and this release reads {FORMAT_VERSION}; upgrade jaxrl.")
    layer = of_run(document, functools.cache(lambda: Folder(path.parent).read().arrays))
    if (horizon := interpret(document.get("horizon"))) == interpret(document.get("goal")):
        layer = _reopened(layer, horizon)
    notice = f"{path} describes a sweep; its seeds and lists are not used."
    return Config(layer, "run", () if scalars.is_nothing(document.get("sweep")) else (notice,))


def _with_known_case(layer: Layer) -> Layer:
    """Like any other value in a file, an env's id may be typed in another letter case."""
    known = [*registry.BUILT_IN, *gymnasium.registry]
    if isinstance(typed := layers.env_id(layer), str) and typed not in known:
        ids = {name.lower(): name for name in (*known, *(f"gymnasium:{name}" for name in gymnasium.registry))}
        layer["env"]["id"] = ids.get(typed.strip().lower(), typed)
    return layer


def _stored_env(record: Json, arrays: Arrays) -> Layer:
    """A stored env's id and options. The env is rebuilt from them, so its stored spaces are not needed."""
    record = scalars.mapping("env", record)
    kind = checks.choice("env type", interpret(record.pop("type", None)), ["custom", *records.types(Env | HostEnv)])
    if kind == "custom" or isinstance(record.get("source"), dict):
        return {}  # It was the user's own code.
    if issubclass(cls := records.types()[kind], Env):
        options = _restored("env", record, arrays)
        return options if "id" in options else {"id": registry.id_of(cls()), **options}
    env = records.build(cls, record | {"source": scalars.text("env.source", record.get("source"))})
    options = _restored("options", scalars.mapping("env.options", interpret(env.options, exactly=True)), arrays)
    module = interpret(env.module, exactly=True)
    # The id then names a module, so the command asks the user for it, and imports nothing.
    env_id = f"{module}:{env.source}" if module and env.source not in gymnasium.registry else registry.id_of(env)
    return {"id": env_id, "subprocesses": env.subprocesses, **options}


def _restored(name: str, value: Json, arrays: Arrays) -> Json:
    """`value` with its arrays, policies and demonstrations built. The rest stays data, for a later layer to change."""
    if isinstance(value, list):
        return [_restored(name, item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    is_built_part = name in ("init_from", "behaviors", "demonstrations") and "type" in value
    if is_built_part or value.get("type") in ("array", "float"):
        try:
            return records.decode(interpret(value, exactly=True), {} if value["type"] == "float" else arrays())
        except (TypeError, AttributeError) as error:
            raise UsageError(f"The stored {name} is damaged ({error}).") from error
    if value.get("type") == "custom":
        raise CustomPartError(f"The run's {name} is your own code, which is never stored; resume the run in Python.")
    items = scalars.mapping(name, value.get("items")) if value.get("type") == "dict" else value
    return {key: _restored(key, item, arrays) for key, item in items.items()}


def _reopened(value: Json, horizon: object) -> Json:
    """Remove the horizons that training filled in, so that the schedules stretch over the new run's length."""
    if not isinstance(value, dict):
        return value
    filled = value.get("type") == "linear" and interpret(value.get("horizon")) == horizon
    return {key: _reopened(item, horizon) for key, item in value.items() if not (filled and key == "horizon")}
