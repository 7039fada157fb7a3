"""The public functions. They check their arguments before they import torch, which is slow."""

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
from jaxrl.training.folder import advice_for_unity
from jaxrl.training.run import Run, Sweep

from .formats import orbax
from .tracing.function import Function

if TYPE_CHECKING:
    import torch

Source = AnyPolicy | Run


@dataclasses.dataclass(frozen=True)
class Report:
    """What `save` wrote. Print it for a summary.

    Attributes:
        path: the file.
        target: the library whose interface the file has, such as "torch" or "sb3".
        format: "torchscript", "pt2", "onnx" or "checkpoint".
        difference: the largest difference between the file's outputs and JAX's, relative to the size of the output.
        tolerance: the largest difference that would have passed.
        companions: any other files that were written because the target's library needs them, such as the
            `VecNormalize` file of Stable-Baselines3.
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
    """Export a policy to a file, as in `export.save(run, "policy.onnx")`.

    Before the file is written, it is loaded and run beside JAX on test observations. If their outputs differ, `save`
    raises an error. An existing file at `path` is replaced only when the export succeeds.

    Args:
        source: a policy, a run or a `Function`. A run also supplies its optimiser state and add-ons, if the target's
            checkpoint stores them. A `Function` can be saved only for the torch target, and not as a checkpoint.
        path: the file to write. For the torch target, `.pt` is TorchScript, `.pt2` is `torch.export`, `.onnx` is ONNX
            and `.pth` is a checkpoint.
        target: the library whose interface the file gets: torch, mlagents, mlagents-legacy, mushroom, pytorchrl,
            policies, maddpg, sb3, rsl_rl (for its releases 5 and 6), rsl_rl-4, rsl_rl-3 or rsl_rl-2.
        format: torchscript, pt2, onnx or checkpoint. By default, the suffix of `path` decides.
        tolerance: the largest difference from JAX that passes, relative to the size of the output.
        observations: a batch of your own raw observations to verify on, in addition to the random ones.
        masked: only for `.pt2` and ONNX files of the torch target. True makes the action mask a required input, and
            False leaves that input out. By default it is optional in ONNX, and `.pt2` requires it if the env gives
            masks beside its observations. A mask that is part of the observation is always obeyed.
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
            f"masked={masked} is only for .pt2 and .onnx files of the torch target, and has no effect on the {target} "
            f"target's {format}; leave it out."
        )
    if masked is None and format == "pt2":
        sources = (member.model.network.action_mask for member in targets.members(policy))
        masked = any(map(masks.is_beside_observation, sources)) or _has_masked_env(parts)
    _warn_of_losses(policy, parts, target)
    saving = _import_with_torch("saving")
    difference, companions = saving.save(policy, parts, path, target, format, tolerance, observations, masked)
    return Report(path, target, format, difference, tolerance, companions)


def check(source: Source, path: PathLike, target: str) -> None:
    """Raise the errors of `save` that do not depend on the weights.

    Nothing is written, and shapes may stand in for the policy's arrays.
    """
    _checked(_policy_and_parts(source)[0], path, target, None)


@x64.off
def to_torch(source: Source | Function, target: str = "torch") -> "torch.nn.Module":
    """Convert a policy to a PyTorch module, as in `action = export.to_torch(run)(obs)`.

    The module is on the CPU and has its own copy of the weights. Unlike `save`, this does not compare it with JAX.

    Args:
        source: a policy, a run or a `Function`. The module of a `Function` has `forward(*inputs)`, and one parameter
            for each of the function's parameters.
        target: the library whose interface the module gets. The choices are those of `save`.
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
    """Convert your own PyTorch actor, such as a CleanRL agent, to a `Policy`. Its critic is converted too.

    The module is run to find its layers, and the policy is then verified against it. If no `Network` can express the
    module, this raises an error. A warning names any weights that are left out.

    Args:
        module: linear layers and activations, which may follow convolutions. The action comes from the first of these
            that it has: `get_action_and_value`, `get_action`, `forward`, `actor_mean` and `actor`. The module is not
            changed.
        observation_space: a Gymnasium space. The module must take a batch of raw observations from it.
        action_space: a Box, a Discrete or a MultiDiscrete.
    """
    return _import_with_torch("matching.policy").from_torch(module, observation_space, action_space)


@x64.off
def load(path: PathLike, source: str | None = None, **hints: object) -> AnyPolicy:
    """Import a checkpoint as a `Policy` or a `MultiAgentPolicy`. No code in the file is ever run.

    For example, `export.load("model.zip", normalizer="vecnormalize.pkl")` reads a Stable-Baselines3 agent. A hint such
    as `normalizer` supplies what the file does not record, and an error names any hint that is missing.

    Args:
        path: a checkpoint that `save` or a target's own library wrote, or a Brax checkpoint, which may be a folder. The
            TorchScript of the torch target and of rsl_rl is read too.
        source: the name of the target that the file belongs to, or "brax". By default it is detected.
        hints: for Stable-Baselines3, `normalizer` (the `VecNormalize` file, or False for none) and `image_layout`
            ("chw" or "hwc"). For ML-Agents, `observation_shapes`, `action_squashing` ("tanh" or "none") and
            `reward_strength`. For rsl_rl, `activation`, `observation_keys`, `noise_std_type`, `action_clip` and
            `initial_std`. For Brax, the first three of those and `normalize_observations`. For mushroom, `activation`.
            For pytorchrl, `activation` and `final_activation`. For policies, `action_squashing` and `deterministic`.
            For a policy with your own flax module, `body`, which is that module.
    """
    source = None if source is None else checks.choice("source", source, (*targets.TARGETS, "brax"))
    path = _path(path)
    if not path.is_file() and orbax.find(path) is None:
        if path.is_dir():
            raise UsageError(f"{path} is a folder; {advice_for_unity(path) or 'read a run with jaxrl.load'}.")
        is_zip = os.path.isfile(f"{path}.zip")  # Stable-Baselines3 lets its users leave the suffix out.
        raise UsageError(f"{path} does not exist; " + (f"did you mean {path}.zip?" if is_zip else "check the path."))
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
        raise UsageError(f"The {target} target holds policies, not a Function; leave the target out.")
    for name, value in for_policies.items():
        if value is not None:
            raise UsageError(
                f"{name} is for a policy. A Function takes its inputs from its examples, so leave {name} out."
            )


def _warn_of_losses(policy: AnyPolicy, parts: TrainingParts, target: str) -> None:
    """Warn about env wrappers and action masks that training used and the export will not have."""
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
    """Import a module of this package that needs the `export` extra."""
    for package in ("torch", "onnx", "onnxruntime"):
        extras.require(package, "export", "Exporting or importing")
    return importlib.import_module(f".{name}", __package__)
