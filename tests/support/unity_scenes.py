"""The stand-in game with what only tests need: any shapes, staggered agents, statistics, a log, faults and recordings.

It runs as a script, and imports neither jaxrl nor NumPy. `tests.support.unity_game` is the way to use it.
"""

import json
import math
import os
import random
import struct
import sys
import time
import uuid
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[2])

from examples.unity import stand_in
from examples.unity.stand_in import OK, PLAIN, SPATIAL, field, floats, nested, real, reals, status, whole, wholes

ENGINE = uuid.UUID("e951342c-4f7e-11ea-b238-784f4387d1f7").bytes_le
STATS = uuid.UUID("a1d8f7b7-cec8-50f9-b78b-d3e165a78520").bytes_le
FAULTS = ["crash", "hang", "quit", "malformed", "nan", "reward", "shape", "mask", "side-channel", "deaf", "silent"]
BEHAVIOR = {
    "obs": ["4"],  # Sizes, such as "8", after an optional kind: goal, entities, chw, hwc, png-chw or png-hwc.
    "continuous": 0,
    "branches": [],
    "agents": 3,  # In each team.
    "teams": [0],
    "masks": False,
    "group": False,
    "late": 0,  # The step at which its agents appear.
    "episode": [5, 15],  # The least and the most decisions.
    "interrupt": 0.3,  # The share of episodes that a step limit ends.
    "period": 1,  # An agent decides every 1 to `period` ticks.
    "vanish": 0.0,  # The chance that an agent is disabled at a tick of its own. It returns later, with a new id.
}


class Noise(stand_in.Agent):
    """Sees and earns random numbers, whatever it does."""

    def __init__(self, scene, spec, team):
        super().__init__(scene, spec["name"], team)
        self.spec, self.continuous, self.branches = spec, spec["continuous"], spec["branches"]
        self.group = team + 1 if spec["group"] else 0
        self.wait, self.is_present, self.allowed = 0, False, None

    def begin(self):
        self.left = self.random.randint(*self.spec["episode"])

    def act(self, continuous, discrete):
        assert len(continuous) == self.continuous and len(discrete) == len(self.branches), "An action's size is wrong."
        assert all(map(math.isfinite, continuous)), "An action is not finite."
        assert all(choice in allowed for choice, allowed in zip(discrete, self.allowed, strict=True)), "It is blocked."
        self.reward += self.random.uniform(-1, 1)
        self.left -= 1
        self.done = not self.left
        self.interrupted = self.done and self.random.random() < self.spec["interrupt"]

    def observe(self):
        return [self._sense(f"sensor{index}", text) for index, text in enumerate(self.spec["obs"])]

    def report(self):
        self.allowed, extra = [range(size) for size in self.branches], b""
        if self.spec["masks"]:
            self.allowed = [self.random.sample(each, self.random.randint(1, len(each))) for each in self.allowed]
            pairs = zip(self.branches, self.allowed, strict=True)
            extra += wholes(11, [choice not in allowed for size, allowed in pairs for choice in range(size)])
        if self.group:
            extra += whole(14, self.group) + real(15, self.random.random())
        return super().report() + extra

    def _sense(self, name, text):
        kind, _, sizes = str(text).rpartition(":")
        shape = [int(size) for size in sizes.split("x")]
        axes = {"entities": [4, PLAIN], "chw": [PLAIN, SPATIAL, SPATIAL], "hwc": [SPATIAL, SPATIAL, PLAIN]}
        start = stand_in.sensor(name, shape, axes.get(kind.removeprefix("png-"), [PLAIN] * len(shape)))
        if kind.startswith("png"):
            height, width, channels = shape if kind == "png-hwc" else (*shape[1:], shape[0])
            pictures = [self.random.randbytes(3 * height * width) for _ in range(0, channels, 3)]
            mapping = [0, 0, 0] if channels == 1 else [*range(channels), *[-1] * (-channels % 3)]
            return start + stand_in.png(height, width, pictures) + wholes(5, mapping)
        if len(shape) == 3:
            return start + floats([byte / 255 for byte in self.random.randbytes(math.prod(shape))])
        return start + whole(7, kind == "goal") + floats([self.random.uniform(-1, 1) for _ in range(math.prod(shape))])


class Scene(stand_in.Scene):
    """The stand-in's own games, with statistics, a log and faults."""

    steps = 0

    def listen(self, channel, payload):
        super().listen(channel, payload)
        if channel == stand_in.PARAMETERS:
            name, kind, values, seed = stand_in.read_parameter(payload)
            log(self.flags, "parameter", name=name, kind=kind, values=values, seed=seed)
        elif channel == ENGINE:
            name = ["resolution", "quality_level", "time_scale", "target_frame_rate", "capture_frame_rate"][payload[0]]
            values = struct.unpack({"resolution": "<ii", "time_scale": "<f"}.get(name, "<i"), payload[4:])
            log(self.flags, "engine", name=name, values=values)

    def reset(self):
        log(self.flags, "reset")
        self.begin()

    def step(self, actions):
        self.steps += 1
        for agent, (continuous, discrete) in actions.items():
            log(self.flags, "action", brain=agent.brain, id=agent.id, continuous=continuous, discrete=discrete)
        self.advance(actions)

    def begin(self):
        super().reset()

    def advance(self, actions):
        super().step(actions)

    def report(self, agent):
        facts = {"brain": agent.brain, "id": agent.id, "reward": agent.reward, "done": agent.done}
        facts["interrupted"] = agent.interrupted
        super().report(agent)
        if self.flags.log:
            sensors = [value for number, value in _fields(self.reports[agent.brain][-1]) if number == 13]
            packed = [field(each, 4, 1) for each in sensors]
            log(self.flags, "report", obs=[struct.unpack(f"<{len(each) // 4}f", each) for each in packed], **facts)

    def side_channels(self):
        """Each aggregation gets the number of steps so far, after a message on a channel that no trainer knows."""
        if not self.flags.stats:
            return b""
        tags = [b"Game/Mean", b"Game/Latest", b"Game/Sum", b"Game/Histogram"]
        payloads = [struct.pack(f"<i{len(tag)}sfi", len(tag), tag, self.steps, kind) for kind, tag in enumerate(tags)]
        messages = [(bytes(16), b"unknown"), *((STATS, payload) for payload in payloads)]
        return b"".join(channel + struct.pack("<i", len(payload)) + payload for channel, payload in messages)

    def message(self):
        fault = due_fault(self.flags) if self.steps == self.flags.fault_at else None
        if fault == "crash":
            raise SystemExit("The stand-in crashes on purpose.")
        if fault == "hang":
            hang(self.flags)
        if fault in ("nan", "reward", "shape", "mask"):
            self._spoil(fault)
        if fault == "side-channel":
            self.side_channels = lambda: STATS + struct.pack("<i", 99)
        message = super().message()
        return {"quit": status(400), "malformed": message[:-3]}.get(fault, message)

    def _spoil(self, fault):
        """Change the last report. Of two values for one field, protobuf takes the later."""
        reports = list(self.reports.values())[-1]
        if fault == "nan":
            packed = field(dict(_fields(reports[-1]))[13], 4, 1)
            reports[-1] = reports[-1].replace(packed, packed[:-4] + struct.pack("<f", math.nan))
        else:
            sensor = nested(13, stand_in.sensor("new", [1], [PLAIN]) + floats([0]))
            reports[-1] += {"reward": real(7, math.inf), "shape": sensor, "mask": wholes(11, [0] * 99)}[fault]


class NoiseScene(Scene):
    """The agents that `--behavior` describes, each at its own ticks."""

    def populate(self):
        specs = [BEHAVIOR | json.loads(text) for text in self.flags.behavior]
        return [Noise(self, spec, team) for spec in specs for team in spec["teams"] for _ in range(spec["agents"])]

    def begin(self):
        for agent in self.agents:
            agent.wait, agent.is_present = self.random.randrange(agent.spec["period"]), False
            agent.reward, agent.done, agent.interrupted = 0.0, False, False
        self.advance({})

    def advance(self, actions):
        for agent, action in actions.items():
            agent.act(*action)
        while not self.reports:
            for agent in self.agents:
                if self.steps >= agent.spec["late"]:
                    self._tick(agent)

    def _tick(self, agent):
        if has_ended := agent.done:  # Unity reports an ending at once, and the next decision when its tick comes.
            self.report(agent)
            agent.begin()
        if agent.wait:
            agent.wait -= 1
        elif agent.is_present and not has_ended and self.random.random() < agent.spec["vanish"]:
            agent.done = True
            self.report(agent)
            agent.id, agent.is_present, agent.wait = next(self.ids), False, self.random.randint(1, 5)
        else:
            if not agent.is_present:
                agent.begin()
            agent.is_present, agent.wait = True, self.random.randrange(agent.spec["period"])
            self.report(agent)


def _fields(report):
    """Those of an agent's report, whose only float before its sensors is the reward at its start."""
    for number, value in stand_in.fields(report[5:]):
        if number not in (8, 9, 10, 13):
            return
        yield number, value


def log(flags, event, **facts):
    if flags.log:
        with open(flags.log, "a") as file:
            file.write(json.dumps({"event": event, "port": flags.mlagents_port, **facts}) + "\n")


def due_fault(flags):
    if flags.fault_port not in (None, flags.mlagents_port) or (flags.fault_once and flags.fault_once.exists()):
        return None
    if flags.fault_once:
        flags.fault_once.touch()
    return flags.fault


def hang(flags):
    log(flags, "hang")
    time.sleep(3600)


def new_scene(flags, seed):
    return (NoiseScene if flags.behavior else Scene)(flags, seed)


def converse(arguments):
    flags = parse(arguments)
    log(flags, "start", arguments=arguments, pid=os.getpid())
    if flags.fault == "silent" and due_fault(flags):
        hang(flags)
    welcome = yield stand_in.hello(flags.version)
    if field(welcome, 1, 1) == OK:
        seed = field(welcome, 3, 2, 1) or 0
        log(flags, "init", seed=seed, num_areas=field(welcome, 3, 2, 5), version=field(welcome, 3, 2, 2).decode())
        scene, message = new_scene(flags, seed), status(OK)
        while message:
            message = scene.answer((yield message))
    log(flags, "quit")
    if flags.fault == "deaf":
        hang(flags)


def record(path, arguments, steps, seed):
    """Write the first agent's play as Unity's recorder does: a record holds the action before its observation."""
    scene, chooser = new_scene(parse(arguments), seed), random.Random(seed)
    agent, records, last = scene.agents[0], [], None
    agent.begin()
    while len(records) < steps:
        continuous, discrete = last or ([0] * agent.continuous, [0] * len(agent.branches))
        is_ending = agent.done
        records.append(nested(1, agent.report()) + nested(2, reals(6, continuous) + wholes(7, discrete)))
        last = None if is_ending else _expert(agent, chooser)
        agent.act(*last) if last else agent.begin()
    header = whole(1, 1) + nested(2, b"StandIn") + whole(3, steps)
    first, *others = (stand_in.varint(len(each)) + each for each in (header, agent.declaration(), *records))
    Path(path).write_bytes(first.ljust(33, b"\0") + b"".join(others))


def _expert(agent, chooser):
    if isinstance(agent, stand_in.Walker):
        return [agent.goal] * agent.continuous, [agent.goal > 0] * len(agent.branches)
    if isinstance(agent, stand_in.Ball):
        axes = zip(agent.tilt, agent.position, agent.velocity, strict=True)
        return [stand_in.clip(0.6 * position + velocity - 4 * tilt, 1.0) for tilt, position, velocity in axes], []
    return [chooser.uniform(-1, 1) for _ in range(agent.continuous)], [chooser.choice(each) for each in agent.allowed]


def parse(arguments):
    flags = stand_in.parser()
    flags.add_argument("--behavior", action="append", help="JSON with a name and any of BEHAVIOR, in place of --game")
    flags.add_argument("--stats", action="store_true")
    flags.add_argument("--log", help="a file to which each event is added as a line of JSON")
    flags.add_argument("--version", default="1.5.0")
    flags.add_argument("--fault", choices=FAULTS, help="deaf does not quit when asked, and silent never connects")
    flags.add_argument("--fault-at", type=int, default=3, help="the step")
    flags.add_argument("--fault-port", type=int, help="only the build with this port has the fault")
    flags.add_argument("--fault-once", type=Path, help="a file that remembers that the fault has happened")
    return flags.parse_known_args(arguments)[0]


if __name__ == "__main__":
    stand_in.dial(parse(sys.argv[1:]).mlagents_port, converse(sys.argv[1:]))
