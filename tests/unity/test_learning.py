"""PPO and SAC solve the forms of ML-Agents' SimpleEnvironment, and the file for Unity plays them."""

import numpy as np
import onnxruntime
import pytest

from jaxrl import unity
from jaxrl.config.layers import merge
from jaxrl.envs.unity.options import GameOptions
from jaxrl.envs.unity.steps import Actions
from tests.support.unity_game import LocalGame

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("local_game")]

GAMES = {
    "discrete": "--continuous 0 --discrete 1",
    "continuous": "--continuous 1 --discrete 0",
    "hybrid": "--continuous 1 --discrete 1 --step-size 0.8",
    "visual": "--continuous 0 --discrete 1 --visual --png",
    "memory": "--continuous 0 --discrete 1 --memory",
}

# The settings with which ML-Agents tests its own trainers on these games.
_FAST = {"learning_rate": 5e-3, "learning_rate_schedule": "constant"}
SETTINGS = {
    "ppo": {"hyperparameters": _FAST | {"batch_size": 16, "buffer_size": 64}, "max_steps": 3000},
    "sac": {
        "hyperparameters": _FAST | {"batch_size": 8, "buffer_size": 5000, "buffer_init_steps": 100},
        "max_steps": 1000,
    },
}
SETTINGS["sac"]["hyperparameters"] |= {"tau": 0.01, "init_entcoef": 0.01}
CHANGES = {
    ("ppo", "hybrid"): {"hyperparameters": {"batch_size": 64, "buffer_size": 1024}, "max_steps": 10_000},
    ("sac", "hybrid"): {"hyperparameters": {"batch_size": 256, "buffer_size": 50_000}, "max_steps": 4000},
    ("ppo", "visual"): {"hyperparameters": {"learning_rate": 3e-4}},
    ("sac", "visual"): {"hyperparameters": {"learning_rate": 3e-4, "batch_size": 16}},
    ("ppo", "memory"): {
        "hyperparameters": {"learning_rate": 1e-3, "batch_size": 64, "buffer_size": 128},
        "network_settings": {"memory": {"memory_size": 16}},
        "max_steps": 6000,
    },
    ("sac", "memory"): {
        "hyperparameters": {"learning_rate": 3e-4, "batch_size": 256, "buffer_init_steps": 1000, "steps_per_update": 2},
        "network_settings": {"memory": {"memory_size": 16, "sequence_length": 16}},
        "max_steps": 4000,
    },
}


def returns_in_onnxruntime(path, flags, episodes=20):
    """Feeds the file as Unity does, and takes its deterministic actions."""
    session, returns, total = onnxruntime.InferenceSession(path), [], 0.0
    inputs, outputs = {x.name: x.shape for x in session.get_inputs()}, [x.name for x in session.get_outputs()]
    memory = np.zeros((1, 1, inputs["recurrent_in"][-1] if "recurrent_in" in inputs else 0), np.float32)
    with LocalGame(GameOptions(seed=100), *flags) as game:
        step = game.reset()
        for _ in range(50 * episodes):
            if "Simple" in step.endings:
                returns.append(total + step.endings["Simple"].reward[0])
                total, memory = 0.0, 0 * memory
            reports = step.decisions["Simple"]
            total += reports.reward[0]
            feed = {f"obs_{k}": obs for k, obs in enumerate(reports.obs)} | {"recurrent_in": memory}
            feed["action_masks"] = None if reports.mask is None else reports.mask.astype(np.float32)
            found = dict(zip(outputs, session.run(None, {name: feed[name] for name in inputs}), strict=True))
            memory = found.get("recurrent_out", memory)
            continuous = found.get("deterministic_continuous_actions", np.zeros((1, 0), np.float32))
            discrete = found.get("deterministic_discrete_actions", np.zeros((1, 0))).astype(np.int32)
            step = game.step({"Simple": Actions(continuous, discrete)})
    assert len(returns) >= episodes
    return returns


@pytest.mark.parametrize("game", GAMES)
@pytest.mark.parametrize("kind", SETTINGS)
def test_the_simple_environment_is_solved(kind, game, seed=0):
    network = {"num_layers": 1, "hidden_units": 32 if kind == "ppo" else 16}
    section = SETTINGS[kind] | {"trainer_type": kind, "network_settings": network, "summary_freq": 200}
    section, flags = merge(section, CHANGES.get((kind, game), {})), ["--game", "simple", *GAMES[game].split()]
    result = unity.train({"behaviors": {"Simple": section}}, env="build", env_args=flags, seed=seed)["Simple"]
    assert result.summaries["Environment/Cumulative Reward"][-1, 1] > 0.9
    assert np.mean(returns_in_onnxruntime(result.onnx, flags)) > 0.9
