"""The public functions. They check their arguments first, and import torch only then."""

import dataclasses
import importlib
import os
import warnings
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from jaxrl._base import Observation, PathLike, UsageError, checks, extras, files, x64
from jaxrl.core import TrainingParts, targets
from jaxrl.envs import registry, stored_ids
from jaxrl.policies import AnyPolicy, Policy
from jaxrl.spaces import masks
from jaxrl.training.run import Run, Sweep

from .formats import orbax
from .tracing.function import Function

if TYPE_CHECKING:
    import torch

Source = AnyPolicy | Run


@dataclasses.dataclass(frozen=True)
class Report:
    """A file that was written, and its largest `difference` from JAX as a share of the output's scale.

    `companions` are the files that the target's own library needs beside it, such as that of `VecNormalize`.
    """

    path: Path
    target: str
    format: str
    difference: float
    tolerance: float
    companions: tuple[Path, ...] = ()

    def __str__(self) -> str:
        return (
            f"Wrote {self.path} ({self.target}, {self.format}); its largest difference from JAX is "
            f"{self.difference:.1e}, within {self.tolerance:g}."
        ) + "".join(f" Its library also needs {file}." for file in self.companions)


@x64.off
def save(
    source: Source | Function,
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
        source: a policy, or a run, which also brings its optimiser and add-ons where the file has room. A
            `Function` is saved for the torch target, as torchscript, pt2 or onnx.
        target: torch, mlagents, mlagents-legacy, mushroom, pytorchrl, policies, maddpg, sb3, rsl_rl (its releases 5
            and 6), rsl_rl-4, rsl_rl-3 or rsl_rl-2.
        format: torchscript, pt2, onnx or checkpoint. None goes by the suffix of `path`.
        tolerance: the largest difference that passes, as a share of the output's scale.
        observations: a batch of raw observations to verify on, beside those drawn from the space and the normaliser.
        masked: whether a `.pt2` or ONNX file of the torch target requires a mask, or takes none. None gives ONNX an
            optional mask, and `.pt2` a required one if the run's env gives masks or the policy names their source.
            The other formats always take one. A mask that is part of the observation is obeyed in any case.
    """
    tolerance = checks.number("tolerance", tolerance)
    masked = None if masked is None else checks.flag("masked", masked)
    if isinstance(source, Function):
        _check_function_options(target, observations=observations, masked=masked)
        path, tracing = _path(path), _import_with_torch("tracing.saving")
        _check_writable(path)
        format = tracing.choose_format(path, format)
        return Report(path, "torch", format, tracing.save(source, path, format, tolerance), tolerance)
    policy, parts = _policy_and_parts(source)
    path, target, format = _checked(policy, path, target, format)
    if masked is not None and (target != "torch" or format not in ("pt2", "onnx")):
        raise UsageError(
            f"masked={masked} is only for .pt2 and .onnx of the torch target, since {target}'s {format} has fixed "
            "arguments or takes a mask or none; leave it out."
        )
    if masked is None and format == "pt2":
        sources = (member.model.network.action_mask for member in targets.members(policy))
        masked = any(map(masks.is_beside_observation, sources)) or _has_masked_env(parts)
    _warn_of_losses(policy, parts, target)
    saving = _import_with_torch("saving")
    difference, companions = saving.save(policy, parts, path, target, format, tolerance, observations, masked)
    return Report(path, target, format, difference, tolerance, companions)


def check(source: Source, path: PathLike, target: str) -> None:
    """Make the refusals of `save` that need no weights, and write nothing. The policy's arrays may be mere shapes."""
    _checked(_policy_and_parts(source)[0], path, target, None)


@x64.off
def to_torch(source: Source | Function, target: str = "torch") -> "torch.nn.Module":
    """The policy as an eager module with the interface of `target`, on the CPU and with its own copy of the weights.

    The module of a `Function` has `forward(*inputs)`, and a parameter for each of the function's.
    """
    if isinstance(source, Function):
        _check_function_options(target)
        return _import_with_torch("tracing.saving").to_torch(source)
    target, (policy, parts) = checks.choice("target", target, targets.TARGETS), _policy_and_parts(source)
    targets.check(target, policy)
    _warn_of_losses(policy, parts, target)
    return _import_with_torch("saving").to_torch(policy, parts, target)


@x64.off
def from_torch(module: "torch.nn.Module", observation_space: object, action_space: object) -> Policy:
    """The `Policy` that acts as your own PyTorch actor does, such as one of CleanRL's, with its critic if it has one.

    The module is run to find its layers, and the policy is verified against it. One that no `Network` can express is
    refused, and a warning names any weights that are left out.

    Args:
        module: linear layers and activations, perhaps after convolutions. It acts through the first that it has of
            `get_action_and_value`, `get_action`, `forward`, `actor_mean` and `actor`. It is not changed.
        observation_space: a Gymnasium space. The module takes a batch of its raw observations.
        action_space: a Box, a Discrete or a MultiDiscrete.
    """
    return _import_with_torch("matching.policy").from_torch(module, observation_space, action_space)


@x64.off
def load(path: PathLike, source: str | None = None, **hints: object) -> AnyPolicy:
    """The `Policy`, or the `MultiAgentPolicy`, in a checkpoint of any target. It never runs code from the file.

    Args:
        source: the target whose checkpoint it is, or "brax", whose checkpoint may be a folder. None recognises it.
        hints: what the file does not say: `activation`, `final_activation`, `action_squashing` ("tanh" or "none"),
            `deterministic`, `observation_shapes` (as the original has them) or `reward_strength`. For
            Stable-Baselines3: `normalizer` (the file of its `VecNormalize`, or False) and `image_layout` ("chw" or
            "hwc"). For rsl_rl and Brax: `observation_keys` and `noise_std_type`, rsl_rl's `action_clip` and
            `initial_std`, and Brax's `normalize_observations`. For a policy with your own flax module: `body`, that
            module. An error asks for any that is needed.
    """
    source = None if source is None else checks.choice("source", source, (*targets.TARGETS, "brax"))
    path = _path(path)
    if not path.is_file() and orbax.find(path) is None:
        problem = "is a folder; read a run with jaxrl.load" if path.is_dir() else "does not exist; check the path"
        raise UsageError(f"{path} {problem}.")
    return _import_with_torch("loading").load(path, source, hints)


def _checked(policy: AnyPolicy, path: object, target: str, format: str | None) -> tuple[Path, str, str]:
    target, path = checks.choice("target", target, targets.TARGETS), _path(path)
    targets.check(target, policy, onnx=(format or path.suffix.lower()[1:]) == "onnx")
    _check_writable(path)
    return path, target, _import_with_torch("saving").choose_format(policy, path, target, format)


def _check_writable(path: Path) -> None:
    if path.is_dir():
        raise UsageError(f"{path} is a folder; name the file to write, such as {path / 'policy.pt'}.")
    files.check_writable(path)


def _check_function_options(target: str, **for_policies: object) -> None:
    if checks.choice("target", target, targets.TARGETS) != "torch":
        raise UsageError(f"The {target} target holds policies, and a Function is none; leave the target out.")
    for name, value in for_policies.items():
        if value is not None:
            raise UsageError(
                f"{name} is for a policy, and a Function has only the inputs of its examples; leave it out."
            )


def _warn_of_losses(policy: AnyPolicy, parts: TrainingParts, target: str) -> None:
    """Say what acted in training that the export will not have."""
    if "env" in parts.settings:
        registry.warn_of_wrappers(parts.settings["env"], "export")
    for member in targets.members(policy):
        if target != "torch" and not targets.LIMITS[target].masks:
            if member.model.network.action_mask or _has_masked_env(parts):
                warnings.warn(
                    f"The policy was trained with an action mask, and the {target} target takes none, so it may choose "
                    "forbidden actions; use target='torch'.",
                    stacklevel=4,
                )
        elif target != "torch" and member.model.mask_leaves:
            warnings.warn(
                f"The {target} target does not read the mask in {member.model.network.action_mask}, so give it to its "
                "own mask input as well, or use target='torch'.",
                stacklevel=4,
            )


def _has_masked_env(parts: TrainingParts) -> bool:
    return "env_spec" in parts.settings and parts.settings["env_spec"].masked


def _policy_and_parts(source: object) -> tuple[AnyPolicy, TrainingParts]:
    if isinstance(source, Sweep):
        raise UsageError(f"A sweep has {len(source)} runs; export one of them, such as runs[0].")
    if isinstance(source, Run):
        try:
            agent, state = source.agent, source.state
        except UsageError:  # A stored run with the user's own code in it has its policy, but no agent or state.
            env = stored_ids.without_code(source._source.settings()["env"])
            return source.policy, TrainingParts({} if env is None else {"env": env, "env_spec": env.spec_in_use})
        return source.policy, agent.training_parts(state)
    if not isinstance(source, AnyPolicy):
        raise UsageError(f"Cannot export a {type(source).__name__}; pass a run, its policy or an export.Function.")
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
