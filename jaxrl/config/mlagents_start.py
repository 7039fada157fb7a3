"""The checkpoint that an ML-Agents trainer file starts from: where it lies, and the policy in it."""

import dataclasses
import os
import warnings
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from jaxrl import spaces
from jaxrl._base import UsageError
from jaxrl.config import paths, scalars, sources
from jaxrl.config.layers import Layer
from jaxrl.envs import AnyEnv, registry
from jaxrl.policies import AnyPolicy, Policy
from jaxrl.spaces import encoding, images

_CHECKPOINT = "checkpoint.pt"


class Results(NamedTuple):
    """The folder of ML-Agents' runs, as the trainer `file` has it under `checkpoint_settings`."""

    file: Path
    settings: Layer

    def checkpoint(self, run: object, behavior: str | None, name: str = _CHECKPOINT) -> Path:
        """That of a `behavior`, or of the run's only one. Its path has a * if there is no such."""
        folder = self._found(self._folder / portable_path("the run's name", run))
        only = [path.parent.name for path in folder.glob(f"*/{_CHECKPOINT}")] if behavior is None else [behavior]
        return folder / (only[0] if len(only) == 1 else "*") / name

    def first_checkpoint(self, init_path: object, behavior: str | None) -> Path | None:
        """Where the behaviour's weights come from. As in ML-Agents, `resume` overrules only `initialize_from`."""
        run = None if self.is_set("resume") else self.settings.get("initialize_from")
        if scalars.is_nothing(init_path):
            return None if scalars.is_nothing(run) else self.checkpoint(run, behavior)
        path = portable_path("init_path", init_path)
        if not scalars.is_nothing(run) and path.name == init_path:
            return self.checkpoint(run, behavior, path.name)
        path = self._found(path)
        return path / _CHECKPOINT if os.path.isfile(path / _CHECKPOINT) else path  # A folder, before release 0.28.

    def is_set(self, flag: str) -> bool:
        return bool(scalars.interpret(self.settings.get(flag)))

    @property
    def run_id(self) -> object:
        return self.settings.get("run_id") or "ppo"

    @property
    def _folder(self) -> Path:
        return portable_path("results_dir", self.settings.get("results_dir") or "results")

    def _found(self, path: Path) -> Path:
        """`path` among the runs beside the one that has written the file, or else from here, as ML-Agents takes it."""
        if self.file.name != "configuration.yaml" or not path.is_relative_to(self._folder):
            return path
        up = [os.pardir] * len(portable_path("run_id", self.run_id).parts)
        beside = Path(os.path.normpath(self.file.parent.joinpath(*up, path.relative_to(self._folder))))
        return beside if os.path.exists(beside) else path


@dataclasses.dataclass(frozen=True)
class Start:
    """The `init_from` of a trainer file's `layer`. It is read only if no flag replaces it, and once the env is known.

    ML-Agents builds its networks from the env and the trainer file and then fills them, so those two say what a
    checkpoint does not.
    """

    path: Path
    layer: Layer

    def policy(self, env: AnyEnv) -> AnyPolicy:
        if not os.path.exists(self.path):
            pick = "pick a behaviour with --behavior, " if self.path.parent.name == "*" else ""
            raise UsageError(
                f"{self.path} does not exist, so training cannot start from it; {pick}give the checkpoint with "
                "--set init_from=FILE, or start from new weights with --set init_from=none."
            )
        space = registry.describe(env).observation_space
        shapes = map(encoding.feature_shape, spaces.leaves(images.laid_out(space, images.guessed(space))))
        hints = {
            "observation_shapes": [[shape[-1], *shape[:-1]] for shape in shapes],
            "reward_strength": self.layer["reward_strength"] or 1.0,
        }
        try:
            policy = sources.one_policy(str(self.path), None, hints)
        except UsageError as mismatch:
            try:  # A run, or a file of ours, says all this itself.
                return sources.one_policy(str(self.path), None, {})
            except UsageError as error:
                raise (mismatch if "observation_shapes" in str(error) else error) from None
        assert isinstance(policy, Policy)
        if not self.layer["normalize_observations"] and any(each is not None for each in policy.normalizers):
            warnings.warn(
                f"{self.path} has observation statistics, which are kept. With `normalize: false`, ML-Agents would "
                "drop them.",
                stacklevel=2,
            )
        if policy.model.images:
            return policy
        network = dataclasses.replace(policy.model.network, encoder=self.layer["network"]["encoder"])
        return policy.replace(model=dataclasses.replace(policy.model, network=network))


def settled(given: Layer, trainer: Layer, resumes: bool) -> Layer:
    """`given`, which is the `trainer` file under the flags, with a path from `--set init_from=…` read as the file's.

    A run that `resumes` keeps the start that it has stored, as in ML-Agents, and that checkpoint may be gone by now.
    """
    start = given.get("init_from")
    if isinstance(start, str) and not scalars.is_nothing(start):
        start = Start(paths.of("init_from", start), trainer)
    if not isinstance(start, Start):
        return given
    others = {name: value for name, value in given.items() if name != "init_from"}
    return others if resumes else others | {"init_from": start}


def portable_path(name: str, value: object) -> Path:
    """A path that may have been written on Windows."""
    text = scalars.text(name, value)
    return paths.of(name, text if os.path.exists(text) else PureWindowsPath(text).as_posix())
