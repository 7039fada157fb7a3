"""Stand-ins for a Unity game, as an executable or in this process. `unity_scenes.parse` lists their flags."""

import dataclasses
import json
import random
import shlex
import sys
from pathlib import Path

import numpy as np

from jaxrl import spaces
from jaxrl._base import GameError
from jaxrl.envs.unity import link, server
from jaxrl.envs.unity.game import Game
from jaxrl.envs.unity.options import GameOptions
from jaxrl.envs.unity.steps import Actions
from tests.support import unity_scenes

STAND_IN = Path(unity_scenes.stand_in.__file__)


def behavior(name, **spec):
    """The flag for a behaviour of random numbers. `unity_scenes.BEHAVIOR` has the keywords and their defaults."""
    assert set(spec) <= set(unity_scenes.BEHAVIOR)
    return "--behavior=" + json.dumps({"name": name, **spec})


def build(folder, *flags):
    """An executable `build.x86_64` in `folder`, which runs the stand-in with `flags`."""
    path = Path(folder) / "build.x86_64"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, unity_scenes.__file__, *map(str, flags)])} "$@"\n')
    path.chmod(0o755)
    return path


def free_port(count=1):
    """The first of `count` free ports in a row, below those that the system hands out by itself."""
    while True:
        first = random.SystemRandom().randrange(10_000, 32_000)
        try:
            for port in range(first, first + count):
                server.free_addresses(port)
        except GameError:
            continue
        return first


def record(path, *flags, steps=200, seed=0):
    """A `.demo` of the first behaviour: an expert's play of the ball and the simple game, and else random actions."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    unity_scenes.record(path, list(map(str, flags)), steps, seed)
    return path


def events(log, *kinds):
    """What the stand-ins wrote to their `--log`, of the given kinds or of all."""
    lines = Path(log).read_text().split("\n")[:-1] if Path(log).exists() else []
    return [event for event in map(json.loads, lines) if not kinds or event["event"] in kinds]


def random_actions(game, step, rng):
    """Allowed actions for the decisions of `step`."""
    actions = {}
    for name, reports in step.decisions.items():
        space, count = game.behaviors[name].action_space, len(reports.agents)
        discrete = np.zeros((count, 0), np.int32)
        if branches := spaces.branches(space):
            scores = np.split(rng.uniform(1, 2, reports.mask.shape) * reports.mask, np.cumsum(branches)[:-1], 1)
            discrete = np.stack([each.argmax(1) for each in scores], 1)
        actions[name] = Actions(rng.uniform(-1, 1, (count, spaces.continuous_size(space))).astype("f"), discrete)
    return actions


class LocalGame(Game):
    """The real `Game`, whose builds are stand-ins in this process: the same bytes, without sockets or processes.

    Its flags are `options.env_args` and then `flags`. The faults that hang need a real process.
    """

    def __init__(self, options=None, *flags):
        options = options or GameOptions()
        arguments = (*options.env_args, *map(str, flags))
        super().__init__(dataclasses.replace(options, env_path=options.env_path or "stand-in", env_args=arguments))

    def _check(self):
        pass

    def _connect(self, index):
        return _LocalLink(link.arguments(self.options, index))


class _LocalLink:
    def __init__(self, arguments):
        self._conversation, self._reply = unity_scenes.converse(arguments), None

    def receive(self):
        try:
            return self._conversation.send(self._reply)
        except SystemExit as crash:
            raise link.NoAnswer(f"ended with exit code 1 ({crash})") from None

    def send(self, reply):
        self._reply = reply

    def dismiss(self):
        pass

    def close(self):
        self._conversation.close()
