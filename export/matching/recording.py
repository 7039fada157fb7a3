"""Running a module while recording its layers, its random draws, and what each tensor was computed from."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

OBSERVATION, _NOISE = -1, -2

Sources = frozenset[int | str]
"""What a tensor was computed from since the last layer: layers by position, `OBSERVATION`, and parameters by name."""

_ARGUMENTS = {
    "linear": ("input", "weight", "bias"),
    "conv2d": ("input", "weight", "bias", "stride", "padding", "dilation", "groups"),
    "layer_norm": ("input", "normalized_shape", "weight", "bias", "eps"),
    "batch_norm": ("input", "running_mean", "running_var", "weight", "bias", "training", "momentum", "eps"),
}
_CLAMPS = ("clamp", "clamp_", "clip", "clip_", "hardtanh")


class Layer(NamedTuple):
    """One recorded call of a layer's function in `torch.nn.functional`.

    Attributes:
        arguments: the call's arguments by name, with NumPy copies of the tensors.
        sources: what its input was computed from.
        parameters: the names of the parameters that its other arguments were computed from.
    """

    kind: str
    arguments: dict[str, Any]
    output: np.ndarray
    sources: Sources
    parameters: Sources

    @property
    def input(self) -> np.ndarray:
        return self.arguments["input"]

    def __str__(self) -> str:
        names = sorted(name for name in self.parameters if isinstance(name, str))
        return f"the layer {names[-1].rpartition('.')[0] or names[-1]!r}" if names else f"a {self.kind}"


class Finished(Exception):
    """Raised to stop a run that has reached its `last` layer."""


class Recorder(TorchFunctionMode):
    """Records the PyTorch calls made under it. A Gaussian then samples μ + `noise`·σ, and a categorical its mode.

    Args:
        outputs: replacements for the outputs of some layers, by position.
        last: the position of the layer after which `Finished` is raised.
        clamps: if False, any clamp of the observation is skipped.

    Attributes:
        stds: the σ of each Gaussian sample.
        probabilities: the probabilities of each categorical sample.
    """

    def __init__(
        self, outputs: Mapping[int, np.ndarray], last: int | None = None, clamps: bool = True, noise: float = 0.0
    ) -> None:
        super().__init__()
        self.layers: list[Layer] = []
        self.stds: list[Tensor] = []
        self.probabilities: list[Tensor] = []
        self._outputs, self._last, self._clamps, self._noise = outputs, last, clamps, noise
        self._known: dict[int, tuple[Tensor, Sources]] = {}  # Holding the tensor keeps its id from being reused.

    def mark(self, value: object, sources: Iterable[int | str]) -> None:
        for tensor in _tensors(value):
            self._known[id(tensor)] = tensor, frozenset(sources)

    def sources(self, value: object) -> Sources:
        return frozenset().union(*(self._known[id(x)][1] for x in _tensors(value) if id(x) in self._known))

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        given = [*args, *kwargs.values()]
        steps = steps_in(self.sources(given[:1]))
        if name in _ARGUMENTS and steps and (name != "batch_norm" or steps != [OBSERVATION]):
            return self._layer(name, dict(zip(_ARGUMENTS[name], args, strict=False)) | kwargs, func(*args, **kwargs))
        if name in _CLAMPS and steps == [OBSERVATION] and not self._clamps:
            return given[0]
        result, sources = func(*args, **kwargs), self.sources(given)
        if name == "broadcast_tensors":
            for each, part in zip(args, result, strict=True):
                self.mark(part, self.sources(each))
            return result
        if name in ("normal_", "randn", "randn_like"):
            result, sources = result.fill_(self._noise), frozenset([_NOISE])
        elif name == "normal" and steps:
            self.stds.append(torch.as_tensor(given[1]))
            result, sources = (given[0] + self._noise * given[1]).expand_as(result), self.sources(given[0])
        elif name.strip("_") in ("mul", "rmul") and frozenset([_NOISE]) in map(self.sources, given):
            self.stds += [torch.as_tensor(x) for x in given if _NOISE not in self.sources(x)]
            sources = frozenset()
        elif name == "multinomial":
            self.probabilities.append(given[0])
            result = given[0].argmax(-1, keepdim=True).expand_as(result)
        elif name.endswith("_like") or name.startswith("new_"):
            sources = frozenset()
        elif name.endswith("_as") or name == "to":  # Their second tensor gives only a shape, a dtype or a device.
            sources = self.sources(given[0])
        self.mark(given[0] if name == "__setitem__" else result, sources)
        return result

    def _layer(self, kind: str, arguments: dict[str, Any], output: Tensor) -> Tensor:
        position, others = len(self.layers), [value for key, value in arguments.items() if key != "input"]
        if position in self._outputs:
            output = torch.tensor(self._outputs[position], dtype=output.dtype)
        copies = {key: to_numpy(value) if isinstance(value, Tensor) else value for key, value in arguments.items()}
        self.layers.append(
            Layer(kind, copies, to_numpy(output), self.sources(arguments["input"]), self.sources(others))
        )
        if position == self._last:
            raise Finished
        self.mark(output, [position])
        return output


def steps_in(sources: Sources) -> list[int]:
    """Return the positions of the layers among `sources`, and `OBSERVATION` if it is there."""
    return sorted(source for source in sources if isinstance(source, int) and source != _NOISE)


def to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.detach().numpy().copy()


def _tensors(value: object) -> list[Tensor]:
    if isinstance(value, Mapping | tuple | list):
        return [x for part in (value.values() if isinstance(value, Mapping) else value) for x in _tensors(part)]
    return [value] if isinstance(value, Tensor) else []
