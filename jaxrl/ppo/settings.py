"""From a builder's arguments to a checked agent."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from jaxrl import schedules
from jaxrl._base import checks, records
from jaxrl._base.errors import UsageError
from jaxrl.core import builders, targets
from jaxrl.core.addon import checked_addons
from jaxrl.core.optimizer import checked_optimizer
from jaxrl.envs.protocol import EnvSpec
from jaxrl.networks.spec import Network, as_network
from jaxrl.policies import adapt
from jaxrl.ppo.core import PPO
from jaxrl.ppo.starting import first_policy

_Agent = TypeVar("_Agent", bound=PPO)
Check = Callable[[str, Any], Any]


def optional(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


_positive = functools.partial(checks.number, above=True)
_fraction = functools.partial(schedules.checked, high=1)

_CHECKS: dict[str, Check] = {
    "num_epochs": checks.count,
    "num_minibatches": optional(checks.count),
    "batch_size": optional(checks.count),
    "sequence_length": optional(checks.count),
    "time_horizon": optional(checks.count),
    "normalize_observations": checks.flag,
    "normalize_rewards": checks.flag,
    "normalize_advantages": checks.flag,
    "learning_rate": schedules.checked,
    "gamma": _fraction,
    "gae_lambda": _fraction,
    "clip_range": schedules.checked,
    "entropy_coefficient": schedules.checked,
    "value_coefficient": schedules.checked,
    "value_clip_range": optional(schedules.checked),
    "max_grad_norm": optional(_positive),
    "target_kl": optional(_positive),
    "reward_strength": checks.number,
}


def build(kind: type[_Agent], settings: dict[str, Any], own_checks: dict[str, Check] | None = None) -> _Agent:
    """An agent of `kind` from all the arguments of its builder. `own_checks` are the recipe's, and come first."""
    fields = settings | builders.common_fields(settings)
    spec: EnvSpec = fields["env_spec"]
    if spec.agents:
        raise UsageError(f"{spec.name} has {len(spec.agents)} agents, and PPO trains one; use maddpg.")
    for name, check in (_CHECKS | (own_checks or {})).items():
        if name in fields:
            fields[name] = check(name, fields[name])
    rate_is_default = fields["learning_rate"] == builders.defaults_of(kind.algorithm)["learning_rate"]
    checked_optimizer("optimizer", fields["optimizer"], "learning_rate", rate_is_default)
    if (fields["num_minibatches"] is None) == (fields.get("batch_size") is None):
        raise UsageError(
            f"num_minibatches={fields['num_minibatches']} and batch_size={fields.get('batch_size')}: give exactly one."
        )
    if fields["init_from"] is not None:
        fields["init_from"] = adapt.fit_to_spaces(
            fields["init_from"], spec.observation_space, spec.action_space, "init_from"
        )
    fields |= {"network": _network(kind, fields), "addons": checked_addons(fields["addons"])}
    agent = kind(**fields)
    agent = agent.replace(addons={name: addon.set_up(agent.model, name) for name, addon in agent.addons.items()})

    if agent.model.continuous_size and agent.network.std == "none":
        raise UsageError("PPO needs a policy that samples, but the network has std='none'; use 'free' or 'state'.")
    if agent.network.batch_norm and agent.init_from is None:
        raise UsageError("batch_norm is for MADDPG; in PPO use normalize_observations=True.")
    _check_sample_count(agent)
    if agent.network.body is not None:
        jax.eval_shape(agent.model.init, jax.random.key(0))
    if agent.target is not None:
        targets.check(agent.target, jax.eval_shape(first_policy, agent, jax.random.key(0)))
    return agent


def _network(kind: type[PPO], fields: dict[str, Any]) -> Network:
    """What the user gave, then what `init_from` has, then the target's choices, then the recipe's."""
    network, source = as_network(fields["network"]), fields["init_from"]
    if source is None:
        for_target = (
            {}
            if fields["target"] is None
            else targets.network_defaults(fields["target"], fields["env_spec"].observation_space)
        )
        return network.with_defaults(**{**kind.recipe.network, **for_target})
    inherited = records.fields(source.model.network)
    network = network.with_defaults(**inherited)
    for name, value in inherited.items():
        if getattr(network, name) != value:
            raise UsageError(
                f"The network has {name}={getattr(network, name)!r}, but init_from has {value!r}; leave it out."
            )
    return network


def _check_sample_count(agent: PPO) -> None:
    if isinstance(agent.batch_size, schedules.Schedule):
        return
    samples = agent.minibatch_size(agent.rollout_length) * agent.steps_per_sequence(agent.rollout_length)
    if samples == 1 and agent.normalize_advantages and agent.recipe.standardize_minibatches:
        raise UsageError(
            "A minibatch of one sample has a standardised advantage of zero, so nothing would be learned; use fewer "
            "minibatches or normalize_advantages=False."
        )
