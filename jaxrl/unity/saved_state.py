"""What ML-Agents' checkpoints have no place for, such as SAC's critics and its replay.

All that was learned goes into one more entry of `checkpoint.pt`, which ML-Agents skips. So a single atomic write keeps
both, and once `mlagents-learn` has trained on and saved, no stale copy of ours is left.
"""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from jaxrl._base import UsageError, files
from jaxrl._base.counter import Counter
from jaxrl.core import OffPolicyState
from jaxrl.experience import Replay
from jaxrl.training import checkpoint as checkpoints
from jaxrl.unity import takeover
from jaxrl.unity.agents import LiveAgent

FORMAT_VERSION = 1
REPLAY = "last_replay_buffer.safetensors"


def write(agent: Any, state: Any, steps: int, signals: Sequence[str], path: Path) -> None:
    """`signals` are the trainer file's `reward_signals`, in its order."""
    arrays = checkpoints.flatten(_learned(agent, state), "state") | {"steps": np.array(steps, np.int64)}
    takeover.write_checkpoint(agent, state, steps, path, safetensors.numpy.save(_versioned(arrays)), signals)


def read(agent: LiveAgent, state: Any, path: Path, resume: bool) -> tuple[Any, int]:
    """The new `state` with what the checkpoint holds, and the step to go on from, which is 0 without `resume`."""
    found = _own_state(agent, state, path)
    state, steps = found or takeover.taken_over(agent, state, path, whole=resume)
    steps = steps if resume else 0
    return state.replace(steps=Counter.of(steps)), steps


def write_replay(replay: Replay, path: Path) -> None:
    """Only the rows that are filled are written, oldest first."""
    order = (int(replay.cursor) - int(replay.size) + np.arange(int(replay.size))) % replay.capacity
    arrays = {key: rows[order] for key, rows in checkpoints.flatten(replay.rows, "rows").items()}
    files.write_bytes(path, safetensors.numpy.save(_versioned(arrays)))


def read_replay(state: OffPolicyState, path: Path) -> OffPolicyState:
    """`state` with the newest stored rows that its replay has room for."""
    try:
        arrays = _arrays(path.read_bytes(), path)
        count = min(len(np.atleast_1d(rows)) for rows in arrays.values())
        row = jax.tree.map(lambda rows: jax.ShapeDtypeStruct(rows.shape[1:], rows.dtype), state.replay.rows)
        rows = checkpoints.restore(row, arrays, "rows", (count,))
    except (FileNotFoundError, ValueError) as error:
        why = f"there is no {path}" if isinstance(error, FileNotFoundError) else f"{path} is damaged or does not fit"
        warnings.warn(f"Replay starts empty, since {why}. ML-Agents' own .hdf5 file is not read.", stacklevel=2)
        return state
    return state.replace(replay=jax.jit(Replay.add, donate_argnums=0)(state.replay, rows, jnp.ones(count, bool)))


def _own_state(agent: LiveAgent, state: Any, path: Path) -> tuple[Any, int] | None:
    """None if ML-Agents wrote the checkpoint, or if the trainer file has changed and it no longer fits as a whole."""
    if not (data := takeover.own_part(path)):
        return None
    arrays = _arrays(data, path)
    try:
        learned, steps = checkpoints.restore(_learned(agent, state), arrays, "state"), int(arrays["steps"])
    except (UsageError, KeyError, TypeError):
        return None
    return state.replace(**jax.tree.map(jnp.array, learned)), steps


def _learned(agent: LiveAgent, state: Any) -> dict[str, Any]:
    return {name: getattr(state, name) for name in agent.learned}


def _versioned(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {key: np.asarray(x, order="C") for key, x in arrays.items()} | {"format": np.array(FORMAT_VERSION)}


def _arrays(data: bytes, path: Path) -> dict[str, np.ndarray]:
    try:
        arrays = safetensors.numpy.load(data)
        version = int(arrays.pop("format"))
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise UsageError(f"{path} is damaged ({error}); use an earlier checkpoint.") from error
    if version > FORMAT_VERSION:
        raise UsageError(f"{path} has format version {version}, and jaxrl reads {FORMAT_VERSION}; upgrade it.")
    return arrays
