"""A run against a live game: all behaviours act in each of its steps, and each learns when it has enough."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from jaxrl._base import StopTraining
from jaxrl.envs.unity.game import Game, GameClosed, check_build
from jaxrl.envs.unity.steps import Step
from jaxrl.training import signals
from jaxrl.unity import results
from jaxrl.unity.curriculum import Curriculum
from jaxrl.unity.plan import Plan
from jaxrl.unity.results import Results
from jaxrl.unity.summaries import say
from jaxrl.unity.timers import Timers
from jaxrl.unity.trainer import Trainer

Callback = Callable[[str, int, dict[str, float]], None]
"""It gets a behaviour's name, its step and the values by tag, after each summary."""

_PATIENCE_SECONDS = 0.5  # With a game that does not answer, after Ctrl-C. The run can be saved at any time in a wait.


class Loop:
    """`run` trains until every behaviour has made its `max_steps`, and leaves the `trainers` behind."""

    def __init__(self, plan: Plan, overrides: Mapping[str, Any], callback: Callback | None) -> None:
        self._plan, self._overrides, self._callback = plan, overrides, callback
        self.folder, self._timers = Results(plan.folder), Timers()
        self.trainers: dict[str, Trainer] = {}
        self._guard = signals.Guard(self._finish, self._farewell, _PATIENCE_SECONDS)
        self._is_finished = False

    def run(self) -> None:
        plan, folder = self._plan, self.folder
        folder.check(plan.resume, may_overwrite=plan.force or plan.inference)
        check_build(plan.game)
        with contextlib.ExitStack() as stack:
            options = plan.game
            if not plan.inference:  # Playing changes nothing in the folder, so it can go on beside a run.
                stack.enter_context(folder.writing())
                options = dataclasses.replace(options, log_folder=folder.logs)
            if plan.resume:
                folder.read_status()
            self._curriculum = Curriculum(plan.parameters, folder.lessons())
            stack.enter_context(self._guard)
            stack.callback(self._close)
            game = stack.enter_context(Game(options))
            try:
                self._play(game)
            except GameClosed as closed:
                if not self.trainers:
                    raise
                say(str(closed))
            except (signals.Interrupted, StopTraining):
                pass
            finally:
                self._finish()
        if self._guard.number:
            signals.pass_on(self._guard.number, self._farewell())

    def _play(self, game: Game) -> None:
        self._announce(game, list(self._curriculum.lessons))
        step = self._wait(game.reset)
        while not self._guard.number:
            self._meet(game)
            needs_reset = self._observe(game, step)
            if self.trainers and not self._plan.inference and not any(x.is_training for x in self.trainers.values()):
                return
            if needs_reset:
                step = self._wait(game.reset)
                continue
            actions = {name: self.trainers[name].act(reports) for name, reports in step.decisions.items()}
            self._timers.lap("act")
            for trainer in self.trainers.values():
                if trainer.is_checkpoint_due:
                    trainer.save()
                    self.folder.write_status(self._curriculum.lessons)
                    self._timers.lap("save")
                trainer.learn()
            self._timers.lap("start_updates")
            step = self._wait(game.step, actions)

    def _wait(self, call: Callable[..., Step], *arguments: object) -> Step:
        with self._guard.waiting():
            step = call(*arguments)
        self._timers.lap("env_step")
        return step

    def _meet(self, game: Game) -> None:
        """Give each behaviour that has just appeared a trainer."""
        if len(self.trainers) == len(game.behaviors):
            return
        new = [behavior for name, behavior in game.behaviors.items() if name not in self.trainers]
        for behavior in new:  # Before anything compiles or is written.
            results.check_name(behavior.name)
            self._plan.behavior(behavior.name)
        for behavior in new:
            period = self._plan.behavior(behavior.name).summary_freq
            say(f"Connected the behaviour {behavior.name}. After compiling, it gets a summary every {period} steps.")
            self.trainers[behavior.name] = Trainer(
                behavior, self._plan, self.folder, self._overrides, self._timers.started
            )
        if not self._plan.inference:
            self.folder.write_configuration(self._plan.configuration({x: y.plan for x, y in self.trainers.items()}))
        self._timers.lap("set_up")

    def _observe(self, game: Game, step: Step) -> bool:
        """Hand `step` to the trainers and the curriculum. The result is whether a new lesson needs a reset."""
        curriculum = self._curriculum
        for name, trainer in self.trainers.items():
            for parameter, number in curriculum.lessons.items():
                trainer.summaries.add(f"Environment/Lesson Number/{parameter}", number, "latest")
            for episode in trainer.observe(step):
                curriculum.record(name, episode.reward)
            while trainer.summaries.unread:
                summary = trainer.summaries.unread.pop(0)
                if self._callback is not None:
                    self._callback(name, *summary)
        advance = curriculum.advance({name: x.steps / x.plan.max_steps for name, x in self.trainers.items()})
        if advance.parameters:
            self._announce(game, advance.parameters)
        self._timers.lap("observe_and_finish_updates")
        return advance.needs_reset

    def _announce(self, game: Game, changed: list[str]) -> None:
        """Send all parameters to the game, and tell the user of those that have `changed`."""
        game.set_parameters(self._curriculum.samplers())
        for parameter in changed:
            name, (kind, values, _), _ = self._curriculum.lesson(parameter)
            shown = ", ".join(f"{number:g}" for number in values)
            say(f"Parameter {parameter!r} is in lesson {name!r} and has value '{kind} {shown}'.")

    def _finish(self) -> None:
        """Save the run, whatever has ended it. One behaviour's failure does not cost the others their checkpoints."""
        if self._is_finished or self._plan.inference or not self.trainers:
            return
        self._is_finished = True
        with contextlib.ExitStack() as steps:
            histories = {name: trainer.summaries.history for name, trainer in self.trainers.items()}
            steps.callback(lambda: self.folder.write_timers(self._timers.report(histories)))
            steps.callback(self._timers.lap, "save")
            steps.callback(self.folder.write_status, self._curriculum.lessons)
            for trainer in reversed(self.trainers.values()):
                if trainer.is_healthy and trainer.steps:
                    steps.callback(trainer.save, is_final=True)

    def _close(self) -> None:
        for trainer in self.trainers.values():
            trainer.close()

    def _farewell(self) -> str:
        if self._plan.inference or not any(trainer.steps for trainer in self.trainers.values()):
            return "Stopped."
        return f"Stopped. The run is saved in {self.folder.path}; add --resume to go on with it."
