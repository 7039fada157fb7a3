"""ML-Agents' recordings in our terms: spaces, networks, observations and actions."""

import numpy as np

import jaxrl
from jaxrl import spaces
from jaxrl.addons import ICM
from jaxrl.distributions import Sample
from jaxrl.networks import Model
from jaxrl.ppo.mlagents_recipe import MLAgentsPPO
from tests.support.parity.harness import choices


def spaces_of(config):
    shapes = [(*shape[1:], shape[0]) if len(shape) == 3 else tuple(shape) for shape in config["obs_shapes"]]
    size, branches = config["continuous_size"], config["discrete_branches"]
    actions = [spaces.Box((size,), low=(-1.0,), high=(1.0,))] * bool(size) + [choices(*branches)] * bool(branches)
    return spaces.Tuple(tuple(map(spaces.Box, shapes))), spaces.Tuple(tuple(actions) or (choices(1),))


def network_of(config, shared_critic=False):
    settings = config["network_settings"]
    return jaxrl.Network(
        hidden=(settings["hidden_units"],) * settings["num_layers"],
        encoder=settings.get("vis_encode_type", "simple"),
        memory_size=settings.get("memory", {}).get("memory_size", 0),
        std="state" if config.get("conditional_sigma") else "free",
        squash=config.get("tanh_squash", False),
        shared_critic=shared_critic,
    ).with_defaults(**MLAgentsPPO.recipe.network)


def model_of(config, shared_critic=False):
    return Model(*spaces_of(config), network_of(config, shared_critic), tuple(config.get("streams", ())))


def curiosity_of(signal):
    settings = signal["network_settings"]
    return ICM(
        signal["strength"],
        learning_rate=signal["learning_rate"],
        gamma=signal["gamma"],
        feature_size=settings["hidden_units"],
        num_layers=settings["num_layers"],
        encoder=settings.get("vis_encode_type", "simple"),
        clip_observations=settings.get("normalize", False),
    )


def sequence_length(config):
    return config["network_settings"].get("memory", {}).get("sequence_length", 1)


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
