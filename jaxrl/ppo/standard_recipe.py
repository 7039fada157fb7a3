"""Standard PPO, as in CleanRL and Stable-Baselines3."""

from jaxrl._base.settings import flag, number
from jaxrl.core import builder
from jaxrl.ppo.agent import PPO
from jaxrl.ppo.settings import Recipe
from jaxrl.schedules import Coefficient, coefficient


class StandardPPO(PPO):
    """Build a PPO agent, as in CleanRL and Stable-Baselines3.

    It minimises policy loss + value_coefficient·value loss − entropy_coefficient·entropy. The default network is 64 ×
    64 with tanh, and Adam has ε = 1e-5. Observation statistics are updated after learning from a rollout, so learning
    sees the same inputs as acting did.

    >>> standard("CartPole-v1", num_envs=8).steps_per_update
    1024
    """

    algorithm = "ppo"
    recipe = Recipe(fits_actions=True, standardize_minibatches=True, adam_epsilon=1e-5)

    num_minibatches: int = 4
    learning_rate: Coefficient = 2.5e-4
    value_coefficient: Coefficient = coefficient(0.5, "the weight of the critic's mean squared error.")
    max_grad_norm: float | None = number(
        0.5, "clip the gradient to this global norm. None turns clipping off.", above=True, optional=True
    )
    target_kl: float | None = number(
        None,
        "end the update early, before the first minibatch whose approximate KL divergence is above this.",
        above=True,
    )
    normalize_rewards: bool = flag(False, "divide rewards by the running standard deviation of the discounted return.")
    normalize_advantages: bool = flag(True, "standardise the advantages in each minibatch.")
    reward_strength: float = number(1.0, "a factor on the env's reward. At 0, the agent learns only from its add-ons.")


standard = builder(StandardPPO, "standard")
