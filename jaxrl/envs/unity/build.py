"""The conversation with one Unity process: the handshake, and then a reply to each of its messages."""

import re
from typing import NamedTuple

from jaxrl._base import GameError, UsageError
from jaxrl.envs.unity import messages, side_channels
from jaxrl.envs.unity.link import Link
from jaxrl.envs.unity.messages import Message
from jaxrl.envs.unity.options import GameOptions
from jaxrl.envs.unity.steps import Actions, Stat

_VERSION, _PACKAGE_VERSION = "1.5.0", "1.1.0"
_CAPABILITIES = ("base", "joined_pngs", "channel_mapping", "hybrid_actions", "variable_length", "groups")
_OK, _RESET = 200, 1


class GameClosed(GameError):
    """The game has quit on purpose, as when the Editor's Stop is pressed."""


class Team(NamedTuple):
    """The agents of one `brain` that report in one message. A brain's name is its behaviour's, and `?team=0`."""

    behavior: str
    brain: Message
    ended: list[Message]
    deciding: list[Message]


class Build:
    """Build `index`, or the Editor.

    Attributes:
        teams: those in its last message.
        stats: what it has recorded, until the caller clears it.
        outbox: side-channel data for its next reply.
        owes_message: whether `receive` is due, and not a reply.
        has_reported: whether it has ever come as far as a step.
    """

    def __init__(self, link: Link, options: GameOptions, index: int, outbox: bytes) -> None:
        self.link, self.index, self.outbox = link, index, outbox
        self.name = name(options, index)
        self.teams: list[Team] = []
        self.stats: list[Stat] = []
        self.owes_message, self.has_reported = True, False
        self._options = options
        self._brains: dict[str, Message] = {}
        self._version: tuple[int, ...] = ()
        self._is_connected = False

    def receive(self) -> None:
        """Wait for its next message. The first time, that is the end of the handshake."""
        try:
            if not self._version:
                self._greet(self._output().init)
            output = self._output()
            if self._is_connected:
                self._read(output)
        except UsageError as error:
            raise malformed(self.name, error) from None
        self.owes_message, self._is_connected = False, True

    def reset(self) -> None:
        self._send(messages.new("Exchange", input={"step": {"command": _RESET}}))

    def act(self, actions: list[tuple[Team, Actions]]) -> None:
        reply = messages.new("Exchange")
        for team, (continuous, discrete) in actions:
            add = reply.input.step.behaviors.add(name=team.brain.name).value.actions.add
            for numbers, choices in zip(continuous.tolist(), discrete.tolist(), strict=True):
                if self._version < (1, 3):
                    add(joined=numbers + choices)
                else:
                    add(continuous=numbers, discrete=choices)
        self._send(reply)

    def _send(self, reply: Message) -> None:
        reply.header.status = _OK
        reply.input.step.side_channels, self.outbox = self.outbox, b""
        self.owes_message = True
        self.link.send(reply.SerializeToString())

    def _output(self) -> Message:
        message = messages.parse("Exchange", self.link.receive())
        if not message.header.status:
            raise UsageError("it has no status")
        if message.header.status != _OK:
            raise GameClosed(f"{self.name} has quit.")
        return message.output

    def _greet(self, hello: Message) -> None:
        if not (version := re.match(r"(\d{1,9})\.(\d{1,9})", hello.version)):
            raise UsageError("it opens without a protocol version")
        if version[1] != _VERSION[0]:
            raise GameError(
                f"{self.name} speaks version {hello.version[:20]!r} of ML-Agents' protocol, and jaxrl speaks "
                f"{_VERSION}; use a com.unity.ml-agents package whose protocol is 1.x."
            )
        init = {
            "seed": self._options.seed + self.index,
            "version": _VERSION,
            "package_version": _PACKAGE_VERSION,
            "capabilities": dict.fromkeys(_CAPABILITIES, True),
            "num_areas": self._options.num_areas,
        }
        self._version = int(version[1]), int(version[2])
        self._brains |= {brain.name: brain for brain in hello.brains}
        self.link.send(messages.new("Exchange", header={"status": _OK}, input={"init": init}).SerializeToString())

    def _read(self, output: Message) -> None:
        if not output.HasField("step"):
            raise UsageError("it holds no step, as when a second game dials the same port")
        for brain in output.init.brains:
            self._brains[brain.name] = brain
        step, self.teams, self.has_reported = output.step, [], True
        for entry in step.behaviors:
            if agents := entry.value.agents[:]:
                if entry.name not in self._brains:
                    raise UsageError(f"it has agents of {entry.name!r}, whose actions it has not declared")
                team = Team(entry.name.partition("?")[0], self._brains[entry.name], [], [])
                for agent in agents:
                    (team.ended if agent.done else team.deciding).append(agent)
                self.teams.append(team)
        if data := step.side_channels:
            # One build's latest value would hide another's, so ML-Agents takes the first build's.
            self.stats += [each for each in side_channels.stats(data) if each.aggregation != "latest" or not self.index]


def name(options: GameOptions, index: int) -> str:
    """What an error calls build `index`, at the start of a sentence."""
    if options.env_path is None:
        return "The Unity Editor"
    return f"The build {options.env_path}" + (f" (number {index})" if options.num_envs > 1 else "")


def malformed(sender: str, clause: object) -> GameError:
    return GameError(f"{sender} has sent a message that cannot be read: {clause}.")
