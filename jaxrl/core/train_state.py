"""Networks in off-policy training, each with its optimiser's state and its target network."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import optax
from flax import struct
from jax import Array

from jaxrl._base import Metrics, Params, PyTree, Scalar
from jaxrl.core.optimizer import Optimizer
from jaxrl.core.training_parts import Trained
from jaxrl.networks import Model
from jaxrl.policies import Normalizers, Policy


class TrainState(struct.PyTreeNode):
    """One network. Its `target` parameters are None if it has no target network. Only an actor has `normalizers`."""

    params: PyTree
    target: PyTree
    opt_state: optax.OptState
    normalizers: Normalizers = ()

    @classmethod
    def create(cls, params: Params, optimizer: Optimizer, normalizers: Normalizers = ()) -> "TrainState":
        # The target is a copy, since donation fails if two leaves are one array.
        return cls(params, jax.tree.map(jax.numpy.copy, params), optimizer.init(params), normalizers)

    @classmethod
    def without_target(cls, params: PyTree, optimizer: Optimizer) -> "TrainState":
        return cls(params, None, optimizer.init(params))

    def gradient_step(
        self, optimizer: Optimizer, loss: Callable[[Params], tuple[Array, Metrics]]
    ) -> tuple["TrainState", Metrics]:
        """One step on `loss`, and the metrics that it gave before the step."""
        grads, metrics = jax.grad(loss, has_aux=True)(self.params)
        return self.with_gradient_applied(optimizer, grads), metrics

    def with_gradient_applied(self, optimizer: Optimizer, grads: PyTree) -> "TrainState":
        params, opt_state, _ = optimizer.step(self.params, grads, self.opt_state)
        return self.replace(params=params, opt_state=opt_state)

    @jax.jit  # Networks of equal shapes are traced once.
    def with_target_moved(self, tau: Scalar) -> "TrainState":
        """Polyak averaging: θ′ ← (1 − τ)·θ′ + τ·θ."""
        if self.target is None:
            return self
        return self.replace(target=optax.incremental_update(self.params, self.target, tau))

    def trained_by(self, optimizer: Optimizer) -> Trained:
        return Trained(self.params, optimizer, self.opt_state, self.target)


class TrainStates(NamedTuple):
    """An actor and a critic for each agent, or one of each if they are shared.

    Attributes:
        temperature: SAC's log temperatures, if it learns them.
        addons: each add-on's own state, by name.
        term_optimizer: the optimiser's state for the parameters of the loss terms that have some.
    """

    actors: tuple[TrainState, ...]
    critics: tuple[TrainState, ...]
    discriminators: tuple[TrainState, ...] = ()
    temperature: TrainState | None = None
    addons: PyTree = None
    term_optimizer: optax.OptState = None

    def policies(self, models: Sequence[Model], target: bool = False) -> tuple[Policy, ...]:
        """Each agent's policy, or that of its `target` network. A shared actor serves them all."""
        pairs = zip(models, self.actors * (len(models) // len(self.actors)), strict=True)
        return tuple(
            Policy(model, actor.target if target else actor.params, actor.normalizers) for model, actor in pairs
        )

    def with_targets_moved(self, tau: Scalar) -> "TrainStates":
        return self._replace(
            actors=tuple(actor.with_target_moved(tau) for actor in self.actors),
            critics=tuple(critic.with_target_moved(tau) for critic in self.critics),
        )
