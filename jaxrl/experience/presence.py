"""What a source does about agents that leave an episode early, or join it late."""

from collections.abc import Mapping, Sequence

import numpy as np

from jaxrl._base import PyTree, UsageError
from jaxrl.envs import EnvSpec
from jaxrl.envs.jax.batched import Outcome


def is_allowed(actor: object) -> bool:
    """Whether the algorithm behind `actor` reads `Rollout.present`. Any other needs all agents at every step."""
    return getattr(actor, "allows_absence", False)


def refusal(what: str) -> UsageError:
    return UsageError(
        f"{what}, but this algorithm needs all agents to stay to the end; use ppo.multiagent (--algo mappo), or for "
        "PettingZoo a wrapper such as SuperSuit's black_death_v3."
    )


def check_all_stayed(spec: EnvSpec, outcome: Outcome) -> None:
    """Raise if an agent was absent in this step of the host envs."""
    stayed = outcome.present & (outcome.next_present | (outcome.terminated | outcome.truncated)[:, None])
    if not stayed.all():
        raise refusal(f"{spec.agents[np.argmin(stayed.all(0))]} missed a part of an episode of {spec.name}")


def forget(memory: PyTree, outcome: Outcome, agents: Sequence[str]) -> PyTree:
    """A team's `memory` with zeros for those that are absent or have just left. It is [B, N·M], or [B, M] by name."""
    if memory is None or outcome.present is None:
        return memory
    stays, where = outcome.present & outcome.next_present, outcome.present.__array_namespace__().where
    if isinstance(memory, Mapping):
        return {name: where(stays[:, agents.index(name), None], own, 0) for name, own in memory.items()}
    return where(stays.repeat(memory.shape[1] // len(agents), 1), memory, 0)
