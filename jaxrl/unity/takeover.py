"""Taking a run over from `mlagents-learn`, and writing the files with which ML-Agents and Unity go on.

The checkpoints need neither torch nor ONNX, and the file for Unity needs only ONNX.
"""

import importlib
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import jax
import numpy as np
import optax

from jaxrl._base import Params, PathLike, PyTree, extras, x64
from jaxrl._base.counter import Counter
from jaxrl.config.sources import export_package
from jaxrl.core import Agent, OffPolicyState, State, TrainingParts
from jaxrl.policies import Policy
from jaxrl.ppo.state import PPOState

if TYPE_CHECKING:
    from export.targets.mlagents import results
    from export.targets.mlagents.resuming import Resumed
else:
    results = importlib.import_module(".targets.mlagents.results", export_package().__name__)

_State = TypeVar("_State", bound=State)


@x64.off
def taken_over(agent: Agent[_State], state: _State, path: PathLike, *, whole: bool) -> tuple[_State, int]:
    """The new `state` with what ML-Agents' checkpoint at `path` holds, and that checkpoint's global step.

    PPO takes the actor, the normalisers, the critic, Adam, and the modules of curiosity, GAIL and RND. SAC takes the
    actor and its normalisers. An actor that does not fit is an error, and a warning names any part that stays new.

    Args:
        whole: go on counting from the checkpoint's step, as `--resume` does. `--initialize-from` and `init_path` load
            the same in ML-Agents, and count from zero.
    """
    found = results.read_checkpoint(Path(path), *_policy_and_parts(agent, state))
    gaps, filled = list(found.gaps), state
    if isinstance(filled, PPOState):
        if found.moments is not None and agent.optimizer is not None:
            found = found._replace(moments=None)
            gaps.append("The agent's own optimiser starts anew.")
        filled = _filled_ppo(agent.training_parts(state).policy_groups[0].params, filled, found)
    else:
        assert isinstance(filled, OffPolicyState)
        filled = _filled_sac(filled, found.policy)
        gaps.append("SAC takes only the actor, so its critics, its temperature and any reward signals start anew.")
    if whole and found.steps is None:
        gaps.append("The steps are counted from zero, since the checkpoint has no global step.")
    if gaps:
        warnings.warn(f"Not all of the run comes from {path}. {' '.join(gaps)}", stacklevel=2)
    if whole:
        filled = filled.replace(steps=Counter.of(found.steps or 0))
    return jax.tree.map(_placed_like, filled, state), found.steps or 0


@x64.off
def write_checkpoint(
    agent: Agent[_State],
    state: _State,
    steps: int,
    path: PathLike,
    own: bytes = b"",
    signals: Sequence[str] | None = None,
) -> None:
    """Write a checkpoint from which `mlagents-learn` goes on at `steps`. For SAC it has only the actor.

    Args:
        own: further bytes, which ML-Agents ignores and `own_part` gives back.
        signals: the names under `reward_signals` in the trainer file, in that order, by which ML-Agents arranges its
            Adam. None stands for `extrinsic`, followed by the agent's others in alphabetical order.
    """
    policy, parts = _policy_and_parts(agent, state)
    results.write_checkpoint(Path(path), policy, parts._replace(steps=steps), signals, own)


def own_part(path: PathLike) -> bytes | None:
    """The bytes that `write_checkpoint` was given as `own`. A checkpoint that ML-Agents wrote has None."""
    return results.read_own_entry(Path(path))


@x64.off
def write_onnx(policy: Policy, path: PathLike) -> None:
    """Write the file that Unity loads, once it has acted in onnxruntime as `policy` does in JAX."""
    for package in ("onnx", "onnxruntime"):
        extras.require(package, "unity", "Writing a file for Unity")
    results.write_onnx(Path(path), policy)


def _policy_and_parts(agent: Agent[_State], state: _State) -> tuple[Policy, TrainingParts]:
    policy = agent.policy(state)
    assert isinstance(policy, Policy)
    return policy, agent.training_parts(state)


def _filled_ppo(trained: Params, state: PPOState, found: "Resumed") -> PyTree:
    """`trained` are the parameters that the agent's Adam steps. A loss term may have some among them."""
    state = state.replace(params=found.policy.params, normalizers=found.policy.normalizers, addons=found.addon_states)
    if (moments := found.moments) is None:
        return state

    def flat(moment: Params) -> np.ndarray:
        zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, np.float32), trained)
        return np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(zeros | moment)])

    phase, count = state.phases["policy"], np.array(moments.count, np.int32)
    adam = optax.tree.set(phase.opt_state, count=count, mu=flat(moments.first), nu=flat(moments.second))
    return state.replace(phases={"policy": phase.replace(opt_state=adam, steps=Counter.of(moments.count))})


def _filled_sac(state: OffPolicyState, policy: Policy) -> PyTree:
    (actor,) = state.learners.actors
    actor = actor.replace(params=policy.params, normalizers=policy.normalizers)
    return state.replace(learners=state.learners._replace(actors=(actor,)))


def _placed_like(new: PyTree, old: PyTree) -> PyTree:
    """`new` on the devices of `old`, so that programs compiled for the one take the other."""
    if new is old or not isinstance(old, jax.Array):
        return new
    return jax.device_put(np.asarray(new, old.dtype), old.sharding if old.committed else None)
