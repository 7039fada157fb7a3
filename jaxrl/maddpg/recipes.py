"""The two builders."""

from collections.abc import Mapping
from typing import Any

from jaxrl.core.builders import builder
from jaxrl.maddpg import settings
from jaxrl.maddpg.core import MADDPG
from jaxrl.maddpg.imitation import GASIL
from jaxrl.policies.multiagent import MultiAgentPolicy
from jaxrl.policies.policy import Policy
from jaxrl.schedules import Coefficient, Linear

NOISE = Linear(0.3, 0.0)
_EPISODE_LENGTH = 200


@builder("maddpg")
def standard(
    env: Any,
    *,
    num_envs: int = 16,
    rollout_length: int = 25,
    critics: Any = "maddpg",
    shared: bool = False,
    permutations: int = 0,
    stepwise: bool = False,
    buffer_size: int = 100_000,
    batch_size: int = 256,
    update_period: int | None = None,
    gradient_steps: int = 1,
    target_period: int = 1,
    learning_rate: Coefficient = 3e-3,
    critic_learning_rate: Coefficient | None = None,
    gamma: Coefficient | None = None,
    tau: Coefficient = 0.01,
    noise_scale: Coefficient = NOISE,
    output_penalty: Coefficient | None = None,
    max_grad_norm: float | None = 0.5,
    network: Any = None,
    addons: Mapping[str, Any] | None = None,
    optimizer: Any = None,
    init_from: Policy | MultiAgentPolicy | None = None,
    target: str | None = None,
    precision: str = "float32",
) -> MADDPG:
    """A MADDPG agent: each agent has an actor on its own observation, and a critic. With one agent it is DDPG.

    >>> standard("simple_tag", critics={"adversary": "maddpg", "agent": "ddpg"}).critics
    ('maddpg', 'maddpg', 'maddpg', 'ddpg')

    Args:
        env: anything that `jaxrl.envs.make` takes.
        num_envs: how many envs are stepped side by side.
        rollout_length: steps of each env between two updates.
        critics: "maddpg" sees all agents' observations and actions, and "ddpg" only the agent's own. Give one for
            all, a list, or a dict by name or by team ("adversary" for "adversary_0"); the rest are "maddpg".
        shared: one actor and one critic serve all agents, which must be equal and have a common aim.
        permutations: random agent orders that a "maddpg" critic sees each minibatch in. 0 keeps the natural order.
        stepwise: a critic step for each order, instead of one on their mean.
        buffer_size: the transitions that replay holds.
        batch_size: the transitions in a minibatch. Learning starts once replay holds as many.
        update_period: a round runs for every so many env transitions, whatever `num_envs` and `rollout_length` are.
            None is 100 with several agents, and 4 with one.
        gradient_steps: minibatches in a round. Each steps every critic, and then every actor.
        target_period: rounds between two moves of the target networks.
        learning_rate: of Adam. This and the other coefficients take a `jaxrl.schedules.Linear` too.
        critic_learning_rate: None takes `learning_rate`.
        gamma: the discount. None is 0.95 with several agents, and 0.99 with one.
        tau: how far a target network moves: θ′ ← (1 − τ)·θ′ + τ·θ. 1 is a hard update.
        noise_scale: of the Ornstein-Uhlenbeck noise on continuous actions. Discrete ones are drawn from the softmax.
        output_penalty: the weight of the mean square of an actor's outputs. None is 1e-3, or 0 with `shared`.
        max_grad_norm: the bound on the norm of each network's gradient. None does not clip.
        network: a `jaxrl.Network`, or your own flax module as the actors' body. The default is 64 × 64 with ReLU.
        addons: loss terms by name, such as `{"prior": AttractionKL([run.policy])}`.
        optimizer: an optax optimiser in place of Adam, or a function from the learning rate to one.
        init_from: a policy that the actors start from. One agent's policy serves all.
        target: an export target. The network's defaults then suit it, and what it cannot hold is refused now.
        precision: of matrix products: "float32", "tf32" or "bfloat16". Weights stay float32.
    """
    return settings.build(MADDPG, locals())


@builder("gasil")
def gasil(
    env: Any,
    *,
    num_envs: int = 16,
    rollout_length: int = 25,
    critics: Any = "maddpg",
    shared: bool = False,
    permutations: int = 0,
    stepwise: bool = False,
    buffer_size: int = 100_000,
    batch_size: int = 256,
    update_period: int | None = None,
    gradient_steps: int = 1,
    target_period: int = 1,
    learning_rate: Coefficient = 3e-3,
    critic_learning_rate: Coefficient | None = None,
    gamma: Coefficient | None = None,
    tau: Coefficient = 0.01,
    noise_scale: Coefficient = NOISE,
    output_penalty: Coefficient | None = None,
    max_grad_norm: float | None = 0.5,
    imitation_weight: Coefficient = 0.1,
    reward_weight: Coefficient = 1.0,
    dynamic: bool = False,
    reward_shape: str = "signed",
    independent: bool = False,
    best_episodes: int = 25,
    episode_length: int | None = None,
    expert_batch_size: int = 128,
    discriminator_steps: int = 1,
    discriminator_learning_rate: Coefficient = 3e-4,
    network: Any = None,
    addons: Mapping[str, Any] | None = None,
    optimizer: Any = None,
    init_from: Policy | MultiAgentPolicy | None = None,
    target: str | None = None,
    precision: str = "float32",
) -> GASIL:
    """MADDPG on reward_weight·r + imitation_weight·ρ, where ρ pays for resembling the best episodes so far.

    A discriminator D learns to tell their steps from those of replay. The other arguments are those of `standard`.

    Args:
        imitation_weight: of ρ. At 0 the agent trains exactly as MADDPG does.
        reward_weight: of the env's reward.
        dynamic: also multiply ρ by 1 − 1 / (episodes so far + 1).
        reward_shape: "signed" is ln D − ln(1 − D). "negative" is ln D, which favours short episodes, and "positive"
            is −ln(1 − D), which favours long ones. Each logarithm has 1e-3 added inside.
        independent: each agent has a discriminator on its own observation and action, and its own best episodes.
            Otherwise one sees all agents, and episodes are ranked by the first agent's return.
        best_episodes: how many are kept, by their undiscounted return.
        episode_length: a longer episode keeps only its last so many steps. None is a JAX env's time limit, or 200.
        expert_batch_size: steps of the best episodes in a discriminator's minibatch, beside `batch_size` of replay.
        discriminator_steps: its minibatches in a round.
        discriminator_learning_rate: of its Adam.
    """
    if episode_length is None:
        episode_length = getattr(env, "max_episode_steps", None) or _EPISODE_LENGTH
    return settings.build(GASIL, locals())
