import math

import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from jaxrl import UsageError, schedules
from jaxrl.schedules import Linear, Power, value_at

STEPS = np.array([0, 1, 4, 50, 100, 1e10], np.float32)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (Linear(1.0, 0.2, 100), np.interp(STEPS, [0, 100], [1.0, 0.2])),
        (Linear(0.05, 0.1, 100), np.interp(STEPS, [0, 100], [0.05, 0.1])),
        (Linear(0.3), np.full(6, 0.3)),
        (Power(2.0, 0.25, 0.5), [2, 2, 1, 2 / 50**0.5, 0.25, 0.25]),
    ],
    ids=["falling", "rising", "open", "power"],
)
def test_values(transform, schedule, expected):
    assert_allclose(transform(value_at)(schedule, STEPS), expected, rtol=1e-6)


def test_only_an_open_horizon_is_filled_in():
    filled = schedules.fill_horizons({"open": Linear(1.0), "set": Linear(1.0, horizon=10), "number": 2.0}, 40)
    assert schedules.evaluate(filled, 10) == {"open": 0.75, "set": 0.0, "number": 2.0}
    assert schedules.checked("rate", Linear(1, 0, None)) == Linear(1.0, 0.0, math.inf)


@pytest.mark.parametrize(
    ("coefficient", "message"),
    [
        (-1, "rate=-1 must be at least 0"),
        (Linear(1.0, 2.0), "rate.end=2.0 must be at least 0 and at most 1"),
        (Linear(math.nan), "rate.start=nan must be a finite number"),
        (Linear(1.0, horizon=0), "rate.horizon=0 must be above 0"),
        (Power(1.0, exponent=-1), "rate.exponent=-1"),
        (optax.constant_schedule(1.0), "belongs inside the optimiser"),
    ],
)
def test_a_bad_coefficient_is_refused_by_name(coefficient, message):
    with pytest.raises(UsageError, match=message):
        schedules.checked("rate", coefficient, high=1)
