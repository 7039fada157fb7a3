"""The `jaxrl` command. Nothing here imports JAX, so that `--help` answers at once."""

import gc
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any

import click

import jaxrl
from jaxrl._base import NonFiniteError, UsageError
from jaxrl.cli import unity_flags

__all__ = ["main"]

_RUN = click.option("--run", "member", metavar="K", help="If SOURCE is a sweep, use only run K, counted from 0.")
_BEST = click.option("--best", is_flag=True, help="Use the best policy that --eval-every found, not the last one.")
_HINTS = click.option(
    "--set",
    "hints",
    metavar="HINT=VALUE",
    multiple=True,
    help="Supply what a checkpoint does not record, such as activation=relu or normalizer=vecnormalize.pkl.",
)

_DETERMINISTIC = "--xla_gpu_deterministic_ops=true --xla_gpu_autotune_level=0"


def _only_one(_: click.Context, option: click.Parameter, values: tuple[str, ...]) -> str | None:
    """Refuse a repeated option. Click would silently keep only the last value."""
    if len(values) > 1:
        raise UsageError(f"{option.opts[0]} is given {len(values)} times; keep one, and change it with --set.")
    return values[0] if values else None


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(jaxrl.__version__, "--version", message="jaxrl %(version)s")
def _command() -> None:
    """Train reinforcement-learning agents in JAX, and ship them in PyTorch.

    \b
      jaxrl train CartPole-v1 --out run --export policy.pt
      jaxrl eval run
      jaxrl plot run --out curve.png
    """


@_command.command("train")
@click.argument("env", required=False)
@click.option(
    "--algo",
    metavar="NAME",
    help="The algorithm: ppo (the default), sac, td3, ddpg, ppo-mushroom, ppo-mlagents, mappo, ippo, maddpg or gasil.",
)
@click.option("--steps", metavar="N", help="Total env steps, such as 2e5. Default: the preset's, or 1e6.")
@click.option("--seed", metavar="S", help="The random seed. Default: 0.")
@click.option("--seeds", metavar="N", help="Train N runs at once, with the seeds S, S+1 and so on.")
@click.option("--out", metavar="DIR", help="Save the settings, the metrics and the checkpoint in this folder.")
@click.option(
    "--config",
    metavar="FILE",
    multiple=True,
    callback=_only_one,
    help="Read settings from a YAML or JSON file, or from an ML-Agents trainer file.",
)
@click.option("--behavior", metavar="NAME", help="Which behaviour of an ML-Agents file to train.")
@click.option(
    "--set",
    "assignments",
    metavar="NAME=VALUE",
    multiple=True,
    help="Change a setting, such as gamma=0.98 or network.hidden=[64,64]. Repeat it to change several.",
)
@click.option("--no-preset", is_flag=True, help="Use the algorithm's defaults, not the tuned preset.")
@click.option("--resume", is_flag=True, help="Continue the run in DIR with its saved settings.")
@click.option("--export", metavar="FILE", help="Export the policy when training ends.")
@click.option("--eval-every", metavar="N", help="Evaluate the policy every N steps, and keep the best one.")
@click.option("--eval-env", metavar="ENV", help="The env to evaluate in. Default: the training env.")
@click.option("--eval-episodes", metavar="N", help="Episodes per evaluation. Default: 10.")
@click.option(
    "--eval-max-steps",
    metavar="N",
    help="Stop an evaluation episode after N steps. Default: 1e4, or the env's time limit if that is longer.",
)
@click.option("--log-every", metavar="N", help="Steps between rows of metrics. Default: a hundredth of the run.")
@click.option("--checkpoint-seconds", metavar="T", help="Seconds between checkpoints. Default: 30.")
@click.option("--tensorboard", is_flag=True, help="Also write the metrics to DIR for TensorBoard.")
@click.option("--deterministic", is_flag=True, help="On a GPU, use deterministic kernels, which are slower.")
@click.option("--distributed", is_flag=True, help="Train together with other processes or hosts.")
def _train(**options: object) -> None:
    """Train an agent on ENV.

    ENV is a built-in id such as CartPole-v1, or any Gymnasium id. Settings start from the tuned preset for that id or
    that kind of env. The --config file overrides the preset, and flags override both.
    """
    _run("train", options)


@_command.command("unity", cls=unity_flags.Command)
@click.argument("trainer_file", metavar="[TRAINER.yaml]", required=False)
@unity_flags.declare
def _unity(**options: object) -> None:
    """Train against a live Unity game, in place of mlagents-learn.

    It takes the same flags and the same trainer file, and writes the same results folder. Flags override the file.

    \b
      jaxrl unity 3DBall.yaml --env builds/3DBall --run-id first --no-graphics
    """
    _run("unity", options)


@_command.command("eval")
@click.argument("source")
@click.option("--env", metavar="ENV", help="The env to evaluate in. Default: the training env.")
@click.option("--episodes", metavar="N", default="20", help="The number of episodes. Default: 20.")
@click.option("--seed", metavar="S", default="0", help="The random seed of the episodes. Default: 0.")
@click.option("--max-steps", metavar="N", help="Stop an episode after N steps. Default: 1e5.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object for each policy.")
@click.option("--video", metavar="FILE", help="Also record an episode as .gif or .mp4.")
@_RUN
@_BEST
@_HINTS
def _eval(**options: object) -> None:
    """Evaluate the policy in SOURCE, a run folder or a checkpoint.

    The policy acts deterministically. `--set env.NAME=VALUE` changes an option of the env.
    """
    _run("evaluate", options)


@_command.command("export")
@click.argument("source")
@click.argument("file")
@click.option(
    "--target",
    metavar="TARGET",
    help="The library that will load FILE, such as sb3 or mlagents. Default: the run's target, or torch.",
)
@click.option("--format", metavar="FORMAT", help="torchscript, pt2, onnx or checkpoint. Default: from FILE's suffix.")
@_RUN
@_BEST
@_HINTS
def _export(**options: object) -> None:
    """Write the policy in SOURCE to FILE, and verify it.

    SOURCE is a run folder, or a checkpoint from jaxrl or from a library such as Stable-Baselines3, rsl_rl or Brax.
    """
    _run("export", options)


@_command.command("plot")
@click.argument("runs", metavar="RUN...", nargs=-1, required=True)
@click.option("--out", metavar="FILE", required=True, help="The image to write: .png, .svg or .pdf.")
@click.option("--metric", metavar="NAME", default="episode_return", help="The metric to draw. Default: episode_return.")
def _plot(**options: object) -> None:
    """Draw the learning curves of run folders.

    The seeds of a sweep are drawn as one curve, with a band for their spread.
    """
    _run("plot", options)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status: 2 for a mistake, 1 for a failure, 130 after Ctrl-C."""
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        return _command.main(arguments or ["--help"], "jaxrl", standalone_mode=False) or 0
    except click.ClickException as error:
        return _fail(error.format_message(), 2)
    except UsageError as error:
        return _fail(error, 2)
    except (NonFiniteError, OSError) as error:
        for note in getattr(error, "__notes__", ()):
            print(note, file=sys.stderr)
        return _fail(error, 1)
    except MemoryError as error:
        plain = "The memory has run out; lower num_envs, rollout_length, the network's widths or --seeds."
        return _fail(error if isinstance(error, RuntimeError) else plain, 1)  # A device's error has details.
    except click.Abort as error:
        if isinstance(error.__cause__, EOFError):  # Click takes it for Ctrl-D, but the command reads no input.
            raise error.__cause__ from None
        return 130


def _run(name: str, options: dict[str, object]) -> None:
    has_fixed_kernels = name == "train" and bool(options.pop("deterministic"))
    if "jax" not in sys.modules:  # Otherwise this process belongs to a program that has set JAX up as it likes.
        _choose_gpu_options(name, has_fixed_kernels)
        _take_over_process(name)
    command = importlib.import_module(f"{__name__}.{name}")
    with importlib.import_module(f"{__name__}.process").plain_warnings():
        command.run(command.Request(**options))


def _choose_gpu_options(name: str, is_deterministic: bool) -> None:
    """Set variables that JAX reads at start-up. Only training needs the 75% of a GPU that JAX takes by default."""
    if name != "train":
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if is_deterministic:
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {_DETERMINISTIC}".strip()


def _take_over_process(name: str) -> None:
    """Import JAX and the command `name` quickly, and set up the streams, the devices and the caches."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # A path, or ±, may be beyond the terminal's encoding.
            stream.reconfigure(errors="backslashreplace")
    # Inside the import of a C extension, KeyboardInterrupt comes out as some other error. Nothing is at stake yet.
    on_interrupt = signal.getsignal(signal.SIGINT)
    if on_interrupt is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Importing and tracing make millions of objects and little garbage, and looking for it takes a tenth of start-up.
    gc.disable()
    # The trace cache comes first, so that it notices source files that are edited during the other imports.
    importlib.import_module("jaxrl.backend.trace_cache")
    importlib.import_module(f"{__name__}.{name}")
    gc.freeze()
    gc.set_threshold(20_000)
    gc.enable()
    importlib.import_module(f"{__name__}.process").set_up()
    signal.signal(signal.SIGINT, on_interrupt)


def _fail(error: object, status: int) -> int:
    """Print one line, however long or odd the user's text in it is."""
    line = "".join(letter if letter.isprintable() else " " for letter in str(error))
    if len(line) > 900:
        line = f"{line[:600]} … {line[-200:]}"
    print(f"Error: {line}", file=sys.stderr)
    return status
