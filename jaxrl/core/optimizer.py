"""Gradient steps: clipping by the global norm, then Adam or the user's own optax optimiser."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxrl._base import PyTree, UsageError, trees
from jaxrl.schedules import Coefficient

CustomOptimizer: TypeAlias = optax.GradientTransformation | Callable[..., optax.GradientTransformation]


class Optimizer(NamedTuple):
    """How to step a pytree of parameters.

    The default Adam works on one flat vector, in the order of `ravel_pytree`, which takes a few kernels instead of a
    few for each leaf. A `custom` optimiser sees the pytree, since it may treat leaves differently.

    Attributes:
        max_grad_norm: gradients are multiplied by min(1, max_grad_norm / (norm + 1e-6)). None never clips.
        epsilon: the ε of the default Adam.
        custom: an optax optimiser, or a function from the learning rate to one, such as `optax.sgd`.
    """

    learning_rate: Coefficient
    max_grad_norm: float | None = None
    epsilon: float = 1e-8
    custom: CustomOptimizer | None = None

    def pack(self, params: PyTree) -> tuple[PyTree, Callable[[PyTree], PyTree]]:
        """`params` in the form that `step` uses, and the inverse function. Loops carry this form to avoid copies."""
        return ravel_pytree(params) if self.custom is None else (params, lambda same: same)

    def init(self, params: PyTree) -> optax.OptState:
        return self._transform().init(self.pack(params)[0])

    def step(self, params: PyTree, grads: PyTree, state: optax.OptState) -> tuple[PyTree, optax.OptState, Array]:
        """The new parameters, in the form they came in, the new state, and the gradient's norm before clipping."""
        (packed, unpack), (grads, _) = self.pack(params), self.pack(grads)
        norm = optax.tree.norm(grads)
        if self.max_grad_norm is not None:
            grads = optax.tree.scale(jnp.minimum(1.0, self.max_grad_norm / (norm + 1e-6)), grads)
        updates, state = self._transform().update(grads, state, packed)
        return unpack(optax.apply_updates(packed, updates)), state, norm

    def _transform(self) -> optax.GradientTransformation:
        if self.custom is None:
            return optax.adam(self.learning_rate, eps=self.epsilon)
        return self.custom(self.learning_rate) if callable(self.custom) else self.custom


def checked_optimizer(name: str, optimizer: object) -> CustomOptimizer:
    if not (isinstance(optimizer, optax.GradientTransformation) or callable(optimizer)):
        raise UsageError(f"{name}={optimizer!r} must be an optax optimiser, such as optax.sgd(1e-2) or optax.sgd.")
    return optimizer


def has_own_rate(optimizer: CustomOptimizer | None) -> bool:
    """Whether a user's optimiser is built already, and so takes no learning rate from the agent."""
    return isinstance(optimizer, optax.GradientTransformation)


def adam_moments(state: optax.OptState, params: PyTree) -> tuple[int, PyTree, PyTree] | None:
    """Adam's step count and its two moments in the structure of `params`; None if `state` is not Adam's."""
    found = trees.instances(state, optax.ScaleByAdamState)
    if len(found) != 1:
        return None
    count, first, second = found[0]
    structures: list[PyTree] = [jax.tree.structure(tree) for tree in (first, params)]
    if structures[0] == structures[1]:
        return int(count), first, second
    return (int(count), _unpacked(first, params), _unpacked(second, params)) if hasattr(first, "shape") else None


def _unpacked(flat: Array, params: PyTree) -> PyTree:
    """The inverse of `ravel_pytree`, in NumPy. JAX would compile a program for each shape."""
    leaves, structure = jax.tree.flatten(params)
    pieces = np.split(np.asarray(flat), np.cumsum([np.size(leaf) for leaf in leaves])[:-1])
    return jax.tree.unflatten(structure, [x.reshape(np.shape(leaf)) for x, leaf in zip(pieces, leaves, strict=True)])
