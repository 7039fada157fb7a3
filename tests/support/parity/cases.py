"""Finds the originals' recordings, and compares with them at the tolerance that their index states.

`JAXRL_REFERENCE=DIR` reads another recording of the same layout: `DIR/<original>/index.json` and its files.
"""

import json
import os
import re
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, wraps
from pathlib import Path

import numpy as np
import pytest

from tests.support.parity.settings import Settings

BUNDLED = Path(__file__).parents[2] / "reference"
ROOT = Path(os.environ.get("JAXRL_REFERENCE") or BUNDLED).resolve()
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
    """One recording. `case["in/obs"]` is an array; `entry` is the case's whole `record` in the index."""

    original: str
    name: str
    record: dict = field(repr=False)
    index: dict = field(repr=False)
    root: Path = field(default=ROOT, repr=False)

    @cached_property
    def entry(self):
        # "arrays" only lists what the file holds.
        entry = Settings({name: value for name, value in self.record.items() if name != "arrays"})
        entry.ignore("name", "kind", "file", because="they serve to find the case")
        entry.ignore("about", "source", "config", because="prose, or an empty config, sets nothing")
        return entry

    @property
    def kind(self):
        return self.entry["kind"]

    @property
    def config(self):
        return self.entry.section("config")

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
        return self.root / self.original / self.entry[field]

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
def all_cases(root=ROOT):
    found = []
    for path in sorted(root.glob("*/index.json")):
        index = json.loads(path.read_text())
        entries = index["cases"]
        named = entries.items() if isinstance(entries, dict) else ((entry["name"], entry) for entry in entries)
        found += [Case(path.parent.name, name, entry, index, root) for name, entry in named]
    return tuple(found)


def each(original, *kinds, where=lambda case: True):
    """Run a test as `test(case)` on every case of these kinds that `where` accepts, and claim those cases.

    The test fails if it ends without having read, required or ignored every setting of its case.
    """
    chosen = [case for case in all_cases() if case.original == original and case.kind in kinds and where(case)]
    CLAIMED.update(chosen)
    parametrize = pytest.mark.parametrize("case", chosen, ids=[case.name for case in chosen])
    return lambda test: parametrize(_reading_every_setting(test))


def _reading_every_setting(test):
    @wraps(test)
    def checked(case, **fixtures):
        case = replace(case)  # A copy, so that what other tests have read does not count for this one.
        try:
            test(case, **fixtures)
        except Exception as error:
            if unread := case.entry.unread():  # One of them may be why the results differ.
                error.add_note(f"Settings not read before this failure: {', '.join(unread)}")
            raise
        unread = case.entry.unread()
        assert not unread, f"{case.name} has settings that this test neither uses nor ignores: {', '.join(unread)}"

    return checked
