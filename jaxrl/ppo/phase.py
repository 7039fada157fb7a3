"""The one minibatch loop. A recipe lists the phases that it runs."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxrl._base import Metrics, Params, PyTree
from jaxrl._base.counter import Counter
from jaxrl.advantages import standardize
from jaxrl.backend import forms, sharding, side_by_side
from jaxrl.core import Optimizer
from jaxrl.ppo.batch import Batch, take_rows

Loss = Callable[[Params, Batch, Array], tuple[Array, Metrics]]
"""From all parameters, a minibatch and the number of this gradient step (from 1) to a scalar and its metrics."""

_NETWORKS = ("action", "actor"), ("critic", "value")  # Their parameters, in the order that a flat vector has them.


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
        by_network: the actor's and the critic's terms of `loss`, if each depends on that network alone.
    """

    loss: Loss
    order: Array
    has_gaps: bool = False
    is_mean: bool = True
    standardize: float | None = None
    max_kl: float | None = None
    early_stopping: EarlyStopping | None = None
    by_network: tuple[Loss, Loss] | None = None


class _Progress(NamedTuple):
    packed: PyTree
    opt_state: optax.OptState
    steps: Array
    stopped: Array


class _Rows(NamedTuple):
    """What needs a whole minibatch, worked out before the loop: for each of its n sequences, the index [n], the
    advantages [n, L] and the share [n] of the valid steps. Any part of the rows can then be learned from alone."""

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
    """One gradient step of a phase. It trains the part of `params` that `unpack` gives for the optimiser's form."""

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
            grads, metrics = sharding.sum_over_rows(self.gradient, whole, rows, *sizes)
        else:
            grads, metrics = sharding.replicate(self.gradient(whole, sharding.split(rows)))
        packed, opt_state, norm = self.optimizer.step(progress.packed, grads, progress.opt_state)
        stepped = _Progress(packed, opt_state, progress.steps + 1, progress.stopped)
        if self.phase.max_kl is not None:
            too_far = metrics.by_name()["approx_kl"] > self.phase.max_kl
            halted = progress._replace(stopped=jnp.ones((), bool))
            stepped = jax.tree.map(functools.partial(jnp.where, too_far), halted, stepped)
        values = jnp.concatenate([metrics.values, jnp.stack([norm, 1.0])])
        return stepped, _Stacked(values, (*metrics.names, "grad_norm", "visited"))

    def gradient(self, whole: tuple[Params, Params, Batch, Array], rows: _Rows) -> tuple[Params, _Stacked]:
        """The share that `rows`, which are all or some of a minibatch, have in its gradient and its metrics."""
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
        rows = jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), rows)
        if phase.by_network and side_by_side.is_chosen():
            progress, stacked = _side_by_side(step, phase.by_network, progress, rows)
        else:
            each = _skippable(step) if phase.has_gaps or phase.max_kl is not None else step
            progress, stacked = jax.lax.scan(each, progress, rows)
    metrics = stacked.replace(values=stacked.values.reshape(*phase.order.shape[:2], -1)).by_name()
    epochs = state.epochs.add((metrics["visited"][:, 0] > 0).sum())
    after = PhaseState(progress.opt_state, state.steps.add(progress.steps), epochs)
    return params | unpack(progress.packed), after, metrics


def _side_by_side(
    step: MinibatchStep, losses: tuple[Loss, Loss], progress: _Progress, rows: _Rows
) -> tuple[_Progress, _Stacked]:
    """As a scan of `step`, with the actor on one core and the critic on another. The optimiser is the default one."""
    flat = [ravel_pytree({part: step.params[part] for part in parts}) for parts in _NETWORKS]
    side = side_by_side.Side((len(flat[0][0]), len(flat[1][0])))

    def gradient(index: int, packed: Array, batch: Batch, rows: _Rows, number: Array) -> tuple[Array, _Stacked]:
        alone = replace(step, phase=step.phase._replace(loss=losses[index]))
        grads, metrics = alone.gradient((flat[index][1](packed), {}, batch, number), rows)
        return ravel_pytree(grads)[0], metrics

    def own_step(batch: Batch, progress: _Progress, rows: _Rows) -> tuple[_Progress, tuple[list[_Stacked], Array]]:
        gradients = [functools.partial(gradient, index) for index in range(2)]
        grads, metrics = side.call(gradients, progress.packed, batch, rows, step.first_step + progress.steps)
        norm = jnp.sqrt(side_by_side.total(jnp.sum(grads * grads)))
        packed, opt_state, _ = step.optimizer.step(progress.packed, grads, progress.opt_state, norm)
        return _Progress(packed, opt_state, progress.steps + 1, progress.stopped), (metrics, norm)

    def on_one_core(batch: Batch, progress: _Progress, rows: _Rows) -> tuple[_Progress, list[_Stacked], Array]:
        progress, (metrics, norms) = jax.lax.scan(functools.partial(own_step, batch), side.own(progress), rows)
        return *side.joined(progress, metrics), norms

    progress, metrics, norms = side_by_side.run(on_one_core, step.batch, progress, rows)
    actor, critic = (own.by_name() for own in metrics)
    every = actor | critic | {"loss": actor["loss"] + critic["loss"]}
    every |= {"grad_norm": norms, "visited": jnp.ones_like(norms)}
    return progress, _Stacked(jnp.stack(list(every.values()), -1), tuple(every))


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
