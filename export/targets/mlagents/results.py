"""The files of an ML-Agents results folder, for a trainer that takes the place of `mlagents-learn`.

Nothing here imports torch, which would take longer than many a short run. Only the ONNX writer imports ONNX.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl._base import PyTree, UsageError, files
from jaxrl.core import TrainingParts, targets
from jaxrl.networks import EXTRINSIC
from jaxrl.policies import Policy

from ... import description, folding, verification
from ...formats import archive, torch_zip
from . import keys, resuming, signatures, writing

_TARGET = "mlagents"
_TOLERANCE = 1e-4
_OWN_ENTRY = "jaxrl"


def read_checkpoint(path: Path, policy: Policy, parts: TrainingParts) -> resuming.Resumed:
    """Fill a new run's `policy` and `parts` with what the checkpoint at `path` holds for them."""
    policy = folding.to_numpy(policy.replace(q_function=None))
    _check_units(policy)
    with _opened(path) as contents:
        return resuming.resumed(contents, policy, parts)


def read_own_entry(path: Path) -> bytes | None:
    """The bytes that `write_checkpoint` was given as `own`, or None if the checkpoint has none."""
    with _opened(path) as contents:
        return contents[_OWN_ENTRY].values.tobytes() if _OWN_ENTRY in contents else None


def write_checkpoint(
    path: Path, policy: Policy, parts: TrainingParts, streams: Sequence[str] | None, own: bytes
) -> None:
    """Write PPO's checkpoint with the value heads of `streams`, or only the actor of a policy that has no such heads.

    Any bytes `own` go into a further entry, which ML-Agents ignores.
    """
    has_critic, policy = bool(policy.model.streams), folding.to_numpy(policy.replace(q_function=None))
    targets.check(_TARGET, policy)
    _check_finite((policy, [parts.addon_states[name] for name in writing.signals_of(parts)]), path)
    policy = writing.adapted(policy, parts)
    if has_critic and (unknown := sorted(set(streams or ()) - set(policy.model.streams))):
        raise UsageError(f"The run has no reward signal {unknown[0]!r}; it has {', '.join(policy.model.streams)}.")
    actor = dataclasses.replace(policy.model, streams=())
    if has_critic:
        contents = writing.contents(policy, parts, streams)
    else:
        contents = {keys.ACTOR: keys.actor_entry(policy.replace(model=actor)), **writing.step_entry(parts.steps)}
    if own:
        contents[_OWN_ENTRY] = np.frombuffer(own, np.uint8)
    # `export.load` reads a critic only if it values the game's own reward.
    is_whole = has_critic and (streams is None or EXTRINSIC in streams)
    files.write_bytes(
        path, torch_zip.write(contents, _description(policy if is_whole else policy.replace(model=actor)))
    )


def write_onnx(path: Path, policy: Policy) -> None:
    """Write the file that Unity loads, once it has acted in onnxruntime as the policy does in JAX."""
    from ...formats import onnx_graph
    from . import graphs

    policy = folding.to_numpy(policy.actor_only())
    targets.check(_TARGET, policy, onnx=True)
    _check_finite(policy, path)
    exported, graph = writing.adapted(policy, TrainingParts()), onnx_graph.Graph(signatures.OPSET)
    data = graph.serialize(signatures.current(exported.model), graphs.build(graph, exported), _description(exported))
    session, trajectories = onnx_graph.reload(data), verification.trajectories(policy, True, None)
    difference, output = verification.largest_difference(
        policy, exported, trajectories, lambda team: [graphs.run(session, exported.model, *team)]
    )
    verification.check_difference(difference, output, _TOLERANCE, path)
    files.write_bytes(path, data)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[dict[str, Any]]:
    """The checkpoint's contents. An error in the block names the file."""
    try:
        with archive.blaming_the_file():
            yield torch_zip.read(archive.read_bytes(path))
    except UsageError as error:
        raise UsageError(f"Cannot load {path}: {error}.") from error


def _check_units(policy: Policy) -> None:
    """Refuse a policy in which ML-Agents' weights would act otherwise."""
    targets.check(_TARGET, policy)
    network = policy.model.network
    found = {f"normalisers that clip at {x.clip:g}" for x in policy.normalizers if x and x.clip != keys.CLIP}
    if policy.model.continuous_size and not network.squash and network.action_range != keys.ACTION_RANGE:
        found.add(f"action_range={network.action_range!r}")
    if network.inverse_temperature != 1:
        found.add(f"inverse_temperature={network.inverse_temperature:g}")
    if found:
        raise UsageError(
            f"ML-Agents' weights would act otherwise in an agent with {' and '.join(sorted(found))}; build it with "
            "target='mlagents'."
        )


def _check_finite(tree: PyTree, path: Path) -> None:
    if not all(np.isfinite(array).all() for array in jax.tree.leaves(tree)):
        raise UsageError(f"The run's weights hold a NaN or an infinity, so {path} was not written.")


def _description(policy: Policy) -> str:
    details = writing.details(policy, keys.observation_shapes(policy.model))
    return description.write(_TARGET, policy, signatures.current(policy.model), details)
