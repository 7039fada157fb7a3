"""An ML-Agents trainer file, or a run's configuration.yaml: its keys, its defaults and what a behaviour inherits."""

import difflib
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple, Self

from jaxrl._base import UsageError, checks
from jaxrl.config import scalars
from jaxrl.config.layers import Layer
from jaxrl.config.scalars import is_nothing

DEFAULTS = "default_settings"
CLONING = "behavioral_cloning"
PARAMETERS = "environment_parameters"

SIGNAL = {"gamma": 0.99, "strength": 1.0, "network_settings": {}}
_LEARNED = SIGNAL | {"learning_rate": 3e-4, "encoding_size": None}
SIGNALS = {
    "extrinsic": SIGNAL,
    "curiosity": _LEARNED,
    "gail": _LEARNED | {"demo_path": None, "use_actions": False, "use_vail": False},
    "rnd": _LEARNED | {"learning_rate": 1e-4},
}
CLONING_SIZES = {"samples_per_update": 0, "num_epoch": None, "batch_size": None}
_CLONING = {"demo_path": None, "steps": 0, "strength": 1.0, **CLONING_SIZES}
_NETWORK = {"normalize": False, "hidden_units": 128, "num_layers": 2, "vis_encode_type": "simple", "memory": None}
_MEMORY = {"sequence_length": 64, "memory_size": 128}
_PPO = {
    **{"batch_size": 1024, "buffer_size": 10240, "num_epoch": 3, "lambd": 0.95, "shared_critic": False},
    **{"learning_rate": 3e-4, "beta": 5e-3, "epsilon": 0.2},
    **dict.fromkeys(("learning_rate_schedule", "beta_schedule", "epsilon_schedule"), "linear"),
}
_SAC = {
    **{"batch_size": 128, "buffer_size": 50_000, "buffer_init_steps": 0, "tau": 0.005, "init_entcoef": 1.0},
    **{"learning_rate": 3e-4, "learning_rate_schedule": "constant", "save_replay_buffer": False},
    **{"steps_per_update": 1, "reward_signal_steps_per_update": 1},
}
_TRAINER = {
    **{"trainer_type": "ppo", "max_steps": 500_000, "time_horizon": 64, "reward_signals": {"extrinsic": {}}},
    **dict.fromkeys(("hyperparameters", "network_settings", "init_path", "self_play", CLONING)),
}
_SECTIONS = ("hyperparameters", "network_settings", "reward_signals", "extrinsic")
_FOLLOWERS = {"beta_schedule", "epsilon_schedule"}

# These concern only a live game, or ML-Agents' own logs and checkpoints.
GAME_KEYS_OF_TRAINER = (
    "summary_freq",
    "checkpoint_interval",
    "keep_checkpoints",
    "even_checkpoints",
    "threaded",
    "framework",
)
GAME_KEYS_OF_NETWORK = ("goal_conditioning_type", "deterministic")
RUN_SECTIONS = {
    "env_settings": "env_path env_args base_port num_envs num_areas timeout_wait seed max_lifetime_restarts "
    "restarts_rate_limit_n restarts_rate_limit_period_s",
    "engine_settings": "width height quality_level time_scale target_frame_rate capture_frame_rate no_graphics "
    "no_graphics_monitor",
    "checkpoint_settings": "run_id initialize_from load_model resume force train_model inference results_dir",
    "torch_settings": "device",
}
GAME_KEYS = (*RUN_SECTIONS, PARAMETERS, "debug")


class TrainerFile(NamedTuple):
    """A file whose keys have been checked. Its values are still as they were typed.

    Attributes:
        run: what each of the `RUN_SECTIONS` holds.
        defaults: the completed `default_settings`, or nothing if the file has none.
        trainers: each listed behaviour's section, with what it inherits and with ML-Agents' defaults.
    """

    document: Layer
    run: dict[str, Layer]
    defaults: Layer
    trainers: dict[str, Layer]

    @classmethod
    def of(cls, document: Layer) -> Self:
        if any(isinstance(part, dict) and "trainer" in part for part in document.values()):
            raise UsageError(
                "It is in ML-Agents' form from before 0.17; convert it with mlagents.trainers.upgrade_config."
            )
        checks.known_settings("An ML-Agents file", document, ("behaviors", DEFAULTS, *GAME_KEYS))
        run = {name: section(name, document.get(name), {}, keys.split()) for name, keys in RUN_SECTIONS.items()}
        given, base = _behaviors(document.get("behaviors")), _defaults(document)
        if given is None and not base:
            raise UsageError("It has neither behaviors nor default_settings, so there is nothing to train with.")
        trainers = {
            name: _completed(name, _inherit(base, scalars.mapping(name, own))) for name, own in (given or {}).items()
        }
        return cls(document, run, base, trainers)

    def trainer(self, name: str) -> Layer:
        """The whole section of the behaviour `name`, which takes the defaults if the file does not list it."""
        trainer = self.trainers.get(name) or _completed(name, self.defaults)
        if trainer_type(trainer) != "sac":
            return trainer
        if self.defaults and trainer_type(self.defaults) != "sac":
            raise UsageError(
                f"{name} has trainer_type sac, but inherits another trainer's hyperparameters from {DEFAULTS}; give "
                "both the same trainer_type, or move the defaults into the behaviours."
            )
        own = scalars.mapping(f"{name}.hyperparameters", trainer["hyperparameters"])
        defaults = _SAC | {"reward_signal_steps_per_update": own.get("steps_per_update", 1)}
        return trainer | {"hyperparameters": section(f"{name}.hyperparameters", own, defaults)}


def recognizes(document: Layer) -> bool:
    """Whether the file is meant for ML-Agents, even with its first key misspelt."""
    parts = [part for part in document.values() if isinstance(part, dict)]
    parts += [inner for part in parts for inner in part.values() if isinstance(inner, dict)]
    return any(key in document for key in ("behaviors", DEFAULTS, *RUN_SECTIONS)) or any(
        key in part for part in parts for key in ("trainer_type", "hyperparameters", "trainer")
    )


def _behaviors(given: object) -> Layer | None:
    """None if the section is absent or left blank. A run without a trainer file may list no behaviour at all."""
    # Release 0.25 writes a Python object: a list of one blank argument, or that as `args` beside the `dictitems`.
    if given == [""]:
        return {}
    if isinstance(given, dict) and given.get("args") == [""] and given.keys() == {"args", "dictitems"}:
        given = given["dictitems"]
    return None if is_nothing(given) else scalars.mapping("behaviors", given)


def _defaults(document: Layer) -> Layer:
    """What every behaviour inherits, which is nothing without `default_settings`."""
    if is_nothing(document.get(DEFAULTS)):
        return {}
    given = scalars.mapping(DEFAULTS, document[DEFAULTS])
    base = _completed(DEFAULTS, given)
    # A run spells every setting out. So if it has left these out, its release is older than 0.28, where they still
    # follow each behaviour's own learning rate.
    if document.keys() >= set(GAME_KEYS) and given.keys() >= _TRAINER.keys() and trainer_type(base) == "ppo":
        for key in _FOLLOWERS - scalars.mapping("hyperparameters", given["hyperparameters"]).keys():
            del base["hyperparameters"][key]
    return base


def _inherit(base: Any, own: Any) -> Any:
    """`own` over `base`, key by key. An empty section changes nothing, but an empty part, such as `memory`, is off."""
    if not isinstance(base, dict) or not isinstance(own, dict):
        return own
    given: Layer = own | {key: {} for key in _SECTIONS if key in own and is_nothing(own[key])}
    return base | {key: _inherit(base.get(key), value) for key, value in given.items()}


def section(name: str, given: object, defaults: Layer, others: Collection[str] = ()) -> Layer:
    """The section `name` with its `defaults` filled in. The only other keys that it may have are the `others`."""
    own = scalars.mapping(name, given)
    checks.known_settings(name, own, [*defaults, *others])
    return defaults | own


def _completed(name: str, given: Layer) -> Layer:
    """A trainer's section with its keys checked and its defaults filled in, as a behaviour inherits it."""
    trainer = section(name, given, _TRAINER, GAME_KEYS_OF_TRAINER)
    trainer["network_settings"] = _network(f"{name}.network_settings", trainer["network_settings"])
    if trainer_type(trainer) == "ppo":
        own = scalars.mapping(f"{name}.hyperparameters", trainer["hyperparameters"])
        followers = dict.fromkeys(_FOLLOWERS, own.get("learning_rate_schedule", "linear"))
        trainer["hyperparameters"] = section(f"{name}.hyperparameters", own, _PPO | followers)
    signals = section(f"{name}.reward_signals", trainer["reward_signals"], {}, SIGNALS)
    if not is_nothing(trainer[CLONING]):
        trainer[CLONING] = section(f"{name}.{CLONING}", trainer[CLONING], _CLONING)
    for kind in signals:
        path = f"{name}.reward_signals.{kind}"
        if kind != "extrinsic" and is_nothing(signals[kind]):
            raise UsageError(f"{path} is empty; remove it, or write `{kind}: {{}}` to train with it.")
        signal = section(path, signals[kind], SIGNALS[kind])
        if not is_nothing(signal.get("encoding_size")) and "network_settings" not in signals[kind]:
            signal["network_settings"] = {"hidden_units": signal["encoding_size"]}
        signals[kind] = signal | {"network_settings": _network(f"{path}.network_settings", signal["network_settings"])}
    return trainer | {"reward_signals": signals}


def _network(name: str, given: object) -> Layer:
    network = _lax_section(name, given, _NETWORK, GAME_KEYS_OF_NETWORK)
    memory = None if is_nothing(network["memory"]) else _lax_section(f"{name}.memory", network["memory"], _MEMORY)
    return network | {"memory": memory}


def _lax_section(name: str, given: object, defaults: Layer, unused: Collection[str] = ()) -> Layer:
    """A section in which ML-Agents skips unknown keys. One that is all but a known key is still taken for a slip."""
    known = [*defaults, *unused]
    strays = (key for key in scalars.mapping(name, given) if not difflib.get_close_matches(key.lower(), known, 1, 0.85))
    return section(name, given, defaults, [*unused, *strays])


def trainer_type(trainer: Layer) -> str:
    return str(trainer["trainer_type"]).strip().lower()


def skipped_keys(trainer: Layer) -> Iterator[str]:
    """The dotted names of the keys in a trainer's networks that ML-Agents does not know, and skips."""
    owners = {"": trainer} | {f"reward_signals.{kind}.": signal for kind, signal in trainer["reward_signals"].items()}
    for owner, part in owners.items():
        network, prefix = part["network_settings"], f"{owner}network_settings"
        yield from (f"{prefix}.{key}" for key in network if key not in (*_NETWORK, *GAME_KEYS_OF_NETWORK))
        yield from (f"{prefix}.memory.{key}" for key in network["memory"] or () if key not in _MEMORY)
