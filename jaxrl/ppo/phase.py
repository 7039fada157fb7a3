"""The one minibatch loop. A recipe lists the phases that it runs."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl._base.counter import Counter
from jaxrl._base.types import Metrics, Params
from jaxrl.advantages import standardize
from jaxrl.backend import sharding
from jaxrl.core.optimizer import Optimizer
from jaxrl.ppo.batch import Batch, take_rows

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


class EarlyStopping(NamedTuple):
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
        is_mean: whether the loss is a mean over the valid steps, so that it can be taken in parts.
        standardize: the epsilon with which each minibatch's advantages are standardised; None leaves them.
        max_kl: the first minibatch whose `approx_kl` is above this ends the phase, without its own step.
    """

    loss: Loss
    order: Array
    has_gaps: bool = False
    is_mean: bool = True
    standardize: float | None = None
    max_kl: Any = None
    early_stopping: EarlyStopping | None = None


class _Progress(NamedTuple):
    packed: Any
    opt_state: Any
    steps: Array
    stopped: Array


class _Rows(NamedTuple):
    """What needs a whole minibatch, worked out before the loop: for each of its n sequences, the index [n], the
    advantages [n, L] and the share [n] of the valid steps. Any part of the rows can then be learned from alone."""

    indices: Array
    advantages: Array
    shares: Array


def run_phase(
    phase: Phase, optimizer: Optimizer, params: Params, trained: Params, state: PhaseState, batch: Batch
) -> tuple[Params, PhaseState, Metrics]:
    """Step `trained`, a part of `params`, through `phase`.

    Returns:
        All parameters, the phase's state, and metrics [epochs, minibatches] from before each step: the loss's own,
        `loss`, `grad_norm`, and `visited`, which is 0 for a minibatch that was skipped.
    """
    (packed, unpack), batch = optimizer.pack(trained), sharding.replicate(batch)
    first_step = state.steps.as_float() + 1
    names: list[str] = []

    def gradient(whole: tuple[Params, Params, Batch, Array], rows: _Rows) -> tuple[Params, Array]:
        trained, params, batch, step = whole
        minibatch = batch.take(rows.indices).replace(advantages=rows.advantages.T)

        def loss(trained: Params) -> tuple[Array, Array]:
            value, metrics = phase.loss(params | trained, minibatch, step)
            metrics = metrics | {"loss": value}
            names[:] = metrics
            share = 1.0 if len(rows.indices) == phase.order.shape[-1] else rows.shares.sum()
            return share * value, share * jnp.stack(list(metrics.values()))

        return jax.grad(loss, has_aux=True)(trained)

    @jax.jit  # Traced once, though the skipping below also asks for its shapes.
    def gradient_step(progress: _Progress, rows: _Rows) -> tuple[_Progress, Array]:
        whole = unpack(progress.packed), params, batch, first_step + progress.steps
        if phase.is_mean:
            grads, metrics = sharding.sum_over_rows(gradient, whole, rows, len(batch.advantages))
        else:
            grads, metrics = sharding.replicate(gradient(whole, sharding.split(rows)))
        packed, opt_state, norm = optimizer.step(progress.packed, grads, progress.opt_state)
        stepped = _Progress(packed, opt_state, progress.steps + 1, progress.stopped)
        if phase.max_kl is not None:
            too_far = metrics[names.index("approx_kl")] > phase.max_kl
            halted = progress._replace(stopped=jnp.ones((), bool))
            stepped = jax.tree.map(functools.partial(jnp.where, too_far), halted, stepped)
        return stepped, jnp.concatenate([metrics, jnp.stack([norm, 1.0])])

    def named(metrics: Array) -> Metrics:
        return {name: metrics[..., k] for k, name in enumerate([*names, "grad_norm", "visited"])}

    def minibatch(progress: _Progress, rows: _Rows) -> tuple[_Progress, Array]:
        if not (phase.has_gaps or phase.max_kl is not None or phase.early_stopping):
            return gradient_step(progress, rows)
        nothing = jnp.zeros_like(gradient_step.eval_shape(progress, rows)[1])
        skip = progress.stopped | (rows.indices[0] < 0)
        return jax.lax.cond(skip, lambda progress, _: (progress, nothing), gradient_step, progress, rows)

    def epoch(carry: tuple[_Progress, Array, Array], rows: _Rows) -> tuple[tuple[_Progress, Array, Array], Array]:
        progress, best, misses = carry
        progress, metrics = jax.lax.scan(minibatch, progress, rows)
        loss = average(named(metrics))["loss"]
        if early_stopping.validation is not None:
            loss, _ = phase.loss(
                params | unpack(progress.packed), early_stopping.validation, first_step + progress.steps
            )
        improved = best - loss > early_stopping.tolerance
        best, misses = jnp.where(improved, loss, best), jnp.where(improved, 0, misses + 1)
        return (
            progress._replace(stopped=progress.stopped | (misses >= early_stopping.patience)),
            best,
            misses,
        ), metrics

    progress = _Progress(packed, state.opt_state, jnp.int32(0), jnp.zeros((), bool))
    early_stopping = cast(EarlyStopping, phase.early_stopping)
    rows = _rows(batch, phase.standardize, phase.order)
    if phase.early_stopping is None:
        progress, stacked = jax.lax.scan(
            minibatch, progress, jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), rows)
        )
    else:
        (progress, _, _), stacked = jax.lax.scan(epoch, (progress, jnp.float32(jnp.inf), jnp.int32(0)), rows)
    metrics = named(stacked.reshape(*phase.order.shape[:2], -1))
    epochs = state.epochs.add((metrics["visited"][:, 0] > 0).sum())
    return (
        params | unpack(progress.packed),
        PhaseState(progress.opt_state, state.steps.add(progress.steps), epochs),
        metrics,
    )


def _rows(batch: Batch, epsilon: float | None, order: Array) -> _Rows:
    """For every minibatch of `order` [epochs, minibatches, n]."""
    advantages, valid = take_rows((batch.advantages.T, batch.steps.valid.T), order, axis=0)
    valid &= (order >= 0)[..., None]
    if epsilon is not None:
        advantages = jax.vmap(jax.vmap(functools.partial(standardize, epsilon=epsilon)))(advantages, valid)
    counts = valid.sum(-1)
    return _Rows(order, advantages, counts / jnp.maximum(counts.sum(-1, keepdims=True), 1))


def average(metrics: Metrics) -> Metrics:
    """The means of `run_phase`'s metrics over the minibatches that were visited."""
    totals = jnp.stack([jnp.ravel(values) for values in metrics.values()]).sum(-1)
    means = totals / jnp.maximum(totals[list(metrics).index("visited")], 1)
    return {name: means[index] for index, name in enumerate(metrics) if name != "visited"}
