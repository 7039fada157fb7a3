"""The `jaxrl` command. Nothing here imports JAX, so that `--help` answers at once."""

import sys
from collections.abc import Sequence
from typing import Any

import click

import jaxrl
from jaxrl.errors import NonFiniteError, UsageError

__all__ = ["main"]

_RUN = click.option("--run", "index", metavar="K", help="Of a sweep, take only run K, counted from 0.")
_HINTS = click.option(
    "--set", "hints", metavar="HINT=VALUE", multiple=True, help="What a checkpoint does not say, such as activation=relu."
)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(jaxrl.__version__, "--version", message="jaxrl %(version)s")
def _command() -> None:
    """Train reinforcement-learning agents in JAX, and ship them in PyTorch.

    \b
      jaxrl train CartPole-v1 --out run --export policy.pt
      jaxrl eval run
    """


@_command.command("train")
@click.argument("env", required=False)
@click.option("--algo", metavar="NAME", help="ppo (the default), ppo-mushroom, ppo-mlagents, maddpg or gasil.")
@click.option("--steps", metavar="N", help="Env transitions in all, such as 2e5. Default: the preset's, or 1e6.")
@click.option("--seed", metavar="S", help="Default: 0.")
@click.option("--seeds", metavar="N", help="Train N runs at once, with seeds from S on.")
@click.option("--out", metavar="DIR", help="The folder for the settings, the metrics and the checkpoint.")
@click.option("--config", metavar="FILE", help="Settings as YAML or JSON, or an ML-Agents trainer file.")
@click.option("--behavior", metavar="NAME", help="Which behaviour of an ML-Agents file to train.")
@click.option("--set", "assignments", metavar="NAME=VALUE", multiple=True, help="Such as network.hidden=[64,64].")
@click.option("--no-preset", is_flag=True, help="Start from the algorithm's defaults.")
@click.option("--resume", is_flag=True, help="Go on with the run in DIR, with its own settings.")
@click.option("--export", metavar="FILE", help="Export the policy when training ends.")
@click.option("--distributed", is_flag=True, help="Train together with other processes or hosts.")
def _train(**options: Any) -> None:
    """Train an agent on ENV.

    ENV is a built-in id such as CartPole-v1, or any Gymnasium id. Settings start from the tuned preset where there is
    one; the config file overrides it, and flags override both.
    """
    from jaxrl.cli import train

    train.run(train.Request(**options))


@_command.command("eval")
@click.argument("source")
@click.option("--env", metavar="ENV", help="Default: the env that the run was trained on.")
@click.option("--episodes", metavar="N", default="20", help="Default: 20.")
@click.option("--seed", metavar="S", default="0", help="Of the episodes. Default: 0.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object for each policy.")
@_RUN
@_HINTS
def _eval(**options: Any) -> None:
    """Score the deterministic policy in SOURCE, a run folder or a checkpoint."""
    from jaxrl.cli import score

    score.run(**options)


@_command.command("export")
@click.argument("source")
@click.argument("file")
@click.option("--target", metavar="TARGET", help="Whose interface FILE gets. Default: the run's own target, or torch.")
@click.option("--format", metavar="FORMAT", help="torchscript, pt2, onnx or checkpoint. Default: by FILE's suffix.")
@_RUN
@_HINTS
def _export(**options: Any) -> None:
    """Write the policy in SOURCE, a run folder or a checkpoint, to FILE, and verify it."""
    from jaxrl.cli import ship

    ship.run(**options)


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
        return _fail(error, 1)
    except click.Abort as error:
        if isinstance(error.__cause__, EOFError):  # Click takes it for Ctrl-D, but it is how a worker's death shows.
            raise error.__cause__ from None
        return 130


def _fail(error: object, status: int) -> int:
    """Print one line, however long or odd the user's text in it is."""
    line = "".join(letter if letter.isprintable() else " " for letter in str(error))
    print(f"Error: {line if len(line) <= 900 else f'{line[:600]} … {line[-200:]}'}", file=sys.stderr)
    return status
