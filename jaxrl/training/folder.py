"""A run's folder: its files, its write lock, and the fallback to the previous checkpoint."""

import contextlib
import json
import warnings
from collections.abc import Iterator
from pathlib import Path

import filelock

from jaxrl._base import PathLike, UsageError, files
from jaxrl.training import checkpoint as checkpoints
from jaxrl.training.checkpoint import FORMAT_VERSION, Checkpoint, DamagedCheckpointError
from jaxrl.training.history import History

READABLE = ("algorithm", "subclass", "seed", "goal", "horizon", "sweep", "settings", "watching", "versions")


def advice_for_unity(path: Path) -> str | None:
    """What to do with `path`, if it holds the results of `jaxrl unity` or `mlagents-learn`, or those of a behaviour."""
    found = sorted([*path.glob("checkpoint.pt"), *path.glob("*/checkpoint.pt")])
    if not found or not (found[0].absolute().parent.parent / "run_logs").is_dir():
        return None
    return f"it has ML-Agents' layout, so give {found[0]} for the policy, or open it in TensorBoard for the curves"


class Folder:
    """The checkpoint is the whole run. `settings.json` and `metrics.csv` repeat parts of it for people to read."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).expanduser()
        self.latest = self.path / "checkpoint.safetensors"
        self.previous = self.path / "checkpoint.previous.safetensors"
        self.settings = self.path / "settings.json"
        self.metrics = self.path / "metrics.csv"
        self.tensorboard = self.path / "tensorboard"
        self._latest_is_damaged = False
        self._rows_written = 0
        self._names_written: list[str] = []

    @property
    def has_checkpoint(self) -> bool:
        return self.latest.exists() or self.previous.exists()

    def refuse_if_used(self, way_out: str) -> None:
        if self.has_checkpoint:
            raise UsageError(f"{self.path} already holds a run; {way_out}, or choose another folder.")
        for path in (self.settings, self.metrics, self.tensorboard):
            if path.exists():
                raise UsageError(f"{path} exists and would be overwritten; move it, or choose another folder.")

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Hold the folder's lock, which the system frees if this process dies."""
        if self.path.exists() and not self.path.is_dir():
            raise UsageError(f"{self.path} is a file; a run needs a folder.")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = filelock.FileLock(self.path / ".lock").acquire(timeout=0)
        except filelock.Timeout:
            raise UsageError(f"Another process is writing to {self.path}; stop it, or choose another folder.") from None
        with held:
            for path in (self.latest, self.settings, self.metrics):
                files.check_writable(path)
            files.remove_partial(self.path)
            yield

    def read(self) -> Checkpoint:
        if not self.has_checkpoint:
            advice = advice_for_unity(self.path) or "give the folder that was `out` in training"
            raise UsageError(f"There is no run in {self.path}; {advice}.")
        try:
            return checkpoints.read(self.latest)
        except (DamagedCheckpointError, FileNotFoundError) as error:
            if not self.previous.exists():
                raise
            checkpoint = checkpoints.read(self.previous)
            self._latest_is_damaged = True
            problem = f"{self.latest} is missing." if isinstance(error, FileNotFoundError) else error
            warnings.warn(f"{problem} Using the checkpoint before it.", stacklevel=2)
            return checkpoint

    def write(self, checkpoint: Checkpoint, history: History) -> None:
        with files.atomic_path(self.latest, None if self._latest_is_damaged else self.previous) as temporary:
            checkpoints.write(temporary, checkpoint)
        self._latest_is_damaged = False
        readable = {"format": FORMAT_VERSION} | {key: checkpoint.description.get(key) for key in READABLE}
        files.write_text(self.settings, json.dumps(readable, indent=2, ensure_ascii=False) + "\n")
        self.write_metrics(history)

    def write_metrics(self, history: History) -> None:
        """Bring `metrics.csv` up to date. The first call drops any rows that a killed run wrote past its checkpoint."""
        if not self._rows_written or self._names_written != history.names():
            files.write_text(self.metrics, history.to_csv())
        elif self._rows_written < len(history.rows):
            with self.metrics.open("a", encoding="utf-8", newline="") as file:
                file.write(history.to_csv(self._rows_written))
        self._rows_written, self._names_written = len(history.rows), history.names()
