"""A run's Adam state as the state_dict of `torch.optim.Adam`, so that training can continue in PyTorch."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxrl import schedules
from jaxrl._base import Params
from jaxrl.core import Optimizer, Trained
from jaxrl.core.optimizer import adam_moments
from jaxrl.schedules import Coefficient

from .weights import StateDict


def state_dict(
    written: StateDict, arrange: Callable[[Params], StateDict], trained: Trained | None, steps: int, default_rate: float
) -> dict[str, Any]:
    """Build the optimiser's state_dict for the parameters `written`, in their order.

    A tensor that the export has changed or added starts without moments, since the old ones would not fit it. If the
    run's optimiser is not Adam, no tensor has moments.

    Args:
        arrange: maps our parameters to the keys of `written`.
        trained: the run's parameters and optimiser. Without it, the result is a new Adam with `default_rate`.
        steps: the env steps so far, at which the learning rate's schedule is read.
    """
    optimizer, state = trained.optimizer if trained else Optimizer(default_rate), {}
    if trained and (moments := adam_moments(trained.opt_state, trained.params)) and (count := moments[0]):
        params, first, second = map(arrange, jax.tree.map(np.array, (trained.params, *moments[1:])))
        state = {
            index: {"step": np.array(count, np.float32), "exp_avg": first[key], "exp_avg_sq": second[key]}
            for index, key in enumerate(written)
            if key in params and np.array_equal(params[key], written[key])
        }
    rate = learning_rate(optimizer.learning_rate, steps)
    group = {"lr": rate, "betas": (0.9, 0.999), "eps": optimizer.epsilon, "weight_decay": 0, "amsgrad": False}
    return {"state": state, "param_groups": [group | {"params": list(range(len(written)))}]}


def learning_rate(rate: Coefficient, steps: int) -> float:
    """Return the rate after `steps`. A schedule that has reached zero restarts, since nothing could be learned."""
    return value_at(rate, steps) or value_at(rate, 0)


def value_at(coefficient: Coefficient, steps: int) -> float:
    """Return a number or a schedule's value after `steps`, as the shortest decimal with the same float32 value."""
    return float(str(np.asarray(schedules.value_at(coefficient, float(steps)))))
