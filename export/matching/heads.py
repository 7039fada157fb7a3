"""Matching what a module does after its last layer to the action head of a `Network`."""

import re
import warnings
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import torch

from jaxrl import spaces
from jaxrl._base import Params, UsageError
from jaxrl.networks.heads import as_log_std
from jaxrl.networks.spec import LOG_STD_BOUNDS, STD_LAYERS, TANH_LOG_STD_BOUNDS
from jaxrl.spaces import encoding

from .. import folding, layers
from .chains import Chain, Run, agree, weights_of
from .recording import Layer, steps_in, to_numpy


class Head(NamedTuple):
    """The `Network` fields and the `params` of a head. `parameters` names those of the module that only σ uses."""

    fields: dict[str, Any]
    params: Params
    parameters: frozenset[int | str] = frozenset()


def discrete(chain: Chain, space: spaces.Discrete) -> Head:
    """Match a module that returns choices, logits, Q-values or probabilities."""
    scores, output, sizes = chain.head.output, to_numpy(chain.probed.output), spaces.branches(space)
    if scores.shape[1:] != (sum(sizes),):
        raise UsageError(
            f"{chain.head} gives {scores.shape[-1]} numbers, and {spaces.describe(space)} needs {sum(sizes)}"
        )
    branches = layers.tensor(scores).split(list(sizes), -1)
    logs = torch.cat([branch.log_softmax(-1) for branch in branches], -1).numpy()
    if output.dtype.kind == "f":
        fits = any(agree(output, each) for each in (scores, logs, np.exp(logs)))
    else:  # Probes can tie, so a choice is judged by its score.
        choices = output.reshape(len(output), -1) - space.start if output.size == len(scores) * len(sizes) else None
        best = [(branch == branch.amax(-1, keepdim=True)).numpy() for branch in branches]
        fits = choices is not None and all(
            (each & (np.arange(each.shape[1]) == choice[:, None])).any(-1).all()
            for each, choice in zip(best, choices.T, strict=True)
        )
    drawn = list(map(to_numpy, chain.probed.recorder.probabilities))
    if not fits or (drawn and not agree(np.concatenate(drawn, -1), np.exp(logs))):
        raise UsageError(f"it does more after {chain.head} than take its outputs as logits")
    return Head({}, {"logits": weights_of(chain.head)})


def continuous(chain: Chain, space: spaces.Box, typical: Run) -> Head:
    """Match a module that scales and clips its last layer's output, or stretches its tanh over the bounds.

    `typical` is a run on ordinary observations, without probes.
    """
    raw, action = chain.head.output.astype(np.float64), to_numpy(chain.probed.output)
    if raw.shape[1:] != (space.size,) or action.size != raw.size:
        raise UsageError(f"{chain.head} gives {raw.shape[-1]} numbers, and {spaces.describe(space)} needs {space.size}")
    runs, (low, high) = (chain.probed, chain.probe_far()), space.bounds()
    action = np.concatenate([to_numpy(run.output).reshape(raw.shape) for run in runs])
    raws = [chain.head_output(run).astype(np.float64) for run in runs]
    center, half, _, _ = encoding.action_scaling(space, 1.0)

    def gives(run: Run, outputs: np.ndarray, squash: bool) -> bool:
        """Whether the module's action in `run` equals the action that a Network makes from `outputs`."""
        ours = center + half * np.tanh(outputs) if squash else outputs
        theirs = to_numpy(run.output).reshape(raw.shape)
        unit = folding.nonzero(np.maximum(half, np.abs(center))) if squash else 1.0
        return agree(*(np.clip(x, low, high) / unit for x in (theirs, ours)))

    squash = bool(encoding.is_bounded(low, high).all()) and gives(chain.probed, raw, squash=True)
    scale, shift = (np.ones(space.size), np.zeros(space.size)) if squash else _line(np.concatenate(raws), action)
    mean = scale * raw + shift
    if not all(gives(run, scale * outputs + shift, squash) for run, outputs in zip(runs, raws, strict=True)):
        reach = f"from {action.min(0).round(4).tolist()} to {action.max(0).round(4).tolist()}"
        raise UsageError(
            f"its actions, which run {reach}, are neither the outputs of {chain.head}, clipped, nor their tanh "
            f"stretched over {spaces.describe(space)}"
        )
    gain = np.ones(space.size)  # The factor on σ, if the module scales its outputs after adding the noise.
    if chain.probed.recorder.stds:
        noisy, std = chain.probe(noise=1.0), np.exp(_log_std(chain.probed, space.size))
        if gives(noisy, mean + scale * std, squash):
            gain = np.abs(scale)
        elif not gives(noisy, mean + std, squash):
            warnings.warn(
                "The policy adds its noise before any tanh or clip, and the module does not. Their deterministic "
                "actions are the same, but their samples differ.",
                stacklevel=7,
            )
    noise, params = _noise(chain, typical, gain), {"mean": folding.scaled(weights_of(chain.head), scale, shift)}
    return Head({"squash": squash, "action_range": None} | noise.fields, params | noise.params, noise.parameters)


def _line(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit y = slope·x + offset for each column, through the two outermost points at which `y` is not clipped."""
    inside = (y > y.min(0)) & (y < y.max(0))
    ends = np.stack([np.where(inside, x, np.inf).argmin(0), np.where(inside, x, -np.inf).argmax(0)])
    (x0, x1), (y0, y1) = (np.take_along_axis(each.astype(np.float64), ends, 0) for each in (x, y))
    slope, middle = (y1 - y0) / folding.nonzero(x1 - x0), np.where(inside, np.abs(x), np.inf).argmin(0)[None]
    offset = np.take_along_axis(y - slope * x, middle, 0)[0]
    is_unknown = (x1 <= x0) & (np.ptp(y, axis=0) > 0)  # Too few points fell between narrow bounds, so try y = x.
    return np.where(is_unknown, 1.0, slope), np.where(is_unknown, 0.0, offset)


def _noise(chain: Chain, typical: Run, scale: np.ndarray) -> Head:
    """Match the σ that the module samples with. If it does not sample, use a parameter such as `actor_logstd`."""
    recorder, size = chain.probed.recorder, len(scale)
    if not recorder.stds:
        for name, parameter in chain.module.named_parameters():
            if re.search(r"log_?std$", name) and parameter.numel() in (1, size):
                return _free(to_numpy(parameter).reshape(-1) + np.log(scale), frozenset([name]))
        return Head({"std": "none"}, {})
    sources, log_std = recorder.sources(recorder.stds), _log_std(chain.probed, size)
    if len(recorder.stds) == 1 and not steps_in(sources):
        return _free(log_std[0] + np.log(scale), sources)
    position = steps_in(sources)[0] if len(recorder.stds) == len(steps_in(sources)) == 1 else -1
    layer = recorder.layers[position]
    if position >= 0 and _is_beside(layer, chain.head) and np.allclose(scale, 1):
        params, parameters = {"log_std": weights_of(layer)}, sources | layer.parameters
        for kind, expected in _log_stds(layer.output).items():
            if agree(log_std, expected):
                return Head({"std": kind}, params, parameters)
        if agree(_log_std(typical, size), _log_stds(typical.recorder.layers[position].output)["state"]):
            warnings.warn(
                f"The policy clips log σ to {list(LOG_STD_BOUNDS)}, and the module does not use those limits. Their "
                "noise was the same on the observations that were tried, and their deterministic actions are always "
                "the same.",
                stacklevel=8,
            )
            return Head({"std": "state"}, params, parameters)
    raise UsageError(
        "its σ is not of a kind that a Network has: a vector, or a layer beside the mean's whose log σ is clipped, "
        f"or is a tanh stretched over {list(TANH_LOG_STD_BOUNDS)}; to import only the mean, wrap the module in one "
        "that returns the mean"
    )


def _free(log_std: np.ndarray, parameters: frozenset[int | str]) -> Head:
    return Head({"std": "free"}, {"log_std": log_std.astype(np.float32)}, parameters)


def _log_std(run: Run, size: int) -> np.ndarray:
    """Return the log σ [B, size] of the first Gaussian sample in `run`."""
    std = to_numpy(
        run.recorder.stds[0].expand(run.output.shape) if run.recorder.stds[0].numel() > 1 else run.recorder.stds[0]
    )
    return np.log(np.resize(std, (len(run.output), size)))


def _log_stds(output: np.ndarray) -> dict[str, np.ndarray]:
    """Return the log σ that each kind of `Network.std` would compute from a layer's `output`."""
    return {kind: np.asarray(as_log_std(kind, jnp.asarray(output))) for kind in STD_LAYERS}


def _is_beside(layer: Layer, head: Layer) -> bool:
    return layer.kind == "linear" and layer.output.shape == head.output.shape and agree(layer.input, head.input)
