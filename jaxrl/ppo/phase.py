"""The one minibatch loop. A recipe lists the phases that it runs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl import sharding
from jaxrl.agent import Metrics
from jaxrl.counter import Counter
from jaxrl.networks.model import Params
from jaxrl.optimize import Optimizer
from jaxrl.ppo.batch import Batch

Loss = Callable[[Params, Batch, Array], tuple[Array, Metrics]]
"""From all parameters, a minibatch and the number of this gradient step (from 1) to a scalar and its metrics."""


class PhaseState(struct.PyTreeNode):
    """A phase's optimiser state, and how many gradient `steps` and `epochs` it has run in all."""

    opt_state: Any
    steps: Counter
    epochs: Counter

    @classmethod
    def create(cls, optimizer: Optimizer, params: Params) -> "PhaseState":
        return cls(optimizer.init(params), Counter.of(0), Counter.of(0))


class Plateau(NamedTuple):
    """Stop after `patience` epochs in a row that each beat the best loss by no more than `tolerance`.

    The loss is that of `validation` after the epoch, or else the mean over the epoch's minibatches.
    """

    tolerance: Any
    patience: int
    validation: Batch | None


class Phase(NamedTuple):
    """Gradient steps on one loss.

    Attributes:
        order: [epochs, minibatches, size], the sequences of each step; −1 is padding.
        has_gaps: whether `order` may have minibatches that are all padding, which are then skipped.
        max_kl: the first minibatch whose `approx_kl` is above this ends the phase, without its own step.
    """

    loss: Loss
    order: Array
    has_gaps: bool = False
    max_kl: Any = None
    plateau: Plateau | None = None


class _Progress(NamedTuple):
    packed: Any
    state: PhaseState
    stopped: Array


def run_phase(
    phase: Phase, optimizer: Optimizer, params: Params, trained: Params, state: PhaseState, batch: Batch
) -> tuple[Params, PhaseState, Metrics]:
    """Step `trained`, a part of `params`, through `phase`.

    Returns:
        All parameters, the phase's state, and metrics [epochs, minibatches] from before each step: the loss's own,
        `loss`, `grad_norm`, and `visited`, which is 0 for a minibatch that was skipped.
    """
    (packed, unpack), batch = optimizer.pack(trained), sharding.replicate(batch)

    @jax.jit  # Traced once, though the skipping below also asks for its shapes.
    def gradient_step(progress: _Progress, indices: Array) -> tuple[_Progress, Metrics]:
        steps = progress.state.steps.add(1)

        def loss(trained: Params) -> tuple[Array, Metrics]:
            return phase.loss(params | trained, batch.take(sharding.split(indices)), steps.as_float())

        (value, metrics), grads = jax.value_and_grad(loss, has_aux=True)(unpack(progress.packed))
        packed, opt_state, norm = optimizer.step(progress.packed, grads, progress.state.opt_state)
        stepped = progress._replace(packed=packed, state=progress.state.replace(opt_state=opt_state, steps=steps))
        if phase.max_kl is not None:
            halted = progress._replace(stopped=jnp.ones((), bool))
            stepped = jax.tree.map(lambda *pair: jnp.where(metrics["approx_kl"] > phase.max_kl, *pair), halted, stepped)
        return stepped, metrics | {"loss": value, "grad_norm": norm, "visited": jnp.ones((), jnp.float32)}

    def minibatch(progress: _Progress, indices: Array) -> tuple[_Progress, Metrics]:
        if not (phase.has_gaps or phase.max_kl is not None or phase.plateau):
            return gradient_step(progress, indices)
        nothing = jax.tree.map(jnp.zeros_like, gradient_step.eval_shape(progress, indices)[1])
        skip = progress.stopped | (indices[0] < 0)
        return jax.lax.cond(skip, lambda progress, _: (progress, nothing), gradient_step, progress, indices)

    def epoch(carry: tuple[_Progress, Array, Array], order: Array) -> tuple[tuple[_Progress, Array, Array], Metrics]:
        progress, best, misses = carry
        progress, metrics = jax.lax.scan(minibatch, progress, order)
        epochs = progress.state.epochs.add(metrics["visited"][0] > 0)
        progress = progress._replace(state=progress.state.replace(epochs=epochs))
        if plateau := phase.plateau:
            loss = average(metrics)["loss"]
            if plateau.validation is not None:
                loss, _ = phase.loss(
                    params | unpack(progress.packed), plateau.validation, progress.state.steps.as_float()
                )
            improved = best - loss > plateau.tolerance
            best, misses = jnp.where(improved, loss, best), jnp.where(improved, 0, misses + 1)
            progress = progress._replace(stopped=progress.stopped | (misses >= plateau.patience))
        return (progress, best, misses), metrics

    start = _Progress(packed, state, jnp.zeros((), bool)), jnp.float32(jnp.inf), jnp.int32(0)
    (progress, _, _), metrics = jax.lax.scan(epoch, start, phase.order)
    return params | unpack(progress.packed), progress.state, metrics


def average(metrics: Metrics) -> Metrics:
    """The means of `run_phase`'s metrics over the minibatches that were visited."""
    count = jnp.maximum(metrics["visited"].sum(), 1)
    return {name: values.sum() / count for name, values in metrics.items() if name != "visited"}
