"""An ML-Agents trainer file as the `--config` of `jaxrl train`, which trains one of its behaviours in another env."""

from collections.abc import Iterator
from pathlib import Path

from jaxrl._base import UsageError, suggest
from jaxrl.config import mlagents_settings, scalars
from jaxrl.config.layers import Layer
from jaxrl.config.mlagents_file import DEFAULTS, GAME_KEYS, GAME_KEYS_OF_NETWORK, GAME_KEYS_OF_TRAINER, TrainerFile
from jaxrl.config.mlagents_start import Results, Start
from jaxrl.config.scalars import interpret
from jaxrl.ppo.mlagents_recipe import MLAgentsPPO

ALGORITHM = MLAgentsPPO.algorithm


def translate(document: Layer, path: Path, behavior: str | None, num_envs: int | None) -> tuple[Layer, list[str]]:
    """The settings of one behaviour, and notices of what has no effect here. `num_envs` is the user's, if given."""
    file = TrainerFile.of(document)
    results = Results(path, file.run["checkpoint_settings"])
    name = _chosen(behavior, list(file.trainers), bool(file.defaults))
    trainer = file.trainer(name)
    layer = mlagents_settings.translate(name, trainer)
    if layer["algorithm"] != ALGORITHM:
        raise UsageError(
            f"{name} has trainer_type 'sac', and only ppo is read here; use `jaxrl unity` for a Unity game, or "
            "--algo sac without this file."
        )
    layer |= _spread_over_envs(layer, num_envs)
    if (seed := interpret(file.run["env_settings"].get("seed", -1))) != -1:
        layer["seed"] = scalars.count("env_settings.seed", seed, minimum=0)

    notices = (
        [] if file.trainers or file.defaults else ["it lists no behaviour, so ML-Agents' default settings are used."]
    )
    folder = None if name == DEFAULTS else name
    if start := results.first_checkpoint(trainer["init_path"], folder):
        layer = layer | {"init_from": Start(start, layer)}
        notices.append(f"unless init_from is set, a new run takes its actor and critic, and no more, from {start}.")
    elif results.is_set("resume"):
        start = results.checkpoint(results.run_id, folder)
        notices.append(f"`resume: true` is not followed; --set init_from={start} starts from that run's weights.")
    return layer, [*notices, *_departures(trainer, results), *_unused(file, trainer, "init_from" in layer)]


def _chosen(behavior: str | None, names: list[str], has_defaults: bool) -> str:
    if not names or (has_defaults and behavior == DEFAULTS):
        return behavior or DEFAULTS
    if behavior is None and len(names) > 1:
        raise UsageError(f"It has {len(names)} behaviours ({', '.join(names)}); pick one with --behavior.")
    if behavior is not None and behavior not in names:
        raise UsageError(f"It has no behaviour {behavior!r}; {suggest(behavior, names + [DEFAULTS] * has_defaults)}")
    return behavior or names[0]


def _spread_over_envs(layer: Layer, num_envs: int | None) -> Layer:
    """ML-Agents learns once its agents have filled the buffer. Each env here gets room for a whole horizon."""
    buffer, span = layer["rollout_length"], max(layer["time_horizon"], layer.get("sequence_length", 1))
    most = min(MLAgentsPPO.num_envs, max(buffer // span, 1))
    num_envs = num_envs or max(count for count in range(1, most + 1) if buffer % count == 0)
    return {"num_envs": num_envs, "rollout_length": -(-buffer // num_envs)}


def _departures(trainer: Layer, results: Results) -> Iterator[str]:
    """Notices of settings that look as if they change training, and do not."""
    if results.is_set("inference"):
        yield "`inference: true` is not followed, since this command trains; `jaxrl eval` only plays."
    if interpret(trainer["network_settings"].get("deterministic")):
        yield "`deterministic: true` is not followed: PPO learns from sampled actions, so training samples them."
    yield from mlagents_settings.departures(trainer)


def _unused(file: TrainerFile, trainer: Layer, has_start: bool) -> Iterator[str]:
    keys = [key for key in trainer if key in GAME_KEYS_OF_TRAINER]
    keys += [key for key in trainer["network_settings"] if key in GAME_KEYS_OF_NETWORK]
    keys += [f"env_settings.{key}" for key in file.run["env_settings"] if key != "seed"]
    partly_used = {"checkpoint_settings": "the rest of checkpoint_settings"} if has_start else {}
    keys += [partly_used.get(key, key) for key in file.document if key in GAME_KEYS and key != "env_settings"]
    if keys:
        yield f"these concern only Unity or ML-Agents' own files, and are not used: {', '.join(keys)}."
