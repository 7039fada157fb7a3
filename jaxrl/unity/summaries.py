"""A behaviour's statistics under ML-Agents' tags, for the console and for TensorBoard."""

import collections
import textwrap
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl._base import extras
from jaxrl.experience.unity.trajectories import Episode

RETURN, GROUP_RETURN = "Environment/Cumulative Reward", "Environment/Group Cumulative Reward"
_LENGTH = "Environment/Episode Length"
_TAGS = {
    "policy_loss_size": "Losses/Policy Loss",
    "actor_loss": "Losses/Policy Loss",
    "value_loss": "Losses/Value Loss",
    "q1_loss": "Losses/Q1 Loss",
    "q2_loss": "Losses/Q2 Loss",
    "learning_rate": "Policy/Learning Rate",
    "clip_range": "Policy/Epsilon",
    "entropy_coefficient": "Policy/Beta",
    "continuous_temperature": "Policy/Continuous Entropy Coeff",
    "discrete_temperature": "Policy/Discrete Entropy Coeff",
    "curiosity/forward_loss": "Losses/Curiosity Forward Loss",
    "curiosity/inverse_loss": "Losses/Curiosity Inverse Loss",
    "gail/loss": "Losses/GAIL Loss",
    "gail/policy_estimate": "Policy/GAIL Policy Estimate",
    "gail/expert_estimate": "Policy/GAIL Expert Estimate",
    "gail/gradient_penalty": "Policy/GAIL Grad Mag Loss",
    "gail/beta": "Policy/GAIL Beta",
    "gail/kl": "Policy/GAIL KL Loss",
    "rnd/loss": "Losses/RND Loss",
    "behavioral_cloning/error": "Losses/Pretraining Loss",
}
_TAGS_BY_STREAM = {"reward": "Reward", "value_estimate": "Value Estimate", "value": "Value"}


class Summaries:
    """Gathers numbers by tag, and writes their means at each summary.

    Attributes:
        history: for each tag, the step and the value of every summary so far.
        unread: the step and the values by tag of each summary, until their reader removes them.
    """

    def __init__(self, name: str, events: "Events | None", started: float) -> None:
        self.name, self._events, self._started = name, events, started
        self.history: dict[str, list[tuple[int, float]]] = collections.defaultdict(list)
        self.unread: list[tuple[int, dict[str, float]]] = []
        self._values: dict[str, list[float]] = collections.defaultdict(list)
        self._aggregations: dict[str, str] = {}
        self._signal_tags: set[str] = set()

    def add(self, tag: str, value: float, aggregation: str = "mean") -> None:
        """`aggregation` is "mean", "latest", "sum", or "histogram" for a mean with a histogram beside it."""
        if aggregation == "latest":
            self._values[tag].clear()
        self._values[tag].append(value)
        self._aggregations[tag] = aggregation

    def add_episode(self, episode: Episode, strength: float) -> None:
        self.add(RETURN, episode.reward, "histogram")
        self.add(_LENGTH, episode.length - 1)  # ML-Agents does not count the last decision.
        self.add("Policy/Extrinsic Reward", strength * (episode.reward + (episode.group_reward or 0.0)))
        if episode.group_reward is not None:
            self.add(GROUP_RETURN, episode.group_reward, "histogram")

    def add_update(self, metrics: Mapping[str, float]) -> None:
        """The metrics of a user's own add-on or loss keep their names."""
        for name, value in metrics.items():
            stream, _, kind = name.partition("/")
            if kind in _TAGS_BY_STREAM:
                self.add(tag := f"Policy/{stream.capitalize()} {_TAGS_BY_STREAM[kind]}", value)
                self._signal_tags |= {tag} if kind == "reward" else set()
            elif name in _TAGS or (kind and name != "behavioral_cloning/loss"):
                self.add(_TAGS.get(name, name), value)

    def write(self, step: int, is_training: bool) -> None:
        gathered, self._values = self._values, collections.defaultdict(list)
        # An update gives a reward signal's mean for each step, and ML-Agents plots its sum over an episode.
        for tag in self._signal_tags & gathered.keys():
            per_step = np.mean(gathered.pop(tag))
            gathered |= {tag: [per_step * (np.mean(gathered[_LENGTH]) + 1)]} if _LENGTH in gathered else {}
        self.unread.append((step, means := {}))
        for tag, values in gathered.items():
            value = means[tag] = float((np.sum if self._aggregations[tag] == "sum" else np.mean)(values))
            self.history[tag].append((step, value))
            if self._events is not None:
                self._events.add_scalar(tag, value, step)
                if self._aggregations[tag] == "histogram":
                    self._events.add_histogram(f"{tag}_hist", values, step)
        if self._events is not None:
            self._events.flush()
        parts = [self.name, f"Step: {step}", f"Time Elapsed: {time.monotonic() - self._started:.3f} s"]
        say(". ".join([*parts, *_about_returns(gathered), "Training." if is_training else "Not Training."]))


def _about_returns(values: Mapping[str, list[float]]) -> list[str]:
    if RETURN not in values:
        return ["No episode was completed since last summary"]
    mean = f"Mean Reward: {np.mean(values[RETURN]):.3f}"
    if GROUP_RETURN in values:
        return [mean, f"Mean Group Reward: {np.mean(values[GROUP_RETURN]):.3f}"]
    return [mean, f"Std of Reward: {np.std(values[RETURN]):.3f}"]


def say(line: str) -> None:
    """Print a line as `mlagents-learn` does, so that scripts that read its output can read ours."""
    print("[INFO]", "".join(letter if letter.isprintable() else " " for letter in line), flush=True)


class Events:
    """A TensorBoard event file in `folder`. Its scalars are of the plain kind that PyTorch and ML-Agents write.

    TensorBoard hides what earlier files have logged from the step `start` on, as a killed run leaves it.
    """

    def __init__(self, folder: Path, start: int) -> None:
        self._event, self._summary, self._tensors, writer = (
            extras.require(f"tensorboard.{module}", "unity", "Writing TensorBoard files")
            for module in (
                "compat.proto.event_pb2",
                "compat.proto.summary_pb2",
                "plugins.text.summary_v2",
                "summary.writer.event_file_writer",
            )
        )
        self._writer = writer.EventFileWriter(str(folder))
        if start:
            self._add(start + 1, session_log=self._event.SessionLog(status=self._event.SessionLog.START))

    def add_scalar(self, tag: str, value: float, step: int) -> None:
        self._add(step, summary=self._summary.Summary(value=[{"tag": tag, "simple_value": value}]))

    def add_histogram(self, tag: str, values: list[float], step: int) -> None:
        if (array := np.array(values, np.float64)[np.isfinite(values)]).size:
            counts, edges = np.histogram(array.astype(np.float32).astype(np.float64), bins=30)
            totals = {"min": array.min(), "max": array.max(), "sum": array.sum(), "sum_squares": array @ array}
            histogram = totals | {"num": array.size, "bucket_limit": edges[1:].tolist(), "bucket": counts.tolist()}
            self._add(step, summary=self._summary.Summary(value=[{"tag": tag, "histo": histogram}]))

    def add_text(self, tag: str, text: str, step: int) -> None:
        """TensorBoard reads text as Markdown, in which an indented block is shown as it is."""
        self._add(step, summary=self._tensors.text_pb(f"{tag}/text_summary", textwrap.indent(text, "    ")))

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()

    def _add(self, step: int, **content: Any) -> None:
        self._writer.add_event(self._event.Event(wall_time=time.time(), step=step, **content))
