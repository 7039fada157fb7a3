"""PPO as Unity ML-Agents 1.1 trains it."""

from typing import Self

from jaxrl._base.settings import count, number
from jaxrl.core import builder
from jaxrl.ppo.agent import PPO
from jaxrl.ppo.settings import Recipe
from jaxrl.schedules import Coefficient, Linear

FLOORS = {"learning_rate": 1e-10, "clip_range": 0.1, "entropy_coefficient": 1e-5}
"""Where the original's linear schedules end."""


class MLAgentsPPO(PPO):
    """Build a PPO agent that trains as Unity ML-Agents does, with the same defaults.

    It clips one ratio for each action column, clips actions to ±3 and scales them to the bounds, standardises
    advantages once per rollout, does not clip gradients, and decays the learning rate, the clip range and the entropy
    bonus linearly.

    `num_envs` times `rollout_length` is the original's `buffer_size`. The default network is 128 × 128 with swish, the
    `simple` image encoder and a separate critic.
    """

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

    num_envs: int = 16
    rollout_length: int = 640
    num_epochs: int = 3
    learning_rate: Coefficient = Linear(3e-4, FLOORS["learning_rate"])
    clip_range: Coefficient = Linear(0.2, FLOORS["clip_range"])
    entropy_coefficient: Coefficient = Linear(5e-3, FLOORS["entropy_coefficient"])
    sequence_length: int | None = 64
    batch_size: int | None = count(
        None,
        "the number of samples in a minibatch, rounded down to whole sequences. The default is 1024, unless "
        "`num_minibatches` is given. The remainder of an epoch is dropped, as in ML-Agents.",
    )
    reward_strength: float = number(1.0, "a factor on the env's reward.")
    time_horizon: int | None = count(64, "bootstrap the advantages after this many steps of an episode.", optional=True)

    def completed(self) -> Self:
        return super().completed().replace(batch_size=self.batch_size or (None if self.num_minibatches else 1024))


mlagents = builder(MLAgentsPPO, "mlagents")
