"""The results folder of `mlagents-learn`: where its files lie, and the status file that lists the checkpoints."""

import contextlib
import json
import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

import yaml

import jaxrl
from jaxrl._base import UsageError, files
from jaxrl.config import paths
from jaxrl.config.layers import Layer
from jaxrl.training.folder import Folder

_LOGS, _CONFIGURATION = "run_logs", "configuration.yaml"
_LONGEST_NAME = 200  # In bytes. A file's name has 255, and a checkpoint's adds the step.
# The version of the status file's format, and the release of ML-Agents whose checkpoints these are.
_METADATA = {"stats_format_version": "0.3.0", "mlagents_version": "1.1.0", "torch_version": "none"}


class Results:
    """The folder of one run. A behaviour's `name` must have passed `check_name`."""

    def __init__(self, path: Path) -> None:
        self.path, self.logs = path, path / _LOGS
        self._status_path = self.logs / "training_status.json"
        self._status: dict[str, dict[str, Any]] = {}

    def check(self, resume: bool, may_overwrite: bool) -> None:
        """Refuse to resume what is not there, and to overwrite a run unasked."""
        paths.check_writable(self.path, str(self.path))
        if resume and not any(self.path.glob("*/checkpoint.pt")):
            raise UsageError(f"There is no checkpoint in {self.path} to resume; leave --resume out to start a new run.")
        if not (resume or may_overwrite) and any(map(self._is_part_of_a_run, self.path.rglob("*"))):
            raise UsageError(
                f"{self.path} already holds a run; add --resume to go on with it or --force to overwrite it, or choose "
                "another --run-id."
            )

    def _is_part_of_a_run(self, path: Path) -> bool:
        """A start that has failed leaves only the lock and the builds' logs, and may be tried again."""
        return not path.is_dir() and path.parent != self.logs and path.name != ".lock"

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        with Folder(self.path).writing():
            self.logs.mkdir(exist_ok=True)
            yield

    def read_status(self) -> None:
        """A run of ML-Agents that was killed has no status file, and then starts with its first lessons."""
        with contextlib.suppress(FileNotFoundError):
            try:
                status = json.loads(self._status_path.read_bytes())
                self._status = {name: dict(entries) for name, entries in status.items()}
                self.lessons()
                for entries in (x for x in self._status.values() if "checkpoints" in x):
                    entries["checkpoints"] = list(map(dict, entries["checkpoints"]))
            except (ValueError, TypeError, AttributeError, RecursionError) as error:
                raise UsageError(
                    f"{self._status_path} is damaged ({error}); remove it to resume with the first lessons."
                ) from error

    def lessons(self) -> dict[str, int]:
        return {name: max(int(x["lesson_num"]), 0) for name, x in self._status.items() if "lesson_num" in x}

    def write_status(self, lessons: Mapping[str, int]) -> None:
        for name, number in lessons.items():
            self._status.setdefault(name, {})["lesson_num"] = number
        metadata = _METADATA | {"jaxrl_version": jaxrl.__version__}
        files.write_text(self._status_path, json.dumps(self._status | {"metadata": metadata}, indent=4))

    def write_configuration(self, configuration: Layer) -> None:
        files.write_text(self.path / _CONFIGURATION, yaml.safe_dump(configuration, sort_keys=False))

    def write_timers(self, timers: Layer) -> None:
        files.write_text(self.logs / "timers.json", json.dumps(timers, indent=4))

    def checkpoint(self, name: str) -> Path:
        """The behaviour's latest checkpoint."""
        return self.path / name / "checkpoint.pt"

    def numbered(self, name: str, steps: int, suffix: str) -> Path:
        return self.path / name / f"{name}-{steps}{suffix}"

    def model(self, name: str) -> Path:
        """The behaviour's final file for Unity."""
        return self.path / f"{name}.onnx"

    def open_behavior(self, name: str, is_new: bool) -> Path:
        """Make the behaviour's folder. A new run removes an old one's curves, which would be drawn into its own."""
        (folder := self.path / name).mkdir(exist_ok=True)
        files.remove_partial(folder)
        for events in folder.glob("events.out.*") if is_new else ():
            events.unlink()
        return folder

    def list_checkpoint(self, name: str, steps: int, reward: float | None, keep: int, is_final: bool) -> None:
        """List the `numbered` files of `steps`, and remove all but the last `keep`, if that is above 0."""
        onnx, own = self.numbered(name, steps, ".onnx"), self._status.setdefault(name, {})
        entry = {"steps": steps, "file_path": str(onnx), "reward": reward, "creation_time": time.time()}
        entry["auxillary_file_paths"] = [str(self.numbered(name, steps, ".pt"))]  # ML-Agents spells it so.
        listed: list[Layer] = [*(x for x in own.get("checkpoints", ()) if x.get("steps") != steps), entry]
        own["checkpoints"] = listed[-keep:] if keep > 0 else listed
        # The paths in the file are not followed, since they may be another machine's, or lead anywhere.
        for old in listed[: len(listed) - len(own["checkpoints"])]:
            for suffix in (".onnx", ".pt") if type(old.get("steps")) is int else ():
                self.numbered(name, old["steps"], suffix).unlink(missing_ok=True)
        if is_final:
            copy(onnx, self.model(name))
            own["final_checkpoint"] = entry | {"file_path": str(self.model(name))}


def copy(source: Path, target: Path) -> None:
    with files.atomic_path(target) as temporary:
        shutil.copyfile(source, temporary)


def check_name(name: str) -> None:
    """Refuse a behaviour whose name cannot be that of a folder within the results."""
    is_plain = name.isprintable() and PureWindowsPath(name).name == name and re.match(r"[^.]", name)
    if not is_plain or len(os.fsencode(name)) > _LONGEST_NAME or name.lower() in (_LOGS, _CONFIGURATION, "metadata"):
        raise UsageError(
            f"The game has the behaviour {name!r}, which cannot name a folder in the results; change its Behavior Name "
            "to one of letters, digits, spaces, _ and -."
        )
