"""An ML-Agents trainer file as settings for `ppo.mlagents`, read as release 1.1 reads it."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

from jaxrl._base import UsageError, checks, suggest
from jaxrl.cli import scalars
from jaxrl.cli.layers import Layer
from jaxrl.cli.scalars import interpret, is_nothing
from jaxrl.ppo.mlagents_recipe import FLOORS, MLAgentsPPO

ALGORITHM = MLAgentsPPO.algorithm
_DEFAULTS_KEY = "default_settings"

_NETWORK = {"normalize": False, "hidden_units": 128, "num_layers": 2, "vis_encode_type": "simple", "memory": None}
_MEMORY = {"sequence_length": 64, "memory_size": 128}
_SIGNAL = {"gamma": 0.99, "strength": 1.0, "network_settings": {}}
_SIGNALS = {"extrinsic": _SIGNAL, "curiosity": _SIGNAL | {"learning_rate": 3e-4, "encoding_size": None}}
_HYPERPARAMETERS = {
    **{"batch_size": 1024, "buffer_size": 10240, "num_epoch": 3, "lambd": 0.95, "shared_critic": False},
    **{"learning_rate": 3e-4, "beta": 5e-3, "epsilon": 0.2},
    **dict.fromkeys(("learning_rate_schedule", "beta_schedule", "epsilon_schedule"), "linear"),
}
_TRAINER = {
    **{"trainer_type": "ppo", "max_steps": 500_000, "time_horizon": 64, "reward_signals": {"extrinsic": {}}},
    **dict.fromkeys(("hyperparameters", "network_settings", "init_path", "self_play", "behavioral_cloning")),
}
_SECTIONS = ("hyperparameters", "network_settings", "reward_signals", "extrinsic")
_SCHEDULED = {"learning_rate": "learning_rate", "beta": "entropy_coefficient", "epsilon": "clip_range"}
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


def translate(document: Layer, behavior: str | None, num_envs: int | None) -> tuple[Layer, list[str]]:
    """The settings of one behaviour, and the keys that have no effect here. `num_envs` is the user's, if given."""
    if any(isinstance(section, dict) and "trainer" in section for section in document.values()):
        raise UsageError("It is in ML-Agents' form from before 0.17; convert it with mlagents.trainers.upgrade_config.")
    checks.known_settings("An ML-Agents file", document, ("behaviors", _DEFAULTS_KEY, *_UNUSED_AT_TOP))
    run = {name: _section(name, document.get(name), {}, keys.split()) for name, keys in _UNUSED_SECTIONS.items()}
    if not is_nothing(run["checkpoint_settings"].get("initialize_from")):
        raise UsageError(
            "checkpoint_settings.initialize_from names a run of ML-Agents; give its checkpoint.pt as init_path."
        )

    given = scalars.mapping("behaviors", document.get("behaviors"))
    defaults = scalars.mapping(_DEFAULTS_KEY, document.get(_DEFAULTS_KEY))
    base = {} if is_nothing(document.get(_DEFAULTS_KEY)) else _completed(_DEFAULTS_KEY, defaults)
    trainers = {name: _completed(name, _inherit(base, scalars.mapping(name, own))) for name, own in given.items()}
    name = _chosen(behavior, list(trainers), bool(base))
    layer = _settings(name, trainers.get(name, base), num_envs)
    if (seed := interpret(run["env_settings"].get("seed", -1))) != -1:
        layer["seed"] = scalars.count("env_settings.seed", seed, minimum=0)
    at_top = [key for key in document if key in _UNUSED_AT_TOP and key != "env_settings"]
    of_env = [f"env_settings.{key}" for key in run["env_settings"] if key != "seed"]
    return layer, [*_unused(trainers.get(name, base)), *of_env, *at_top]


def _chosen(behavior: str | None, names: list[str], has_defaults: bool) -> str:
    if not names and not has_defaults:
        raise UsageError("It has neither behaviors nor default_settings, so there is nothing to train with.")
    if not names or (has_defaults and behavior == _DEFAULTS_KEY):
        return _DEFAULTS_KEY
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
        followers = dict.fromkeys(("beta_schedule", "epsilon_schedule"), own.get("learning_rate_schedule", "linear"))
        trainer["hyperparameters"] = _section(f"{name}.hyperparameters", own, _HYPERPARAMETERS | followers)
    signals = _section(f"{name}.reward_signals", trainer["reward_signals"], {}, (*_SIGNALS, "gail", "rnd"))
    if is_nothing(signals.get("curiosity", {})):
        raise UsageError(
            f"{name}.reward_signals.curiosity is empty; remove it, or write `curiosity: {{}}` to train with it."
        )
    for kind in signals.keys() & _SIGNALS.keys():
        path = f"{name}.reward_signals.{kind}"
        signal = _section(path, signals[kind], _SIGNALS[kind])
        if not is_nothing(signal.get("encoding_size")) and "network_settings" not in signals[kind]:
            signal["network_settings"] = {"hidden_units": signal["encoding_size"]}
        signals[kind] = signal | {"network_settings": _network(f"{path}.network_settings", signal["network_settings"])}
    return trainer | {"reward_signals": signals}


def _network(name: str, given: object) -> Layer:
    network = _section(name, given, _NETWORK, _UNUSED_IN_NETWORK)
    memory = None if is_nothing(network["memory"]) else _section(f"{name}.memory", network["memory"], _MEMORY)
    return network | {"memory": memory}


def _trainer_type(trainer: Layer) -> str:
    return str(trainer["trainer_type"]).strip().lower()


def _unused(trainer: Layer) -> Iterator[str]:
    yield from (key for key in trainer if key in _UNUSED_IN_TRAINER)
    yield from (key for key in trainer["network_settings"] if key in _UNUSED_IN_NETWORK)


def _refuse_what_we_lack(name: str, trainer: Layer) -> None:
    if _trainer_type(trainer) != "ppo":
        raise UsageError(f"{name} has trainer_type {trainer['trainer_type']!r}, and only ppo is supported.")
    lacking = [key for key in ("self_play", "behavioral_cloning") if not is_nothing(trainer[key])]
    lacking += [f"the reward signal {kind}" for kind in trainer["reward_signals"] if kind not in _SIGNALS]
    if lacking:
        raise UsageError(
            f"{name} uses {' and '.join(lacking)}, which jaxrl does not have; remove that to train without."
        )
    if not trainer["reward_signals"]:
        raise UsageError(f"{name}.reward_signals is empty; list extrinsic, curiosity or both.")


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
    if "curiosity" in signals:
        layer["addons"] = {"curiosity": _curiosity(signals["curiosity"])}
    if not is_nothing(trainer["init_path"]):
        layer["init_from"] = scalars.text("init_path", trainer["init_path"])

    # The original learns once its agents have filled the buffer. Each env here gets room for a whole horizon.
    buffer, span = _count(hyper, "buffer_size"), max(layer["time_horizon"], layer.get("sequence_length", 1))
    most = min(MLAgentsPPO.num_envs, max(buffer // span, 1))
    num_envs = num_envs or max(count for count in range(1, most + 1) if buffer % count == 0)
    return layer | {"num_envs": num_envs, "rollout_length": -(-buffer // num_envs)}


def _curiosity(signal: Layer) -> Layer:
    names = ("feature_size", "num_layers", "encoder", "clip_observations")
    coefficients = {key: _get(signal, key) for key in ("strength", "gamma", "learning_rate")}
    return {"type": "icm", **coefficients, **dict(zip(names, _body(signal["network_settings"]), strict=True))}
