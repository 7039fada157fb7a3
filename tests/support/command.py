"""Running the command, in this process or in one of its own."""

import contextlib
import io
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from jaxrl import cli
from jaxrl._base import records
from jaxrl.cli import config
from jaxrl.config import assembly, scalars
from jaxrl.core import builders

HERE = Path(__file__).parents[1] / "cli"
SETTINGS, TRAINER = (HERE.joinpath(name).read_text("utf-8") for name in ("settings.yaml", "trainer.yaml"))
TINY = ["--no-preset"]
for _assignment in ["num_envs=2", "rollout_length=16", "num_epochs=1", "num_minibatches=1", "network.hidden=[4]"]:
    TINY += ["--set", _assignment]

# A test runner in the background has SIGINT ignored, which the command would inherit.
_PROGRAM = """
import runpy, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
runpy.run_module("jaxrl", run_name="__main__")
"""


class Result(NamedTuple):
    status: int
    out: str
    err: str


def call(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = cli.main([str(argument) for argument in arguments])
    return Result(status, out.getvalue(), err.getvalue())


def succeed(*arguments):
    result = call(*arguments)
    assert result.status == 0, result.err
    return result


def refusal(*arguments):
    """The one line with which the command exits 2."""
    status, out, err = call(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1), err
    return err


def read(path, content, behavior=None):
    """All that a file of `content` decides, as plain data."""
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    layer = {"env": {"id": "Pendulum-v1"}} | config.read(path, behavior).layer
    agent = assembly.make_agent(str(layer.get("algorithm", "ppo")).strip().lower(), layer)
    counts = {name: scalars.count(name, layer[name], 0) for name in ("steps", "seed") if name in layer}
    return records.encode(builders.settings_of(agent), {}, "") | counts


def start(folder, *arguments):
    """The command in a process group of its own, as a shell starts it, with its output in `folder`/log."""
    inherited = {name: value for name, value in os.environ.items() if not re.match("JAX_.*CACHE", name)}
    environment = inherited | {"XDG_CACHE_HOME": str(folder / "cache"), "PYTHONPATH": str(HERE.parents[1])}
    with (folder / "log").open("w") as log:
        command = [sys.executable, "-P", "-c", _PROGRAM, *map(str, arguments)]
        return subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log, process_group=0)
