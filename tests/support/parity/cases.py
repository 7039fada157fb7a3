"""Finds the originals' recordings, and compares with them at the tolerance that their index states.

`JAXRL_REFERENCE=DIR` reads another recording of the same layout: `DIR/<original>/index.json` and its files.
"""

import json
import os
import re
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(os.environ.get("JAXRL_REFERENCE") or Path(__file__).parents[2] / "reference").resolve()
CLAIMED = set()
_NUMBER = r"(\d+(?:\.\d+)?e-\d+)"


@dataclass(frozen=True)
class Tolerance:
    """What an index says, in prose, about how close is close enough."""

    text: str

    def of(self, expected, *, gradient=False, after_adam=False):
        """Return (rtol, atol) for one expected array."""
        rtol, atol = (float(re.search(rf"{name} {_NUMBER}", self.text)[1]) for name in ("rtol", "atol"))
        scope = re.search(r"[^;]*largest magnitude", self.text)
        if scope and (gradient or "gradients" not in scope[0]):
            atol *= np.abs(expected[np.isfinite(expected)]).max(initial=1.0)
        if after_adam and "ten times that" in self.text:
            return 10 * rtol, 10 * atol
        if after_adam:
            atol = float(re.findall(rf"atol {_NUMBER}", self.text)[-1])
        return rtol, atol


@dataclass(frozen=True, eq=False)
class Case:
    """One recording. `case["in/obs"]` is an array; `entry` is the case's whole record in the index."""

    original: str
    name: str
    entry: dict = field(repr=False)
    index: dict = field(repr=False)

    @property
    def kind(self):
        return self.entry["kind"]

    @property
    def config(self):
        return self.entry.get("config", {})

    @cached_property
    def arrays(self):
        with np.load(self.path("file"), allow_pickle=False) as stored:
            return dict(stored)

    def __getitem__(self, name):
        return self.arrays[name]

    def __contains__(self, name):
        return name in self.arrays

    def path(self, field):
        """The file that the index names under `field`, such as "checkpoint"."""
        return ROOT / self.original / self.entry[field]

    def under(self, prefix):
        """The arrays in the folder `prefix`, by the rest of their names."""
        prefix = prefix.rstrip("/") + "/"
        return {name.removeprefix(prefix): array for name, array in self.arrays.items() if name.startswith(prefix)}

    def matches(self, actual, expected, **flags):
        """Whether `check` would pass. For recordings of a defect, which we must not match."""
        actual, expected, rtol, atol = self._prepare(actual, expected, flags)
        return bool(np.allclose(actual, expected, rtol=rtol, atol=atol))

    def check(self, actual, expected, *, label="", **flags):
        """Assert that `actual` (NumPy, JAX or torch) has the shape and values of `expected`, an array or its name.

        `gradient=True` and `after_adam=True` select what the index allows for such values.
        """
        label = label or (expected if isinstance(expected, str) else "")
        actual, expected, rtol, atol = self._prepare(actual, expected, flags)
        np.testing.assert_allclose(actual, expected, rtol, atol, equal_nan=False, err_msg=f"{self.name}: {label}")

    def _prepare(self, actual, expected, flags):
        actual, expected = _array(actual), _array(self[expected] if isinstance(expected, str) else expected)
        assert actual.shape == expected.shape, f"{self.name}: shape {actual.shape}, recorded {expected.shape}"
        tolerance = Tolerance(self.index.get("tolerance") or self.index["about"])
        return actual, expected, *tolerance.of(expected, **flags)


def _array(value):
    return np.asarray(value.detach() if hasattr(value, "detach") else value, np.float64)


@cache
def all_cases():
    found = []
    for path in sorted(ROOT.glob("*/index.json")):
        index = json.loads(path.read_text())
        entries = index["cases"]
        named = entries.items() if isinstance(entries, dict) else ((entry["name"], entry) for entry in entries)
        found += [Case(path.parent.name, name, entry, index) for name, entry in named]
    return tuple(found)


def each(original, *kinds, where=lambda case: True):
    """Run a test as `test(case)` on every case of these kinds that `where` accepts, and claim those cases."""
    chosen = [case for case in all_cases() if case.original == original and case.kind in kinds and where(case)]
    CLAIMED.update(chosen)
    return pytest.mark.parametrize("case", chosen, ids=[case.name for case in chosen])
