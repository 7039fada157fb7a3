"""The public functions. They check their arguments first, and import torch only then."""

import dataclasses
import importlib
import os
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from jaxrl._base import Observation, PathLike, UsageError, checks, extras, files
from jaxrl.core import TrainingParts, targets
from jaxrl.policies import AnyPolicy
from jaxrl.training.run import Run, Sweep

if TYPE_CHECKING:
    import torch

Source = AnyPolicy | Run


@dataclasses.dataclass(frozen=True)
class Report:
    """A file that was written, and its largest `difference` from JAX as a share of the output's scale."""

    path: Path
    target: str
    format: str
    difference: float
    tolerance: float

    def __str__(self) -> str:
        return (
            f"Wrote {self.path} ({self.target}, {self.format}); its largest difference from JAX is "
            f"{self.difference:.1e}, within {self.tolerance:g}."
        )


def save(
    source: Source,
    path: PathLike,
    target: str = "torch",
    format: str | None = None,
    *,
    tolerance: float = 1e-4,
    observations: Observation | None = None,
    masked: bool | None = None,
) -> Report:
    """Write one self-contained file, once it has been reloaded and has acted as the policy does in JAX.

    A file at `path` is replaced in one step. If the export fails, it stays as it was.

    Args:
        source: a policy, or a run, which also brings its optimiser and add-ons where the file has room.
        target: torch, mlagents, mlagents-legacy, mushroom, pytorchrl, policies or maddpg.
        format: torchscript, pt2, onnx or checkpoint. None goes by the suffix of `path`.
        tolerance: the largest difference that passes, as a share of the output's scale.
        observations: a batch of raw observations to verify on, beside those drawn from the space and the normaliser.
        masked: whether a `.pt2` program, whose arguments are fixed, takes a mask. None says yes for a run whose env
            gives masks. The other formats always can.
    """
    tolerance = checks.number("tolerance", tolerance)
    masked = None if masked is None else checks.flag("masked", masked)
    policy, parts = _policy_and_parts(source)
    path, target, format = _checked(policy, path, target, format)
    if masked is not None and format != "pt2":
        raise UsageError(f"masked={masked} is only for .pt2, since {format} takes a mask or none; leave it out.")
    if masked is None:
        masked = format != "pt2" or ("env_spec" in parts.settings and parts.settings["env_spec"].masked)
    difference = _import_with_torch("saving").save(policy, parts, path, target, format, tolerance, observations, masked)
    return Report(path, target, format, difference, tolerance)


def check(source: Source, path: PathLike, target: str) -> None:
    """Make the refusals of `save` that need no weights, and write nothing. The policy's arrays may be mere shapes."""
    _checked(_policy_and_parts(source)[0], path, target, None)


def to_torch(source: Source, target: str = "torch") -> "torch.nn.Module":
    """The policy as an eager module with the interface of `target`, on the CPU and with its own copy of the weights."""
    target, (policy, parts) = checks.choice("target", target, targets.TARGETS), _policy_and_parts(source)
    targets.check(target, policy)
    return _import_with_torch("saving").to_torch(policy, parts, target)


def load(path: PathLike, source: str | None = None, **hints: object) -> AnyPolicy:
    """The `Policy`, or the `MultiAgentPolicy`, in a checkpoint of any target. It never runs code from the file.

    Args:
        source: the target whose checkpoint it is. None recognises it.
        hints: what the file does not say: `activation`, `final_activation`, `action_squashing` ("tanh" or "none"),
            `deterministic`, `observation_shapes` (as the original has them) or `reward_strength`. An error asks for
            any that is needed.
    """
    source = None if source is None else checks.choice("source", source, targets.TARGETS)
    path = _path(path)
    if not path.is_file():
        problem = "is a folder; read a run with jaxrl.load" if path.is_dir() else "does not exist; check the path"
        raise UsageError(f"{path} {problem}.")
    return _import_with_torch("loading").load(path, source, hints)


def _checked(policy: AnyPolicy, path: object, target: str, format: str | None) -> tuple[Path, str, str]:
    target, path = checks.choice("target", target, targets.TARGETS), _path(path)
    targets.check(target, policy)
    if path.is_dir():
        raise UsageError(f"{path} is a folder; name the file to write, such as {path / 'policy.pt'}.")
    files.check_writable(path)
    return path, target, _import_with_torch("saving").choose_format(policy, path, target, format)


def _policy_and_parts(source: object) -> tuple[AnyPolicy, TrainingParts]:
    if isinstance(source, Sweep):
        raise UsageError(f"A sweep has {len(source)} runs; export one of them, such as runs[0].")
    if isinstance(source, Run):
        try:
            agent, state = source.agent, source.state
        except UsageError:  # A stored run with the user's own code in it has its policy, but no agent or state.
            return source.policy, TrainingParts()
        return source.policy, agent.training_parts(state)
    if not isinstance(source, AnyPolicy):
        raise UsageError(f"Cannot export a {type(source).__name__}; pass a run or its policy.")
    return source, TrainingParts()


def _path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"path={path!r} must be the name of a file.")
    return Path(path).expanduser()


def _import_with_torch(name: str) -> ModuleType:
    """One of this package's modules that import torch."""
    for package in ("torch", "onnx", "onnxruntime"):
        extras.require(package, "export", "Exporting or importing")
    return importlib.import_module(f".{name}", __package__)
