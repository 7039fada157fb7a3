"""What each export target can hold. It needs no torch, so a builder can refuse a network before training."""

from typing import Any

from jaxrl import checks
from jaxrl.errors import UsageError
from jaxrl.networks.model import Model
from jaxrl.policy import Policy

TARGETS = ("torch",)


def network_defaults(target: str) -> dict[str, Any]:
    """The fields of `Network` that a builder picks for `target`, where the user has not."""
    checks.choice("target", target, TARGETS)
    return {}


def check(target: str, policy: Policy) -> None:
    """Refuse a policy that `target` cannot hold. Its arrays may be mere shapes."""
    checks.choice("target", target, TARGETS)
    model: Model = policy.model
    if model.network.body is not None:
        raise UsageError(
            f"{type(model.network.body).__name__} is your own flax module, which has no PyTorch twin; describe the "
            "network with jaxrl.Network to export it."
        )
