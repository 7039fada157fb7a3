"""PPO as CleanRL and Stable-Baselines3 have made it usual."""

from collections.abc import Mapping
from typing import Any

from jaxrl.core.builders import builder
from jaxrl.policies.policy import Policy
from jaxrl.ppo import settings
from jaxrl.ppo.core import PPO, Recipe
from jaxrl.schedules import Coefficient


class StandardPPO(PPO):
    algorithm = "ppo"
    recipe = Recipe(standardize_minibatches=True, adam_epsilon=1e-5)


@builder("ppo")
def standard(
    env: Any,
    *,
    num_envs: int = 4,
    rollout_length: int = 128,
    num_epochs: int = 4,
    num_minibatches: int = 4,
    learning_rate: Coefficient = 2.5e-4,
    gamma: Coefficient = 0.99,
    gae_lambda: Coefficient = 0.95,
    clip_range: Coefficient = 0.2,
    entropy_coefficient: Coefficient = 0.01,
    value_coefficient: Coefficient = 0.5,
    value_clip_range: Coefficient | None = None,
    max_grad_norm: float | None = 0.5,
    target_kl: float | None = None,
    normalize_observations: bool = False,
    normalize_rewards: bool = False,
    normalize_advantages: bool = True,
    sequence_length: int | None = None,
    network: Any = None,
    addons: Mapping[str, Any] | None = None,
    optimizer: Any = None,
    init_from: Policy | None = None,
    target: str | None = None,
    precision: str = "float32",
) -> PPO:
    """A PPO agent. It minimises policy loss + value_coefficient·value loss − entropy_coefficient·entropy.

    >>> standard("CartPole-v1", num_envs=8).steps_per_update
    1024

    Args:
        env: anything that `jaxrl.envs.make` takes.
        num_envs: how many envs are stepped side by side.
        rollout_length: steps of each env between two updates.
        num_epochs: passes over each rollout.
        num_minibatches: gradient steps in each pass. It must divide the rollout's samples, or its sequences.
        learning_rate: of Adam (ε = 1e-5). This and the other coefficients take a `jaxrl.schedules.Linear` too.
        gamma: the discount.
        gae_lambda: λ of generalised advantage estimation.
        clip_range: how far the probability ratio may leave 1.
        entropy_coefficient: the weight of the entropy bonus.
        value_coefficient: the weight of the critic's mean squared error.
        value_clip_range: how far a value may leave its old one. None does not clip.
        max_grad_norm: the bound on the gradient's global norm. None does not clip.
        target_kl: the first minibatch whose approximate KL is above this ends the update, without its own step.
        normalize_observations: by running statistics, which stand still from acting until learning is done.
        normalize_rewards: divide by the running standard deviation of the discounted return.
        normalize_advantages: standardise them in each minibatch.
        sequence_length: how many steps gradients flow through the memory. None takes the whole rollout.
        network: a `jaxrl.Network`, or your own flax module as its body. The default is 64 × 64 with tanh.
        addons: reward signals and loss terms by name, such as `{"curiosity": ICM()}`.
        optimizer: an optax optimiser in place of Adam, or a function from the learning rate to one.
        init_from: a policy whose network, weights and statistics training starts from.
        target: an export target. The network's defaults then suit it, and what it cannot hold is refused now.
        precision: of matrix products: "float32", "tf32" or "bfloat16". Weights stay float32.
    """
    return settings.build(StandardPPO, locals())
