"""What PPO carries from one update to the next."""

from jax import Array

from jaxrl._base import Params, PyTree
from jaxrl.core import State
from jaxrl.experience import RewardScaler
from jaxrl.policies import Normalizers
from jaxrl.ppo.phase import PhaseState


class PPOState(State, kw_only=True):
    """The state of any PPO recipe.

    Attributes:
        phases: each phase's optimiser state and counts, by name.
        critic_memory: [B, M], for a separate critic with memory.
        addons: each add-on's own state and parameters, by name.
    """

    params: Params
    normalizers: Normalizers
    phases: dict[str, PhaseState]
    reward_scaler: RewardScaler | None
    critic_memory: Array | None
    addons: dict[str, PyTree]
