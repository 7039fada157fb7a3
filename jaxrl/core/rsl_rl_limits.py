"""The policies that rsl_rl's stock models cannot hold."""

from collections.abc import Iterator

from jaxrl.policies import Policy


def differences(policy: Policy) -> Iterator[str]:
    """What `policy` has that no stock model does, beyond the fields of `targets.Limits`."""
    network = policy.model.network
    if not network.hidden:
        yield "hidden=() (it has one or more layers)"
    if policy.model.streams and network.critic_hidden == ():
        yield "critic_hidden=() (it has one or more layers)"
    if network.memory_size and not network.memory_first:
        yield "memory_first=False"
