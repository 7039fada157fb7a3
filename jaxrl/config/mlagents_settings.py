"""A behaviour's section of an ML-Agents trainer file, as the settings of `ppo.mlagents` or `sac.standard`."""

from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

from jaxrl._base import UsageError, checks
from jaxrl.config import scalars
from jaxrl.config.layers import Layer
from jaxrl.config.mlagents_file import CLONING, CLONING_SIZES, SIGNAL, SIGNALS, skipped_keys, trainer_type
from jaxrl.config.mlagents_start import portable_path
from jaxrl.config.scalars import interpret, is_nothing
from jaxrl.ppo.mlagents_recipe import FLOORS, MLAgentsPPO
from jaxrl.sac.agent import SAC

_ENCODERS = ("simple", "nature_cnn", "resnet", "match3", "fully_connected")
_DISCRETE_ENTROPY_SHARE = 0.2  # What ML-Agents' SAC aims at, of the most that a branch can have.
_SAC_ROLLOUT = 32  # The steps that SAC stores at a time.


def translate(name: str, trainer: Layer) -> Layer:
    """The settings for the completed section `trainer`, as those of a single env."""
    _refuse_what_we_lack(name, trainer)
    hyper, memory = trainer["hyperparameters"], trainer["network_settings"]["memory"]
    width, depth, encoder, normalize = _body(trainer["network_settings"])
    extrinsic = trainer["reward_signals"].get("extrinsic", SIGNAL | {"strength": 0.0})
    layer = {
        "steps": count(trainer, "max_steps"),
        "batch_size": count(hyper, "batch_size"),
        "learning_rate": _scheduled(hyper, "learning_rate", "learning_rate"),
        "gamma": value(extrinsic, "gamma", high=1),
        "reward_strength": value(extrinsic, "strength"),
        "normalize_observations": normalize,
    }
    if memory:
        layer["sequence_length"] = length = count(memory, "sequence_length")
        if length > layer["batch_size"]:
            raise UsageError(f"sequence_length={length} is above batch_size={layer['batch_size']}; lower it.")
    if addons := _addons(name, trainer):
        layer["addons"] = addons
    own = _ppo(trainer) if trainer_type(trainer) == "ppo" else _sac(hyper, layer.get("sequence_length", 1))
    network = {
        "hidden": [width] * depth,
        "encoder": encoder,
        "memory_size": count(memory, "memory_size") if memory else 0,
    }
    return layer | own | {"network": network | own["network"]}


def departures(trainer: Layer) -> Iterator[str]:
    """Notices of settings that look as if they change training, and do not."""
    if not is_nothing(cloning := trainer[CLONING]):
        sizes = [key for key, default in CLONING_SIZES.items() if interpret(cloning[key]) != default]
        unused = (
            f" It draws as many steps as the trainer, and does not use its own {', '.join(sizes)}." if sizes else ""
        )
        yield f"{CLONING} is a term of the policy's loss, with `strength` as its weight.{unused}"
    if trainer_type(trainer) == "sac" and trainer["reward_signals"].keys() - {"extrinsic"}:
        hyper = trainer["hyperparameters"]
        if value(hyper, "reward_signal_steps_per_update") != value(hyper, "steps_per_update"):
            yield "reward_signal_steps_per_update is not used: the reward signals learn from each of SAC's minibatches."
    if skipped := list(skipped_keys(trainer)):
        yield f"ML-Agents has no such settings and skips them, and so does jaxrl: {', '.join(skipped)}."


def value(section: Layer, key: str, check: Callable[..., Any] = checks.number, **bounds: Any) -> Any:
    """`section[key]` once it has passed `check`."""
    return check(key, scalars.setting(key, section[key]), **bounds)


def count(section: Layer, key: str, minimum: int = 1) -> int:
    return scalars.count(key, section[key], minimum)


def _refuse_what_we_lack(name: str, trainer: Layer) -> None:
    if (kind := trainer_type(trainer)) not in ("ppo", "sac"):
        what = " (MA-POCA)" if kind == "poca" else ""
        also = "" if is_nothing(trainer["self_play"]) else ", both without self_play"
        raise UsageError(
            f"{name} has trainer_type {trainer['trainer_type']!r}{what}, which jaxrl does not have; it trains ppo and "
            f"sac{also}."
        )
    if not is_nothing(trainer["self_play"]):
        raise UsageError(f"{name} uses self_play, and jaxrl does not have self-play; remove that to train without.")
    if not trainer["reward_signals"]:
        raise UsageError(f"{name}.reward_signals is empty; list one or more of {', '.join(SIGNALS)}.")


def _ppo(trainer: Layer) -> Layer:
    hyper = trainer["hyperparameters"]
    return {
        "algorithm": MLAgentsPPO.algorithm,
        "num_envs": 1,
        "rollout_length": count(hyper, "buffer_size"),
        "time_horizon": count(trainer, "time_horizon"),
        "num_epochs": count(hyper, "num_epoch"),
        "gae_lambda": value(hyper, "lambd", high=1),
        "entropy_coefficient": _scheduled(hyper, "beta", "entropy_coefficient"),
        "clip_range": _scheduled(hyper, "epsilon", "clip_range"),
        "network": {"shared_critic": value(hyper, "shared_critic", checks.flag)},
    }


def _sac(hyper: Layer, sequence_length: int) -> Layer:
    """`steps_per_update` need not be whole, so it becomes so many minibatches for every so many steps."""
    period = Fraction(value(hyper, "steps_per_update", low=0.01)).limit_denominator(100)
    return {
        "algorithm": SAC.algorithm,
        "num_envs": 1,
        "rollout_length": -(-_SAC_ROLLOUT // sequence_length) * sequence_length,
        "buffer_size": count(hyper, "buffer_size"),
        "learning_starts": count(hyper, "buffer_init_steps", minimum=0),
        "update_period": period.numerator,
        "gradient_steps": period.denominator,
        "tau": value(hyper, "tau", high=1),
        "initial_temperature": value(hyper, "init_entcoef", above=True),
        "target_entropy_share": _DISCRETE_ENTROPY_SHARE,
        "network": {"activation": "swish", "initializer": "mlagents", "epsilons": "mlagents"},
    }


def _scheduled(hyper: Layer, key: str, setting: str) -> Any:
    start = value(hyper, key)
    if value(hyper, f"{key}_schedule", checks.choice, choices=("linear", "constant")) == "constant":
        return start
    return {"type": "linear", "start": start, "end": FLOORS[setting]}


def _body(network: Layer) -> tuple[int, int, str, bool]:
    """The width, the depth, the image encoder and `normalize`. The original builds one layer where it is told none."""
    depth = max(count(network, "num_layers", minimum=0), 1)
    encoder = value(network, "vis_encode_type", checks.choice, choices=_ENCODERS)
    return count(network, "hidden_units"), depth, encoder, value(network, "normalize", checks.flag)


def _addons(name: str, trainer: Layer) -> Layer:
    """Each under the name that it has in the file."""
    signals, addons = trainer["reward_signals"], {}
    for kind in sorted(signals.keys() - {"extrinsic"}):
        signal, is_icm = signals[kind], kind == "curiosity"
        names = "feature_size", "num_layers", "encoder", "clip_observations" if is_icm else "normalize_observations"
        addons[kind] = {"type": "icm" if is_icm else kind}
        addons[kind] |= {key: value(signal, key) for key in ("strength", "gamma", "learning_rate")}
        addons[kind] |= dict(zip(names, _body(signal["network_settings"]), strict=True))
    if "gail" in signals:
        addons["gail"] |= {key: value(signals["gail"], key, checks.flag) for key in ("use_actions", "use_vail")}
        addons["gail"] |= _demonstrations(f"{name}.reward_signals.gail", signals["gail"])
    if not is_nothing(cloning := trainer[CLONING]):
        strength, steps = value(cloning, "strength"), count(cloning, "steps", minimum=0)
        weight = {"type": "linear", "start": strength, "end": 0.0, "horizon": steps} if steps else strength
        addons[CLONING] = {"type": "behavior_cloning", "coefficient": weight}
        addons[CLONING] |= _demonstrations(f"{name}.{CLONING}", cloning)
    return addons


def _demonstrations(name: str, section: Layer) -> Layer:
    """As a section, so that a flag can add `action_taken` to it."""
    if is_nothing(section["demo_path"]):
        raise UsageError(f"{name} has no demo_path; give a .demo file or a folder of them.")
    return {"demonstrations": {"path": str(portable_path(f"{name}.demo_path", section["demo_path"]))}}
