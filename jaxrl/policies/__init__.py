"""What acts: one agent's policy, a team's, and a policy fitted to other spaces."""

from jaxrl.policies.multiagent import AnyPolicy, MultiAgentPolicy
from jaxrl.policies.policy import (
    Noise,
    Normalizers,
    Policy,
    QFunction,
    create_normalizers,
    is_normalized,
    update_normalizers,
)
from jaxrl.policies.team import Team
