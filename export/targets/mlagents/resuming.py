"""Filling a new run with what an ML-Agents checkpoint holds, as `mlagents-learn` does, in NumPy alone.

ML-Agents builds its networks from the game and the trainer file. It then takes each tensor of the checkpoint whose name
and shape fit, and leaves the others as they are. So does this module, except that the actor must fit in full.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl._base import Params, PyTree, UsageError
from jaxrl.core import TrainingParts
from jaxrl.networks import EXTRINSIC, Model
from jaxrl.policies import Policy

from ... import folding, weights
from ...formats import pickles, torch_zip
from ...weights import StateDict
from . import architecture, keys, signals, writing


class Moments(NamedTuple):
    """Adam's number of steps, and its two moments in the structure of the policy's parameters."""

    count: int  # type: ignore[assignment]
    first: Params
    second: Params


class Resumed(NamedTuple):
    """A run's parts in NumPy, with what the checkpoint has for them.

    Attributes:
        steps: the checkpoint's global step, or None if it has none.
        moments: None for a new Adam.
        gaps: a sentence for each part that the checkpoint does not fill.
    """

    policy: Policy
    steps: int | None
    moments: Moments | None
    addon_states: Mapping[str, PyTree]
    gaps: list[str]


def resumed(contents: Mapping[str, Any], policy: Policy, parts: TrainingParts) -> Resumed:
    """Fill a new `policy` of NumPy arrays and its `parts`. Without a state-value critic, only the actor is filled.

    `contents` comes from `torch_zip.read`. An error is a clause that calls the file "it".
    """
    actor = keys.with_current_names(torch_zip.state_dict(contents.get(keys.ACTOR), keys.ACTOR))
    policy, steps = _with_actor(policy, actor), _steps(contents)
    if not policy.model.streams:
        return Resumed(policy, steps, None, parts.addon_states, [])

    model = writing.with_stream_names(policy.model, parts)
    critic = keys.with_current_names(_entry(contents, keys.CRITIC))
    policy, gaps = _with_critic(policy, model, actor, critic, needs_extrinsic=bool(parts.settings["reward_strength"]))
    stored = weights.prefixed(keys.ACTOR, actor) | weights.prefixed(keys.CRITIC, {} if model.shared_critic else critic)
    moments = None
    if gaps:
        gaps.append("So Adam starts anew.")
    else:
        try:
            moments = _moments(contents.get(keys.OPTIMIZER), stored, model, policy.params)
        except UsageError as error:
            gaps.append(f"Adam starts anew, since {error}.")
    if not model.shared_critic and architecture.has_own_statistics(critic, actor):
        gaps.append("The critic had observation statistics of its own, and now uses the actor's.")

    states = dict(parts.addon_states)
    for name, signal in writing.signals_of(parts).items():
        states[name], own_gaps = _with_module(signal, folding.to_numpy(states[name]), contents)
        if isinstance(signal, signals.Curiosity) and not own_gaps and _has_stepped(contents):
            states[name] = states[name].replace(updated=np.ones((), bool))
        gaps += own_gaps
    return Resumed(policy, steps, moments, states, gaps)


def _entry(contents: Mapping[str, Any], name: str) -> StateDict:
    """The state_dict `name`, which is empty if the checkpoint lacks it."""
    return torch_zip.state_dict(contents.get(name, {}), name)


def _steps(contents: Mapping[str, Any]) -> int | None:
    if (steps := _entry(contents, keys.STEP).get(keys.STEP_KEY)) is None:
        return None
    if steps.size != 1 or not 0 <= steps.item() < 2**63:
        raise UsageError(f"its global step is {steps.ravel()[:4].tolist()}, which is not a count")
    return int(steps.item())


def _with_actor(policy: Policy, given: StateDict) -> Policy:
    model = dataclasses.replace(policy.model, streams=())
    tree = {part: policy.params[part] for part in ("actor", "action")}, keys.statistics_of(policy.normalizers)

    def arrange(tree: PyTree) -> StateDict:
        return keys.actor_state(model, *tree)

    theirs, ours = (architecture.sizes_of(state, architecture.CURRENT).in_words() for state in (given, arrange(tree)))
    if differing := [name for name in ours if theirs[name] != ours[name]]:
        raise UsageError(
            f"its actor has {' and '.join(theirs[name] for name in differing)}, but the game and the trainer file "
            f"give {' and '.join(ours[name] for name in differing)}; put back the settings that it was trained with, "
            "or start a new run from new weights"
        )
    if _sensor_shapes(given) != _sensor_shapes(arrange(tree)):
        raise UsageError("its actor's observations have other sizes or another order than the game's")
    layers = weights.without(keys.without_constants(given, keys.constants(model)), keys.VALUE_HEADS)
    params, statistics = weights.gather(arrange, tree, layers)
    normalizers = keys.with_statistics(policy.normalizers, statistics)
    return policy.replace(params=policy.params | params, normalizers=normalizers)


def _sensor_shapes(actor: StateDict) -> dict[str, tuple[int, ...]]:
    """The shapes of the normalisers and the image encoders, whose keys have the index of their observation."""
    return {key: array.shape for key, array in actor.items() if key.startswith(f"network_body.{keys.PROCESSORS[1]}.")}


def _with_critic(
    policy: Policy, model: Model, actor: StateDict, critic: StateDict, needs_extrinsic: bool
) -> tuple[Policy, list[str]]:
    """Fill the critic, and say what stays new. `model` has ML-Agents' names for the reward streams.

    Our critic always has a head for the game's own reward, and ML-Agents' has none if the trainer file leaves it out.
    """

    def arrange(params: Params) -> StateDict:
        return keys.value_heads(model, params) if model.shared_critic else keys.critic_state(model, params)

    fresh = {part: policy.params[part] for part in ("critic", "value") if part in policy.params}
    # A separate critic's heads would make no sense on the actor's body.
    params, unfilled = _filled(arrange, fresh, actor if model.shared_critic else critic)
    unfilled = [key for key in unfilled if needs_extrinsic or not key.startswith(f"{keys.VALUE_HEADS}.{EXTRINSIC}.")]
    if any(not key.startswith(keys.VALUE_HEADS) for key in unfilled):
        gaps = [_gap("The critic", unfilled, critic)]
    else:
        streams = dict.fromkeys(key.split(".")[-2].removeprefix("_") for key in unfilled)
        gaps = [f"The critic's value head for {' and '.join(streams)} starts anew."] if streams else []
    return policy.replace(params=policy.params | params), gaps


def _has_stepped(contents: Mapping[str, Any]) -> bool:
    """Whether the trainer has made an update, in which it has also trained its reward signals."""
    return isinstance(optimizer := contents.get(keys.OPTIMIZER), dict) and bool(optimizer.get("state"))


def _moments(optimizer: Any, stored: StateDict, model: Model, params: Params) -> Moments | None:
    """Read the Adam that steps the tensors `stored`, or give None if it has not made a step yet."""
    names = list(writing.optimized(stored))
    if not isinstance(optimizer, dict) or len(optimizer["param_groups"][0]["params"]) != len(names):
        raise UsageError("the checkpoint has none for this actor and critic")
    if not optimizer["state"]:
        return None
    states = {names[index]: state for index, state in optimizer["state"].items()}

    def arrange(tree: Params) -> StateDict:
        return writing.optimized(writing.parameters(model, tree))

    needed = [key for key in arrange(params) if key in stored]
    steps = [states[key]["step"] if key in states else 0 for key in needed]
    counts = {int(step.values if isinstance(step, pickles.Array) else step) for step in steps}
    if len(counts) > 1 or min(counts) < 1:
        raise UsageError("the checkpoint lacks the moments of some parameters")
    moments = []
    for name in ("exp_avg", "exp_avg_sq"):
        given = torch_zip.state_dict({key: states[key][name] for key in needed}, keys.OPTIMIZER)
        moment, unfilled = _filled(arrange, jax.tree.map(np.zeros_like, params), given)
        if set(unfilled) & set(needed):
            raise UsageError("the checkpoint's moments have other shapes than the parameters")
        moments.append(moment)
    return Moments(min(*counts, 2**31 - 1), *moments)


def _with_module(signal: signals.Signal, fresh: PyTree, contents: Mapping[str, Any]) -> tuple[PyTree, list[str]]:
    """Fill an add-on's `fresh` state, and say what stays new or is not used."""

    def joined(entries: Mapping[str, StateDict]) -> StateDict:
        return weights.merge(*(weights.prefixed(name, state) for name, state in entries.items()))

    own = signal.tree(fresh)
    entries = signal.entries(own)
    given = joined({name: keys.with_current_names(_entry(contents, name)) for name in entries})
    tree, unfilled = _filled(lambda tree: joined(signal.entries(tree)), own, given)
    gaps = [_gap(f"The {signal.stream} module", unfilled, given)] if unfilled else []
    if unused := sorted(given.keys() - joined(entries).keys()):
        gaps.append(f"The {signal.stream} module has no place for {_listed(unused)}.")
    return signal.state(fresh, tree) if given else fresh, gaps


def _filled(arrange: Callable[[PyTree], StateDict], fresh: PyTree, given: StateDict) -> tuple[PyTree, list[str]]:
    """`fresh` with each tensor of `given` whose key and shape fit, and the keys that stay as they were."""
    own = arrange(fresh)
    fitting = {key: given[key] for key in own if key in given and given[key].shape == own[key].shape}
    return weights.gather(arrange, fresh, own | fitting), [key for key in own if key not in fitting]


def _gap(part: str, unfilled: list[str], given: StateDict) -> str:
    if not given:
        return f"{part} starts anew, since the checkpoint has none."
    return f"{part} starts anew in {_listed(unfilled)}, which the checkpoint lacks or has in other shapes."


def _listed(names: list[str]) -> str:
    """The layers that some keys belong to."""
    layers = list(dict.fromkeys(name.removesuffix(".weight").removesuffix(".bias") for name in names))
    return ", ".join(layers[:3]) + (f" and {len(layers) - 3} more" if len(layers) > 3 else "")
