"""Reading the TorchScript `policy.pt` that rsl_rl, Isaac Lab or legged_gym deploys, as if it were a checkpoint."""

import re
import warnings
import zipfile

import numpy as np

from jaxrl._base import UsageError

from ... import weights
from ...formats import script_steps
from ...formats.checkpoint import Contents
from ...formats.script_steps import Step
from ...weights import StateDict
from .reading import DEPLOYED
from .statistics import OFFSET

# Each function with the arguments that it has by default. TorchScript spells some of them out.
_ACTIVATIONS: dict[tuple[object, ...], str] = {
    **{(name,): name for name in ("tanh", "relu", "elu", "selu", "sigmoid", "softplus", "gelu", "mish", "leaky_relu")},
    ("silu",): "swish",
    ("celu",): "elu",
    ("celu", 1): "elu",
    ("elu", 1): "elu",
    ("softplus", 1, 20): "softplus",
    ("leaky_relu", 0.01): "leaky_relu",
    ("gelu", "tanh"): "gelu_tanh",
}
_FORM = re.compile(
    r"(?P<normalizer>sub div )?(?P<rnn>rnn )?linear ((activation )?linear )+"
    r"(?P<paired>unflatten select (?P<squashed>activation mul add )?)?"
)


def contents(file: zipfile.ZipFile) -> Contents:
    steps, unused = script_steps.read(file)
    activations = [_activation(step) for step in steps]
    names = ["activation" if found else step.name for step, found in zip(steps, activations, strict=True)]
    form = _FORM.fullmatch("".join(f"{name} " for name in names))
    if form is None or (form["squashed"] and activations[-3] != "tanh"):
        computed = ", ".join(step.name for step in steps)[:200]
        raise script_steps.refusal(f"computes {computed}, but only a normaliser, a recurrent layer and an MLP are read")
    linear = [index for index, name in enumerate(names) if name == "linear"]
    between = {activations[index + 1] or "identity" for index in linear[:-1]}
    if len(between) > 1:
        raise UsageError(f"its layers have different activations, {' and '.join(sorted(between))}")
    state = weights.merge(*(_linear(f"mlp.{2 * k}", steps[index]) for k, index in enumerate(linear)))
    if form["normalizer"]:
        (mean,), (divisor,) = (step.arguments for step in steps[:2])
        arrays = {"_mean": np.asarray(mean), "_std": np.asarray(divisor, np.float64) - OFFSET}
        state |= weights.prefixed("obs_normalizer", {key: np.atleast_2d(array) for key, array in arrays.items()})
    if form["rnn"]:
        state |= weights.prefixed("rnn.rnn", *steps[names.index("rnn")].arguments)
    if form["paired"]:
        half = len(steps[linear[-1]].arguments[0]) // 2
        if [step.arguments for step in steps[linear[-1] + 1 :][:2]] != [(-1, [2, half]), (-2, 0)]:
            raise UsageError("its actions are not the first half of its last layer's outputs")
    if form["squashed"]:
        (scale,), (offset,) = (step.arguments for step in steps[-2:])
        state |= {"distribution.range_scale": np.asarray(scale), "distribution.range_offset": np.asarray(offset)}
    if unused:
        warnings.warn(f"The file's forward does not use {', '.join(unused)[:200]}, which is left out.", stacklevel=2)
    facts = {"activation": between.pop(), "paired": bool(form["paired"])}
    return {"actor_state_dict": state, "iter": 0, DEPLOYED: facts}


def _activation(step: Step) -> str | None:
    if not any(key[0] == step.name for key in _ACTIVATIONS):
        return None
    key = step.name, *(argument for argument in step.arguments if not isinstance(argument, bool))  # Not `inplace`.
    if key not in _ACTIVATIONS:
        raise UsageError(f"it has {step.name} with the arguments {key[1:]}, and only PyTorch's defaults are read")
    return _ACTIVATIONS[key]


def _linear(prefix: str, step: Step) -> StateDict:
    weight, bias = step.arguments
    return {f"{prefix}.weight": weight, f"{prefix}.bias": np.zeros(len(weight), np.float32) if bias is None else bias}
