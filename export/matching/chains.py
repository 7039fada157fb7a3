"""Finding the chain of layers from the observation to one output of a module, and turning it into a `Network`'s body.

The module's code is never read. Instead, each layer's output is replaced by probes, which are numbers of both signs and
of every magnitude. If relu(probes) then arrives at the next layer, for example, the activation between them is a ReLU.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from jaxrl import spaces
from jaxrl._base import Observation, Params, UsageError
from jaxrl.networks.spec import CONVOLUTIONS, LAYER_NORM_EPSILON

from .. import layers, probing
from .recording import OBSERVATION, Finished, Layer, Recorder, steps_in, to_numpy

ROWS = 64


class Body(NamedTuple):
    """The `fields` of `Network` that describe a body, and its parameters."""

    fields: dict[str, Any]
    params: Params


class Run(NamedTuple):
    """One call of the module: the recording of its layers, and the output that is being matched."""

    recorder: Recorder
    output: Tensor


class Chain:
    """The layers that lead from the observation to the output of `call`. The last of them is the `head`.

    Errors are clauses that call the module "it". `what` is their word for the output, such as "action".

    Attributes:
        positions: the index of each of these layers among all that the call runs.
        probe: runs the module with every layer's output replaced by probes. It takes the options of `Recorder`.
        probed: the result of `probe()`.
        probe_far: does the same with far larger probes for the head, which reveal a wide clip such as ±100.
    """

    def __init__(
        self, module: nn.Module, call: Callable[[Observation], Tensor], space: spaces.Space, what: str
    ) -> None:
        self.module, self.call, self.space = module, call, space
        random = np.random.default_rng(0)
        obs = probing.draw_all(space, None, ROWS, random)
        recorder, output = self.run(obs)
        self.positions: list[int] = []
        sources, reader = recorder.sources(output), f"its {what}"
        while (steps := steps_in(sources)) != [OBSERVATION]:
            if len(steps) != 1:
                names = ["the observation" if k == OBSERVATION else str(recorder.layers[k]) for k in steps]
                raise UsageError(
                    f"{reader} takes {' and '.join(names) or 'nothing from the observation'}, but each layer of a "
                    "Network takes only the output of the one before"
                )
            self.positions.insert(0, steps[0])
            sources, reader = recorder.layers[steps[0]].sources, str(recorder.layers[steps[0]])
        if not self.positions or recorder.layers[self.positions[-1]].kind != "linear":
            raise UsageError(f"its {what} does not come from an nn.Linear")
        # Heads get smaller probes, since σ = exp(x) must stay above 0.
        inner = {step for layer in recorder.layers for step in steps_in(layer.sources)}
        outputs = {k: probes(x.output.shape, 1e3 if k in inner else 80, random) for k, x in enumerate(recorder.layers)}
        self.probe = functools.partial(self.run, obs, outputs)
        self.probed = self.probe()
        far = probes(outputs[self.positions[-1]].shape, 1e6, random)
        self.probe_far = functools.partial(self.run, obs, outputs | {self.positions[-1]: far})
        self.layers = [self.probed.recorder.layers[position] for position in self.positions]
        self.head = self.layers[-1]

    def run(self, obs: Sequence[np.ndarray], outputs: Mapping[int, np.ndarray] | None = None, **options: Any) -> Run:
        """Run the module on one raw array for each leaf of the space. Boxes go in as float32 and choices as int64."""
        recorder, output = Recorder(outputs or {}, **options), torch.zeros(0)
        tensors = [
            layers.tensor(array.astype(np.float32 if isinstance(leaf, spaces.Box) or leaf.binary else np.int64))
            for leaf, array in zip(spaces.leaves(self.space), obs, strict=True)
        ]
        recorder.mark(tensors, [OBSERVATION])
        for name, parameter in self.module.named_parameters():
            recorder.mark(parameter, [name])
        try:
            with contextlib.suppress(Finished), recorder:
                output = self.call(spaces.join(self.space, tensors))
        except UsageError:
            raise
        except Exception as error:
            cause = " ".join(f"{type(error).__name__}: {error}".split())[:160]
            raise UsageError(f"it fails on a batch of {spaces.describe(self.space)} ({cause})") from error
        return Run(recorder, output)

    def first_input(self, obs: Sequence[np.ndarray], clamps: bool = True) -> np.ndarray:
        """Return what reaches the first layer, given `obs`."""
        return self.run(obs, last=self.positions[0], clamps=clamps).recorder.layers[-1].input.astype(np.float64)

    def head_output(self, run: Run) -> np.ndarray:
        """Return the output [B, N] of the head in `run`."""
        return run.recorder.layers[self.positions[-1]].output

    @property
    def parameters(self) -> set[int | str]:
        """Everything that the output depends on, which includes the names of the parameters that it uses."""
        by_layer = (layer.sources | layer.parameters for layer in self.layers)
        return set(self.probed.recorder.sources(self.probed.output)).union(*by_layer)

    def body(self) -> Body:
        blocks = _blocks(self.layers)
        count = sum(block.layer.kind == "conv2d" for block in blocks)
        encoder, mlp = (blocks[: count + 1], blocks[count + 1 :]) if count else ([], blocks)
        if any(block.layer.kind != "linear" for block in blocks[count:]) or count == len(blocks) > 0:
            raise UsageError("its convolutions must come first, and a hidden linear layer after them")
        fields, params = _encoder(encoder) if encoder else ({}, {})
        normed = [block.norm is not None for block in mlp]
        if any(normed) and normed != [True] * (len(mlp) - 1) + [False]:
            raise UsageError(
                "a Network has layer norm in every hidden layer but the last, or in none, and this module has it "
                "elsewhere"
            )
        for k, block in enumerate(mlp):
            params |= {f"dense_{k}": block.params} | ({f"norm_{k}": block.norm} if block.norm else {})
        fields |= {"hidden": tuple(len(block.params["bias"]) for block in mlp), "layer_norm": any(normed)}
        return Body(fields | ({"activation": _common_activation(mlp)} if mlp else {}), params)


class _Block(NamedTuple):
    """A hidden linear layer or convolution, with any batch norm folded into its `params`."""

    layer: Layer
    params: Params
    norm: Params | None
    activation: str


def probes(shape: tuple[int, ...], largest: float, random: np.random.Generator) -> np.ndarray:
    """Make probes [ROWS, ...]. Each column has magnitudes from 0.01 to `largest`, with both signs, in random order."""
    magnitudes = np.geomspace(0.01, largest, ROWS // 2, dtype=np.float32)
    order = random.permuted(np.indices(shape, sparse=True)[0] % ROWS + np.zeros(shape, np.int8), axis=0)
    return np.concatenate([magnitudes, -magnitudes])[order]


def agree(actual: np.ndarray, expected: np.ndarray, tolerance: float = 1e-5) -> bool:
    """Whether both arrays have nearly the same numbers in each row, even if their rows differ in shape."""
    if actual.size != expected.size or actual.shape[:1] != expected.shape[:1]:
        return False
    return np.allclose(actual.reshape(expected.shape), expected, rtol=tolerance, atol=tolerance)


def weights_of(layer: Layer) -> Params:
    """Return a layer's parameters in our layout: a kernel [in, out] or [H, W, in, out], and a bias."""
    weight, bias = layer.arguments["weight"], layer.arguments.get("bias")
    kernel = weight.T if layer.kind == "linear" else weight.transpose(2, 3, 1, 0)
    if layer.kind == "linear" and layer.input.ndim != 2:
        raise UsageError(f"{layer} takes {list(layer.input.shape[1:])} for each observation, not one vector")
    return {"kernel": kernel, "bias": np.zeros(len(weight), np.float32) if bias is None else bias}


def _blocks(chain: list[Layer]) -> list[_Block]:
    blocks, position = [], 0
    while position < len(chain) - 1:
        layer, norm = chain[position], None
        if layer.kind not in ("linear", "conv2d"):
            raise UsageError(
                f"{layer} does not directly follow a linear layer, which is the only place where a Network has one"
            )
        params = weights_of(layer)
        for kind in ("batch_norm", "layer_norm"):
            if (following := chain[position + 1]).kind == kind and agree(following.input, chain[position].output):
                position += 1
                params, norm = (
                    (params, _layer_norm(following)) if kind == "layer_norm" else (_folded(params, following), None)
                )
        blocks.append(_Block(layer, params, norm, _activation(chain[position], chain[position + 1])))
        position += 1
    return blocks


def _scale_and_bias(norm: Layer) -> Params:
    given = {"scale": (norm.arguments.get("weight"), 1), "bias": (norm.arguments.get("bias"), 0)}
    return {
        key: np.full(norm.input.shape[1], default, np.float32) if x is None else x
        for key, (x, default) in given.items()
    }


def _layer_norm(norm: Layer) -> Params:
    if norm.input.ndim != 2 or not math.isclose(norm.arguments.get("eps", 1e-5), LAYER_NORM_EPSILON):
        raise UsageError(f"{norm} is not a layer norm of a vector with eps={LAYER_NORM_EPSILON:g}, as a Network needs")
    return _scale_and_bias(norm)


def _folded(params: Params, norm: Layer) -> Params:
    if norm.arguments["running_var"] is None:
        raise UsageError(f"{norm} keeps no running statistics, so one action depends on the whole batch")
    own = _scale_and_bias(norm)
    scale = own["scale"] / np.sqrt(norm.arguments["running_var"].astype(np.float64) + norm.arguments["eps"])
    bias = (params["bias"] - norm.arguments["running_mean"]) * scale + own["bias"]
    return {"kernel": (params["kernel"] * scale).astype(np.float32), "bias": bias.astype(np.float32)}


def _activation(before: Layer, after: Layer) -> str:
    for name, kind in layers.ACTIVATIONS.items():
        if agree(after.input, to_numpy(kind()(layers.tensor(before.output)))):
            return name
    raise UsageError(
        f"what it computes between {before} and {after} is none of the activations of a Network "
        f"({', '.join(layers.ACTIVATIONS)})"
    )


def _common_activation(blocks: list[_Block]) -> str:
    for block in blocks:
        if block.activation != blocks[0].activation:
            raise UsageError(
                f"it has {blocks[0].activation} after {blocks[0].layer} and {block.activation} after {block.layer}, "
                "but a Network has only one activation"
            )
    return blocks[0].activation


def _encoder(blocks: list[_Block]) -> Body:
    """Match some convolutions, and the linear layer after them, to one of `Network`'s image encoders."""
    *convolutions, dense = blocks

    def described(layer: Layer) -> tuple[int, ...] | None:
        (channels, _, *sides), given = layer.arguments["weight"].shape, layer.arguments
        strides, padding = set(np.ravel(given.get("stride", 1)).tolist()), np.ravel(given.get("padding", 0)).tolist()
        is_plain = (
            set(padding) <= {0, "valid"} and np.max([*np.ravel(given.get("dilation", 1)), given.get("groups", 1)]) == 1
        )
        return (channels, *set(sides), *strides) if is_plain else None

    found = tuple(described(block.layer) for block in convolutions)
    kind = next((name for name, sizes in CONVOLUTIONS.items() if sizes == found), None)
    if kind is None or dense.norm is not None:
        known = "; ".join(f"{name} has {list(sizes)}" for name, sizes in CONVOLUTIONS.items() if sizes)
        raise UsageError(
            "its convolutions match none of a Network's image encoders, which have no padding or layer norm (as "
            f"channels, kernel size and stride, {known})"
        )
    params = {f"conv_{k}": block.params for k, block in enumerate(convolutions)}
    kernel = dense.params["kernel"].reshape(*convolutions[-1].layer.output.shape[1:], -1).transpose(1, 2, 0, 3)
    fields = {"encoder": kind, "encoder_size": kernel.shape[-1], "encoder_activation": _common_activation(blocks)}
    return Body(fields, {"encoder_0": params | {"dense": dense.params | {"kernel": kernel}}})
