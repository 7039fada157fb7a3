"""A running Unity game: the Editor, or several builds that step together and are restarted when they crash."""

import contextlib
import math
import time
import warnings
from collections.abc import Mapping
from typing import Self

from jaxrl import spaces
from jaxrl._base import GameError, UsageError
from jaxrl.envs.unity import link, reports, side_channels
from jaxrl.envs.unity.build import Build, GameClosed, Team
from jaxrl.envs.unity.link import Link, NoAnswer, check_build
from jaxrl.envs.unity.messages import Message
from jaxrl.envs.unity.options import GameOptions
from jaxrl.envs.unity.steps import Actions, Behavior, Reports, Sampler, Stat, Step

__all__ = ["Game", "GameClosed", "check_build"]


class Game:
    """Use it in a `with` block, which starts it and closes it. Call `reset`, and then `step` again and again.

    Both raise `GameClosed` when the game quits on purpose, and `GameError` for a fault that a restart does not mend.

    Attributes:
        behaviors: those seen so far. A new one can appear in any step.
    """

    def __init__(self, options: GameOptions) -> None:
        self.options = options
        self.behaviors: dict[str, Behavior] = {}
        self._engine = side_channels.engine(options.engine)
        self._parameters: dict[str, bytes] = {}
        self._builds: list[Build] = []
        self._restarts: dict[int, list[float]] = {}  # When each build was restarted.
        self._checked: set[tuple[Build, str]] = set()  # The brains whose spaces have been read.
        self._stats: list[Stat] = []
        self._waiting: dict[str, int] | None = None  # How many agents of each behaviour wait for an action.

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def start(self) -> None:
        """Listen, and launch the builds. They load while the caller goes on, and the first `reset` waits for them."""
        if self._builds:
            return
        self._check()
        try:
            for index in range(self.options.num_envs):
                self._builds.append(self._launch(index))
        except BaseException:
            self.close()
            raise

    def set_parameters(self, parameters: Mapping[str, Sampler]) -> None:
        """Send environment parameters with the next message, and to every build that starts later."""
        encoded = {name: side_channels.parameter(name, sampler) for name, sampler in parameters.items()}
        self._parameters |= encoded
        for build in self._builds:
            build.outbox += b"".join(encoded.values())

    def reset(self) -> Step:
        """Begin new episodes in all builds."""
        self.start()
        self._waiting = None
        while True:
            if self._receive():
                for build in self._builds:
                    build.reset()
                if self._receive():
                    return self._joined(is_reset=True)

    def step(self, actions: Mapping[str, Actions]) -> Step:
        """Run each build until some agent decides or ends. `actions` has a row for each of the last decisions."""
        self._check_actions(actions)
        self._waiting, taken = None, dict.fromkeys(actions, 0)
        for build in self._builds:
            shares = []
            for team in build.teams:
                if team.deciding:
                    rows = slice(taken[team.behavior], taken[team.behavior] + len(team.deciding))
                    taken[team.behavior], (continuous, discrete) = rows.stop, actions[team.behavior]
                    shares.append((team, Actions(continuous[rows], discrete[rows])))
            build.act(shares)
        return self._joined(is_reset=False) if self._receive() else self.reset()

    def close(self) -> None:
        """Ask the builds to quit, and kill those that do not. The Editor leaves Play mode."""
        builds, self._builds, self._waiting = self._builds, [], None
        with contextlib.ExitStack() as closing:
            for build in builds:
                closing.callback(build.link.close)
            for build in builds:
                build.link.dismiss()

    def _check(self) -> None:
        check_build(self.options)

    def _connect(self, index: int) -> Link:
        return Link(self.options, index)

    def _launch(self, index: int) -> Build:
        return Build(self._connect(index), self.options, index, self._engine + b"".join(self._parameters.values()))

    def _receive(self) -> bool:
        """Wait for each build that owes a message. False if one was restarted, which still owes its first."""
        is_whole = True
        for build in self._builds:
            if build.owes_message:
                try:
                    build.receive()
                except NoAnswer as error:
                    self._restart(build, str(error))
                    is_whole = False
                self._stats += build.stats
                build.stats.clear()
        return is_whole

    def _restart(self, build: Build, clause: str) -> None:
        options, now, times = self.options, time.monotonic(), self._restarts.setdefault(build.index, [])
        log = link.log_file(options, build.index)
        see_log = f" Its log is {log}." if log and log.exists() else ""
        build.link.close()
        if not build.has_reported:
            needs = "press Play" if options.env_path is None else "pass --no-graphics if there is no display"
            raise GameError(
                f"{build.name} {clause} before its first step; {needs}, and check that an agent's Behavior Type is "
                f"Default.{see_log}"
            )
        recent = sum(now - then < options.restarts_rate_limit_period_s for then in times)
        for flag, limit, used in (
            ("--max-lifetime-restarts", options.max_lifetime_restarts, len(times)),
            ("--restarts-rate-limit-n", options.restarts_rate_limit_n, recent),
        ):
            if used >= (math.inf if limit == -1 else limit):
                raise GameError(f"{build.name} {clause}, and {flag} {limit} allows no further restart.{see_log}")
        times.append(now)
        warnings.warn(f"{build.name} {clause}. Restart {len(times)} drops the episodes under way.", stacklevel=2)
        self._builds[build.index] = self._launch(build.index)

    def _joined(self, is_reset: bool) -> Step:
        """The builds' last messages as one step."""
        endings: dict[str, tuple[list[Message], list[int]]] = {}
        decisions: dict[str, tuple[list[Message], list[int]]] = {}
        count = len(self._builds)
        for build in self._builds:
            for team in build.teams:
                if (build, team.brain.name) not in self._checked:
                    self._meet(build, team)
                # An ending in answer to a reset belongs to an episode that is dropped.
                for batches, agents in ((endings, [] if is_reset else team.ended), (decisions, team.deciding)):
                    if agents:
                        joined, numbers = batches.setdefault(team.behavior, ([], []))
                        joined += agents
                        numbers += [agent.id * count + build.index for agent in agents]
        step = Step(self._read(endings), self._read(decisions), self._stats, is_reset)
        self._stats, self._waiting = [], {name: len(numbers) for name, (_, numbers) in decisions.items()}
        return step

    def _read(self, batches: dict[str, tuple[list[Message], list[int]]]) -> dict[str, Reports]:
        return {name: reports.read(self.behaviors[name], *batch) for name, batch in batches.items()}

    def _meet(self, build: Build, team: Team) -> None:
        behavior = reports.behavior(team)
        reports.check_agrees(self.behaviors.setdefault(behavior.name, behavior), behavior)
        self._checked.add((build, team.brain.name))

    def _check_actions(self, actions: Mapping[str, Actions]) -> None:
        if self._waiting is None:
            raise UsageError("The game is not waiting for actions; call reset() first.")
        for name, count in self._waiting.items():
            space = self.behaviors[name].action_space
            expected = [(count, spaces.continuous_size(space)), (count, len(spaces.branches(space)))]
            if (shapes := [part.shape for part in actions.get(name, ())]) != expected:
                raise UsageError(f"The actions for {name!r} have the shapes {shapes}; give {expected}.")
