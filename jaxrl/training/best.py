"""The policy that has scored highest."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxrl._base import x64
from jaxrl.policies import AnyPolicy
from jaxrl.training import checkpoint as checkpoints
from jaxrl.training.checkpoint import Checkpoint


class Best(NamedTuple):
    """A `policy` and its mean return, which is NaN if it has none yet. In a sweep both have a leading axis of runs."""

    score: np.ndarray
    policy: AnyPolicy

    @classmethod
    @x64.off
    def from_checkpoint(cls, checkpoint: Checkpoint, like: Callable[[], AnyPolicy]) -> "Best | None":
        """Read the best policy, if there is one. `like()` returns a policy of the same structure."""
        if "best/score" not in checkpoint.arrays:
            return None
        template = jax.eval_shape(lambda: cls(checkpoint.arrays["best/score"], like()))
        return checkpoints.restore(template, checkpoint.arrays, "best")

    def unscored(self) -> "Best":
        """Forget the score, because the evaluation has changed and old scores cannot be compared with new ones."""
        return self._replace(score=np.full_like(self.score, np.nan))

    def against(self, later: "Best") -> "Best":
        """The better policy of each run. A tie goes to `later`, and any score beats NaN."""
        wins = (later.score >= self.score) | (np.isnan(self.score) & ~np.isnan(later.score))

        def winner(new: np.ndarray, old: np.ndarray) -> np.ndarray:
            return np.where(np.reshape(wins, np.shape(wins) + (1,) * (new.ndim - np.ndim(wins))), new, old)

        return jax.tree.map(winner, later, self)
