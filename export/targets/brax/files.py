"""Reading Brax's two kinds of checkpoint: an Orbax folder, which has settings, and a pickle, which has none."""

import collections
import json
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxrl._base import PyTree, UsageError

from ...formats import archive, orbax, pickles
from ...weights import StateDict

_PARTS = ("normalizer", "policy", "value")


class Checkpoint(NamedTuple):
    """The arrays and settings of a checkpoint.

    Attributes:
        normalizer: the statistics by path, such as ("mean", "state").
        policy, value: the networks' parameters by name, such as `hidden_0.kernel`.
        settings: the arguments of the network factory, and `normalize_observations`. A pickle has none.
    """

    normalizer: dict[tuple[str, ...], np.ndarray]
    policy: StateDict
    value: StateDict
    settings: dict[str, Any]


def is_pickle(data: bytes) -> bool:
    return data.startswith(pickle.PROTO) and b"brax.training." in data[:256]


def from_pickle(data: bytes) -> Checkpoint:
    return _checkpoint(pickles.loads(data), {})


def from_folder(path: Path) -> Checkpoint:
    settings: dict[str, Any] = {}
    for file in sorted(path.glob("*_network_config.json"))[:1]:
        config = json.loads(archive.read_bytes(file))
        usual = {"activation": "relu" if file.name.startswith("sac") else "swish"}  # Early releases store no other.
        settings = (
            usual | config["network_factory_kwargs"] | {"normalize_observations": config["normalize_observations"]}
        )
    return _checkpoint(orbax.read(path), settings)


def _checkpoint(tree: PyTree, settings: dict[str, Any]) -> Checkpoint:
    parts: dict[str, dict[tuple[str, ...], np.ndarray]] = {name: {} for name in _PARTS}
    for path, array in _arrays(tree, (), collections.Counter()):
        # Brax gives a tuple. Before 0.12 its second item could hold both networks, and Playground saves a dict.
        path = path[1:] if path[:1] == ("1",) and path[1:2] in (("policy",), ("value",)) else path
        name = dict(zip("012", _PARTS, strict=True)).get(path[0], path[0].removesuffix("_params")) if path else ""
        if name not in parts:
            raise UsageError(
                f"it holds {'/'.join(path)[:60]!r}, but a Brax checkpoint has only a normaliser, a policy and a value "
                "network"
            )
        parts[name][path[1:]] = array
    policy, value = ({".".join(path).removeprefix("params."): x for path, x in parts[k].items()} for k in _PARTS[1:])
    return Checkpoint(parts["normalizer"], policy, value, settings)


def _arrays(
    tree: PyTree, path: tuple[str, ...], seen: collections.Counter[str]
) -> Iterator[tuple[tuple[str, ...], np.ndarray]]:
    seen["entries"] += 1
    if len(path) > archive.MAX_DEPTH or seen["entries"] > archive.MAX_ENTRIES:
        raise UsageError(f"it is nested more than {archive.MAX_DEPTH} deep or has over {archive.MAX_ENTRIES:,} entries")
    if isinstance(tree, pickles.Stub) and not tree.name.startswith("brax."):
        raise UsageError(f"it needs {tree.name[:80]!r}, and loading never runs code")
    tree = tree.state if isinstance(tree, pickles.Stub) else tree.values if isinstance(tree, pickles.Array) else tree
    if isinstance(tree, dict | list | tuple):
        for key, part in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _arrays(part, (*path, str(key)), seen)
    elif isinstance(tree, np.ndarray | np.number | int | float):
        seen["bytes"] += 8 * np.size(tree)  # A pickle can name one array many times.
        if seen["bytes"] > archive.MAX_BYTES:
            raise UsageError(f"it declares arrays of more than {archive.MAX_BYTES:,} bytes, which is the limit")
        yield path, np.asarray(tree)
    elif tree is not None:
        raise UsageError(f"its {'/'.join(path)[:60]!r} is not an array")
