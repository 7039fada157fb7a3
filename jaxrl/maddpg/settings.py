"""From a builder's arguments to a checked agent."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax

from jaxrl import schedules, spaces
from jaxrl._base import checks, records
from jaxrl._base.errors import UsageError, suggest
from jaxrl.core import builders, targets
from jaxrl.core.addon import LossTerm, checked_addons
from jaxrl.core.optimizer import checked_optimizer
from jaxrl.envs.protocol import EnvSpec
from jaxrl.maddpg.batches import agent_names
from jaxrl.maddpg.core import MADDPG
from jaxrl.maddpg.imitation import REWARD_SHAPES
from jaxrl.networks.model import Model
from jaxrl.networks.spec import Network, as_network
from jaxrl.policies import adapt
from jaxrl.policies.multiagent import MultiAgentPolicy, fit_to_agents, teams_in
from jaxrl.policies.policy import Policy
from jaxrl.spaces import encoding

_Agent = TypeVar("_Agent", bound=MADDPG)
_CRITICS = ("maddpg", "ddpg")
_LARGEST_COUNT = 2**30  # Compiled code counts in int32, and needs room to add a rollout to a count.
_PER_AGENT_PENALTY = 1e-3
_FOR_TEAMS, _FOR_DDPG = {"update_period": 100, "gamma": 0.95}, {"update_period": 4, "gamma": 0.99}
_fraction = functools.partial(schedules.checked, high=1)

_COUNTS = ("buffer_size", "batch_size", "update_period", "gradient_steps", "target_period")
_GASIL_COUNTS = ("best_episodes", "episode_length", "expert_batch_size", "discriminator_steps")
_RATES = ("learning_rate", "critic_learning_rate", "discriminator_learning_rate")
_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys((*_COUNTS, *_GASIL_COUNTS), checks.count),
    **dict.fromkeys((*_RATES, "noise_scale", "output_penalty", "reward_weight", "imitation_weight"), schedules.checked),
    **dict.fromkeys(("shared", "stepwise", "dynamic", "independent"), checks.flag),
    "permutations": functools.partial(checks.count, minimum=0),
    "gamma": _fraction,
    "tau": _fraction,
    "max_grad_norm": functools.partial(checks.number, above=True),
    "target": functools.partial(checks.choice, choices=targets.TARGETS),
    "reward_shape": functools.partial(checks.choice, choices=REWARD_SHAPES),
}
_OPTIONAL = ("critic_learning_rate", "output_penalty", "max_grad_norm", "target")


def build(kind: type[_Agent], settings: dict[str, Any]) -> _Agent:
    """An agent of `kind` from all the arguments of its builder."""
    fields = settings | builders.common_fields(settings)
    spec: EnvSpec = fields["env_spec"]
    if spec.masked:
        raise UsageError(f"{spec.name} has action masks, which MADDPG cannot learn with; drop them, or use PPO.")
    usual = _FOR_TEAMS if len(spec.agents) > 1 else _FOR_DDPG
    fields |= {name: value for name, value in usual.items() if fields[name] is None}
    for name, check in _CHECKS.items():
        if name in fields and not (name in _OPTIONAL and fields[name] is None):
            fields[name] = check(name, fields[name])
    for rate in (name for name in _RATES if name in fields):
        is_default = fields[rate] == builders.defaults_of(kind.algorithm)[rate]
        checked_optimizer("optimizer", fields["optimizer"], rate, is_default)
    if fields["output_penalty"] is None:
        fields["output_penalty"] = 0.0 if fields["shared"] else _PER_AGENT_PENALTY
    fields["critics"] = _critics(fields["critics"], agent_names(spec))
    fields["init_from"] = _actors_of(fields["init_from"], spec)
    fields |= {"network": _network(fields), "addons": checked_addons(fields["addons"])}
    agent = kind(**fields)
    for check_agent in (_check_network, _check_sharing, _check_addons, _check_sizes):
        check_agent(agent)
    return agent


def _critics(given: Any, names: tuple[str, ...]) -> tuple[str, ...]:
    """One kind for each agent. A key is a name, or the team in front of its last underscore; a name wins."""
    if isinstance(given, Mapping):
        teams = [name.rpartition("_")[0] or name for name in names]
        for key in given:
            if key not in (*names, *teams):
                raise UsageError(f"critics names {key!r}, which is no agent or team; {suggest(key, [*names, *teams])}")
        given = [given.get(name, given.get(team, "maddpg")) for name, team in zip(names, teams, strict=True)]
    kinds = given if isinstance(given, list | tuple) else [given] * len(names)
    if len(kinds) != len(names):
        raise UsageError(f"critics={given!r} must have one entry for each of the agents {list(names)}.")
    return tuple(checks.choice("critic", kind, _CRITICS) for kind in kinds)


def _actors_of(source: Any, spec: EnvSpec) -> Any:
    """`init_from`, fitted to the env and cut down to deterministic actors."""

    def actor(policy: Policy) -> Policy:
        network = dataclasses.replace(policy.model.network, std="none")
        head = {name: layer for name, layer in policy.params["action"].items() if name != "log_std"}
        model = dataclasses.replace(policy.model, network=network, streams=())
        return Policy(model, {"actor": policy.params["actor"], "action": head}, policy.normalizers)

    if source is None:
        return None
    if not spec.agents:
        source = source.policies[0] if isinstance(source, MultiAgentPolicy) and len(source) == 1 else source
        return actor(adapt.fit_to_spaces(source, spec.observation_space, spec.action_space, "init_from"))
    source = fit_to_agents(source, spec.observation_space, spec.action_space, "init_from")
    return source.replace(policies=tuple(map(actor, source.policies)))


def _network(fields: dict[str, Any]) -> Network:
    """What the user gave, then what `init_from` has, then the target's choices, then MADDPG's."""
    network, source = as_network(fields["network"]), fields["init_from"]
    if source is None:
        spec, target = fields["env_spec"], fields["target"]
        scaling = encoding.action_scaling(spec.action_space, None)
        squash = bool(encoding.is_bounded(scaling.low, scaling.high).all())
        if (limits := targets.LIMITS.get(target)) and ("none", squash) not in limits.heads:
            squash = not squash if spaces.continuous_size(spec.action_space) else False
        for_target = {} if target is None else targets.network_defaults(target, spec.observation_space)
        own = {"activation": "relu", "initializer": "torch", "squash": squash}
        return network.with_defaults(**own | for_target | {"std": "none"})
    for policy in getattr(source, "policies", [source]):
        inherited = records.fields(policy.model.network)
        del inherited["shared_critic"]  # That was about the critic which init_from leaves behind.
        network = network.with_defaults(**inherited)
        for name, value in inherited.items():
            if getattr(network, name) != value and name != "critic_hidden":
                raise UsageError(
                    f"The network has {name}={getattr(network, name)!r}, but init_from has {value!r}; all actors "
                    "have the network of init_from."
                )
    return network


def _check_sizes(agent: MADDPG) -> None:
    if agent.batch_size > agent.buffer_size:
        raise UsageError(
            f"batch_size={agent.batch_size} is more than buffer_size={agent.buffer_size} can ever hold; make the "
            "buffer larger or the batch smaller."
        )
    agent.check_memory(1)
    for name in (*_COUNTS, *_GASIL_COUNTS, "permutations"):
        if (count := getattr(agent, name, 0)) > _LARGEST_COUNT:
            raise UsageError(f"{name}={count:,} is too many to count; use {_LARGEST_COUNT:,} at most.")


def _check_network(agent: MADDPG) -> None:
    network = agent.network
    if network.memory_size:
        raise UsageError(f"MADDPG replays single steps, so it cannot train memory_size={network.memory_size}; use 0.")
    if network.std != "none":
        raise UsageError(f"MADDPG's actors are deterministic, but the network has std={network.std!r}; leave it out.")
    if network.shared_critic:
        raise UsageError("A MADDPG critic also sees actions, so it has its own body; leave shared_critic out.")
    if network.batch_norm:
        leaves = spaces.leaves(agent.env_spec.observation_space)
        if network.body is not None or not all(isinstance(x, spaces.Box) and not x.is_image for x in leaves):
            raise UsageError("batch_norm needs Box observations that are not images, and a built-in body; turn it off.")
        if agent.batch_size < 2:
            raise UsageError("batch_norm has no variance with batch_size=1; use at least 2.")
    if agent.target is not None:
        policies, limits = jax.eval_shape(agent.first_policies, jax.random.key(0)), targets.LIMITS.get(agent.target)
        as_team = limits is not None and limits.teams and len(policies) > 1
        for policy in [MultiAgentPolicy(agent.names, tuple(policies))] if as_team else policies:
            targets.check(agent.target, policy)


def _check_sharing(agent: MADDPG) -> None:
    if agent.stepwise and not agent.permutations:
        raise UsageError("stepwise=True takes a step for each agent order, but permutations=0; try permutations=4.")
    if not (agent.shared or agent.permutations):
        return
    setting, first = "shared=True" if agent.shared else f"permutations={agent.permutations}", agent.models[0]
    for name, model in zip(agent.names, agent.models, strict=True):
        for kind in ("observation_space", "action_space"):
            if getattr(model, kind) != getattr(first, kind):
                raise UsageError(
                    f"{setting} needs equal agents, but the {kind} of {agent.names[0]} is "
                    f"{spaces.describe(getattr(first, kind))} and that of {name} is "
                    f"{spaces.describe(getattr(model, kind))}; leave it out."
                )
    if agent.shared and len(set(agent.critics)) > 1:
        raise UsageError(f"shared=True has one critic, but critics={agent.critics} has two kinds; choose one.")


def _check_addons(agent: MADDPG) -> None:
    for name, addon in agent.addons.items():
        if not isinstance(addon, LossTerm):
            raise UsageError(f"addons[{name!r}] is a reward signal, and MADDPG takes only loss terms; use PPO for it.")
        for team in teams_in(addon):
            if not set(team) <= set(agent.names):
                raise UsageError(
                    f"addons[{name!r}] has a policy for {list(team)}, but the env has {list(agent.names)}; name its "
                    "agents alike with jaxrl.MultiAgentPolicy(names, policy.policies)."
                )
    used = set()
    for index, model in enumerate(agent.models):
        for name, term in agent.loss_terms(index).items():
            used.add(name)
            if _has_state(term, model):
                raise UsageError(
                    f"addons[{name!r}] carries state from step to step, such as a behaviour's memory, but MADDPG "
                    "replays single steps; use one without."
                )
    if agent.shared and len({tuple(agent.loss_terms(index)) for index in range(len(agent.names))}) > 1:
        raise UsageError("shared=True has one actor, but an add-on has a policy for only some agents; give it all.")
    if unused := sorted(set(agent.addons) - used):
        raise UsageError(f"The policies in addons[{unused[0]!r}] have no agent in common; give each its own add-on.")


def _has_state(term: LossTerm, model: Model) -> bool:
    return bool(jax.tree.leaves(jax.eval_shape(lambda key: term.init(key, model, 1), jax.random.key(0))))
