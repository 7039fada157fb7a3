"""Demonstrations in files: NumPy's .npz, and Unity's .demo."""

import json
import os
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
from flax.traverse_util import unflatten_dict

from jaxrl import spaces
from jaxrl._base import PyTree, UsageError, files, records
from jaxrl.backend import memory
from jaxrl.envs.unity import demo
from jaxrl.envs.unity.demo import Recording
from jaxrl.experience.demonstrations.fitting import by_path

FORMAT_VERSION = 1
_FORMAT, _SPACES = "format", "spaces"
_SOURCES = "give an .npz file, a .demo file, a folder of .demo files, a Minari dataset's folder or minari:ID"


def is_npz(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


def read(path: Path, timing: str) -> Recording:
    path = Path(os.path.expanduser(path))
    try:
        if not path.exists():
            raise UsageError(f"There are no demonstrations at {path}, which does not exist; {_SOURCES}.")
        if is_npz(path) and path.is_file():
            return _read_npz(path)
        found = sorted(x for x in path.iterdir() if not x.name.startswith(".")) if path.is_dir() else [path]
        if not (found := [file for file in found if file.suffix.lower() == ".demo" and file.is_file()]):
            raise UsageError(f"{path} holds no demonstrations; {_SOURCES}.")
        parts = [demo.read(file, timing) for file in found]
    except OSError as error:
        raise UsageError(f"Cannot read the demonstrations at {path} ({error.strerror}).") from error
    for file, part in zip(found, parts, strict=True):
        if part[3:] != parts[0][3:]:
            raise UsageError(
                f"{found[0]} has {_described(parts[0])}, but {file.name} has {_described(part)}; keep the files of "
                "one behaviour in a folder."
            )
    return concatenated(parts)


def concatenated(parts: Sequence[Recording]) -> Recording:
    """Recordings in the same spaces, one after another. No episode runs on from one into the next."""
    closed = [(part.obs, part.action, np.append(part.ended[:-1], True)) for part in parts[:-1]]
    obs, action, ended = jax.tree.map(lambda *arrays: np.concatenate(arrays), *closed, parts[-1][:3])
    return parts[0]._replace(obs=obs, action=action, ended=ended)


def check_size(what: object, needed: int) -> None:
    if needed > (room := memory.room_for_runs(1)):
        raise UsageError(
            f"{what} would take {needed / 1e9:,.1f} GB, but there are {room / 1e9:,.1f} GB of memory; use fewer "
            "episodes."
        )


def write(path: Path, recording: Recording) -> None:
    if not is_npz(path):
        raise UsageError(f"Demonstrations are saved as .npz, not as {path.name}; use {path.stem}.npz.")
    given = {name: part for name, part in zip(Recording._fields, recording[:3], strict=False) if part is not None}
    arrays = by_path(given) | {_SPACES: np.array(json.dumps(records.encode(recording[3:], {}, "")))}
    arrays[_FORMAT] = np.array(FORMAT_VERSION)
    with files.atomic_path(path.expanduser()) as temporary, temporary.open("wb") as file:
        np.savez_compressed(file, **arrays)  # type: ignore[arg-type]


def _read_npz(path: Path) -> Recording:
    try:
        with zipfile.ZipFile(path) as archive:
            check_size(path, sum(entry.file_size for entry in archive.infolist()))
        with np.load(path, allow_pickle=False) as file:
            arrays = dict(file)
        if (version := int(arrays.pop(_FORMAT, FORMAT_VERSION))) > FORMAT_VERSION:  # np.savez writes none.
            raise UsageError(
                f"{path} has format version {version}, and this release reads {FORMAT_VERSION}; upgrade jaxrl."
            )
        known = records.decode(json.loads(str(arrays.pop(_SPACES, "[null, null]"))), {})
        observation_space, action_space = known
        fields = unflatten_dict(arrays, sep=".")
    except UsageError:
        raise
    except (zipfile.BadZipFile, zlib.error, ValueError, TypeError, EOFError, MemoryError, RuntimeError) as error:
        raise UsageError(
            f"{path} is damaged, or is not an .npz file of plain arrays ({str(error)[:80]}); write it with "
            "Demonstrations.save or np.savez."
        ) from error
    if "obs" not in fields or not set(fields) <= {"obs", "action", "ended"}:
        raise UsageError(
            f"{path} has the arrays {list(arrays)[:12]}; name them obs, action and ended, and the parts of a Dict or "
            "a Tuple obs.KEY or obs.0."
        )
    obs, action = (_with_tuples(fields.get(name)) for name in ("obs", "action"))
    return Recording(obs, action, fields.get("ended"), observation_space, action_space)


def _with_tuples(tree: PyTree) -> PyTree:
    if not isinstance(tree, dict):
        return tree
    if set(tree) == set(positions := [str(index) for index in range(len(tree))]):
        return tuple(_with_tuples(tree[position]) for position in positions)
    return {key: _with_tuples(part) for key, part in tree.items()}


def _described(recording: Recording) -> str:
    observed, acted = (spaces.describe(space) for space in recording[3:] if space is not None)
    return f"the observations {observed} and the actions {acted}"
