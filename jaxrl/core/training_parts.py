"""What training holds beside the policy, in a form that is the same for every algorithm. Export reads it."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import optax

from jaxrl._base import Params, PyTree
from jaxrl.core.optimizer import Optimizer
from jaxrl.networks import Model
from jaxrl.policies import Policy


class Trained(NamedTuple):
    """Parameters with the optimiser that trains them, and those of their `target` network if they have one."""

    params: Params
    optimizer: Optimizer
    opt_state: optax.OptState
    target: Params | None = None


class TrainingParts(NamedTuple):
    """An algorithm fills in the parts that it has. The defaults describe a policy that comes without a run.

    Attributes:
        settings: the agent's fields by name. A coefficient may be a schedule.
        model: the model of an on-policy algorithm's policy, before a target has changed its units or its streams.
        steps: env transitions learned from.
        updates: rollouts learned from.
        gradient_steps: the actor's gradient steps in an on-policy algorithm, and the critics' in SAC and TD3.
        epochs: the actor's passes over rollouts in an on-policy algorithm.
        own_clocks: the settings whose schedules count updates, epochs or gradient steps in place of env steps.
        policy_groups: an on-policy algorithm's optimisers, the actor's first. Each has some keys of `Policy.params`.
        actors: an off-policy algorithm's actors, one for each agent or one that all agents share.
        q_networks: its critics, one for each agent or one that all agents share.
        discriminators: the discriminators of an algorithm that imitates.
        target_policies: each agent's policy with the weights of its target network.
        q_ensemble: the critics of SAC or TD3, which have one optimiser together.
        temperature: SAC's log temperatures, if it learns them.
        addon_states: each add-on's own state, by the name that it has in `settings["addons"]`.
    """

    settings: Mapping[str, Any] = {}
    model: Model | None = None
    steps: int = 0
    updates: int = 0
    gradient_steps: int = 0
    epochs: int = 0
    own_clocks: Collection[str] = ()
    policy_groups: tuple[Trained, ...] = ()
    actors: tuple[Trained, ...] = ()
    q_networks: tuple[Trained, ...] = ()
    discriminators: tuple[Trained, ...] = ()
    target_policies: tuple[Policy, ...] = ()
    addon_states: Mapping[str, PyTree] = {}
    q_ensemble: Trained | None = None
    temperature: Trained | None = None
