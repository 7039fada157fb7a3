"""PPO as CleanRL and Stable-Baselines3 have made it usual."""

from jaxrl._base.settings import flag, number
from jaxrl.core import builder
from jaxrl.ppo.agent import PPO
from jaxrl.ppo.settings import Recipe
from jaxrl.schedules import Coefficient, coefficient


class StandardPPO(PPO):
    """A PPO agent. It minimises policy loss + value_coefficient·value loss − entropy_coefficient·entropy.

    The default network is 64 × 64 with tanh, and Adam has ε = 1e-5. Observation statistics stand still from acting
    until learning is done.

    >>> standard("CartPole-v1", num_envs=8).steps_per_update
    1024
    """

    algorithm = "ppo"
    recipe = Recipe(fits_actions=True, standardize_minibatches=True, adam_epsilon=1e-5)

    num_minibatches: int = 4
    learning_rate: Coefficient = 2.5e-4
    value_coefficient: Coefficient = coefficient(0.5, "the weight of the critic's mean squared error.")
    max_grad_norm: float | None = number(
        0.5, "the bound on the gradient's global norm. None does not clip.", above=True, optional=True
    )
    target_kl: float | None = number(
        None, "the first minibatch whose approximate KL is above this ends the update, without its step.", above=True
    )
    normalize_rewards: bool = flag(False, "divide by the running standard deviation of the discounted return.")
    normalize_advantages: bool = flag(True, "standardise them in each minibatch.")
    reward_strength: float = number(1.0, "multiplies the environment's reward. At 0 only the add-ons are learned from.")


standard = builder(StandardPPO, "standard")
