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

__all__ = ["main"]

_RUN = click.option("--run", "member", metavar="K", help="Of a sweep, take only run K, counted from 0.")
_BEST = click.option("--best", is_flag=True, help="Take the policy that scored best under --eval-every.")
_HINTS = click.option(
    "--set",
    "hints",
    metavar="HINT=VALUE",
    multiple=True,
    help="What a checkpoint does not say, such as activation=relu or normalizer=vecnormalize.pkl.",
)

_DETERMINISTIC = "--xla_gpu_deterministic_ops=true --xla_gpu_autotune_level=0"


def _only_one(_: click.Context, option: click.Parameter, values: tuple[str, ...]) -> str | None:
    """Click would keep the last and drop the rest without a word."""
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
    help="ppo (the default), sac, td3, ddpg, ppo-mushroom, ppo-mlagents, mappo, ippo, maddpg or gasil.",
)
@click.option("--steps", metavar="N", help="Env transitions in all, such as 2e5. Default: the preset's, or 1e6.")
@click.option("--seed", metavar="S", help="Default: 0.")
@click.option("--seeds", metavar="N", help="Train N runs at once, with seeds from S on.")
@click.option("--out", metavar="DIR", help="The folder for the settings, the metrics and the checkpoint.")
@click.option(
    "--config",
    metavar="FILE",
    multiple=True,
    callback=_only_one,
    help="Settings as YAML or JSON, or an ML-Agents trainer file.",
)
@click.option("--behavior", metavar="NAME", help="Which behaviour of an ML-Agents file to train.")
@click.option("--set", "assignments", metavar="NAME=VALUE", multiple=True, help="Such as network.hidden=[64,64].")
@click.option("--no-preset", is_flag=True, help="Start from the algorithm's defaults.")
@click.option("--resume", is_flag=True, help="Go on with the run in DIR, with its own settings.")
@click.option("--export", metavar="FILE", help="Export the policy when training ends.")
@click.option("--eval-every", metavar="N", help="Score the policy every N steps, and keep the best one.")
@click.option("--eval-env", metavar="ENV", help="Score it in this env. Default: the one that trains.")
@click.option("--eval-episodes", metavar="N", help="Of each evaluation. Default: 10.")
@click.option("--eval-max-steps", metavar="N", help="Cut its episodes there. Default: 1e4, or a longer time limit.")
@click.option("--log-every", metavar="N", help="Steps between rows of metrics. Default: a hundredth of the run.")
@click.option("--checkpoint-seconds", metavar="T", help="Time between checkpoints. Default: 30.")
@click.option("--tensorboard", is_flag=True, help="Also write the metrics to DIR for TensorBoard.")
@click.option("--deterministic", is_flag=True, help="On a GPU, take the same kernels at every start. It is slower.")
@click.option("--distributed", is_flag=True, help="Train together with other processes or hosts.")
def _train(**options: object) -> None:
    """Train an agent on ENV.

    ENV is a built-in id such as CartPole-v1, or any Gymnasium id. Settings start from the preset for that id, or for
    that kind of env; the config file overrides it, and flags override both.
    """
    _run("train", options)


@_command.command("eval")
@click.argument("source")
@click.option("--env", metavar="ENV", help="Default: the env that the run was trained on.")
@click.option("--episodes", metavar="N", default="20", help="Default: 20.")
@click.option("--seed", metavar="S", default="0", help="Of the episodes. Default: 0.")
@click.option("--max-steps", metavar="N", help="Cut an episode there. Default: 1e5.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object for each policy.")
@click.option("--video", metavar="FILE", help="Also record an episode as .gif or .mp4.")
@_RUN
@_BEST
@_HINTS
def _eval(**options: object) -> None:
    """Score the policy in SOURCE, a run folder or a checkpoint.

    It acts deterministically. `--set env.NAME=VALUE` changes an option of the env.
    """
    _run("evaluate", options)


@_command.command("export")
@click.argument("source")
@click.argument("file")
@click.option("--target", metavar="TARGET", help="Whose interface FILE gets. Default: the run's own target, or torch.")
@click.option("--format", metavar="FORMAT", help="torchscript, pt2, onnx or checkpoint. Default: by FILE's suffix.")
@_RUN
@_BEST
@_HINTS
def _export(**options: object) -> None:
    """Write the policy in SOURCE to FILE, and verify it.

    SOURCE is a run folder or a checkpoint: ours, or that of a library such as Stable-Baselines3, rsl_rl or Brax.
    """
    _run("export", options)


@_command.command("plot")
@click.argument("runs", metavar="RUN...", nargs=-1, required=True)
@click.option("--out", metavar="FILE", required=True, help="A picture: .png, .svg or .pdf.")
@click.option("--metric", metavar="NAME", default="episode_return", help="Default: episode_return.")
def _plot(**options: object) -> None:
    """Draw the learning curves of run folders.

    The seeds of a sweep become one curve with a band.
    """
    _run("plot", options)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command. The result is its exit status: 2 for a mistake, 1 for a failure, 130 after Ctrl-C."""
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
        return _fail(error if isinstance(error, RuntimeError) else plain, 1)  # A device's says more.
    except click.Abort as error:
        if isinstance(error.__cause__, EOFError):  # Click takes it for Ctrl-D, but the command reads no input.
            raise error.__cause__ from None
        return 130


def _run(name: str, options: dict[str, object]) -> None:
    if "jax" not in sys.modules:  # Otherwise this process belongs to a program that has set JAX up as it likes.
        _choose_gpu_options(name, bool(options.get("deterministic")))
        _take_over_process(name)
    options.pop("deterministic", None)
    command = importlib.import_module(f"{__name__}.{name}")
    with importlib.import_module(f"{__name__}.process").plain_warnings():
        command.run(command.Request(**options))


def _choose_gpu_options(name: str, is_deterministic: bool) -> None:
    """JAX reads these when it starts. By default it takes three quarters of a card, which only training is worth."""
    if name != "train":
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if is_deterministic:
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {_DETERMINISTIC}".strip()


def _take_over_process(name: str) -> None:
    """Import the command `name`, with JAX, as quickly as can be."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # A path, or ±, may be beyond the terminal's encoding.
            stream.reconfigure(errors="backslashreplace")
    # Inside the import of a C extension, KeyboardInterrupt comes out as some other error. Nothing is at stake yet.
    on_interrupt = signal.getsignal(signal.SIGINT)
    if on_interrupt is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Importing and tracing make millions of objects and little garbage, and looking for it takes a tenth of start-up.
    gc.disable()
    importlib.import_module(
        "jaxrl.backend.trace_cache"
    )  # First, so that it can tell if what follows is edited meanwhile.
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
