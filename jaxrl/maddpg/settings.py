"""MADDPG's settings, with their defaults and their checks."""

import warnings
from collections.abc import Mapping
from typing import Any, Self

import jax
from jax import Array

from jaxrl import spaces
from jaxrl._base import UsageError, checks, suggest, trees
from jaxrl._base.settings import count, flag, setting
from jaxrl.backend.stacking import map_alike
from jaxrl.core import MOST_EPOCHS, LossTerm, OffPolicy, addon, targets
from jaxrl.envs import registry
from jaxrl.maddpg import actors
from jaxrl.networks import Model, Network, QNetwork
from jaxrl.networks.spec import given_fields, with_inferred
from jaxrl.policies import Policy, adapt, is_normalized
from jaxrl.schedules import Coefficient, Linear, coefficient
from jaxrl.spaces import encoding

_FOR_TEAMS, _FOR_DDPG = {"update_period": 100, "gamma": 0.95}, {"update_period": 4, "gamma": 0.99}


class MADDPGSettings(OffPolicy):
    num_envs: int = 16
    rollout_length: int = 25
    critics: tuple[str, ...] = setting(
        "maddpg",
        lambda _, critics: critics,
        'the kind of critic. "maddpg" sees all agents\' observations and actions, and "ddpg" only its own agent\'s. '
        'Give one kind for all, a list, or a dict by agent or by team, such as {"adversary": "ddpg"} for '
        '"adversary_0" and "adversary_1". Agents that the dict leaves out get "maddpg".',
        static=True,
    )
    shared: bool = flag(
        False, "use one actor and one critic for all agents. They must have equal spaces and a common goal."
    )
    permutations: int = count(
        0,
        'show each minibatch to a "maddpg" critic in this many random orders of the agents.',
        minimum=0,
        limit=MOST_EPOCHS,
    )
    stepwise: bool = flag(
        False, "take one critic step for each of those orders, instead of one step on their mean loss."
    )
    noise_scale: Coefficient = coefficient(
        Linear(0.3, 0.0),
        "the scale of the Ornstein-Uhlenbeck noise on continuous actions. Discrete ones are sampled from the softmax.",
    )
    output_penalty: Coefficient = coefficient(
        None, "the weight of a penalty on the mean square of an actor's outputs. None means 1e-3, or 0 with `shared`."
    )

    @property
    def centralized(self) -> tuple[bool, ...]:
        return tuple(kind == "maddpg" for kind in self.critics)

    def q_networks(self) -> tuple[QNetwork, ...]:
        everyone = tuple(range(len(self.critics)))
        owners = everyone[:1] if self.shared else everyone
        return tuple(self.q_network(everyone if self.centralized[k] else (k,)) for k in owners)

    def first_policies(self, key: Array) -> list[Policy]:
        models = self.models[:1] if self.shared else self.models
        if self.init_from is not None:
            return self.env_spec.team.split(self.init_from)[: len(models)]
        own_keys = list(jax.random.split(key, len(models)))
        return map_alike(lambda like, own_key: actors.first_policy(models[like], own_key), models, own_keys)

    def terms_by_agent(self) -> list[dict[str, LossTerm]]:
        """Each agent's add-ons, set up for its model."""
        return [
            {name: term.set_up(model, name) for name, term in addon.for_agent(self.loss_terms, agent).items()}
            for agent, model in zip(self.env_spec.team.names, self.models, strict=True)
        ]

    def working_bytes(self) -> int:
        models = self.models
        observed = sum(part.size for model in models for part in jax.eval_shape(model.blank_features))
        per_network = observed * (32 if any(model.images for model in models) else 1) + 2 * sum(self.network.hidden)
        passes = len(models) * (4 + 2 * self.permutations)
        return 4 * (self.batch_size * passes * per_network + self.steps_per_update * (4 * observed + 32))

    def completed(self) -> Self:
        spec = self.env_spec
        usual = (_FOR_TEAMS if len(spec.agents) > 1 else _FOR_DDPG) | {"output_penalty": 0.0 if self.shared else 1e-3}
        agent = super().completed()
        agent = agent.replace(
            **{name: value for name, value in usual.items() if getattr(self, name) is None},
            critics=_critic_of_each(self.critics, spec.team.names),
            init_from=trees.map_instances(_deterministic_actor, agent.init_from, Policy),
        )
        given, agent = given_fields(agent.network), agent._with_full_network()
        found = agent.network.action_mask
        if found and "action_mask" not in given and not registry.has_usual_mask(self.env):
            warnings.warn(
                f"MADDPG cannot learn with action masks, so it ignores {found} of {spec.name}, and may take forbidden "
                "actions. Use PPO, or set network.action_mask=False to go on without this warning.",
                stacklevel=2,
            )
            agent = agent.with_reading(with_inferred(agent.network, {"action_mask": False}))
        if agent.env_spec.masked or agent.network.action_mask:
            raise UsageError(
                f"{spec.name} has action masks, which MADDPG cannot learn with; use PPO, or ignore them with "
                "network.action_mask=False."
            )
        return agent

    def _with_full_network(self) -> Self:
        """Fill in the network's unset fields from `init_from`, then the target, then MADDPG's defaults."""
        network, spec = self.network, self.env_spec
        if self.init_from is not None:
            for policy in spec.team.split(self.init_from):  # Their own critics are left behind.
                network = network.inheriting(policy.model.network, ["critic_hidden", "action_mask"], ["shared_critic"])
            return self.with_network({}, network)
        scaling = encoding.action_scaling(spec.action_space, None)
        squash = bool(encoding.is_bounded(scaling.low, scaling.high).all())
        if (limits := targets.LIMITS.get(self.target or "torch")) and ("none", squash) not in limits.heads:
            squash = not squash if spaces.continuous_size(spec.action_space) else False
        fields: dict[str, Any] = {"std": "none"} | given_fields(network)  # Whatever the target would choose.
        deterministic = self.replace(network=Network(**fields))
        return deterministic.with_network({"activation": "relu", "initializer": "torch", "squash": squash})

    def check(self) -> None:
        self._check_network()
        self._check_sharing()
        self._check_addons()
        super().check()

    def _check_network(self) -> None:
        network = self.network
        if network.memory_size:
            raise UsageError(
                f"MADDPG replays single steps, so it cannot train memory_size={network.memory_size}; use 0."
            )
        if network.std != "none":
            raise UsageError(
                f"MADDPG's actors are deterministic, but the network has std={network.std!r}; leave it out."
            )
        if network.shared_critic:
            raise UsageError("A MADDPG critic also sees actions, so it has its own body; leave shared_critic out.")
        if network.batch_norm:
            leaves = [leaf for model in self.models for leaf in spaces.leaves(model.observation_space)]
            if network.body is not None or not all(map(is_normalized, leaves)):
                raise UsageError(
                    "batch_norm needs Box observations that are not images, and a built-in body; turn it off."
                )
            if self.batch_size < 2:
                raise UsageError("batch_norm has no variance with batch_size=1; use at least 2.")
        for model in self.models:
            model.check_body()
        if self.target is not None:
            policies, limits = jax.eval_shape(self.first_policies, jax.random.key(0)), targets.LIMITS.get(self.target)
            as_team = limits is not None and limits.teams and len(policies) > 1
            for policy in [self.env_spec.team.policy(policies)] if as_team else policies:
                targets.check(self.target, policy)

    def _check_sharing(self) -> None:
        if self.stepwise and not self.permutations:
            raise UsageError("stepwise=True takes a step for each agent order, but permutations=0; try permutations=4.")
        if not (self.shared or self.permutations):
            return
        cause, names = "shared=True" if self.shared else f"permutations={self.permutations}", self.env_spec.team.names
        for kind in ("observation_space", "action_space"):
            first, *others = (getattr(model, kind) for model in self.models)
            for name, space in zip(names[1:], others, strict=True):
                if space != first:
                    raise UsageError(
                        f"{cause} needs equal agents, but the {kind} of {names[0]} is {spaces.describe(first)} and "
                        f"that of {name} is {spaces.describe(space)}; leave it out."
                    )
        if self.shared and len(set(self.critics)) > 1:
            raise UsageError(f"shared=True has one critic, but critics={self.critics} has two kinds; choose one.")

    def _check_addons(self) -> None:
        for name, own in self.addons.items():
            if not isinstance(own, LossTerm):
                raise UsageError(
                    f"addons[{name!r}] is a reward signal, and MADDPG takes only loss terms; use PPO for it."
                )
            if addon.has_params(own):
                raise UsageError(f"addons[{name!r}] has parameters of its own, which MADDPG does not train; use PPO.")
        addon.check_teams(self.addons, self.env_spec.team.names)
        by_agent = self.terms_by_agent()
        for terms, model in zip(by_agent, self.models, strict=True):
            for name in (name for name, term in terms.items() if _has_state(term, model)):
                raise UsageError(
                    f"addons[{name!r}] carries state from step to step, such as a behaviour's memory, but MADDPG "
                    "replays single steps; use one without."
                )
        if self.shared and len(set(map(tuple, by_agent))) > 1:
            raise UsageError("shared=True has one actor, but an add-on has a policy for only some agents; give it all.")


def _critic_of_each(given: Any, names: tuple[str, ...]) -> tuple[str, ...]:
    """One kind for each agent. A key is a name, or the team in front of its last underscore; a name wins."""
    if isinstance(given, Mapping):
        teams = [name.rpartition("_")[0] or name for name in names]
        for key in given:
            if key not in (*names, *teams):
                raise UsageError(
                    f"critics names {key!r}, which is not an agent or a team; {suggest(key, [*names, *teams])}"
                )
        given = [given.get(name, given.get(team, "maddpg")) for name, team in zip(names, teams, strict=True)]
    kinds = given if isinstance(given, list | tuple) else [given] * len(names)
    if len(kinds) != len(names):
        raise UsageError(f"critics={given!r} must have one entry for each of the agents {list(names)}.")
    return tuple(checks.choice("critic", kind, ("maddpg", "ddpg")) for kind in kinds)


def _deterministic_actor(policy: Policy) -> Policy:
    actor = adapt.without_noise(policy)
    return Policy(actor.model, actor.params, actor.normalizers)


def _has_state(term: LossTerm, model: Model) -> bool:
    return bool(jax.tree.leaves(jax.eval_shape(lambda key: term.init(key, model, 1), jax.random.key(0))))
