"""An ML-Agents trainer file, or a run's configuration.yaml, as settings for `ppo.mlagents`."""

import difflib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from jaxrl._base import UsageError, checks, suggest
from jaxrl.config import scalars
from jaxrl.config.layers import Layer
from jaxrl.config.mlagents_start import Results, Start, portable_path
from jaxrl.config.scalars import interpret, is_nothing
from jaxrl.ppo.mlagents_recipe import FLOORS, MLAgentsPPO

ALGORITHM = MLAgentsPPO.algorithm
_DEFAULTS_KEY = "default_settings"

_NETWORK = {"normalize": False, "hidden_units": 128, "num_layers": 2, "vis_encode_type": "simple", "memory": None}
_MEMORY = {"sequence_length": 64, "memory_size": 128}
_SIGNAL = {"gamma": 0.99, "strength": 1.0, "network_settings": {}}
_LEARNED = _SIGNAL | {"learning_rate": 3e-4, "encoding_size": None}
_SIGNALS = {
    "extrinsic": _SIGNAL,
    "curiosity": _LEARNED,
    "gail": _LEARNED | {"demo_path": None, "use_actions": False, "use_vail": False},
    "rnd": _LEARNED | {"learning_rate": 1e-4},
}
_CLONING_KEY = "behavioral_cloning"
_CLONING_SIZES = {"samples_per_update": 0, "num_epoch": None, "batch_size": None}
_CLONING = {"demo_path": None, "steps": 0, "strength": 1.0, **_CLONING_SIZES}
_HYPERPARAMETERS = {
    **{"batch_size": 1024, "buffer_size": 10240, "num_epoch": 3, "lambd": 0.95, "shared_critic": False},
    **{"learning_rate": 3e-4, "beta": 5e-3, "epsilon": 0.2},
    **dict.fromkeys(("learning_rate_schedule", "beta_schedule", "epsilon_schedule"), "linear"),
}
_TRAINER = {
    **{"trainer_type": "ppo", "max_steps": 500_000, "time_horizon": 64, "reward_signals": {"extrinsic": {}}},
    **dict.fromkeys(("hyperparameters", "network_settings", "init_path", "self_play", _CLONING_KEY)),
}
_SECTIONS = ("hyperparameters", "network_settings", "reward_signals", "extrinsic")
_SCHEDULED = {"learning_rate": "learning_rate", "beta": "entropy_coefficient", "epsilon": "clip_range"}
_FOLLOWERS = {"beta_schedule", "epsilon_schedule"}
_ENCODERS = ("simple", "nature_cnn", "resnet", "match3", "fully_connected")

# What concerns only Unity, or the original's own logs and checkpoints.
_UNUSED_IN_TRAINER = (
    "summary_freq",
    "checkpoint_interval",
    "keep_checkpoints",
    "even_checkpoints",
    "threaded",
    "framework",
)
_UNUSED_IN_NETWORK = ("goal_conditioning_type", "deterministic")
_UNUSED_SECTIONS = {
    "env_settings": "env_path env_args base_port num_envs num_areas timeout_wait seed max_lifetime_restarts "
    "restarts_rate_limit_n restarts_rate_limit_period_s",
    "engine_settings": "width height quality_level time_scale target_frame_rate capture_frame_rate no_graphics "
    "no_graphics_monitor",
    "checkpoint_settings": "run_id initialize_from load_model resume force train_model inference results_dir",
    "torch_settings": "device",
}
_UNUSED_AT_TOP = (*_UNUSED_SECTIONS, "environment_parameters", "debug")


def recognizes(document: Layer) -> bool:
    """Whether the file is meant for ML-Agents, even with its first key misspelt."""
    sections = [section for section in document.values() if isinstance(section, dict)]
    sections += [part for section in sections for part in section.values() if isinstance(part, dict)]
    return any(key in document for key in ("behaviors", _DEFAULTS_KEY, *_UNUSED_SECTIONS)) or any(
        key in section for section in sections for key in ("trainer_type", "hyperparameters", "trainer")
    )


def translate(document: Layer, file: Path, behavior: str | None, num_envs: int | None) -> tuple[Layer, list[str]]:
    """The settings of one behaviour, and notices of what has no effect here. `num_envs` is the user's, if given."""
    if any(isinstance(section, dict) and "trainer" in section for section in document.values()):
        raise UsageError("It is in ML-Agents' form from before 0.17; convert it with mlagents.trainers.upgrade_config.")
    checks.known_settings("An ML-Agents file", document, ("behaviors", _DEFAULTS_KEY, *_UNUSED_AT_TOP))
    run = {name: _section(name, document.get(name), {}, keys.split()) for name, keys in _UNUSED_SECTIONS.items()}
    results = Results(file, run["checkpoint_settings"])

    given, base = _behaviors(document.get("behaviors")), _defaults(document)
    if given is None and not base:
        raise UsageError("It has neither behaviors nor default_settings, so there is nothing to train with.")
    trainers = {
        name: _completed(name, _inherit(base, scalars.mapping(name, own))) for name, own in (given or {}).items()
    }
    name = _chosen(behavior, list(trainers), bool(base))
    trainer = trainers.get(name) or _completed(name, base)
    layer = _settings(name, trainer, num_envs)
    if (seed := interpret(run["env_settings"].get("seed", -1))) != -1:
        layer["seed"] = scalars.count("env_settings.seed", seed, minimum=0)

    notices = [] if trainers or base else ["it lists no behaviour, so ML-Agents' default settings are used."]
    folder = None if name == _DEFAULTS_KEY else name
    if path := results.first_checkpoint(trainer["init_path"], folder):
        layer = layer | {"init_from": Start(path, layer)}
        notices.append(f"unless init_from is set, a new run takes its actor and critic, and no more, from {path}.")
    elif results.is_set("resume"):
        path = results.checkpoint(results.run_id, folder)
        notices.append(f"`resume: true` is not followed; --set init_from={path} starts from that run's weights.")
    return layer, [*notices, *_departures(trainer, results), *_unused(document, run, trainer, "init_from" in layer)]


def _behaviors(section: object) -> Layer | None:
    """None if the section is absent or left blank. A run without a trainer file may list no behaviour at all."""
    # Release 0.25 writes a Python object: a list of one blank argument, or that as `args` beside the `dictitems`.
    if section == [""]:
        return {}
    if isinstance(section, dict) and section.get("args") == [""] and section.keys() == {"args", "dictitems"}:
        section = section["dictitems"]
    return None if is_nothing(section) else scalars.mapping("behaviors", section)


def _defaults(document: Layer) -> Layer:
    """What every behaviour inherits, which is nothing without `default_settings`."""
    if is_nothing(document.get(_DEFAULTS_KEY)):
        return {}
    given = scalars.mapping(_DEFAULTS_KEY, document[_DEFAULTS_KEY])
    base = _completed(_DEFAULTS_KEY, given)
    # A run spells every setting out. So if it has left these out, its release is older than 0.28, where they still
    # follow each behaviour's own learning rate.
    if document.keys() >= set(_UNUSED_AT_TOP) and given.keys() >= _TRAINER.keys() and _trainer_type(base) == "ppo":
        for key in _FOLLOWERS - scalars.mapping("hyperparameters", given["hyperparameters"]).keys():
            del base["hyperparameters"][key]
    return base


def _chosen(behavior: str | None, names: list[str], has_defaults: bool) -> str:
    if not names or (has_defaults and behavior == _DEFAULTS_KEY):
        return behavior or _DEFAULTS_KEY
    if behavior is None and len(names) > 1:
        raise UsageError(f"It has {len(names)} behaviours ({', '.join(names)}); pick one with --behavior.")
    if behavior is not None and behavior not in names:
        raise UsageError(
            f"It has no behaviour {behavior!r}; {suggest(behavior, names + [_DEFAULTS_KEY] * has_defaults)}"
        )
    return behavior or names[0]


def _inherit(base: Any, own: Any) -> Any:
    """`own` over `base`, key by key. An empty section changes nothing, but an empty part, such as `memory`, is off."""
    if not isinstance(base, dict) or not isinstance(own, dict):
        return own
    given: Layer = own | {key: {} for key in _SECTIONS if key in own and is_nothing(own[key])}
    return base | {key: _inherit(base.get(key), value) for key, value in given.items()}


def _section(name: str, given: object, defaults: Layer, unused: Collection[str] = ()) -> Layer:
    section = scalars.mapping(name, given)
    checks.known_settings(name, section, [*defaults, *unused])
    return defaults | section


def _completed(name: str, given: Layer) -> Layer:
    """A trainer's section with its keys checked and its defaults filled in, as a behaviour inherits it."""
    trainer = _section(name, given, _TRAINER, _UNUSED_IN_TRAINER)
    trainer["network_settings"] = _network(f"{name}.network_settings", trainer["network_settings"])
    if _trainer_type(trainer) == "ppo":
        own = scalars.mapping(f"{name}.hyperparameters", trainer["hyperparameters"])
        followers = dict.fromkeys(_FOLLOWERS, own.get("learning_rate_schedule", "linear"))
        trainer["hyperparameters"] = _section(f"{name}.hyperparameters", own, _HYPERPARAMETERS | followers)
    signals = _section(f"{name}.reward_signals", trainer["reward_signals"], {}, _SIGNALS)
    if not is_nothing(trainer[_CLONING_KEY]):
        trainer[_CLONING_KEY] = _section(f"{name}.{_CLONING_KEY}", trainer[_CLONING_KEY], _CLONING)
    for kind in signals:
        path = f"{name}.reward_signals.{kind}"
        if kind != "extrinsic" and is_nothing(signals[kind]):
            raise UsageError(f"{path} is empty; remove it, or write `{kind}: {{}}` to train with it.")
        signal = _section(path, signals[kind], _SIGNALS[kind])
        if not is_nothing(signal.get("encoding_size")) and "network_settings" not in signals[kind]:
            signal["network_settings"] = {"hidden_units": signal["encoding_size"]}
        signals[kind] = signal | {"network_settings": _network(f"{path}.network_settings", signal["network_settings"])}
    return trainer | {"reward_signals": signals}


def _network(name: str, given: object) -> Layer:
    network = _lax_section(name, given, _NETWORK, _UNUSED_IN_NETWORK)
    memory = None if is_nothing(network["memory"]) else _lax_section(f"{name}.memory", network["memory"], _MEMORY)
    return network | {"memory": memory}


def _lax_section(name: str, given: object, defaults: Layer, unused: Collection[str] = ()) -> Layer:
    """A section in which ML-Agents skips unknown keys. One that is all but a known key is still taken for a slip."""
    known = [*defaults, *unused]
    strays = (key for key in scalars.mapping(name, given) if not difflib.get_close_matches(key.lower(), known, 1, 0.85))
    return _section(name, given, defaults, [*unused, *strays])


def _trainer_type(trainer: Layer) -> str:
    return str(trainer["trainer_type"]).strip().lower()


def _departures(trainer: Layer, results: Results) -> Iterator[str]:
    """Notices of settings that look as if they change training, and do not."""
    if results.is_set("inference"):
        yield "`inference: true` is not followed, since this command trains; `jaxrl eval` only plays."
    if interpret(trainer["network_settings"].get("deterministic")):
        yield "`deterministic: true` is not followed: PPO learns from sampled actions, so training samples them."
    if not is_nothing(cloning := trainer[_CLONING_KEY]):
        sizes = [key for key, default in _CLONING_SIZES.items() if interpret(cloning[key]) != default]
        unused = f" It draws as many steps as PPO does, and does not use its own {', '.join(sizes)}." if sizes else ""
        yield f"{_CLONING_KEY} is a term of the policy's loss, with `strength` as its weight.{unused}"
    owners = {"": trainer} | {f"reward_signals.{kind}.": signal for kind, signal in trainer["reward_signals"].items()}
    strays = []
    for owner, section in owners.items():
        network, prefix = section["network_settings"], f"{owner}network_settings"
        strays += [f"{prefix}.{key}" for key in network if key not in (*_NETWORK, *_UNUSED_IN_NETWORK)]
        strays += [f"{prefix}.memory.{key}" for key in network["memory"] or () if key not in _MEMORY]
    if strays:
        yield f"ML-Agents has no such settings and skips them, and so does jaxrl: {', '.join(strays)}."


def _unused(document: Layer, run: Layer, trainer: Layer, has_start: bool) -> Iterator[str]:
    keys = [key for key in trainer if key in _UNUSED_IN_TRAINER]
    keys += [key for key in trainer["network_settings"] if key in _UNUSED_IN_NETWORK]
    keys += [f"env_settings.{key}" for key in run["env_settings"] if key != "seed"]
    partly_used = {"checkpoint_settings": "the rest of checkpoint_settings"} if has_start else {}
    keys += [partly_used.get(key, key) for key in document if key in _UNUSED_AT_TOP and key != "env_settings"]
    if keys:
        yield f"these concern only Unity or ML-Agents' own files, and are not used: {', '.join(keys)}."


def _refuse_what_we_lack(name: str, trainer: Layer) -> None:
    if _trainer_type(trainer) != "ppo":
        raise UsageError(f"{name} has trainer_type {trainer['trainer_type']!r}, and only ppo is supported.")
    if not is_nothing(trainer["self_play"]):
        raise UsageError(f"{name} uses self_play, which jaxrl does not have; remove that to train without.")
    if not trainer["reward_signals"]:
        raise UsageError(f"{name}.reward_signals is empty; list one or more of {', '.join(_SIGNALS)}.")


def _get(section: Layer, key: str, check: Callable[..., Any] = checks.number, **bounds: Any) -> Any:
    return check(key, scalars.setting(key, section[key]), **bounds)


def _count(section: Layer, key: str, minimum: int = 1) -> int:
    return scalars.count(key, section[key], minimum)


def _body(network: Layer) -> tuple[int, int, str, bool]:
    """The width, the depth, the image encoder and `normalize`. The original builds one layer where it is told none."""
    depth = max(_count(network, "num_layers", minimum=0), 1)
    encoder = _get(network, "vis_encode_type", checks.choice, choices=_ENCODERS)
    return _count(network, "hidden_units"), depth, encoder, _get(network, "normalize", checks.flag)


def _settings(name: str, trainer: Layer, num_envs: int | None) -> Layer:
    _refuse_what_we_lack(name, trainer)
    hyper, signals = trainer["hyperparameters"], trainer["reward_signals"]
    memory = trainer["network_settings"]["memory"]
    width, depth, encoder, normalize = _body(trainer["network_settings"])
    extrinsic = signals.get("extrinsic", _SIGNAL | {"strength": 0.0})
    layer = {
        "algorithm": ALGORITHM,
        "steps": _count(trainer, "max_steps"),
        "time_horizon": _count(trainer, "time_horizon"),
        "batch_size": _count(hyper, "batch_size"),
        "num_epochs": _count(hyper, "num_epoch"),
        "gae_lambda": _get(hyper, "lambd", high=1),
        "gamma": _get(extrinsic, "gamma", high=1),
        "reward_strength": _get(extrinsic, "strength"),
        "normalize_observations": normalize,
        "network": {
            "hidden": [width] * depth,
            "encoder": encoder,
            "shared_critic": _get(hyper, "shared_critic", checks.flag),
            "memory_size": _count(memory, "memory_size") if memory else 0,
        },
    }
    for key, setting in _SCHEDULED.items():
        is_linear = _get(hyper, f"{key}_schedule", checks.choice, choices=("linear", "constant")) == "linear"
        start = _get(hyper, key)
        layer[setting] = {"type": "linear", "start": start, "end": FLOORS[setting]} if is_linear else start
    if memory:
        layer["sequence_length"] = length = _count(memory, "sequence_length")
        if length > layer["batch_size"]:
            raise UsageError(f"sequence_length={length} is above batch_size={layer['batch_size']}; lower it.")
    if addons := _addons(name, trainer):
        layer["addons"] = addons

    # The original learns once its agents have filled the buffer. Each env here gets room for a whole horizon.
    buffer, span = _count(hyper, "buffer_size"), max(layer["time_horizon"], layer.get("sequence_length", 1))
    most = min(MLAgentsPPO.num_envs, max(buffer // span, 1))
    num_envs = num_envs or max(count for count in range(1, most + 1) if buffer % count == 0)
    return layer | {"num_envs": num_envs, "rollout_length": -(-buffer // num_envs)}


def _addons(name: str, trainer: Layer) -> Layer:
    """Each under the name that it has in the file."""
    signals, addons = trainer["reward_signals"], {}
    for kind in sorted(signals.keys() - {"extrinsic"}):
        signal, is_icm = signals[kind], kind == "curiosity"
        names = "feature_size", "num_layers", "encoder", "clip_observations" if is_icm else "normalize_observations"
        addons[kind] = {"type": "icm" if is_icm else kind}
        addons[kind] |= {key: _get(signal, key) for key in ("strength", "gamma", "learning_rate")}
        addons[kind] |= dict(zip(names, _body(signal["network_settings"]), strict=True))
    if "gail" in signals:
        addons["gail"] |= {key: _get(signals["gail"], key, checks.flag) for key in ("use_actions", "use_vail")}
        addons["gail"] |= _demonstrations(f"{name}.reward_signals.gail", signals["gail"])
    if not is_nothing(cloning := trainer[_CLONING_KEY]):
        strength, steps = _get(cloning, "strength"), _count(cloning, "steps", minimum=0)
        weight = {"type": "linear", "start": strength, "end": 0.0, "horizon": steps} if steps else strength
        addons[_CLONING_KEY] = {"type": "behavior_cloning", "coefficient": weight}
        addons[_CLONING_KEY] |= _demonstrations(f"{name}.{_CLONING_KEY}", cloning)
    return addons


def _demonstrations(name: str, section: Layer) -> Layer:
    """As a section, so that a flag can add `action_taken` to it."""
    if is_nothing(section["demo_path"]):
        raise UsageError(f"{name} has no demo_path; give a .demo file or a folder of them.")
    return {"demonstrations": {"path": str(portable_path(f"{name}.demo_path", section["demo_path"]))}}
