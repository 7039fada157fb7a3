"""The flags of `jaxrl unity`, which are those of `mlagents-learn`."""

from collections.abc import Callable

import click

_VALUES = {
    "--env": ("BUILD", "The game's executable. Without it, the command waits for the Editor."),
    "--run-id": ("ID", "The run's name, and so its folder in the results. Default: ppo."),
    "--results-dir": ("DIR", "Where the runs lie. Default: results."),
    "--initialize-from": ("ID", "Start a new run from the checkpoints of the run ID."),
    "--seed": ("N", "The seed of the trainer and of the game. Default: -1, which draws one at random."),
    "--num-envs": ("N", "How many copies of the build run at once. Default: 1."),
    "--num-areas": ("N", "How many training areas each copy makes. Default: 1."),
    "--base-port": ("PORT", "Copy i of the build uses this port plus i. Default: 5005. The Editor always uses 5004."),
    "--timeout-wait": ("SECONDS", "How long to wait for the game to connect or to answer. Default: 60."),
    "--max-lifetime-restarts": ("N", "How often a copy that crashes is restarted; -1 is no limit. Default: 10."),
    "--restarts-rate-limit-n": ("N", "The most restarts of a copy within one period; -1 is no limit. Default: 1."),
    "--restarts-rate-limit-period-s": ("SECONDS", "The length of that period. Default: 60."),
    "--time-scale": ("FACTOR", "How much faster than real time the game runs. Default: 20."),
    "--width": ("PIXELS", "The width of the game's window. Default: 84."),
    "--height": ("PIXELS", "The height of the game's window. Default: 84."),
    "--quality-level": ("N", "Unity's quality level. Default: 5."),
    "--target-frame-rate": ("N", "Unity's target frame rate. Default: -1."),
    "--capture-frame-rate": ("N", "Unity's capture frame rate. Default: 60."),
    "--torch-device": ("DEVICE", "Where JAX trains, such as cpu or cuda:1. Default: a GPU if there is one."),
}
_SWITCHES = {
    "--resume": "Go on with the run, whether jaxrl or mlagents-learn has written it.",
    "--force": "Overwrite the run if it exists.",
    "--inference": "Only play, until the game closes or Ctrl-C. Give --resume or --initialize-from with it.",
    "--deterministic": "Take the most likely action, and do not sample.",
    "--no-graphics": "Run the builds without a display. Cameras then see nothing.",
    "--no-graphics-monitor": "Run all copies of the build but the first without a display.",
    "--debug": "Show the traceback of an error.",
}
_DEPRECATED = {"--load": "load_model", "--train": "train_model", "--torch": None, "--tensorflow": None}
_REST = "--env-args"


class Command(click.Command):
    """Everything after --env-args belongs to the build, even if it looks like one of our flags."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        start = next((k for k, word in enumerate(args) if word.partition("=")[0] == _REST), len(args))
        joined = [word.removeprefix(f"{_REST}=") for word in args[start : start + 1] if word != _REST]
        left = super().parse_args(ctx, args[:start])
        ctx.params["env_args"] = [*joined, *args[start + 1 :]] if args[start:] else None
        return left


def declare(function: Callable[..., None]) -> Callable[..., None]:
    options = [click.option(flag, metavar=kind, help=text) for flag, (kind, text) in _VALUES.items()]
    options += [click.option(flag, is_flag=True, help=text) for flag, text in _SWITCHES.items()]
    options += [click.option(_REST, metavar="...", help="Pass the rest of the line to the build.")]
    for flag, name in _DEPRECATED.items():
        options += [click.option(flag, *filter(None, [name]), is_flag=True, hidden=True, expose_value=bool(name))]
    for option in reversed(options):
        function = option(function)
    return function
