"""Sizes that can only be mistakes, refused before anything is allocated."""

from typing import Any

import jax

from jaxrl._base.errors import UsageError
from jaxrl.backend import sharding
from jaxrl.core import agent as agents
from jaxrl.core.agent import Agent

MOST_LAYERS = 256
_LARGEST_INT32 = 2**31 - 1
LARGEST = {
    **dict.fromkeys(("hidden", "hidden_units", "critic_hidden", "memory_size", "feature_size"), 2**16),
    **dict.fromkeys(("num_epochs", "critic_epochs", "permutations", "seeds"), 2**16),
    **dict.fromkeys(("num_envs", "rollout_length", "num_minibatches", "sequence_length", "episode_length"), 2**24),
    **dict.fromkeys(("steps", "max_steps", "seed", "eval_every", "log_every"), 2**62),
    **dict.fromkeys(("batch_size", "critic_batch_size", "update_period"), _LARGEST_INT32),
    **dict.fromkeys(("time_horizon", "max_episode_steps"), _LARGEST_INT32),
    **dict.fromkeys(("num_agents", "num_good", "num_adversaries", "num_obstacles"), 64),
    "num_layers": MOST_LAYERS,
    "size": 2**12,
    "episodes": 2**20,
}
"""By the last word of a setting's name. Any other count must fit in JAX's 32 bits.

A setting is read as a count if it is listed here or its default is a whole number.
"""


def check(name: str, count: int) -> int:
    """`count`, unless it is past the limit of the setting `name`."""
    largest = LARGEST.get(name.rpartition(".")[2], _LARGEST_INT32)
    if count > largest:
        raise UsageError(f"{name}={count} is past the limit of {largest:,}.")
    return count


def check_length(name: str, values: list[Any]) -> None:
    if len(values) > MOST_LAYERS:
        raise UsageError(f"{name} has {len(values):,} entries, and the limit is {MOST_LAYERS}.")


def check_memory(agent: Agent, runs: int) -> None:
    """Refuse sizes that are fine one by one, but together are far beyond this machine."""
    agent.check_memory(runs)
    available = sharding.memory_bytes() * jax.device_count()
    needed = agent.working_bytes() // 4  # The guess is generous, and only what cannot fit is refused.
    if needed <= available:
        needed += runs * sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(agents.state_shapes(agent)))
    if needed > available:
        raise UsageError(
            f"Training would need over {needed / 2**30:,.0f} GiB, and there are {available / 2**30:,.0f}; lower "
            "num_envs, rollout_length, the network's widths or --seeds."
        )
