"""Settings come in layers (a preset or a stored run, a file, the flags), and each overrides those below it.

A layer is a tree of dicts: a builder's arguments beside `algorithm`, `steps` and `seed`. Its `env` holds `id` and the
env's options.
"""

from collections import defaultdict
from collections.abc import Iterable

from jaxrl import schedules
from jaxrl._base import Json, UsageError, records
from jaxrl.config import documents
from jaxrl.config.scalars import Scalar
from jaxrl.envs import registry

Layer = dict[str, Json]

_ALTERNATIVES = {"batch_size": "num_minibatches", "num_minibatches": "batch_size"}


def assignment(text: str) -> tuple[str, Json]:
    """The name and the value of one `--set NAME=VALUE`."""
    name, _, value = (part.strip() for part in text.partition("="))
    if not name or not value:
        raise UsageError(f"--set {text!r} must be NAME=VALUE, such as gamma=0.9.")
    try:
        # Only lists, sections and quoted text are YAML, so that a path may hold # or a colon.
        return name, documents.parse(value) if value[0] in "[{'\"" else Scalar(value)
    except UsageError as error:
        raise UsageError(f"--set {name}: {error}") from error


def nest(pairs: Iterable[tuple[str, Json]]) -> Layer:
    """A layer from dotted names and their values. Nothing may be given twice.

    >>> nest([("env", "DeepSea"), ("env.size", 10)])
    {'env': {'id': 'DeepSea', 'size': 10}}
    """
    entries = []
    for name, value in pairs:
        if name == "env" and isinstance(value, str):
            name = "env.id"
        if name.count(".") >= documents.MOST_LEVELS:
            raise UsageError(f"{name[:40]}… is nested deeper than {documents.MOST_LEVELS} levels, which is the limit.")
        entries.append((name.split("."), value))
    return _tree(entries, "")


def stack(*layers: Layer) -> Layer:
    """One layer from several, the lowest first."""
    result: Layer = {}
    for layer in layers:
        displaced = {other for name, other in _ALTERNATIVES.items() if name in layer}
        if replaces_env(result, layer):
            displaced.add("env")
        result = merge({name: value for name, value in result.items() if name not in displaced}, layer)
    return result


def merge(low: Json, high: Json) -> Json:
    """Sections are merged entry by entry, but a schedule, or a part of another type, is replaced whole."""
    if not isinstance(low, dict) or not isinstance(high, dict):
        return high
    if "type" in high:
        kind = str(high["type"]).lower()
        if kind in records.types(schedules.Schedule) or kind != str(low.get("type", kind)).lower():
            return high
    return low | {key: merge(low.get(key), value) for key, value in high.items()}


def env_id(layer: Layer) -> Json:
    """The id of the layer's env, or None."""
    return layer["env"].get("id") if isinstance(layer.get("env"), dict) else None


def replaces_env(low: Layer, high: Layer) -> bool:
    """Whether `high` names another env, to which the options in `low` do not belong."""
    return len({_identity(str(found)) for found in (env_id(low), env_id(high)) if found is not None}) > 1


def _identity(name: str) -> tuple[bool, str]:
    """The part of an id that a run stores, which lacks `gymnasium:` and the module that registered the env."""
    bare = name.rpartition(":")[2] if registry.imports_module(name) else name.removeprefix("gymnasium:")
    return name in registry.BUILT_IN, bare


def _tree(entries: list[tuple[list[str], Json]], path: str) -> Json:
    """Build the section at `path` from its entries. Each is a value with the keys that lead to it from `path`."""
    if len(entries) == 1 and not entries[0][0]:
        return entries[0][1]
    branches = defaultdict(list)
    for keys, value in entries:
        if keys:
            branches[keys[0]].append((keys[1:], value))
        elif isinstance(value, dict):
            for key, item in value.items():
                branches[key].append(([], item))
        else:
            raise UsageError(f"{path} is given twice; keep one.")
    return {key: _tree(branch, f"{path}.{key}".lstrip(".")) for key, branch in branches.items()}
