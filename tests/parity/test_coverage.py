"""No recording goes unread, and the comparison that all the others rely on can fail."""

import importlib
from pathlib import Path

import numpy as np
import pytest

from tests.parity.cases import CLAIMED, Case, all_cases


def test_every_recorded_case_is_claimed_by_a_test():
    for path in Path(__file__).parent.glob("test_*.py"):
        importlib.import_module(f"tests.parity.{path.stem}")
    unclaimed = [f"{case.original}/{case.name} of kind {case.kind!r}" for case in all_cases() if case not in CLAIMED]
    assert not unclaimed, f"No test reads: {', '.join(unclaimed)}"


PLAIN = "rtol 1e-4, atol 1e-5; atol 1e-4 for parameters after Adam steps."
SCALED = "rtol 1e-4 with atol 1e-5 times max(1, largest magnitude in the array); ten times that after Adam steps."
SCALED_GRADIENTS = "rtol 1e-4, atol 1e-5; for gradients take atol as 1e-5 times the largest magnitude in the array."


@pytest.mark.parametrize(
    ("text", "flags", "allowed"),
    [
        (PLAIN, {}, 1e-5),
        (PLAIN, {"after_adam": True}, 1e-4),
        (SCALED, {}, 1e-3),
        (SCALED, {"after_adam": True}, 1e-2),
        (SCALED_GRADIENTS, {}, 1e-5),
        (SCALED_GRADIENTS, {"gradient": True}, 1e-3),
    ],
)
def test_the_tolerance_is_the_one_that_the_index_states(text, flags, allowed):
    case = Case("original", "case", {}, {"tolerance": text})
    case.check([0.9 * allowed, 100.0], [0.0, 100.0], **flags)
    with pytest.raises(AssertionError):
        case.check([1.1 * allowed, 100.0], [0.0, 100.0], **flags)


@pytest.mark.parametrize("actual", [np.zeros((2, 1)), np.array([np.nan, 0.0])])
def test_another_shape_or_a_nan_never_matches(actual):
    with pytest.raises(AssertionError):
        Case("original", "case", {}, {"tolerance": PLAIN}).check(actual, np.zeros(2))
