"""The promise that a program written against a release keeps working. Names and arguments only ever get added."""

import inspect
import json
import re
from pathlib import Path

import pytest

import export
import jaxrl
from docs.make_api import methods, public

PROMISED = json.loads(Path(__file__).with_name("surface.json").read_text("utf-8"))
RELEASES = sorted(Path(__file__).parent.glob("surface_*.json"))


def arguments(item):
    """Each argument's name, whether it may be given by position, and its default."""
    exceptions = jaxrl.UsageError, jaxrl.NonFiniteError, jaxrl.StopTraining
    if inspect.ismodule(item) or not callable(item) or item in (jaxrl.Sweep, *exceptions):
        return []
    given = inspect.signature(item.__init__ if inspect.isclass(item) and "__init__" in vars(item) else item).parameters
    shown = (each.replace(annotation=each.empty) for name, each in given.items() if name != "self")
    listed = [("" if each.kind is each.KEYWORD_ONLY else "@") + str(each) for each in shown]
    return [re.sub(r"<function (\w+) at \w+>", r"\1", text) for text in listed]


def surface():
    items = dict([*public(jaxrl), *public(export)])
    classes = {name: item for name, item in items.items() if inspect.isclass(item)}
    items |= {f"{name}.{method}": member for name, kind in classes.items() for method, member in methods(kind)}
    return {name: arguments(item) for name, item in items.items()}


def test_the_public_names_and_their_arguments_are_those_that_were_promised():
    assert surface() == PROMISED


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_every_released_call_still_binds_with_the_same_defaults(release):
    for name, before in json.loads(release.read_text("utf-8")).items():
        now = PROMISED[name]
        old_order, order = ([each for each in side if each.startswith("@")] for side in (before, now))
        assert order[: len(old_order)] == old_order, name
        assert set(before) <= set(now), name
        assert all("=" in each for each in set(now) - set(before)), name
