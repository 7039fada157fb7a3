"""The `environment_parameters` of an ML-Agents trainer file: samplers, and curricula of them."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from jaxrl._base import UsageError, checks
from jaxrl.config import scalars
from jaxrl.config.layers import Layer
from jaxrl.config.mlagents_file import PARAMETERS, section
from jaxrl.config.mlagents_settings import count, value
from jaxrl.config.scalars import interpret, is_nothing
from jaxrl.envs.unity.steps import Sampler

_SAMPLERS: dict[str, Layer] = {
    "constant": {"value": 0.0},
    "uniform": {"min_value": 0.0, "max_value": 1.0},
    "gaussian": {"mean": 1.0, "st_dev": 1.0},
    "multirangeuniform": {"intervals": [[0.0, 1.0]]},
}
_CRITERIA = {"behavior": None, "measure": "reward", "threshold": 0.0, "min_lesson_length": 0}
_CRITERIA |= {"signal_smoothing": True, "require_reset": False}


class Criteria(NamedTuple):
    """When a lesson is complete. The fields are the file's `completion_criteria`."""

    behavior: str
    measure: str
    threshold: float
    min_lesson_length: int
    signal_smoothing: bool
    require_reset: bool


class Lesson(NamedTuple):
    """A parameter's value for a while. The last lesson has no `criteria`, and a plain parameter is one lesson."""

    name: str
    sampler: Sampler
    criteria: Criteria | None = None


def read(given: object, seed: int) -> dict[str, list[Lesson]]:
    """The lessons of each parameter. Samplers without a seed get `seed`, `seed` + 1 and so on, in the file's order."""
    seeds, parameters = itertools.count(seed), {}
    for name, own in scalars.mapping(PARAMETERS, given).items():
        if not name.isascii():
            raise UsageError(f"Unity reads the names of {PARAMETERS} as ASCII, and {name!r} is not; rename it.")
        try:
            has_lessons = isinstance(own, dict) and "curriculum" in own
            parameters[name] = _lessons(own, seeds) if has_lessons else [Lesson(name, _sampler(own, seeds))]
        except UsageError as error:
            raise UsageError(f"In {PARAMETERS}.{name}: {error}") from error
    return parameters


def as_section(lessons: list[Lesson]) -> Layer:
    """What `read` takes for one parameter, with everything spelt out."""

    def spelt_out(lesson: Lesson) -> Layer:
        kind, values, seed = lesson.sampler
        pairs = [list(values[k : k + 2]) for k in range(0, len(values), 2)]
        numbers = dict(zip(_SAMPLERS[kind], [pairs] if kind == "multirangeuniform" else values, strict=True))
        return {
            "name": lesson.name,
            "value": {"sampler_type": kind, "sampler_parameters": {"seed": seed, **numbers}},
            "completion_criteria": lesson.criteria and lesson.criteria._asdict(),
        }

    return {"curriculum": list(map(spelt_out, lessons))}


def _lessons(given: Layer, seeds: Iterator[int]) -> list[Lesson]:
    listed = section("A curriculum", given, {"curriculum": None})["curriculum"]
    if not isinstance(listed, list) or not listed:
        raise UsageError("curriculum must list one or more lessons, each on a line that starts with `- name:`.")
    lessons = []
    for number, each in enumerate(listed):
        lesson = section(f"lesson {number}", each, dict.fromkeys(("name", "value", "completion_criteria")))
        name, is_last = scalars.text(f"the name of lesson {number}", lesson["name"]), number == len(listed) - 1
        if not is_last and is_nothing(lesson["completion_criteria"]):
            raise UsageError(f"{name} is not the last lesson, so it needs completion_criteria.")
        criteria = None if is_last else _criteria(lesson["completion_criteria"])
        lessons.append(Lesson(name, _sampler(lesson["value"], seeds), criteria))
    return lessons


def _criteria(given: object) -> Criteria:
    own = section("completion_criteria", given, _CRITERIA)
    measure = value(own, "measure", checks.choice, choices=("reward", "progress"))
    bounds = {"high": 1} if measure == "progress" else {"low": -math.inf}
    return Criteria(
        scalars.text("completion_criteria.behavior", own["behavior"]),
        measure,
        value(own, "threshold", **bounds),
        count(own, "min_lesson_length", minimum=0),
        value(own, "signal_smoothing", checks.flag),
        value(own, "require_reset", checks.flag),
    )


def _sampler(given: object, seeds: Iterator[int]) -> Sampler:
    if not isinstance(given, dict):
        return Sampler("constant", (_number("value", given),), next(seeds))
    outer = section("A sampler", given, dict.fromkeys(("sampler_type", "sampler_parameters")))
    kind = value(outer, "sampler_type", checks.choice, choices=_SAMPLERS)
    own = section("sampler_parameters", outer["sampler_parameters"], _SAMPLERS[kind] | {"seed": -1})
    if kind != "multirangeuniform":
        values = [_number(key, own[key]) for key in _SAMPLERS[kind]]
    elif isinstance(pairs := own["intervals"], list) and {isinstance(x, list) and len(x) for x in pairs} == {2}:
        values = [_number("intervals", end) for pair in pairs for end in pair]
    else:
        raise UsageError(f"intervals={interpret(pairs)!r} must list pairs, such as [[0, 1], [4, 5]].")
    for low, high in zip(values[::2], values[1::2], strict=True) if kind.endswith("uniform") else ():
        if low > high:
            raise UsageError(f"The range from {low:g} to {high:g} is empty; put the smaller end first.")
    return Sampler(kind, tuple(values), next(seeds) if interpret(own["seed"]) == -1 else count(own, "seed", minimum=0))


def _number(name: str, given: object) -> float:
    """Like ML-Agents, this takes true for 1 and false for 0."""
    found = scalars.setting(name, given)
    return checks.number(name, float(found) if isinstance(found, bool) else found, low=-math.inf)
