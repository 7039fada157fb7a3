"""Reading the arrays in an Orbax checkpoint folder, with the same size limits as any other file."""

import math
from pathlib import Path

import jax
import numpy as np

from jaxrl._base import PyTree, UsageError

from . import archive, pickles

METADATA = "_METADATA"


def find(path: Path) -> Path | None:
    """Return `path` if it is a checkpoint folder, or else its subfolder with the latest step, or else None."""
    if (path / METADATA).is_file():
        return path
    steps = [each.parent for each in path.glob(f"*/{METADATA}") if each.parent.name.isdecimal()]
    return max(steps, key=lambda step: int(step.name), default=None)


def read(path: Path) -> PyTree:
    """Read dicts and lists of NumPy arrays, whatever devices they were saved from."""
    from orbax import checkpoint  # It comes with flax, and is slow to import.

    if (size := (path / METADATA).stat().st_size) > pickles.MAX_PICKLE_BYTES:
        raise UsageError(f"its {METADATA} has {size:,} bytes, and the limit is {pickles.MAX_PICKLE_BYTES:,}")
    with checkpoint.PyTreeCheckpointer() as checkpointer:
        declared = checkpointer.metadata(path.resolve()).item_metadata
        if not (leaves := jax.tree.leaves(declared)):  # Orbax raises no error if it cannot read them.
            raise UsageError("it is damaged, as the shapes of its arrays cannot be read")
        if len(leaves) > archive.MAX_ENTRIES or not all(hasattr(leaf, "shape") for leaf in leaves):
            raise UsageError(f"it has more than {archive.MAX_ENTRIES:,} entries, or one that is not an array")
        shapes = [(leaf.shape, leaf.storage.chunk_shape if leaf.storage else ()) for leaf in leaves]
        if (size := 8 * sum(max(map(math.prod, pair)) for pair in shapes)) > archive.MAX_BYTES:
            raise UsageError(f"it declares arrays of up to {size:,} bytes, and the limit is {archive.MAX_BYTES:,}")
        on_host = jax.tree.map(lambda _: checkpoint.RestoreArgs(restore_type=np.ndarray), declared)
        return checkpointer.restore(path.resolve(), checkpoint.args.PyTreeRestore(restore_args=on_host))
