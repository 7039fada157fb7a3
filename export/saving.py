"""Writing a policy to a file, after its bytes have been reloaded and verified against JAX."""

import contextlib
import warnings
from functools import partial
from pathlib import Path

import jax
import numpy as np
import torch

from jaxrl._base import Observation, UsageError, checks, files
from jaxrl.core import TrainingParts, targets
from jaxrl.policies import AnyPolicy, Policy

from . import description, folding, layers, loading, locking, verification, weights
from .formats import onnx_graph, pt2, torchscript
from .targets.plain import modules
from .targets.registry import TARGETS
from .targets.torch_target import arguments, body_hint
from .verification import Runner

FORMATS = ("torchscript", "pt2", "onnx", "checkpoint")


def choose_format(policy: AnyPolicy, path: Path, target: str, format: str | None) -> str:
    suffixes = TARGETS[target].suffixes
    if format is None and path.suffix.lower() not in suffixes:
        if len(owners := [name for name, other in TARGETS.items() if path.suffix.lower() in other.suffixes]) == 1:
            raise UsageError(
                f"The {target} target writes no {path.suffix} file; give target={owners[0]!r}, or another suffix."
            )
        known = ", ".join(f"{suffix} ({name})" for suffix, name in suffixes.items())
        raise UsageError(
            f"{path.name!r} has no suffix that the {target} target knows; use {known}, or give the format."
        )
    format = suffixes[path.suffix.lower()] if format is None else checks.choice("format", format, FORMATS)
    if format == "pt2" and target != "torch":
        raise UsageError(f"Only the torch target has format='pt2'; for {target} use torchscript, onnx or checkpoint.")
    if (target, format) == ("torch", "torchscript"):
        modules.check_scriptable(targets.exported_part(policy))
    if format == "pt2":
        modules.check_traceable(targets.exported_part(policy))
    return format


@locking.one_at_a_time()
def to_torch(policy: AnyPolicy, parts: TrainingParts, target: str) -> torch.nn.Module:
    return TARGETS[target].module(TARGETS[target].adapt(*_exported_part(policy, parts, target, "module")))


@locking.one_at_a_time()
def save(
    policy: AnyPolicy,
    parts: TrainingParts,
    path: Path,
    name: str,
    format: str,
    tolerance: float,
    observations: Observation | None,
    masked: bool | None,
) -> tuple[float, tuple[Path, ...]]:
    """Write the file of the target `name` if it passes verification.

    Returns its largest difference from JAX, and the paths of any files that the target's library needs beside it.
    """
    target, (policy, parts) = TARGETS[name], _exported_part(policy, parts, name, format)
    trajectories = verification.trajectories(policy, masked is not False, observations)
    exported = target.adapt(policy, parts)
    inputs, outputs = (target.onnx_signature if format == "onnx" else target.signature)(exported)
    signature = [spec for spec in inputs if masked is not False or not spec.name.startswith("mask")], outputs
    text = description.write(name, exported, signature, target.details(exported))
    match format:
        case "torchscript":
            data = torchscript.write(target.module(exported), text)
        case "pt2":
            # The file stores its example, so the user's own observations are left out.
            example = arguments(exported, list(map(verification.drawn_inputs, trajectories)))
            data = pt2.write(target.module(exported), example, text)
        case "onnx":
            graph = onnx_graph.Graph(target.opset, defaults=not masked)
            data = graph.serialize(signature, target.build_onnx(graph, exported), text)
        case _:
            data = target.write(exported, parts, text)

    with layers.fixed_seed(), torch.no_grad(), torch.autocast("cpu", enabled=False):
        try:
            run = _reload(data, name, format, exported)
        except UsageError as error:
            raise UsageError(f"{path} was not written, since export.load would refuse it: {error}.") from error
        difference, output = verification.largest_difference(policy, exported, trajectories, run)
    verification.check_difference(difference, output, tolerance, path)
    companions = target.companions(exported, parts) if format == "checkpoint" else {}
    beside = {}
    for ending, content in companions.items():
        file = path.with_name(path.stem + ending)
        if content is not None:
            beside[file] = content
        elif file.exists():
            warnings.warn(f"{file} belongs to an earlier {path.name}; do not use it with this one.", stacklevel=5)
    with contextlib.ExitStack() as stack:  # No file is replaced until all are written.
        for file, content in {path: data, **beside}.items():
            stack.enter_context(files.atomic_path(file)).write_bytes(content)
    return difference, tuple(beside)


def _reload(data: bytes, name: str, format: str, exported: AnyPolicy) -> Runner:
    target = TARGETS[name]
    if format == "onnx":
        return partial(target.run_onnx, onnx_graph.reload(data), exported)
    if format == "checkpoint":
        loaded = folding.to_numpy(loading.read(data, name, body_hint(exported)))
        return partial(target.run, target.module(loaded), loaded)
    return partial(target.run, (pt2 if format == "pt2" else torchscript).reload(data), exported)


def _exported_part(
    policy: AnyPolicy, parts: TrainingParts, target: str, format: str
) -> tuple[AnyPolicy, TrainingParts]:
    """Return the part of the policy that is exported, in NumPy. Without the critic, the training parts go too."""
    part = targets.exported_part(policy, target if format == "checkpoint" else "torch")
    arrays = folding.to_numpy(part if format in TARGETS[target].q_formats else _without_q_function(part))
    for member in targets.members(arrays):
        _check_arrays(member)
    return arrays, parts if part is policy else TrainingParts()


def _without_q_function(policy: AnyPolicy) -> AnyPolicy:
    team = tuple(member.replace(q_function=None) for member in targets.members(policy))
    return team[0] if isinstance(policy, Policy) else policy.replace(policies=team)


def _check_arrays(policy: Policy) -> None:
    head = weights.head(policy.params)
    if head["bias"].ndim != 1:
        raise UsageError(f"This is a batch of {len(head['bias'])} policies, as vmap makes; export one of them.")
    for path, array in jax.tree.leaves_with_path(policy):
        if not np.isfinite(array).all():
            raise UsageError(f"policy{jax.tree_util.keystr(path)} holds a NaN or an infinity; export an earlier state.")
