"""The checkpoint file: safetensors with a JSON description and a checksum. It holds no pickle and no code."""

import contextlib
import hashlib
import json
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import UnionType
from typing import NamedTuple

import jax
import numpy as np
import safetensors
import safetensors.numpy

from jaxrl._base import AnyArray, Json, PyTree, UsageError, files
from jaxrl.core import reading
from jaxrl.core.faults import NAME_BYTES

FORMAT_VERSION = 1
MOST_DESCRIPTION_BYTES = 4 * 2**20
_FIELDS: dict[str, type | UnionType] = {
    "algorithm": str,
    "seed": int | None,
    "sweep": dict | None,
    "settings": dict,
    "policy": dict,
    "goal": int | None,
    "horizon": int | None,
    "seconds": float,
    "versions": dict,
}
_SHAPES_IN_EVERY_STATE = {"key": (2,), "steps/words": (2,), "fault/name": (NAME_BYTES,), "fault/place": (3,)}


class DamagedCheckpointError(UsageError):
    """A checkpoint is truncated or altered, so the previous one should be tried."""


class Checkpoint(NamedTuple):
    """JSON data, and arrays under paths such as `state/params/actor/dense_0/kernel`."""

    description: dict[str, Json]
    arrays: dict[str, np.ndarray]

    def section(self, prefix: str) -> dict[str, np.ndarray]:
        """The arrays under `prefix`, by the rest of their paths."""
        return {
            key.removeprefix(f"{prefix}/"): array for key, array in self.arrays.items() if key.startswith(f"{prefix}/")
        }


def write(path: Path, checkpoint: Checkpoint) -> None:
    # safetensors writes a transposed array's memory as it lies.
    arrays = {key: np.asarray(array, order="C") for key, array in checkpoint.arrays.items()}
    text = json.dumps(checkpoint.description, allow_nan=False)
    if len(text) > MOST_DESCRIPTION_BYTES:
        raise UsageError(
            f"The settings take {len(text):,} bytes, and a checkpoint holds {MOST_DESCRIPTION_BYTES:,}; give large "
            "spaces the same bounds throughout, or train without a folder."
        )
    metadata = {"jaxrl_format": str(FORMAT_VERSION), "description": text, "sha256": _checksum(text, arrays)}
    # safetensors writes a temporary file of its own. In here, one that a kill leaves behind is found and removed.
    with tempfile.TemporaryDirectory(prefix=files.PARTIAL_PREFIX, dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        draft.touch()
        usual_mode = (path if path.exists() else draft).stat().st_mode
        try:
            safetensors.numpy.save_file(arrays, draft, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"Cannot write a checkpoint in {path.parent}: {error}") from error
        with contextlib.suppress(OSError):  # Some network file systems have no modes.
            draft.chmod(usual_mode)  # safetensors makes it private, whatever the umask.
        draft.replace(path)


def read(path: Path) -> Checkpoint:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            version = metadata.get("jaxrl_format", "")
            arrays = {key: file.get_tensor(key) for key in file.keys()} if version else {}  # noqa: SIM118
    except (safetensors.SafetensorError, TypeError, ValueError, AttributeError) as error:
        raise DamagedCheckpointError(f"{path} is damaged or is not a checkpoint ({error}).") from error
    if version.isdecimal() and int(version) > FORMAT_VERSION:
        raise UsageError(
            f"{path} has format version {version}, and this release reads {FORMAT_VERSION}; upgrade jaxrl."
        )
    text = metadata.get("description", "")
    if version != str(FORMAT_VERSION) or metadata.get("sha256") != _checksum(text, arrays):
        raise DamagedCheckpointError(f"{path} is damaged or is not a checkpoint (its checksum does not match).")
    if len(text) > MOST_DESCRIPTION_BYTES:
        raise UsageError(f"{path} describes its run in {len(text):,} bytes; the limit is {MOST_DESCRIPTION_BYTES:,}.")
    with interpreting():
        description = json.loads(text)
        for name, kind in _FIELDS.items():
            if not isinstance(description[name], kind):
                raise TypeError(f"{name} is a {type(description[name]).__name__}")
        # A run that does not say how its env is read has the defaults, and must not have its reading worked out anew.
        description["settings"]["network"] = dict.fromkeys(reading.FIELDS) | description["settings"]["network"]
        checkpoint = Checkpoint(description, arrays)
        _check_shapes(checkpoint)
    return checkpoint


def _check_shapes(checkpoint: Checkpoint) -> None:
    """Check the shapes that do not depend on the agent. An empty axis would let a tiny file claim any size."""
    runs = checkpoint.arrays["state/key"].shape[:-1]
    points = len(checkpoint.arrays["metrics/steps"])
    column = (points, *runs) if points else (0,)
    expected = {f"state/{name}": runs + shape for name, shape in _SHAPES_IN_EVERY_STATE.items()}
    expected |= {f"metrics/{name}": column for name in ("episode_return", *checkpoint.section("metrics"))}
    for key, shape in expected.items():
        if 0 in runs or checkpoint.arrays[key].shape != shape:
            raise ValueError(f"{key} has shape {checkpoint.arrays[key].shape}")


@contextlib.contextmanager
def interpreting() -> Iterator[None]:
    """Turn errors from a file that has a valid checksum, but was not written by jaxrl, into one `UsageError`."""
    try:
        yield
    except UsageError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        problem = f"{type(error).__name__}: {' '.join(str(error).split())[:120]}"
        raise UsageError(f"The checkpoint is not a run as jaxrl writes it ({problem}); use another copy.") from error


def flatten(tree: PyTree, prefix: str) -> dict[str, np.ndarray]:
    """The leaves of `tree` by path."""
    return {_key(prefix, path): _storable(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def restore(template: PyTree, arrays: Mapping[str, np.ndarray], prefix: str, batch: tuple[int, ...] = ()) -> PyTree:
    """The inverse of `flatten`, for a `template` of shapes that each leaf must match after its `batch` axes."""
    left = {key for key in arrays if key.startswith(f"{prefix}/")}

    def take(path: jax.tree_util.KeyPath, wanted: jax.ShapeDtypeStruct) -> np.ndarray:
        key = _key(prefix, path)
        if key not in left:
            raise UsageError(f"The checkpoint has no {key}; load it with the agent that it was trained with.")
        left.remove(key)
        array = arrays[key].view(wanted.dtype) if wanted.dtype == "bfloat16" else arrays[key]
        if array.dtype.kind in "iu" and wanted.dtype == np.float32 and {"obs", "next_obs"} & set(key.split("/")):
            array = array.astype(np.float32)  # Runs of format 1 may hold a Box of wide whole numbers in 32 bits.
        if (array.shape, array.dtype) != (batch + wanted.shape, wanted.dtype):
            raise UsageError(
                f"{key} is {array.dtype}{list(array.shape)} in the checkpoint, but the agent needs "
                f"{wanted.dtype}{list(batch + wanted.shape)}; load it with the agent that it was trained with."
            )
        return array

    restored = jax.tree.map_with_path(take, template)
    if left:
        raise UsageError(
            f"The agent has no place for {min(left)}; load the run with the agent that it was trained with."
        )
    return restored


def _key(prefix: str, path: jax.tree_util.KeyPath) -> str:
    return f"{prefix}/{jax.tree_util.keystr(path, simple=True, separator='/')}"


def _storable(leaf: AnyArray) -> np.ndarray:
    array = np.asarray(leaf)
    return array.view(np.uint16) if array.dtype == "bfloat16" else array


def _checksum(text: str, arrays: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(text.encode())
    for key, array in sorted(arrays.items()):
        digest.update(f"{key} {array.dtype} {array.shape}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
