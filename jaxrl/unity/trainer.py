"""One behaviour in a run: it acts, counts its steps, learns, and writes its summaries and checkpoints."""

import collections
import contextlib
import os
import warnings
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import yaml

from jaxrl._base import UsageError
from jaxrl.envs.unity.env import UnityEnv, spec_of
from jaxrl.envs.unity.steps import Actions, Behavior, Reports, Step
from jaxrl.experience.unity.player import Player
from jaxrl.experience.unity.trajectories import Cutter, Episode
from jaxrl.policies import Policy
from jaxrl.unity import agents, results, saved_state, takeover
from jaxrl.unity.learner import Learner
from jaxrl.unity.plan import Plan
from jaxrl.unity.results import Results
from jaxrl.unity.summaries import Events, Summaries, say

_RECENT_EPISODES = 100  # Their mean return is listed with a checkpoint.


class Trainer:
    """For each step of the game, call `observe`, then `act` if the behaviour has decisions to make, and then `learn`.

    Attributes:
        steps: the decisions in all trajectories so far, as ML-Agents counts them.
        is_healthy: false while the state is in an update, and for good once that has failed. It is then never saved.
    """

    def __init__(
        self, behavior: Behavior, run: Plan, folder: Results, overrides: Mapping[str, Any], started: float
    ) -> None:
        name = behavior.name
        self.name, self.plan, self._folder, self._only_plays = name, run.behavior(name), folder, run.inference
        if not (run.file.trainers or run.file.defaults):
            warnings.warn(f"No trainer file lists {name}, so it gets ML-Agents' default settings.", stacklevel=2)
        if self.plan.deterministic and not run.inference:
            warnings.warn(f"{name} acts deterministically, so it does not explore and will hardly learn.", stacklevel=2)
        layer = self.plan.layer | ({"steps": 1} if run.inference else {})  # Playing needs no room for replay.
        agent = agents.build(UnityEnv(spec_of(behavior)), layer, overrides)
        seed = run.game.seed << 32 | zlib.crc32(name.encode())  # Two behaviours do not start alike.
        self._learner, self.steps, self.is_healthy = Learner(agent, seed), 0, True
        self._load(run)
        self._player, self._cutter = Player(agent.env_spec, seed + self.steps), Cutter(self.plan.time_horizon)
        self._use_latest_policy()
        self._returns: collections.deque[float] = collections.deque(maxlen=_RECENT_EPISODES)
        self._saved_at, self._events = self.steps, None
        if not run.inference:
            self._events = Events(folder.open_behavior(name, is_new=not run.resume), self.steps)
            self._events.add_text("Hyperparameters", yaml.safe_dump(self.plan.section, sort_keys=False), self.steps)
        self.summaries = Summaries(name, self._events, started)

    @property
    def is_training(self) -> bool:
        return not self._only_plays and self.steps <= self.plan.max_steps

    @property
    def is_checkpoint_due(self) -> bool:
        interval = self.plan.checkpoint_interval
        return self.is_training and self.steps // interval > self._saved_at // interval

    @property
    def policy(self) -> Policy:
        return self._learner.agent.policy(self._learner.state)

    def observe(self, step: Step) -> list[Episode]:
        """Take in a step of the game. The result has the episodes that ended in it."""
        self._finish_updates()
        for stat in step.stats:
            self.summaries.add(*stat)
        episodes, period = [], self.plan.summary_freq
        for rows, episode in self._cutter.cut(self._player.observe(step), step.is_reset):
            if (self.steps + len(rows)) // period > self.steps // period:
                self.summaries.write((self.steps + len(rows)) // period * period, self.is_training)
            self.steps += len(rows)
            if self.is_training:
                self._learner.add(rows)
            if episode is not None:
                self.summaries.add_episode(episode, self._learner.agent.reward_strength)
                self._returns.append(episode.reward)
                episodes.append(episode)
        return episodes

    def act(self, reports: Reports) -> Actions:
        actions = self._player.act(reports)
        self.summaries.add("Policy/Entropy", self._player.entropy)
        return actions

    def learn(self) -> None:
        if self.is_training:
            self.is_healthy = False
            self._learner.learn()
            self.is_healthy = True

    def save(self, is_final: bool = False) -> None:
        """Write a checkpoint and its file for Unity. The final one also becomes `Name.onnx`."""
        self._finish_updates()
        learner, folder, name, steps = self._learner, self._folder, self.name, self.steps
        signals, path = list(self.plan.section["reward_signals"]), folder.numbered(name, steps, ".pt")
        saved_state.write(learner.agent, learner.state, steps, signals, path)
        results.copy(path, folder.checkpoint(name))
        if self.plan.saves_replay:
            saved_state.write_replay(learner.state.replay, path.with_name(saved_state.REPLAY))
        takeover.write_onnx(self.policy, path.with_suffix(".onnx"))
        reward = float(np.mean(self._returns)) if self._returns else None
        folder.list_checkpoint(name, steps, reward, self.plan.keep_checkpoints, is_final)
        self._saved_at = steps
        say(f"Exported {folder.model(name) if is_final else path.with_suffix('.onnx')}")

    def close(self) -> None:
        if self._events is not None:
            self._events.close()

    def _finish_updates(self) -> None:
        if self._learner.is_learning:
            self.is_healthy = False
            for metrics in self._learner.finish():
                self.summaries.add_update(metrics)
            self._use_latest_policy()
            self.is_healthy = True

    def _use_latest_policy(self) -> None:
        policy, critic = self._learner.agent.acting(self._learner.state)
        self._player.use(policy, critic, self.plan.deterministic)

    def _load(self, run: Plan) -> None:
        """A run that is resumed goes on from its own checkpoint, even if the file still has an `init_path`."""
        learner, latest = self._learner, self._folder.checkpoint(self.name)
        resumes = run.resume and latest.exists()
        if (path := latest if resumes else self.plan.start) is None:
            if run.inference and latest.exists():
                warnings.warn(f"{self.name} plays with new weights; add --resume to play {latest}.", stacklevel=2)
            elif run.resume or run.inference:
                why = f"there is no {latest}" if run.resume else "neither --resume nor --initialize-from is given"
                warnings.warn(f"{self.name} starts with new weights, since {why}.", stacklevel=2)
            return
        if not os.path.isfile(path):
            raise UsageError(
                f"{self.name} cannot start from {path}, which is not a file; give a checkpoint that exists."
            )
        with contextlib.ExitStack() as stack:
            if run.inference:  # Only the actor matters then.
                stack.enter_context(warnings.catch_warnings(action="ignore"))
            learner.state, self.steps = saved_state.read(learner.agent, learner.state, path, resumes)
        if resumes and self.plan.saves_replay and not run.inference:
            learner.state = saved_state.read_replay(learner.state, path.with_name(saved_state.REPLAY))
        say(f"Resuming {self.name} from step {self.steps}." if resumes else f"Initializing {self.name} from {path}.")
        if not (run.inference or self.is_training):
            say(f"{self.name} has made its max_steps of {self.plan.max_steps}; raise that to train it further.")
