"""A run's Adam as the state_dict of `torch.optim.Adam`, which can then take the next step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl import schedules
from jaxrl.core.optimizer import Optimizer, adam_moments

from .weights import State


class Adam(NamedTuple):
    """`trained` has the step count, the parameters and their two moments, or is None for an optimiser that is new."""

    learning_rate: float
    epsilon: float = 1e-8
    trained: tuple[int, Any, Any, Any] | None = None

    @classmethod
    def of(cls, optimizer: Optimizer, opt_state: Any, params: Any, steps: int) -> "Adam":
        """The optimiser of `params` after `steps` env transitions. One that is not Adam gives a new Adam."""
        trained: Any = None
        if (found := adam_moments(opt_state, params)) is not None:
            count, first, second = found
            trained = count, *jax.tree.map(np.array, (params, first, second))
        return cls(learning_rate(optimizer.learning_rate, steps), optimizer.epsilon, trained)

    def state_dict(self, written: State, arrange: Callable[[Any], State]) -> dict[str, Any]:
        """For the parameters `written`, in their order. `arrange` puts our parameters under the same keys.

        A tensor that the export has changed or added starts without moments, since the old ones would not fit it.
        """
        state = {}
        if self.trained and self.trained[0]:
            count, *trees = self.trained
            params, first, second = map(arrange, trees)
            state = {
                index: {"step": np.array(count, np.float32), "exp_avg": first[key], "exp_avg_sq": second[key]}
                for index, key in enumerate(written)
                if key in params and np.array_equal(params[key], written[key])
            }
        group = {"lr": self.learning_rate, "betas": (0.9, 0.999), "eps": self.epsilon, "weight_decay": 0}
        return {"state": state, "param_groups": [group | {"amsgrad": False, "params": list(range(len(written)))}]}


def learning_rate(rate: Any, steps: int) -> float:
    """The rate at `steps`. A schedule that has run down to zero, at which nothing more is learned, starts again."""
    return value_at(rate, steps) or value_at(rate, 0)


def value_at(coefficient: Any, steps: int) -> float:
    """A number or a schedule at `steps`, as the shortest decimal that has its float32 value."""
    return float(str(np.asarray(schedules.value_at(coefficient, float(steps)))))
