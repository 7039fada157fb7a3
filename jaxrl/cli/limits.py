"""Sizes that can only be mistakes, refused before anything is allocated."""

import math
from typing import Any

import jax

from jaxrl import agent as agents
from jaxrl.agent import Agent
from jaxrl.errors import UsageError
from jaxrl.training import devices

MOST_LAYERS = 256
LARGEST = {
    **dict.fromkeys(("hidden", "critic_hidden", "memory_size", "feature_size"), 2**16),
    **dict.fromkeys(("num_envs", "rollout_length", "num_minibatches"), 2**24),
    **dict.fromkeys(("num_epochs", "critic_epochs", "seeds"), 2**16),
    "num_layers": MOST_LAYERS,
    "size": 2**12,
    "episodes": 2**20,
    "steps": 2**62,
}
"""By the last word of a setting's name."""


def check(name: str, value: Any) -> Any:
    """`value`, unless it or an entry of it is past the limit of the setting `name`."""
    largest = LARGEST.get(name.rpartition(".")[2], math.inf)
    if isinstance(value, tuple) and len(value) > MOST_LAYERS and largest < math.inf:
        raise UsageError(f"{name} has {len(value):,} entries, and the limit is {MOST_LAYERS}.")
    for item in value if isinstance(value, tuple) else [value]:
        if isinstance(item, int | float) and item > largest:
            raise UsageError(f"{name}={item} is past the limit of {largest:,}.")
    return value


def check_memory(agent: Agent, runs: int) -> None:
    """Refuse sizes that are fine one by one, but together are far beyond this machine."""
    agent.check_memory(runs)
    available = devices.memory_bytes() * jax.device_count()
    needed = agent.working_bytes() // 4  # The guess is generous, and only what cannot fit is refused.
    if needed <= available:
        needed += runs * sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(agents.state_shapes(agent)))
    if needed > available:
        raise UsageError(
            f"Training would need over {needed / 2**30:,.0f} GiB, and there are {available / 2**30:,.0f}; lower "
            "num_envs, rollout_length, the network's widths or --seeds."
        )
