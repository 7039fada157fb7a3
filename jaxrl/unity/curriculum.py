"""Which lesson each environment parameter is in."""

import collections
from collections.abc import Mapping
from typing import NamedTuple

from jaxrl.config.mlagents_parameters import Criteria, Lesson
from jaxrl.envs.unity.steps import Sampler


class Advance(NamedTuple):
    """The parameters that have moved on to a new lesson, and whether the game must be reset for that."""

    parameters: list[str]
    needs_reset: bool


class Curriculum:
    """`lessons` has each parameter's lesson, counted from 0. A resumed run starts with those that it has `reached`."""

    def __init__(self, parameters: Mapping[str, list[Lesson]], reached: Mapping[str, int]) -> None:
        self._parameters, self._smoothed = parameters, dict.fromkeys(parameters, 0.0)
        self.lessons = {name: min(reached.get(name, 0), len(own) - 1) for name, own in parameters.items()}
        criteria = [lesson.criteria for own in parameters.values() for lesson in own if lesson.criteria]
        # Each behaviour remembers as many returns as any lesson asks of it.
        self._returns: dict[str, collections.deque[float]] = {
            name: collections.deque(maxlen=max(1, *(x.min_lesson_length for x in criteria if x.behavior == name)))
            for name in {each.behavior for each in criteria}
        }

    def lesson(self, parameter: str) -> Lesson:
        return self._parameters[parameter][self.lessons[parameter]]

    def samplers(self) -> dict[str, Sampler]:
        return {name: self.lesson(name).sampler for name in self.lessons}

    def record(self, behavior: str, episode_return: float) -> None:
        if behavior in self._returns:
            self._returns[behavior].append(episode_return)

    def advance(self, progress: Mapping[str, float]) -> Advance:
        """Call it at every step of the game. `progress` has each behaviour's steps as a share of its `max_steps`."""
        current = {name: criteria for name in self.lessons if (criteria := self.lesson(name).criteria)}
        completed = [name for name, criteria in current.items() if self._is_complete(name, criteria, progress)]
        for name in completed:
            self.lessons[name] += 1
            for returns in self._returns.values():
                returns.clear()
        return Advance(completed, any(current[name].require_reset for name in completed))

    def _is_complete(self, parameter: str, criteria: Criteria, progress: Mapping[str, float]) -> bool:
        returns = self._returns[criteria.behavior]
        if criteria.behavior not in progress or len(returns) < criteria.min_lesson_length:
            return False
        if criteria.measure == "progress":
            return progress[criteria.behavior] > criteria.threshold
        if not returns:
            return False
        measure = sum(returns) / len(returns)
        if criteria.signal_smoothing:
            measure = self._smoothed[parameter] = 0.25 * self._smoothed[parameter] + 0.75 * measure
        return measure > criteria.threshold
