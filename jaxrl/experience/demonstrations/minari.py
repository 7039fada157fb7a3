"""Demonstrations from a Minari dataset, read by Minari itself."""

import json
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl import spaces
from jaxrl._base import UsageError, extras
from jaxrl.envs.unity.demo import Recording
from jaxrl.experience.demonstrations import storage
from jaxrl.spaces import encoding

PREFIX = "minari:"
_METADATA = "metadata.json"


def recognizes(source: object) -> bool:
    """Whether `source` is a dataset, its id after `PREFIX`, or its folder."""
    if not isinstance(source, str | os.PathLike):
        return hasattr(source, "iterate_episodes")
    return str(source).startswith(PREFIX) or _data_folder(Path(source)) is not None


def read(source: Any) -> Recording:
    try:
        return _episodes(_open(os.fspath(source)) if isinstance(source, str | os.PathLike) else source)
    except UsageError:
        raise
    except (OSError, ValueError, LookupError, AssertionError, ImportError, TypeError) as error:
        raise UsageError(f"Minari cannot read {source} ({type(error).__name__}: {error}).") from error


def _data_folder(path: Path) -> Path | None:
    path = Path(os.path.expanduser(path))
    return next((folder for folder in (path / "data", path) if os.path.isfile(folder / _METADATA)), None)


def _open(source: str) -> Any:
    minari = extras.require("minari", "minari", "Reading a Minari dataset")
    name = source.removeprefix(PREFIX)
    if (folder := _data_folder(Path(name) if name == source else minari.storage.get_dataset_path(name))) is None:
        raise UsageError(f"The Minari dataset {name!r} is not on this machine; fetch it with `minari download {name}`.")
    # Without them Minari makes the env that the file names, which imports any module and calls any function.
    if not {"observation_space", "action_space"} <= set(json.loads((folder / _METADATA).read_bytes())):
        raise UsageError(
            f"{folder / _METADATA} does not list its spaces, so Minari would run the code that it names. If you trust "
            "it, pass minari.load_dataset(ID) in Python."
        )
    return minari.MinariDataset(folder)


def _episodes(dataset: Any) -> Recording:
    observes = spaces.from_gymnasium(dataset.observation_space, "dataset's observation space")
    acts = spaces.from_gymnasium(dataset.action_space, "dataset's action space")
    step_bytes = sum(leaf.size * encoding.observed_dtype(leaf).itemsize for leaf in spaces.leaves(observes))
    storage.check_size(f"The Minari dataset {dataset.id}", dataset.total_steps * step_bytes)
    parts = []
    for episode in filter(len, dataset.iterate_episodes()):
        obs = jax.tree.map(lambda array: array[:-1], spaces.map_leaves(_array, observes, episode.observations))
        ended = np.logical_or(episode.terminations, episode.truncations)
        parts.append(Recording(obs, spaces.map_leaves(_array, acts, episode.actions), ended, observes, acts))
    if not parts:
        raise UsageError(f"The Minari dataset {dataset.id} has no steps; use one with episodes.")
    return storage.concatenated(parts)


def _array(_: spaces.Leaf, values: Any) -> np.ndarray:
    return np.asarray(values)
