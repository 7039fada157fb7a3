"""The trainer file and the flags of `mlagents-learn`, as one checked plan for a run. Making it writes nothing."""

import dataclasses
import json
import os
import random
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxrl._base import PathLike, UsageError, checks
from jaxrl.config import documents, mlagents_parameters, mlagents_settings, paths, scalars
from jaxrl.config.layers import Layer
from jaxrl.config.mlagents_file import DEFAULTS, PARAMETERS, RUN_SECTIONS, TrainerFile, recognizes, trainer_type
from jaxrl.config.mlagents_parameters import Lesson
from jaxrl.config.mlagents_settings import count, value
from jaxrl.config.mlagents_start import portable_path
from jaxrl.config.scalars import interpret, is_nothing
from jaxrl.envs.unity.options import Engine, GameOptions

_RENAMED = {"env": "env_path", "torch_device": "device"}
_RUN_KEYS = [key for keys in RUN_SECTIONS.values() for key in keys.split()]
FLAGS = (*_RENAMED, *(key for key in _RUN_KEYS if key not in _RENAMED.values()), "deterministic", "debug")
"""The command's flags, with underscores."""
GAME_FLAGS = [key for name in ("env_settings", "engine_settings") for key in RUN_SECTIONS[name].split() if key in FLAGS]

_LOGGING: Layer = {"summary_freq": 50_000, "checkpoint_interval": 500_000, "keep_checkpoints": 5}
_CHECKPOINT_SETTINGS: Layer = {"run_id": "ppo", "results_dir": "results", "initialize_from": None}
_CHECKPOINT_SETTINGS |= dict.fromkeys(("load_model", "resume", "force", "train_model", "inference"), False)
_LEAST = {"num_envs": 1, "num_areas": 1, "base_port": 1, "width": 0, "height": 0}
_TEXTS = ("init_path", "demo_path")


class BehaviorPlan(NamedTuple):
    """How one behaviour is trained.

    Attributes:
        section: its part of the trainer file, with every default spelt out.
        layer: the settings of its agent.
        start: the checkpoint that a new run starts from, if any.
    """

    name: str
    section: Layer
    layer: Layer
    time_horizon: int
    summary_freq: int
    checkpoint_interval: int
    keep_checkpoints: int
    saves_replay: bool
    deterministic: bool
    start: Path | None

    @property
    def max_steps(self) -> int:
        return self.layer["steps"]


@dataclasses.dataclass(frozen=True)
class Plan:
    """The fields from `run_id` on are the flags of the same names. `source` is the trainer file's path, if any."""

    file: TrainerFile
    source: str | None
    game: GameOptions
    parameters: dict[str, list[Lesson]]
    run_id: str
    results_dir: Path
    initialize_from: str | None
    resume: bool
    force: bool
    inference: bool
    deterministic: bool
    device: str | None

    @property
    def folder(self) -> Path:
        return self.results_dir / self.run_id

    def behavior(self, name: str) -> BehaviorPlan:
        """The plan for a behaviour that the game has shown."""
        if name not in self.file.trainers and not self.file.defaults and self.file.trainers:
            raise UsageError(
                f"The game has the behaviour {name!r}, and {self.source or 'the config'} has only "
                f"{', '.join(map(repr, self.file.trainers))}; correct the spelling, add it under behaviors, or add "
                f"{DEFAULTS}."
            )
        try:
            return self._behavior(name)
        except UsageError as error:
            raise _in_file(self.source, error) from error

    def configuration(self, behaviors: Mapping[str, BehaviorPlan]) -> Layer:
        """A trainer file that repeats this run, for `mlagents-learn` too. `behaviors` are those the game has shown."""
        game: Layer = dataclasses.asdict(self.game) | {"env_args": list(self.game.env_args) or None}
        game |= {"env_path": self.game.env_path and str(self.game.env_path), "base_port": self.game.base_port or 5005}
        own = {key: getattr(self, key) for key in ("run_id", "initialize_from", "resume", "force", "inference")}
        run = game | game["engine"] | own | {"results_dir": str(self.results_dir), "device": self.device}
        listed = {name: self.behavior(name) for name in self.file.trainers} | dict(behaviors)
        return {
            DEFAULTS: self.behavior(DEFAULTS).section if self.file.defaults else None,
            "behaviors": {name: behavior.section for name, behavior in listed.items()},
            PARAMETERS: {name: mlagents_parameters.as_section(x) for name, x in self.parameters.items()} or None,
            **{name: {key: run[key] for key in keys.split() if key in run} for name, keys in RUN_SECTIONS.items()},
        }

    def _behavior(self, name: str) -> BehaviorPlan:
        section: Layer = _LOGGING | {"even_checkpoints": False} | self.file.trainer(name)
        layer, network = mlagents_settings.translate(name, section), section["network_settings"]
        for demonstrations in (x["demonstrations"] for x in layer.get("addons", {}).values() if "demonstrations" in x):
            if not os.path.exists(demonstrations["path"]):
                raise UsageError(f"{name} has the demo_path {demonstrations['path']}, which does not exist.")
        kept, interval = count(section, "keep_checkpoints", minimum=-1), count(section, "checkpoint_interval")
        if value(section, "even_checkpoints", checks.flag):
            interval = max(layer["steps"] // max(kept, 1), 1)
        return BehaviorPlan(
            name,
            _as_data(section) | {"trainer_type": trainer_type(section)},
            layer,
            count(section, "time_horizon"),
            count(section, "summary_freq"),
            interval,
            kept,
            trainer_type(section) == "sac" and value(section["hyperparameters"], "save_replay_buffer", checks.flag),
            self.deterministic or value({"deterministic": False} | network, "deterministic", checks.flag),
            self._start(name, section["init_path"]),
        )

    def _start(self, name: str, init_path: object) -> Path | None:
        """An `init_path` that is a bare file name lies in the behaviour's folder of the run `initialize_from`."""
        path = None if is_nothing(init_path) else portable_path("init_path", init_path)
        if self.initialize_from is None or (path is not None and path.name != init_path):
            return path
        return self.results_dir / self.initialize_from / name / (path or "checkpoint.pt")


def make(config: PathLike | Mapping[str, Any] | None, flags: Mapping[str, object]) -> Plan:
    """`flags` are those that the user has given, and override the file's sections."""
    checks.known_settings("jaxrl.unity", flags, FLAGS)
    given = {_RENAMED.get(name, name): flag for name, flag in _plain(flags).items() if flag is not None}
    source = None if config is None or isinstance(config, Mapping) else os.fspath(config)
    try:
        file = TrainerFile.of(_document(config))
    except UsageError as error:
        raise _in_file(source, error) from error
    stored = {key: item for part in file.run.values() for key, item in part.items() if not is_nothing(item)}
    run: Layer = _CHECKPOINT_SETTINGS | {"deterministic": False} | stored | given
    switches = {key: value(run, key, checks.flag) for key in ("resume", "force", "inference", "deterministic")}
    switches["resume"] |= value(run, "load_model", checks.flag)
    start = run["initialize_from"] and scalars.text("initialize_from", run["initialize_from"])
    if switches["resume"] and start:  # A flag beats the file, and otherwise resuming wins.
        starts_anew = "initialize_from" in given and not given.keys() & {"resume", "load_model"}
        switches["resume"], start = not starts_anew, start if starts_anew else None
        outcome = "starts anew" if start else "is resumed"
        warnings.warn(f"Both resume and initialize_from are set, and the run {outcome}.", stacklevel=2)
    game = game_options(run)
    try:
        parameters = mlagents_parameters.read(file.document.get(PARAMETERS), game.seed)
    except UsageError as error:
        raise _in_file(source, error) from error
    plan = Plan(
        file,
        source,
        game,
        parameters,
        scalars.text("run_id", run["run_id"]),
        portable_path("results_dir", run["results_dir"]),
        start,
        device=scalars.text("torch_device", run["device"]) if "device" in run else None,
        **switches,
    )
    _check_behaviors(plan)
    return plan


def game_options(run: Layer) -> GameOptions:
    """From the keys of `env_settings` and `engine_settings` in `run`. A seed of −1 is drawn at random."""

    def read(cls: Any) -> Layer:
        fields = [field for field in dataclasses.fields(cls) if field.name in run]
        return {field.name: _option(field.name, run[field.name], field.default) for field in fields}

    options = read(GameOptions)
    if options.get("seed", -1) == -1:
        options["seed"] = random.randrange(10_000)
    if "env_path" not in options:  # As in ML-Agents, the Editor has its own port, whatever base_port says.
        options.pop("base_port", None)
    return GameOptions(**options, engine=Engine(**read(Engine)))


def _option(name: str, given: object, default: object) -> object:
    if name == "env_path":
        return portable_path("env", given)
    if name == "env_args":
        if not isinstance(given, list) or any(isinstance(word, list | dict | None) for word in given):
            raise UsageError(f"env_args={interpret(given)!r} must be a list, such as [--level, 2].")
        return tuple(map(str, given))
    if isinstance(default, bool):
        return checks.flag(name, interpret(given))
    if name == "time_scale":
        return checks.number(name, scalars.setting(name, given))
    return scalars.count(name, given, _LEAST.get(name, -1), limit=2**31 - 2**16)  # Unity takes 32 bits.


def _document(config: PathLike | Mapping[str, Any] | None) -> Layer:
    if config is None:
        return {"behaviors": {}}
    is_file = not isinstance(config, Mapping)
    document = documents.read(paths.of("The trainer file", os.fspath(config))) if is_file else _plain(config)  # type: ignore[arg-type]
    if not isinstance(document, dict) or not (recognizes(document) or PARAMETERS in document):
        raise UsageError("It is not an ML-Agents trainer file, which starts with `behaviors:` or `default_settings:`.")
    return document


def _check_behaviors(plan: Plan) -> None:
    """Refuse what the file shows to be wrong before any game starts, and warn of what it asks for in vain."""
    for name in [*plan.file.trainers, *[DEFAULTS] * bool(plan.file.defaults)]:
        behavior = plan.behavior(name)
        for notice in mlagents_settings.departures(behavior.section):
            warnings.warn(notice, stacklevel=2)
    named = {x.criteria.behavior for lessons in plan.parameters.values() for x in lessons if x.criteria}
    if plan.file.trainers and not plan.file.defaults and (unknown := sorted(named - plan.file.trainers.keys())):
        problem = f"A lesson waits for the behaviour {unknown[0]!r}, which is not listed, and so would never end; name "
        raise _in_file(plan.source, UsageError(f"{problem}one of {', '.join(plan.file.trainers)}."))
    if plan.initialize_from is not None and not (plan.results_dir / plan.initialize_from).is_dir():
        raise UsageError(
            f"There is no run {plan.results_dir / plan.initialize_from} to initialize from; give the --run-id of one."
        )


def _in_file(source: str | None, error: UsageError) -> UsageError:
    return UsageError(f"{source}: {error}" if source else str(error))


def _plain(given: Any) -> Any:
    """What a user has written in Python, with lists for tuples and text for paths."""
    if isinstance(given, Mapping):
        return {key: _plain(item) for key, item in given.items()}
    if isinstance(given, list | tuple):
        return list(map(_plain, given))
    return os.fspath(given) if isinstance(given, os.PathLike) else given


def _as_data(section: Any, key: str = "") -> Any:
    """`section` with its numbers and switches read, as `yaml.safe_dump` takes it. Choices are in lower case."""
    if isinstance(section, dict):
        return {name: _as_data(item, name) for name, item in section.items()}
    if key in _TEXTS and not is_nothing(section):
        return str(section)
    data = json.loads(json.dumps(interpret(section), default=lambda number: number.item()))
    return data.strip().lower() if isinstance(data, str) else data
