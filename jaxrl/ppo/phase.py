"""PPO's minibatch loop. A phase is a series of gradient steps on one loss, and a recipe runs one or more phases."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from jaxrl._base import Metrics, Params, PyTree
from jaxrl._base.counter import Counter
from jaxrl.advantages import standardize
from jaxrl.backend import forms, sharding
from jaxrl.core import Optimizer
from jaxrl.ppo.batch import Batch, take_rows

Loss = Callable[[Params, Batch, Array], tuple[Array, Metrics]]
"""Maps all parameters, a minibatch and the number of the gradient step (from 1) to a scalar and its metrics."""


class PhaseState(struct.PyTreeNode):
    """A phase's optimiser state, and how many gradient `steps` and `epochs` it has run in all."""

    opt_state: optax.OptState
    steps: Counter
    epochs: Counter

    @classmethod
    def create(cls, optimizer: Optimizer, params: Params) -> "PhaseState":
        return cls(optimizer.init(params), Counter.of(0), Counter.of(0))


class EarlyStopping(NamedTuple):
    """Stop after `patience` epochs in a row that each beat the best loss by no more than `tolerance`.

    The loss is that of `validation` after the epoch, or else the mean over the epoch's minibatches.
    """

    tolerance: float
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
    max_kl: float | None = None
    early_stopping: EarlyStopping | None = None


class _Progress(NamedTuple):
    packed: PyTree
    opt_state: optax.OptState
    steps: Array
    stopped: Array


class _Rows(NamedTuple):
    """The rows of a minibatch, prepared before the loop so that any subset of them can be learned from alone.

    For each of the n sequences it has the index [n], the advantages [n, L] and the share [n] of the valid steps.
    """

    indices: Array
    advantages: Array
    shares: Array


class _Stacked(struct.PyTreeNode):
    """Metrics as one array [..., K], which a loop writes with one kernel instead of K."""

    values: Array
    names: tuple[str, ...] = struct.field(pytree_node=False)

    def by_name(self) -> Metrics:
        return {name: self.values[..., k] for k, name in enumerate(self.names)}


@dataclass(frozen=True, eq=False)
class MinibatchStep:
    """One gradient step of a phase. `unpack` turns the optimiser's flat vector into the trained part of `params`."""

    phase: Phase
    optimizer: Optimizer
    unpack: Callable[[PyTree], Params]
    params: Params
    batch: Batch
    first_step: Array

    def __call__(self, progress: _Progress, rows: _Rows) -> tuple[_Progress, _Stacked]:
        whole = self.unpack(progress.packed), self.params, self.batch, self.first_step + progress.steps
        if self.phase.is_mean:
            sizes = len(self.batch.advantages), self.batch.sequence_size
            grads, metrics = sharding.sum_over_rows(self._gradient, whole, rows, *sizes)
        else:
            grads, metrics = sharding.replicate(self._gradient(whole, sharding.split(rows)))
        packed, opt_state, norm = self.optimizer.step(progress.packed, grads, progress.opt_state)
        stepped = _Progress(packed, opt_state, progress.steps + 1, progress.stopped)
        if self.phase.max_kl is not None:
            too_far = metrics.by_name()["approx_kl"] > self.phase.max_kl
            halted = progress._replace(stopped=jnp.ones((), bool))
            stepped = jax.tree.map(functools.partial(jnp.where, too_far), halted, stepped)
        values = jnp.concatenate([metrics.values, jnp.stack([norm, 1.0])])
        return stepped, _Stacked(values, (*metrics.names, "grad_norm", "visited"))

    def _gradient(self, whole: tuple[Params, Params, Batch, Array], rows: _Rows) -> tuple[Params, _Stacked]:
        """The contribution of `rows`, which are all or part of a minibatch, to its gradient and its metrics."""
        trained, params, batch, step = whole
        minibatch = batch.take(rows.indices).replace(advantages=rows.advantages.T)
        share = 1.0 if len(rows.indices) == self.phase.order.shape[-1] else rows.shares.sum()

        def loss(trained: Params) -> tuple[Array, _Stacked]:
            value, metrics = self.phase.loss(params | trained, minibatch, step)
            return share * value, _Stacked(share * jnp.stack([*metrics.values(), value]), (*metrics, "loss"))

        return jax.grad(loss, has_aux=True)(trained)


def run_phase(
    phase: Phase, optimizer: Optimizer, params: Params, trained: Params, state: PhaseState, batch: Batch
) -> tuple[Params, PhaseState, Metrics]:
    """Step `trained`, a part of `params`, through `phase`.

    Returns:
        All parameters, the phase's state, and metrics [epochs, minibatches] from before each step: the loss's own,
        `loss`, `grad_norm`, and `visited`, which is 0 for a minibatch that was skipped.
    """
    (packed, unpack), batch = optimizer.pack(trained), sharding.replicate(batch)
    step = MinibatchStep(phase, optimizer, unpack, params, batch, state.steps.as_float() + 1)
    progress, rows = (
        _Progress(packed, state.opt_state, jnp.int32(0), jnp.zeros((), bool)),
        _rows(batch, phase.standardize, phase.order),
    )
    if phase.early_stopping is not None:
        progress, stacked = _until_no_improvement(step, phase.early_stopping, progress, rows)
    else:
        each = _skippable(step) if phase.has_gaps or phase.max_kl is not None else step
        progress, stacked = jax.lax.scan(each, progress, jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), rows))
    metrics = stacked.replace(values=stacked.values.reshape(*phase.order.shape[:2], -1)).by_name()
    epochs = state.epochs.add((metrics["visited"][:, 0] > 0).sum())
    after = PhaseState(progress.opt_state, state.steps.add(progress.steps), epochs)
    return params | unpack(progress.packed), after, metrics


def _skippable(step: MinibatchStep) -> Callable[[_Progress, _Rows], tuple[_Progress, _Stacked]]:
    """`step`, except that it does nothing once the phase has stopped, or for a minibatch that is all padding."""
    traced_once = jax.jit(step)

    def unless_skipped(progress: _Progress, rows: _Rows) -> tuple[_Progress, _Stacked]:
        nothing = jax.tree.map(jnp.zeros_like, traced_once.eval_shape(progress, rows)[1])
        skip = progress.stopped | (rows.indices[0] < 0)
        return forms.unless(skip, functools.partial(traced_once, progress, rows), (progress, nothing))

    return unless_skipped


def _until_no_improvement(
    step: MinibatchStep, rule: EarlyStopping, progress: _Progress, rows: _Rows
) -> tuple[_Progress, _Stacked]:
    def epoch(carry: tuple[_Progress, Array, Array], rows: _Rows) -> tuple[tuple[_Progress, Array, Array], _Stacked]:
        progress, best, misses = carry
        progress, metrics = jax.lax.scan(_skippable(step), progress, rows)
        loss = average(metrics.by_name())["loss"]
        if rule.validation is not None:
            params = step.params | step.unpack(progress.packed)
            loss, _ = step.phase.loss(params, rule.validation, step.first_step + progress.steps)
        improved = best - loss > rule.tolerance
        best, misses = jnp.where(improved, loss, best), jnp.where(improved, 0, misses + 1)
        return (progress._replace(stopped=progress.stopped | (misses >= rule.patience)), best, misses), metrics

    (progress, _, _), stacked = jax.lax.scan(epoch, (progress, jnp.float32(jnp.inf), jnp.int32(0)), rows)
    return progress, stacked


def _rows(batch: Batch, epsilon: float | None, order: Array) -> _Rows:
    """The rows of every minibatch in `order` [epochs, minibatches, n]."""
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
