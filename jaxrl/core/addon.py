"""The two kinds of add-on, and how an algorithm calls a loss term."""

import inspect
import operator
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl._base import Metrics, PyTree, UsageError, checks, records, settings, trees
from jaxrl._base.parts import Part
from jaxrl._base.settings import flag, number
from jaxrl.distributions import Hybrid
from jaxrl.experience import Minibatch, Rollout
from jaxrl.networks import EXTRINSIC, Model
from jaxrl.policies import MultiAgentPolicy, Policy

_Addon = TypeVar("_Addon", bound="Addon")


class Addon(Part):
    """The base class of `RewardSignal` and `LossTerm`. In every method, `model` is the learning agent's."""

    def set_up(self, model: Model, name: str) -> Self:
        """Return the add-on to use with `model`. Override this to raise an error if the two do not fit.

        PPO calls it once, in the builder. MADDPG calls it for each agent, and again under `jit`.
        """
        return self

    def init(self, key: Array, model: Model, num_envs: int) -> PyTree:
        """Return the add-on's first state or parameters, as a pytree of arrays. It is saved with the run."""
        return ()


@settings.documented
class RewardSignal(Addon):
    """An extra reward, such as a curiosity bonus, with its own discount and value head.

    Subclass it, write `reward`, and pass an instance to a builder, as in `addons={"bonus": MyBonus(strength=0.1)}`.
    """

    strength: float = number(1.0, "a factor on the reward. At 0 it has no effect on learning.", kw_only=True)
    gamma: float = number(0.99, "the discount factor of this reward.", high=1, kw_only=True)
    ignore_done: bool = flag(
        True, "bootstrap through terminations, so that a positive bonus does not favour long episodes.", kw_only=True
    )

    def reward(self, state: PyTree, model: Model, rollout: Rollout) -> Array:
        """Return the rewards [T, B], before `strength`. It is called once per rollout, before learning from it."""
        raise NotImplementedError

    def update(self, state: PyTree, model: Model, minibatch: Rollout) -> tuple[PyTree, Metrics]:
        """Return the new state and scalar metrics. It is called for each minibatch of the policy, in every epoch."""
        return state, {}


class LossTerm(Addon):
    """An extra term that is added to the policy's loss in each minibatch.

    Subclass it, write `loss`, and pass an instance to a builder, as in `addons={"smooth": MyTerm()}`.
    """

    def prepare(self, state: PyTree, model: Model, rollout: Rollout) -> tuple[PyTree, PyTree]:
        """Return the new state, and a pytree [T, B, ...] of anything that `loss` needs only once per rollout."""
        return state, None

    def loss(
        self, policy: Policy, minibatch: Minibatch, distribution: Hybrid, prepared: PyTree
    ) -> Array | tuple[Array, Metrics]:
        """Return the term as a scalar, or as a pair of a scalar and a dict of scalar metrics.

        `distribution` is the action distribution of `policy` on `minibatch`. `prepared` is the result of `prepare`, for
        the same rows. For a term with parameters of its own, add an argument `params`. It receives what `init`
        returned, which the policy's optimiser then trains. If that is a flax dict with the key "params", only that
        entry is trained, and the others are kept as state.
        """
        raise NotImplementedError


def checked_addons(name: str, addons: object) -> dict[str, RewardSignal | LossTerm]:
    """A builder's `addons=` argument, sorted by name as JAX keeps a dict."""
    if not isinstance(addons, Mapping):
        raise UsageError(f"{name}={addons!r} must be a dict from a name to an add-on, such as {{'curiosity': ICM()}}.")
    for key, addon in addons.items():
        if not isinstance(key, str) or not re.fullmatch(r"\w[\w-]*", key) or key == EXTRINSIC:
            raise UsageError(f"An add-on cannot be named {key!r}; use letters, digits, _ and -, and not 'extrinsic'.")
        if not isinstance(addon, RewardSignal | LossTerm):
            raise UsageError(f"{name}[{key!r}] is {addon!r}; pass an instance of a RewardSignal or a LossTerm.")
    return dict(sorted(addons.items()))


def for_agent(addons: Mapping[str, _Addon], agent: str) -> dict[str, _Addon]:
    """The add-ons of one agent of a team.

    A multi-agent policy in an add-on is replaced by that agent's own. If there is none, the add-on is left out.
    """
    return {
        name: trees.map_instances(lambda team: team[agent], addon, MultiAgentPolicy)
        for name, addon in addons.items()
        if all(agent in team for team in trees.instances(addon, MultiAgentPolicy))
    }


def check_teams(addons: Mapping[str, Addon], agents: Sequence[str]) -> None:
    """Refuse an add-on whose multi-agent policies name other `agents` than the env's, or have none in common."""
    for name, addon in addons.items():
        teams = trees.instances(addon, MultiAgentPolicy)
        for team in teams:
            if not set(team) <= set(agents):
                raise UsageError(
                    f"addons[{name!r}] has a policy for {list(team)}, but the env has {list(agents)}; name its "
                    "agents alike with jaxrl.MultiAgentPolicy(names, policy.policies)."
                )
        if not set(agents).intersection(*teams):
            raise UsageError(f"The policies in addons[{name!r}] have no agent in common; give each its own add-on.")


def has_params(term: LossTerm) -> bool:
    """Whether the term's `loss` asks for parameters of its own."""
    return "params" in list(inspect.signature(term.loss).parameters)[4:]


def is_variables(state: PyTree) -> bool:
    """Whether an add-on's `state` is a dict as flax's `init` returns it, whose entry "params" is what is trained."""
    return isinstance(state, Mapping) and "params" in state


def params_of(name: str, state: PyTree) -> PyTree:
    """The trained part of the state of a term that `has_params`."""
    params = state["params"] if is_variables(state) else state
    dtypes = {jnp.result_type(leaf).name for leaf in jax.tree.leaves(params)}
    if not dtypes or not all("float" in dtype for dtype in dtypes):
        raise UsageError(
            f"The loss of {name!r} takes params, but its init returns {' and '.join(sorted(dtypes)) or 'no'} arrays; "
            "return float arrays to train, or a dict that has them under 'params'."
        )
    return params


def with_params(state: PyTree, params: PyTree) -> PyTree:
    return type(state)({**state, "params": params}) if is_variables(state) else params


def prepare(name: str, term: LossTerm, state: PyTree, model: Model, rollout: Rollout) -> tuple[PyTree, PyTree]:
    """`term.prepare`, with a check of its result and a warning if the term has flax parameters that nothing trains."""
    after, prepared = term.prepare(state, model, rollout)
    for leaf in jax.tree.leaves(prepared):
        checks.shape(f"What {name!r} prepares", leaf, rollout.valid.shape + jnp.shape(leaf)[2:])
    if is_variables(state) and not has_params(term) and all(map(operator.is_, *map(jax.tree.leaves, (state, after)))):
        warnings.warn(
            f"The parameters that {name!r} makes in init are never trained. To train them, add the argument `params` "
            "to its loss and use them there. To keep them frozen, return them under another key than 'params'.",
            stacklevel=2,
        )
    return after, prepared


def term_loss(
    name: str, term: LossTerm, policy: Policy, minibatch: Minibatch, distribution: Hybrid, prepared: PyTree, own: PyTree
) -> tuple[Array, Metrics]:
    """The value of `term`, and its metrics under their logged names. `own` is its state, if it `has_params`."""

    def call() -> PyTree:
        return term.loss(policy, minibatch, distribution, prepared, **({"params": own} if has_params(term) else {}))

    if not records.is_registered(term):
        _warn_of_broadcasting(name, call, minibatch.valid.shape)
    loss, metrics = loss_and_metrics(f"The loss of {name!r}", call())
    return loss, {f"{name}/{metric}": value for metric, value in ({"loss": loss} | metrics).items()}


def loss_and_metrics(what: str, result: PyTree) -> tuple[Array, Metrics]:
    """Check that a user's loss returned a scalar, or a scalar and a dict of scalars. `what` names it in errors."""
    is_pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
    loss, metrics = result if is_pair else (result, {})
    for label, value in [(what, loss), *((f"{what} has the metric {key!r}, which", x) for key, x in metrics.items())]:
        if not isinstance(value, Array | np.ndarray | np.generic | int | float):
            raise UsageError(f"{label} is a {type(value).__name__}; return a scalar, or (scalar, dict of scalars).")
        checks.shape(label, value, ())
    return jnp.asarray(loss, jnp.float32), {key: jnp.asarray(value, jnp.float32) for key, value in metrics.items()}


def _warn_of_broadcasting(name: str, call: Callable[[], PyTree], rows: tuple[int, ...]) -> None:
    """Warn if the traced loss broadcasts an array [L, n] against one [L, n, k], which is almost surely a bug."""
    promoted = set()
    for step in jax.make_jaxpr(call)().eqns if rows[1] > 1 else ():
        shapes = [getattr(operand.aval, "shape", ()) for operand in step.invars]
        if shapes == [rows] and step.params.get("broadcast_dimensions") == (1, 2):
            promoted.add(id(step.outvars[0]))
        elif promoted & set(map(id, step.invars)) and (wide := [x for x in shapes if x[:2] == rows and len(x) == 3]):
            warnings.warn(
                f"The loss of {name!r} combines arrays of shapes {rows} and {wide[0]}, which pairs every step with "
                "every other. Use minibatch.old_log_prob in place of minibatch.log_prob, or sum over the last axis.",
                stacklevel=2,
            )
            return
