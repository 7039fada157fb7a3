"""Running an export and JAX on the same inputs, and measuring how far their outputs differ."""

import operator
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxrl import spaces
from jaxrl._base import Observation, UsageError
from jaxrl.core import targets
from jaxrl.distributions import split_branches
from jaxrl.networks import Model
from jaxrl.policies import AnyPolicy, Policy
from jaxrl.spaces import encoding
from jaxrl.spaces.encoding import Features

from . import probing, q_networks
from .folding import nonzero

BATCH = 16
STEPS = 4


class Inputs(NamedTuple):
    """The inputs of one agent at one step.

    Attributes:
        obs: one raw array [B, ...] for each leaf of the observation space.
        features: the same arrays encoded, for example as one-hot vectors, but not normalised.
        mask: bool [B, N], if there are discrete actions.
        memory: [B, M], if the policy is recurrent.
    """

    obs: list[np.ndarray]
    features: list[np.ndarray]
    mask: np.ndarray | None
    memory: np.ndarray | None


class Outputs(NamedTuple):
    """The outputs for some `Inputs`, as arrays or tensors. Those that the export does not give are None.

    Attributes:
        action: [B, C], the deterministic continuous action in the env's units.
        choices: [B, K], the deterministic discrete action, counted from zero.
        mean, log_std: [B, C], before any squash and in the units of the exported network.
        scores: [B, N], the logits before any mask.
        value: [B].
        q_values: [B, 2 × critics], as `q_networks.probed` gives them.
    """

    action: ArrayLike | None = None
    choices: ArrayLike | None = None
    mean: ArrayLike | None = None
    log_std: ArrayLike | None = None
    scores: ArrayLike | None = None
    memory: ArrayLike | None = None
    value: ArrayLike | None = None
    q_values: ArrayLike | None = None


Runner = Callable[[list[Inputs]], list[Outputs]]
"""Runs an export on one step of every agent."""


Trajectory = list[tuple[Inputs, Outputs]]
"""Consecutive steps of one agent, each with JAX's outputs."""


def trajectories(policy: AnyPolicy, masked: bool, observations: Observation | None) -> list[Trajectory]:
    """Draw a trajectory for each agent.

    `masked` forbids some choices, and `observations` are added to the drawn ones.
    """
    team, random = targets.members(policy), np.random.default_rng(0)
    steps = STEPS if any(member.model.network.memory_size for member in team) else 1
    pairs = zip(team, probing.given(policy, observations), strict=True)
    return [_trajectory(member, obs, steps, masked, random) for member, obs in pairs]


def drawn_inputs(trajectory: Trajectory) -> Inputs:
    """Return the first step of `trajectory`, without the observations that the user gave."""
    inputs, _ = trajectory[0]
    return jax.tree.map(lambda array: array[-BATCH:], inputs)


def largest_difference(
    policy: AnyPolicy, exported: AnyPolicy, trajectories: list[Trajectory], run: Runner
) -> tuple[float, str]:
    """Run the export at batch 1 and on the whole batch. Return its largest relative difference, and that output's name.

    `exported` is `policy` after the target has adapted it. It determines the units of what `run` returns.
    """
    team = targets.members(policy)
    models = [member.model for member in targets.members(exported)]
    found = [(0.0, "action")]
    for rows in (slice(1), slice(None)):
        memories: list[np.ndarray | None] = [None] * len(team)
        for step in zip(*jax.tree.map(operator.itemgetter(rows), trajectories), strict=True):
            # The export is fed its own recurrent state, so that errors accumulate as they would in use.
            inputs = [
                given if memory is None else given._replace(memory=memory)
                for (given, _), memory in zip(step, memories, strict=True)
            ]
            outputs = jax.tree.map(np.asarray, run(inputs))
            for member, model, (given, expected), actual in zip(team, models, step, outputs, strict=True):
                mask = member.model.allowed(spaces.join(member.model.observation_space, given.obs), given.mask)
                found += _differences(member.model, model, mask, expected, actual)
            memories = [actual.memory for actual in outputs]
    return max(found)


def reference(policy: Policy, obs: list[np.ndarray], memory: np.ndarray | None = None) -> tuple[Any, Any]:
    """Return the encoded observations and JAX's `Outputs` for them, in NumPy. `obs` has a raw array for each leaf."""
    space = policy.model.observation_space
    narrowed = spaces.split(space, encoding.without_wide_integers(space, spaces.join(space, obs)))
    with jax.default_matmul_precision("highest"):
        return jax.tree.map(np.array, _reference(policy, narrowed, memory))


def check_difference(difference: float, output: str, tolerance: float, path: Path) -> None:
    """Raise an error if the `difference` of the named `output` from JAX's is past the `tolerance`."""
    if not difference <= tolerance:
        raise UsageError(
            f"The export's {output} differs from JAX's by {difference:.1e} of its scale, past "
            f"tolerance={tolerance:g}, so {path} was not written; raise the tolerance if that is close enough."
        )


def in_env_units(model: Model, output: ArrayLike, action_range: float | None) -> np.ndarray:
    """Scale and clip a continuous `output` [B, C] to the env's action, for a target that leaves this to the env."""
    center, scale, _, _ = encoding.action_scaling(model.action_space, action_range)
    _, _, low, high = encoding.action_scaling(model.action_space, None)
    return np.clip(center + scale * np.asarray(output), low, high)


def from_actions(space: spaces.Space, actions: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    """Convert the env's actions, one array for each leaf of `space`, to the `action` and `choices` of `Outputs`."""
    rows = len(actions[0])
    continuous, discrete = [np.zeros((rows, 0))], [np.zeros((rows, 0), np.int64)]
    for leaf, array in zip(spaces.leaves(space), map(np.asarray, actions), strict=True):
        if (array.shape, array.dtype) != ((rows, *leaf.shape), leaf.dtype):
            raise UsageError(f"The export gives {array.dtype}{list(array.shape)} for {spaces.describe(leaf)}.")
        if isinstance(leaf, spaces.Box):
            continuous.append(array.reshape(rows, -1))
        else:
            discrete.append(array.reshape(rows, -1).astype(np.int64) - leaf.start)
    return {"action": np.concatenate(continuous, -1), "choices": np.concatenate(discrete, -1)}


def _trajectory(
    policy: Policy, given: list[np.ndarray] | None, steps: int, masked: bool, random: np.random.Generator
) -> Trajectory:
    model, trajectory = policy.model, []
    rows = BATCH + (0 if given is None else len(given[0]))
    memory = np.zeros((rows, model.network.memory_size), np.float32) if model.network.memory_size else None
    for _ in range(steps):
        obs = probing.draw_all(model.observation_space, policy.normalizers, BATCH, random)
        for index, part in zip(model.mask_leaves, probing.observed_mask(model, BATCH, random), strict=True):
            obs[index] = part
        obs = obs if given is None else [np.concatenate(pair) for pair in zip(given, obs, strict=True)]
        whole = spaces.join(model.observation_space, obs)
        mask = probing.draw_mask(model, rows, random, model.allowed(whole)) if masked and model.branches else None
        features, expected = reference(policy, obs, memory)
        trajectory.append((Inputs(obs, list(features), mask, memory), expected))
        memory = expected.memory
    return trajectory


@jax.jit
def _reference(policy: Policy, leaves: list[jax.Array], memory: jax.Array | None) -> tuple[Features, Outputs]:
    model = policy.model
    obs = spaces.join(model.observation_space, leaves)
    embedding, next_memory = model.embed(policy.params, "actor", policy.features(obs), memory)
    continuous, discrete = distribution = model.distribution(policy.params, embedding)
    critic_memory = memory if model.network.of_critic.memory_size == model.network.memory_size else None
    outputs = Outputs(memory=next_memory, value=policy.value(obs, critic_memory) if model.streams else None)
    outputs = outputs._replace(q_values=q_networks.probed(policy, obs))
    if continuous is not None:
        outputs = outputs._replace(mean=distribution.gaussian.loc, log_std=distribution.gaussian.log_std)  # type: ignore[union-attr]
    if discrete is not None:
        outputs = outputs._replace(scores=jnp.concatenate([branch.scores for branch in discrete.branches], -1))
    return encoding.encode_observation(model.observation_space, obs), outputs


def _differences(
    model: Model, exported: Model, mask: ArrayLike | None, reference: Outputs, outputs: Outputs
) -> Iterator[tuple[float, str]]:
    """Yield the relative difference and the name of each output that the export gives."""
    expected, actual = (
        {name: np.asarray(x) for name, x in side._asdict().items() if x is not None} for side in (reference, outputs)
    )
    for name in ("scores", "memory", "value", "q_values"):
        if name in actual and name in expected:
            yield _difference(name, actual[name], expected[name])
    if model.branches:
        # A choice is measured by how far its JAX logit is below the best allowed one, so a near tie passes.
        scores = expected["scores"] if mask is None else np.where(mask, expected["scores"], -np.inf)
        branches = split_branches(scores.copy(), model.branches)
        for branch, choice in zip(branches, actual["choices"].T, strict=True):
            branch[np.isneginf(branch).all(-1), 0] = 0  # If the mask allows nothing, JAX takes the first choice.
            chosen = np.where(np.arange(branch.shape[1]) == choice[:, None], branch, -np.inf).max(-1)
            yield _difference("choice", chosen, branch.max(-1), max(np.abs(expected["scores"]).max(), 1.0))
    if model.continuous_size:
        own, theirs = (encoding.action_scaling(m.action_space, m.network.output_range) for m in (model, exported))
        mean, own_scale, their_scale = expected["mean"], nonzero(own.scale), nonzero(theirs.scale)
        if "mean" in actual:
            yield _difference("mean", (theirs.center + their_scale * actual["mean"] - own.center) / own_scale, mean)
        if "log_std" in actual and model.network.std != "none":
            log_std = np.broadcast_to(actual["log_std"], expected["log_std"].shape) + np.log(their_scale / own_scale)
            yield _difference("log σ", log_std, expected["log_std"])
        output = np.tanh(mean) if model.network.squash else mean
        action = np.clip(own.center + own.scale * output.astype(np.float64), own.low, own.high)
        unit = own_scale * max(np.abs(mean).max(), 1.0)
        yield _difference("action", actual["action"], action, unit, _rounding(model.action_space, action))


def _difference(
    name: str, actual: np.ndarray, expected: np.ndarray, scale: ArrayLike = 1.0, slack: np.ndarray | float = 0.0
) -> tuple[float, str]:
    if actual.shape != expected.shape:
        raise UsageError(f"The export's {name} has shape {actual.shape}, and JAX's has {expected.shape}.")
    gap = np.maximum(np.abs(actual.astype(np.float64) - expected) - slack, 0)
    gap = gap / np.maximum(np.abs(expected).max(), scale)
    return float(np.nan_to_num(gap.max(), nan=np.inf, posinf=np.inf)), name


def _rounding(space: spaces.Space, action: np.ndarray) -> np.ndarray:
    """Return how far rounding to the env's dtype may move each entry of `action` [B, C]."""
    dtypes = [np.dtype(x.dtype) for x in spaces.leaves(space) if isinstance(x, spaces.Box) for _ in range(x.size)]
    is_whole = np.array([dtype.kind != "f" for dtype in dtypes])
    is_half = np.array([dtype == np.float16 for dtype in dtypes])
    return 0.5 * is_whole + is_half * (np.abs(action) + 2.0**-14) * 2.0**-11
