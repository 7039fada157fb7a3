"""Upper limits on sizes, so that a typo is refused before anything is allocated."""

import dataclasses

import jax

from jaxrl._base import UsageError, settings
from jaxrl.backend import memory
from jaxrl.core import Agent, stepping
from jaxrl.networks.spec import DEEPEST, WIDEST

LIMITS = {
    **dict.fromkeys(("steps", "max_steps", "seed", "eval_every", "eval_max_steps", "log_every"), 2**62),
    **{"seeds": 2**16, "episodes": 2**20, "eval_episodes": 2**20, "hidden_units": WIDEST, "num_layers": DEEPEST},
}
"""Limits of the command's own counts and of those in ML-Agents files. An agent's setting declares its own."""


def check(name: str, count: int, limit: int | None) -> int:
    """Return `count`, or raise if it exceeds `limit`. The default limit is in `LIMITS`, or else that of an int32."""
    limit = limit or LIMITS.get(name.rpartition(".")[2], settings.LARGEST_INT32)
    if count > limit:
        raise UsageError(f"{name}={count} is past the limit of {limit:,}.")
    return count


def of_field(field: dataclasses.Field[object]) -> int | None:
    """The limit of a dataclass's field if it is a count, and otherwise None."""
    if "setting" in field.metadata:
        return field.metadata["setting"].limit
    return settings.LARGEST_INT32 if type(field.default) is int or field.name == "max_episode_steps" else None


def check_length(name: str, values: list[object]) -> None:
    if len(values) > DEEPEST:
        raise UsageError(f"{name} has {len(values):,} entries, and the limit is {DEEPEST}.")


def check_memory(agent: Agent, runs: int) -> None:
    """Refuse sizes that are fine one by one, but together are far beyond this machine."""
    agent.check_memory(runs)
    available = max(memory.device_bytes() * jax.device_count(), memory.room_for_runs(runs))
    # This refuses only what certainly cannot fit. Training checks XLA's own figure once it has compiled.
    needed = agent.rollout_bytes()
    if needed <= available:
        needed += runs * memory.size_in_bytes(stepping.state_shapes(agent))
    if needed > available:
        raise UsageError(
            f"Training would need over {needed / 2**30:,.0f} GiB, and there are {available / 2**30:,.0f}; lower "
            "num_envs, rollout_length, the network's widths or --seeds."
        )
