"""ML-Agents' recordings in our terms: spaces, networks, observations and actions."""

from typing import NamedTuple

import numpy as np

import jaxrl
from jaxrl import spaces
from jaxrl.addons import ICM
from jaxrl.distributions import Sample
from jaxrl.networks import Model
from jaxrl.ppo.mlagents_recipe import MLAgentsPPO
from tests.support.parity.harness import choices
from tests.support.parity.settings import inside

NETWORK_SETTINGS = (
    *("hidden_units", "num_layers", "vis_encode_type", "normalize", "goal_conditioning_type", "deterministic"),
    *inside("memory", ("memory_size", "sequence_length")),
)
ONNX_ENTRIES = ("onnx_file", *inside("onnx", ("opset", "ir_version", "inputs", "outputs", "operators")))


class Body(NamedTuple):
    """What a section `network_settings` says."""

    width: int
    depth: int
    encoder: str
    normalize: bool
    memory_size: int
    sequence_length: int


def body_of(owner):
    """The `network_settings` in the section `owner`, with the original's defaults."""
    settings = owner.section("network_settings")
    settings.ignore("goal_conditioning_type", because="no recorded observation is a goal")
    settings.ignore("deterministic", because="actions are given, and `forward` has both kinds whatever this says")
    memory, remembers = settings.section("memory"), settings.get("memory") is not None
    return Body(
        settings.get("hidden_units", 128),
        max(settings.get("num_layers", 2), 1),  # The original builds one layer where it is told none.
        settings.get("vis_encode_type", "simple"),
        settings.get("normalize", False),
        memory.get("memory_size", 128) if remembers else 0,
        memory.get("sequence_length", 64) if remembers else 1,
    )


def normalizes(config):
    """Whether the network has a normaliser. Images never get one."""
    return body_of(config).normalize and any(len(shape) == 1 for shape in config["obs_shapes"])


def trainer_of(config):
    """The trainer's section, once it is known to be plain PPO with the case's network."""
    trainer = config["trainer"]
    trainer.require(trainer_type="ppo", self_play=None, behavioral_cloning=None)
    if "network_settings" in trainer:
        assert body_of(trainer) == body_of(config), "config.trainer.network_settings is not config.network_settings"
    logs = "summary_freq", "checkpoint_interval", "keep_checkpoints", "even_checkpoints", "threaded"
    trainer.ignore(*logs, because="they concern the original's logs, files and threads")
    trainer.ignore("init_path", because="the weights are recorded")
    trainer.ignore("time_horizon", "hyperparameters.buffer_size", because="the recording cuts and updates by itself")
    extrinsic = inside("reward_signals.extrinsic.network_settings", NETWORK_SETTINGS)
    trainer.ignore(*extrinsic, because="the env's reward has no network")
    return trainer


def shares_critic(config):
    """An actor without a trainer has a critic only if it is shared."""
    if "trainer" not in config:
        return "streams" in config
    return trainer_of(config).section("hyperparameters").get("shared_critic", False)


def signals_of(config):
    """The section of each of the trainer's reward signals, by name."""
    trainer = trainer_of(config)
    signals = trainer.section("reward_signals")
    names = list(signals) if "reward_signals" in trainer else ["extrinsic"]
    assert set(names) <= {"extrinsic", "curiosity"}, f"config.trainer.reward_signals has {names}"
    return {name: signals.section(name) for name in names}


def spaces_of(config):
    shapes = [(*shape[1:], shape[0]) if len(shape) == 3 else tuple(shape) for shape in config["obs_shapes"]]
    size, branches = config["continuous_size"], config["discrete_branches"]
    actions = [spaces.Box((size,), low=(-1.0,), high=(1.0,))] * bool(size) + [choices(*branches)] * bool(branches)
    return spaces.Tuple(tuple(map(spaces.Box, shapes))), spaces.Tuple(tuple(actions) or (choices(1),))


def network_of(config, shared_critic=False):
    body = body_of(config)
    return jaxrl.Network(
        hidden=(body.width,) * body.depth,
        encoder=body.encoder,
        memory_size=body.memory_size,
        std="state" if config.get("conditional_sigma") else "free",
        squash=config.get("tanh_squash", False),
        shared_critic=shared_critic,
    ).with_defaults(**MLAgentsPPO.recipe.network)


def model_of(config, shared_critic=False):
    return Model(*spaces_of(config), network_of(config, shared_critic), tuple(config.get("streams", ())))


def curiosity_of(signal):
    body, old_width = body_of(signal), signal.get("encoding_size")
    return ICM(
        **signal.renamed(strength="strength", learning_rate="learning_rate", gamma="gamma"),
        feature_size=old_width if old_width and "network_settings" not in signal else body.width,
        num_layers=body.depth,
        encoder=body.encoder,
        clip_observations=body.normalize,
    )


def sequence_length(config):
    return body_of(config).sequence_length


def observations(case, prefix):
    """The recorded observations, with images channels last."""
    arrays = [case[f"{prefix}/{index}"] for index in range(len(case.config["obs_shapes"]))]
    return tuple(np.moveaxis(array, 1, -1) if array.ndim == 4 else array for array in arrays)


def sample_of(case, prefix):
    parts = [case.arrays.get(f"{prefix}/{kind}_actions") for kind in ("continuous", "discrete")]
    rows = len(next(part for part in parts if part is not None))
    continuous, discrete = (np.zeros((rows, 0)) if part is None else part for part in parts)
    return Sample(np.float32(continuous), np.int32(discrete))


def mask_of(case, prefix):
    return case[f"{prefix}/action_masks"] if case.config["discrete_branches"] else None


def check_gradients(case, ours, prefix):
    """`ours` is a state_dict. The recording leaves out aliases, and parameters that got no gradient."""
    recorded = case.under(prefix)
    assert recorded
    assert recorded.keys() <= ours.keys()
    for name, gradient in ours.items():
        if name in recorded or ".processors." not in name:
            case.check(gradient, recorded.get(name, np.zeros_like(gradient)), label=name, gradient=True)
