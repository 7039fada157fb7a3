#!/usr/bin/env python3
"""A stand-in for a Unity build: a small game that speaks ML-Agents' protocol, to try a trainer without Unity.

    jaxrl unity trainer.yaml --env examples/unity/stand_in.py
    jaxrl unity trainer.yaml --env examples/unity/stand_in.py --env-args --game simple --discrete 1 --memory

It needs only grpcio, and `mlagents-learn` can run it too. Messages are written by hand, as protobuf's numbered fields.
"""

import argparse
import itertools
import math
import random
import struct
import uuid
import zlib
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any

PARAMETERS = uuid.UUID("534c891e-810f-11ea-a9d0-822485860400").bytes_le
PLAIN, SPATIAL = 1, 2  # What an observation's axis stands for.
OK, RESET, QUIT = 200, 1, 2

Action = tuple[Sequence[float], Sequence[int]]  # The continuous part and the discrete part.
Conversation = Generator[bytes, bytes, None]  # It yields each of the game's messages, and is sent the reply.


# Protobuf's encoding.


def varint(value: int) -> bytes:
    value &= 2**64 - 1
    return bytes((value,)) if value < 128 else bytes((value & 127 | 128,)) + varint(value >> 7)


def whole(number: int, value: int) -> bytes:
    return bytes((number << 3,)) + varint(value) if value else b""


def real(number: int, value: float) -> bytes:
    return struct.pack("<Bf", number << 3 | 5, value)


def nested(number: int, data: bytes) -> bytes:
    """A message, a string, or packed numbers."""
    return bytes((number << 3 | 2,)) + varint(len(data)) + data


def wholes(number: int, values: Iterable[int]) -> bytes:
    return nested(number, b"".join(map(varint, values)))


def reals(number: int, values: Sequence[float]) -> bytes:
    return nested(number, struct.pack(f"<{len(values)}f", *values))


def read_varint(data: bytes, position: int) -> tuple[int, int]:
    """The number at `position`, and the position after it."""
    if data[position] < 128:
        return data[position], position + 1
    rest, end = read_varint(data, position + 1)
    return data[position] & 127 | rest << 7, end


def fields(data: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number and value. A trainer sends only whole numbers and nested bytes."""
    position = 0
    while position < len(data):
        tag = data[position]
        value, position = read_varint(data, position + 1)
        if tag & 7 == 2:
            yield tag >> 3, data[position : position + value]
            position += value
        else:
            yield tag >> 3, value


def field(data: bytes, *path: int) -> Any:
    """The value that the field numbers in `path` lead to. An absent one is empty."""
    for number in path:
        data = dict(fields(data)).get(number, b"")
    return data


# ML-Agents' messages.


def sensor(name: str, shape: Sequence[int], axes: Sequence[int]) -> bytes:
    """The start of an observation, which `floats` or `png` completes."""
    return wholes(1, shape) + wholes(6, axes) + nested(8, name.encode())


def floats(values: Sequence[float]) -> bytes:
    return nested(4, reals(1, values))


def png(height: int, width: int, pictures: Iterable[bytes]) -> bytes:
    """Each of `pictures` is RGB bytes, row by row."""

    def chunk(data: bytes) -> bytes:
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    start = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    files = b""
    for picture in pictures:
        rows = b"".join(b"\0" + picture[3 * width * row : 3 * width * (row + 1)] for row in range(height))
        files += start + chunk(b"IDAT" + zlib.compress(rows, 1)) + chunk(b"IEND")
    return whole(2, 1) + nested(3, files)


def read_action(data: bytes) -> Action:
    parts, choices, position = dict(fields(data)), [], 0
    while position < len(parts.get(7, b"")):
        choice, position = read_varint(parts[7], position)
        choices.append(choice)
    return struct.unpack(f"<{len(parts.get(6, b'')) // 4}f", parts.get(6, b"")), choices


def side_messages(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The channel and the payload of each."""
    while data:
        channel, length = struct.unpack_from("<16si", data)
        yield channel, data[20 : 20 + length]
        data = data[20 + length :]


def read_parameter(payload: bytes) -> tuple[str, str, tuple[float, ...], int]:
    """An environment parameter's name, and its sampler's kind, numbers and seed."""
    (length,) = struct.unpack_from("<i", payload)
    name, rest = payload[4 : 4 + length].decode(), payload[4 + length :]
    if struct.unpack_from("<i", rest) == (0,):
        return name, "constant", struct.unpack("<f", rest[4:]), 0
    seed, kind = struct.unpack_from("<ii", rest, 4)
    count, start = (struct.unpack_from("<i", rest, 12)[0], 16) if kind == 2 else (2, 12)
    return name, ("uniform", "gaussian", "multirangeuniform")[kind], struct.unpack(f"<{count}f", rest[start:]), seed


# The games.


class Agent:
    """One agent. A game fills in `begin`, `act` and `observe`."""

    continuous = 0
    branches: Sequence[int] = ()

    def __init__(self, scene: "Scene", name: str, team: int = 0) -> None:
        self.scene, self.random, self.brain, self.id = scene, scene.random, f"{name}?team={team}", next(scene.ids)
        self.reward, self.done, self.interrupted = 0.0, False, False

    def begin(self) -> None:
        """Start an episode."""
        raise NotImplementedError

    def act(self, continuous: Sequence[float], discrete: Sequence[int]) -> None:
        """Add to `reward`, and set `done` at the episode's end, with `interrupted` if that is a step limit."""
        raise NotImplementedError

    def observe(self) -> list[bytes]:
        raise NotImplementedError

    def declaration(self) -> bytes:
        actions = whole(1, self.continuous) + whole(2, len(self.branches)) + wholes(3, self.branches)
        return nested(7, self.brain.encode()) + nested(9, actions)

    def report(self) -> bytes:
        """What has happened since its last report."""
        data = real(7, self.reward) + whole(8, self.done) + whole(9, self.interrupted) + whole(10, self.id)
        self.reward, self.done, self.interrupted = 0.0, False, False
        return data + b"".join([nested(13, each) for each in self.observe()])


class Ball(Agent):
    """Like 3DBall: tilt a platform so that a ball stays on it. A decision earns 0.1, up to 100, and a fall costs 1."""

    continuous = 2
    SENSOR = sensor("VectorSensor_size8", [8], [PLAIN])
    SECONDS, MAX_TURN, MAX_TILT, EDGE, MAX_STEPS = 0.1, math.radians(10), math.radians(30), 3.0, 1000

    def begin(self) -> None:
        self.tilt = [self.random.uniform(-self.MAX_TURN, self.MAX_TURN) for _ in "xz"]
        self.position = [self.random.uniform(-1.5, 1.5) for _ in "xz"]
        self.velocity, self.steps = [0.0, 0.0], 0
        self.gravity = self.scene.parameter("gravity", 9.81)

    def act(self, continuous: Sequence[float], discrete: Sequence[int]) -> None:
        for axis, turn in enumerate(continuous):
            self.tilt[axis] = clip(self.tilt[axis] + self.MAX_TURN * clip(turn, 1.0), self.MAX_TILT)
            self.velocity[axis] -= self.SECONDS * self.gravity * math.sin(self.tilt[axis])
            self.position[axis] += self.SECONDS * self.velocity[axis]
        self.steps += 1
        has_fallen = max(map(abs, self.position)) > self.EDGE
        self.reward += -1.0 if has_fallen else 0.1
        self.interrupted = not has_fallen and self.steps == self.MAX_STEPS
        self.done = has_fallen or self.interrupted

    def observe(self) -> list[bytes]:
        (a, b), (x, z), (u, w) = self.tilt, self.position, self.velocity
        return [self.SENSOR + floats((a / 2, b / 2, x, 1 + a * x + b * z, z, u, a * u + b * w, w))]


class Walker(Agent):
    """Like the SimpleEnvironment of ML-Agents' tests: walk along each axis to the wall that the observation names."""

    def __init__(self, scene: "Scene", name: str) -> None:
        super().__init__(scene, name)
        self.flags = scene.flags
        self.continuous = self.flags.continuous or int(not self.flags.discrete)
        self.branches = [2] * self.flags.discrete

    def begin(self) -> None:
        self.goal, self.steps = self.random.choice((-1, 1)), 0
        self.position = [0.0] * (self.continuous + len(self.branches))

    def act(self, continuous: Sequence[float], discrete: Sequence[int]) -> None:
        moves = [*continuous, *(1 if choice else -1 for choice in discrete)]
        size = self.flags.step_size
        self.position = [clip(old + clip(move, size), 1.0) for old, move in zip(self.position, moves, strict=True)]
        self.steps += 1
        self.done = min(map(abs, self.position)) == 1
        self.reward += 1.06 * self.goal * sum(self.position) / len(moves) if self.done else -0.01

    def observe(self) -> list[bytes]:
        shown, side = 0 if self.flags.memory and self.steps > 2 else self.goal, self.flags.visual
        if not side:
            return [sensor("VectorSensor_size1", [1], [PLAIN]) + floats([shown])]
        camera, size = sensor("CameraSensor", [3, side, side], [PLAIN, SPATIAL, SPATIAL]), 3 * side * side
        if self.flags.png:
            return [camera + png(side, side, [bytes([127 + 127 * shown]) * size])]
        return [camera + floats([shown] * size)]


def clip(value: float, limit: float) -> float:
    return -limit if value < -limit else limit if value > limit else value


class Scene:
    """The agents of one build. All of them decide at every step."""

    def __init__(self, flags: argparse.Namespace, seed: int) -> None:
        self.flags, self.random, self.ids = flags, random.Random(seed), itertools.count()
        self.parameters: dict[str, tuple[str, Sequence[float]]] = {}
        self.reports: dict[str, list[bytes]] = defaultdict(list)
        self.deciding: dict[str, list[Agent]] = defaultdict(list)
        self.declarations: dict[str, bytes] = {}  # Each brain's, and nothing once it has been sent.
        self.agents = self.populate()

    def populate(self) -> list[Agent]:
        kind, name, count = (Ball, "3DBall", 12) if self.flags.game == "ball" else (Walker, "Simple", 1)
        return [kind(self, self.flags.name or name) for _ in range(self.flags.agents or count)]

    def parameter(self, name: str, default: float) -> float:
        """A draw of an environment parameter."""
        kind, values = self.parameters.get(name, ("constant", [default]))
        if kind == "constant":
            return values[0]
        if kind == "gaussian":
            return self.random.gauss(*values)
        intervals = list(zip(values[::2], values[1::2], strict=True))
        return self.random.uniform(*self.random.choices(intervals, [high - low + 1e-9 for low, high in intervals])[0])

    def listen(self, channel: bytes, payload: bytes) -> None:
        if channel == PARAMETERS:
            name, kind, values, _ = read_parameter(payload)
            self.parameters[name] = kind, values

    def reset(self) -> None:
        for agent in self.agents:
            agent.begin()
            self.report(agent)

    def step(self, actions: dict[Agent, Action]) -> None:
        for agent, action in actions.items():
            agent.act(*action)
            if agent.done:
                self.report(agent)
                agent.begin()
            self.report(agent)

    def report(self, agent: Agent) -> None:
        if agent.brain not in self.declarations:
            self.declarations[agent.brain] = nested(5, agent.declaration())
        if not agent.done:
            self.deciding[agent.brain].append(agent)
        self.reports[agent.brain].append(agent.report())

    def side_channels(self) -> bytes:
        return b""

    def answer(self, reply: bytes) -> bytes | None:
        """Carry out the trainer's reply. Returns the next message, or None when it is time to quit."""
        parts = dict(fields(reply))
        order = list(fields(field(parts.get(3, b""), 1)))
        command, deciding = dict(order).get(4), self.deciding
        if field(parts[1], 1) != OK or command == QUIT:
            return None
        self.reports, self.deciding = defaultdict(list), defaultdict(list)
        for channel, payload in side_messages(dict(order).get(5, b"")):
            self.listen(channel, payload)
        if command == RESET:
            self.reset()
        else:
            given = {field(entry, 1).decode(): field(entry, 2) for number, entry in order if number == 1}
            self.step(
                {
                    agent: read_action(action)
                    for brain, agents in deciding.items()
                    for agent, (_, action) in zip(agents, fields(given[brain]), strict=True)
                }
            )
        return self.message()

    def message(self) -> bytes:
        step = b"".join(
            nested(2, nested(1, brain.encode()) + nested(2, b"".join([nested(1, each) for each in reports])))
            for brain, reports in self.reports.items()
        )
        new, self.declarations = b"".join(self.declarations.values()), dict.fromkeys(self.declarations, b"")
        return status(OK) + nested(2, nested(1, step + nested(3, self.side_channels())) + (new and nested(2, new)))


# The connection.


def status(code: int) -> bytes:
    return nested(1, whole(1, code))


def hello(version: str = "1.5.0") -> bytes:
    capabilities = b"".join(whole(number, True) for number in (1, 2, 3, 4, 6, 7))
    init = nested(1, b"StandIn") + nested(2, version.encode()) + nested(7, b"3.0.0") + nested(8, capabilities)
    return status(OK) + nested(2, nested(2, init))


def converse(flags: argparse.Namespace) -> Conversation:
    welcome = yield hello()
    if field(welcome, 1, 1) == OK:
        scene, message = Scene(flags, seed=field(welcome, 3, 2, 1) or 0), status(OK)
        while message:
            message = scene.answer((yield message))


def dial(port: int, conversation: Conversation) -> None:
    """Hold the conversation with the trainer at `port`, until either side ends it."""
    import grpc

    options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
    with grpc.insecure_channel(f"127.0.0.1:{port}", options) as channel:
        exchange = channel.unary_unary("/communicator_objects.UnityToExternalProto/Exchange")
        try:
            message = next(conversation)
            while True:
                message = conversation.send(exchange(message))
        except StopIteration:
            pass
        except grpc.RpcError:
            raise SystemExit(f"No trainer answers on port {port}.") from None


def parser() -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    flags.add_argument("--mlagents-port", type=int, default=5004, help="the trainer's port (default: the Editor's)")
    flags.add_argument("--game", choices=["ball", "simple"], default="ball")
    flags.add_argument("--name", help="the behaviour's name (default: 3DBall or Simple)")
    flags.add_argument("--agents", type=int, help="how many (default: 12 for ball, 1 for simple)")
    simple = flags.add_argument_group("the simple game")
    simple.add_argument("--continuous", type=int, default=0, help="continuous actions (default: 1, unless --discrete)")
    simple.add_argument("--discrete", type=int, default=0, help="branches of two choices")
    simple.add_argument("--step-size", type=float, default=0.2, help="the longest move; the walls are at 1 and -1")
    simple.add_argument("--memory", action="store_true", help="hide the goal after two steps")
    simple.add_argument("--visual", type=int, nargs="?", const=20, metavar="SIDE", help="show the goal as an image")
    simple.add_argument("--png", action="store_true", help="compress that image")
    return flags


if __name__ == "__main__":
    known, _ = parser().parse_known_args()  # Unity's own flags, such as -nographics, mean nothing here.
    dial(known.mlagents_port, converse(known))
