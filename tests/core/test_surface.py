"""The promise that a program written against a release keeps working. Names and arguments only ever get added."""

import inspect
import json
from pathlib import Path

import export
import jaxrl
from docs.make_api import methods, public

PROMISED = Path(__file__).with_name("surface.json")


def arguments(item):
    """Each argument's name, whether it may be given by position, and its default."""
    if inspect.ismodule(item) or not callable(item) or item in (jaxrl.Sweep, jaxrl.UsageError, jaxrl.NonFiniteError):
        return []
    given = inspect.signature(item.__init__ if inspect.isclass(item) and "__init__" in vars(item) else item).parameters
    shown = (each.replace(annotation=each.empty) for name, each in given.items() if name != "self")
    return [("" if each.kind is each.KEYWORD_ONLY else "@") + str(each) for each in shown]


def surface():
    items = dict([*public(jaxrl), *public(export)])
    classes = {name: item for name, item in items.items() if inspect.isclass(item)}
    items |= {f"{name}.{method}": member for name, kind in classes.items() for method, member in methods(kind)}
    return {name: arguments(item) for name, item in items.items()}


def test_the_public_names_and_their_arguments_are_those_that_were_promised():
    assert surface() == json.loads(PROMISED.read_text("utf-8"))
