"""PPO as Unity ML-Agents 1.1 trains it."""

from collections.abc import Mapping
from typing import Any

from jaxrl.core.builders import builder
from jaxrl.policies.policy import Policy
from jaxrl.ppo import settings
from jaxrl.ppo.core import PPO, Recipe
from jaxrl.schedules import Coefficient, Linear

FLOORS = {"learning_rate": 1e-10, "clip_range": 0.1, "entropy_coefficient": 1e-5}
"""Where the original's linear schedules end."""

_LEARNING_RATE = Linear(3e-4, FLOORS["learning_rate"])
_CLIP_RANGE = Linear(0.2, FLOORS["clip_range"])
_ENTROPY_COEFFICIENT = Linear(5e-3, FLOORS["entropy_coefficient"])


class MLAgentsPPO(PPO):
    algorithm = "ppo-mlagents"
    recipe = Recipe(
        network={
            "hidden": (128, 128),
            "activation": "swish",
            "encoder": "simple",
            "shared_critic": False,
            "action_range": 3.0,
            "initializer": "mlagents",
            "epsilons": "mlagents",
        },
        ratio_per_column=True,
        counts_first=True,
        joins_episodes=False,
        advantage_epsilon=1e-10,
        normalizer={"count": 1, "epsilon": 0.0, "clip": 5.0},
    )


@builder("ppo-mlagents")
def mlagents(
    env: Any,
    *,
    num_envs: int = 16,
    rollout_length: int = 640,
    num_epochs: int = 3,
    batch_size: int | None = None,
    num_minibatches: int | None = None,
    learning_rate: Coefficient = _LEARNING_RATE,
    gamma: Coefficient = 0.99,
    gae_lambda: Coefficient = 0.95,
    clip_range: Coefficient = _CLIP_RANGE,
    entropy_coefficient: Coefficient = _ENTROPY_COEFFICIENT,
    value_clip_range: Coefficient | None = None,
    reward_strength: float = 1.0,
    time_horizon: int | None = 64,
    sequence_length: int | None = 64,
    normalize_observations: bool = False,
    network: Any = None,
    addons: Mapping[str, Any] | None = None,
    optimizer: Any = None,
    init_from: Policy | None = None,
    target: str | None = None,
    precision: str = "float32",
) -> PPO:
    """ML-Agents' PPO, with its defaults: one ratio for each action column, actions clipped to ±3 and scaled to the
    bounds, advantages standardised once for the rollout, no gradient clipping, and three linear schedules.

    `ppo.standard` explains the arguments that are not listed here.

    Args:
        rollout_length: `num_envs` times this is the original's `buffer_size`.
        batch_size: samples in a minibatch, rounded down to whole sequences; 1024 unless `num_minibatches` is given.
            What is left over in an epoch is dropped, as in the original.
        reward_strength: multiplies the environment's reward.
        time_horizon: advantages are bootstrapped after this many steps of an episode.
        network: the default is 128 × 128 with swish, the `simple` image encoder and a separate critic.
    """
    if batch_size is None and num_minibatches is None:
        batch_size = 1024
    return settings.build(MLAgentsPPO, locals())
