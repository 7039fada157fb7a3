"""No recording goes unread, and the comparison that all the others rely on can fail."""

import importlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.parity.cases import CLAIMED, Case, all_cases

HERE = Path(__file__).parent


def test_every_recorded_case_is_claimed_by_a_test():
    for path in HERE.glob("test_*.py"):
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


@pytest.mark.heavy
def test_another_recording_is_read_from_where_the_variable_points(tmp_path):
    """One case as it was, one with a changed result, and one of a new kind."""
    case = next(case for case in all_cases() if (case.original, case.kind) == ("mushroom", "schedule"))
    folder = tmp_path / "mushroom"
    folder.mkdir()
    np.savez(folder / "same.npz", **case.arrays)
    np.savez(folder / "changed.npz", **case.arrays | {"linear": case["linear"] + 0.01})
    entries = [case.record | {"name": name, "file": f"{name}.npz"} for name in ("same", "changed")]
    entries.append({"name": "later", "kind": "unheard_of", "file": "same.npz"})
    (folder / "index.json").write_text(json.dumps(case.index | {"cases": entries}))
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-rA", "-pno:cacheprovider", "-k", "not another_recording", str(HERE)],
        env=os.environ | {"JAXRL_REFERENCE": str(tmp_path), "PYTEST_ADDOPTS": "", "COLUMNS": "200"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert "No test reads: mushroom/later of kind 'unheard_of'\n" in result.stdout
    assert re.search(r"PASSED \S+\[same\]", result.stdout)
    failed = re.findall(r"^(?:FAILED|ERROR) \S+::(\S+)", result.stdout, re.MULTILINE)
    assert failed == ["test_every_recorded_case_is_claimed_by_a_test", "test_schedules_are_read_from_one[changed]"]
