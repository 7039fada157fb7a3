"""Periodic evaluation, and the policy that has scored highest."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxrl._base import PyTree, trees
from jaxrl.core import Agent
from jaxrl.policies import AnyPolicy
from jaxrl.training import checkpoint as checkpoints
from jaxrl.training.checkpoint import Checkpoint
from jaxrl.training.evaluation import evaluate
from jaxrl.training.grid import stack

EPISODES = 10
SEED = 10**6  # Every evaluation plays the same episodes, and they are not those of `evaluate`'s default.


class Best(NamedTuple):
    """A `policy` and its mean return. In a sweep both have a leading axis of runs."""

    score: np.ndarray
    policy: AnyPolicy

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, like: Callable[[], AnyPolicy]) -> "Best | None":
        """`like` gives the checkpoint's latest policy, which has the same form."""
        if "best/score" not in checkpoint.arrays:
            return None
        template = jax.eval_shape(lambda: cls(checkpoint.arrays["best/score"], like()))
        return checkpoints.restore(template, checkpoint.arrays, "best")


def evaluate_and_keep_best(agents: list[Agent], state: PyTree, best: Best | None) -> tuple[np.ndarray, Best]:
    """The mean return of each run now, NaN for one that has failed, and the best so far. A tie goes to the later."""
    batch = np.shape(state.fault.found)
    states = [trees.take(state, k) for k in range(len(agents))] if batch else [state]
    policies = [agent.policy(own) for agent, own in zip(agents, states, strict=True)]
    scores = [
        np.nan if own.fault.found else evaluate(policy, agent.env, EPISODES, SEED).mean()
        for agent, own, policy in zip(agents, states, policies, strict=True)
    ]
    stacked = Best(np.array(scores, np.float32), stack(policies))
    now = jax.tree.map(lambda leaf: leaf.reshape(batch + leaf.shape[1:]), stacked)
    if best is None:
        return now.score, now

    def better(new: np.ndarray, old: np.ndarray) -> np.ndarray:
        wins = np.reshape(now.score >= best.score, batch + (1,) * (new.ndim - len(batch)))
        return np.where(wins, new, old)

    return now.score, jax.tree.map(better, now, best)
