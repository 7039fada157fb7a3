"""The `.demo` files that Unity's Demonstration Recorder writes."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxrl import spaces
from jaxrl._base import Action, Observation, UsageError, extras
from jaxrl.backend import memory
from jaxrl.envs.unity import decoding, messages
from jaxrl.envs.unity.messages import Message
from jaxrl.spaces import Space

TIMINGS = ("auto", "before", "after")
"""Whether the action in a record was taken before its observation or after it."""

_VERSIONS = (0, 1)
_BRAIN_AT = 33  # The header is written last, into the room that is left for it.


class Recording(NamedTuple):
    """N decisions: the `obs` [N, ...], the `action` [N, ...] taken there, and whether it `ended` [N] an episode."""

    obs: Observation
    action: Action
    ended: np.ndarray
    observation_space: Space | None
    action_space: Space | None


def read(path: Path, timing: str) -> Recording:
    """The decisions in a file, for one of the `TIMINGS`."""
    extras.require("google.protobuf", "unity", "Reading a .demo file")
    try:
        return _decisions(*_messages(memoryview(path.read_bytes())), timing)
    except UsageError as error:
        raise UsageError(f"{path} cannot be read as a .demo file: {str(error).rstrip('.')}.") from None


def _messages(data: memoryview) -> tuple[Message, list[Message]]:
    """The brain and the records. Real files have stray bytes after those."""
    header, _ = _delimited("DemoHeader", data, 0)
    if header.version not in _VERSIONS:
        raise UsageError(f"its version is {header.version}, and ML-Agents writes 0 or 1")
    if header.records < 1:
        raise UsageError("its header counts no steps, as when Unity has not closed the recording")
    (brain, position), records = _delimited("Brain", data, _BRAIN_AT), []
    for _ in range(header.records):
        record, position = _delimited("DemoRecord", data, position)
        records.append(record)
    return brain, records


def _delimited(name: str, data: memoryview, position: int) -> tuple[Message, int]:
    """The message at `position`, which follows its length as a varint, and the position after it."""
    length = 0
    for count, byte in enumerate(data[position : position + 5]):
        length |= (byte & 127) << 7 * count
        if byte < 128:
            if (end := position + count + 1 + length) <= len(data):
                return messages.parse(name, data[end - length : end]), end
            break
    raise UsageError(f"it is cut short in the message at byte {position:,}")


def _decisions(brain: Message, records: list[Message], timing: str) -> Recording:
    acts, observes = decoding.action_space(brain), decoding.observation_space(records[0].agent)
    needed = 4 * len(records) * sum(leaf.size for leaf in spaces.leaves(observes))
    if needed > (room := memory.room_for_runs(1)):
        raise UsageError(f"its observations take {needed / 1e9:,.1f} GB, and there are {room / 1e9:,.1f} GB of memory")
    actions = [decoding.action(record.action, acts) for record in records]
    done = [record.agent.done for record in records]
    # Early releases wrote a record once its action was known, and so left the last one without.
    if timing == "before" or (timing == "auto" and actions[-1] is not None):
        actions = _moved_back(actions, done)
    taken = {time: action for time, action in enumerate(actions) if action is not None}
    if not taken:
        raise UsageError("none of its observations has an action")
    obs = [decoding.observation(records[time].agent, observes) for time in taken]
    ended = np.array([time + 1 not in taken or done[time + 1] for time in taken])
    ended[-1] = any(done[max(taken) + 1 :])
    return Recording(
        spaces.join(observes, map(np.stack, zip(*obs, strict=True))),
        spaces.join(acts, map(np.stack, zip(*taken.values(), strict=True))),
        ended,
        observes,
        acts,
    )


def _moved_back(actions: list[list[np.ndarray] | None], done: list[bool]) -> list[list[np.ndarray] | None]:
    """The action taken at each record's observation, where each record holds the one before. None where unknown.

    When an episode ends, Unity's recorder repeats the last record's action and loses the new one. So an ending's
    action counts only in a file where some ending has one of its own.
    """
    pairs = [(actions[t - 1], actions[t]) for t in range(1, len(done)) if done[t] and not done[t - 1]]
    joined = [(np.concatenate(old), np.concatenate(new)) for old, new in pairs if old and new]
    records_endings = any(new.any() and (new != old).any() for old, new in joined)
    later = zip(done, done[1:], actions[1:], strict=False)
    return [None if over or (ends and not records_endings) else action for over, ends, action in later] + [None]
