"""The network's layers in PyTorch. Each takes its sizes from our parameters, and TorchScript can compile them all."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import ClassVar, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional

from jaxrl._base import Params
from jaxrl.networks import spec
from jaxrl.networks.spec import CONVOLUTIONS, LAYER_NORM_EPSILON, LOG_STD_BOUNDS

_Module = TypeVar("_Module", bound=nn.Module)


class TanhGELU(nn.GELU):
    def __init__(self) -> None:
        super().__init__(approximate="tanh")


ACTIVATIONS: dict[str, type[nn.Module]] = {
    "tanh": nn.Tanh,
    "relu": nn.ReLU,
    "swish": nn.SiLU,
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "leaky_relu": nn.LeakyReLU,
    "gelu_tanh": TanhGELU,
    "selu": nn.SELU,
    "sigmoid": nn.Sigmoid,
    "softplus": nn.Softplus,
    "mish": nn.Mish,
    "identity": nn.Identity,
}


class TargetModule(nn.Module):
    """The base class of every target's PyTorch module.

    Attributes:
        scripted: the methods besides `forward` that TorchScript compiles.
        python_only: the attributes that TorchScript leaves out.
    """

    scripted: ClassVar[tuple[str, ...]] = ()
    python_only: ClassVar[tuple[str, ...]] = ()

    def script_source(self) -> str | None:
        """Return TorchScript source for `forward` and any other method whose types depend on the policy."""
        return None


def tensor(array: ArrayLike) -> Tensor:
    """Copy an array to a tensor. `torch.from_numpy` alone would share its memory with JAX."""
    return torch.from_numpy(np.array(array, order="C"))


def register_constants(module: nn.Module, **arrays: np.ndarray) -> None:
    """Add non-persistent buffers named `fixed_…`: they move with `module`, but are not in its state_dict."""
    for name, array in arrays.items():
        module.register_buffer(f"fixed_{name}", tensor(array), persistent=False)


def cache_submodules(module: nn.Module, *names: str) -> None:
    """Let Python find these submodules without the slow `nn.Module.__getattr__`, until they are assigned again."""
    vars(module).update({name: getattr(module, name) for name in names})


@contextlib.contextmanager
def fixed_seed() -> Iterator[None]:
    """Draw random numbers on the CPU from a fixed seed, and leave the caller's generator as it was."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        yield


def build(make: Callable[[], _Module], state: Mapping[str, np.ndarray], fresh: tuple[str, ...] = ()) -> _Module:
    """Make a module and load `state` into it.

    Keys with a prefix in `fresh` may be missing, and keep their initial weights.
    """
    with fixed_seed():
        module = make().float()
        untrained = {key: value for key, value in module.state_dict().items() if key.startswith(fresh)}
        module.load_state_dict(untrained | {key: tensor(array) for key, array in state.items()})
    return module.eval()


def linear(layer: Params) -> nn.Linear:
    """Make an `nn.Linear` with the sizes of a layer whose kernel is [*inputs, outputs]."""
    *inputs, outputs = layer["kernel"].shape
    return nn.Linear(math.prod(inputs), outputs)


def mlp(body: Params, activation: str, last: Params | None = None) -> nn.Sequential:
    """Make the hidden layers of `body`, followed by any `last` layer. `weights.mlp` gives their state_dict."""
    layers: list[nn.Module] = []
    for k in range(sum(name.startswith("dense_") for name in body)):
        layers.append(linear(body[f"dense_{k}"]))
        if f"norm_{k}" in body:
            layers.append(nn.LayerNorm(len(body[f"norm_{k}"]["scale"]), LAYER_NORM_EPSILON))
        layers.append(ACTIVATIONS[activation]())
    return nn.Sequential(*layers, *([] if last is None else [linear(last)]))


def image_encoder(kind: str, params: Params, activation: str = "leaky_relu") -> nn.Module:
    """Make an encoder from images [B, C, H, W] to features [B, F]. `weights.encoder` gives its state_dict."""
    return ResNet(params) if kind == "resnet" else Convolutions(kind, params, ACTIVATIONS[activation])


class Convolutions(nn.Module):
    def __init__(self, kind: str, params: Params, activation: type[nn.Module]) -> None:
        super().__init__()
        self.conv_layers = nn.Sequential()
        for k, (_, _, stride) in enumerate(CONVOLUTIONS[kind]):
            self.conv_layers.append(_convolution(params[f"conv_{k}"], stride=stride)).append(activation())
        self.dense = nn.Sequential(linear(params["dense"]), activation())

    def forward(self, images: Tensor) -> Tensor:
        return self.dense(self.conv_layers(images).flatten(1))


class ResNet(nn.Module):
    def __init__(self, params: Params) -> None:
        super().__init__()
        self.dense = linear(params["dense"])
        self.sequential = nn.Sequential()
        for stage in range(3):
            first, *rest = (_convolution(params[f"conv_{5 * stage + k}"], padding=1) for k in range(5))
            self.sequential.extend([first, nn.MaxPool2d(3, 2), Residual(*rest[:2]), Residual(*rest[2:])])
        self.sequential.append(nn.SiLU())

    def forward(self, images: Tensor) -> Tensor:
        return torch.relu(self.dense(self.sequential(images).flatten(1)))


class Residual(nn.Module):
    def __init__(self, first: nn.Module, second: nn.Module) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.SiLU(), first, nn.SiLU(), second)

    def forward(self, images: Tensor) -> Tensor:
        return images + self.layers(images)


def _convolution(layer: Params, stride: int = 1, padding: int = 0) -> nn.Conv2d:
    size, _, inputs, outputs = layer["kernel"].shape
    return nn.Conv2d(inputs, outputs, size, stride, padding)


class _Recurrent(nn.Module):
    """One step of one layer, with the parameters of `torch.nn.LSTM` or `torch.nn.GRU`."""

    def __init__(self, params: Params) -> None:
        super().__init__()
        self.size, gates = params["kernel_hh"].shape
        self.weight_ih_l0 = nn.Parameter(torch.zeros(gates, len(params["kernel_ih"])))
        self.weight_hh_l0 = nn.Parameter(torch.zeros(gates, self.size))
        self.bias_ih_l0 = nn.Parameter(torch.zeros(gates))
        self.bias_hh_l0 = nn.Parameter(torch.zeros(gates))


class LSTM(_Recurrent):
    def forward(self, inputs: Tensor, memory: Tensor | None) -> tuple[Tensor, Tensor]:
        """Map `inputs` [..., D] and `memory` [..., M], which is h then c, to the next h [..., M / 2] and memory."""
        hidden, cell = _checked_memory(inputs, memory, 2 * self.size).chunk(2, -1)
        gates = functional.linear(inputs, self.weight_ih_l0, self.bias_ih_l0)
        i, f, g, o = (gates + functional.linear(hidden, self.weight_hh_l0, self.bias_hh_l0)).chunk(4, -1)
        cell = torch.sigmoid(f) * cell + torch.sigmoid(i) * torch.tanh(g)
        hidden = torch.sigmoid(o) * torch.tanh(cell)
        return hidden, torch.cat([hidden, cell], -1)


class GRU(_Recurrent):
    def forward(self, inputs: Tensor, memory: Tensor | None) -> tuple[Tensor, Tensor]:
        """Map `inputs` [..., D] and `memory` [..., M] to the next h, which is both the output and the memory."""
        hidden = _checked_memory(inputs, memory, self.size)
        r, z, n = functional.linear(inputs, self.weight_ih_l0, self.bias_ih_l0).chunk(3, -1)
        own_r, own_z, own_n = functional.linear(hidden, self.weight_hh_l0, self.bias_hh_l0).chunk(3, -1)
        new = torch.tanh(n + torch.sigmoid(r + own_r) * own_n)
        hidden = new + torch.sigmoid(z + own_z) * (hidden - new)
        return hidden, hidden


class Stacked(nn.Module):
    """Several recurrent layers. Their states are concatenated in one memory [..., `size`]."""

    def __init__(self, layers: list[nn.Module], size: int) -> None:
        super().__init__()
        self.layers, self.size, self.count = nn.ModuleList(layers), size, len(layers)

    def forward(self, inputs: Tensor, memory: Tensor | None) -> tuple[Tensor, Tensor]:
        before = _checked_memory(inputs, memory, self.size).chunk(self.count, -1)
        after: list[Tensor] = []
        for layer in self.layers:
            inputs, state = layer.forward(inputs, before[len(after)])
            after.append(state)
        return inputs, torch.cat(after, -1)


def memory(network: spec.Network, body: Params) -> nn.Module:
    """Make the recurrent layers of `body`. `weights.lstm` gives their state_dict."""
    cells: list[nn.Module] = [{"lstm": LSTM, "gru": GRU}[network.memory_cell](body[x]) for x in network.memory_names]
    return cells[0] if len(cells) == 1 else Stacked(cells, network.memory_size)


def _checked_memory(inputs: Tensor, memory: Tensor | None, size: int) -> Tensor:
    batch = list(inputs.shape[:-1])
    if memory is None:
        return inputs.new_zeros(batch + [size])  # noqa: RUF005
    if list(memory.shape[:-1]) != batch or memory.shape[-1] != size:
        raise ValueError(f"memory has shape {list(memory.shape)}, but needs {batch} and then {size}.")
    return memory


class LogStd(nn.Linear):
    """A layer that computes log σ from the state. `kind` is one of `spec.STD_LAYERS`."""

    __constants__ = [*nn.Linear.__constants__, "kind"]  # noqa: RUF012

    def __init__(self, layer: Params, kind: str) -> None:
        super().__init__(*layer["kernel"].shape)
        self.kind = kind
        self.low, self.high = spec.TANH_LOG_STD_BOUNDS if kind == "tanh" else LOG_STD_BOUNDS
        self.smallest = spec.SMALLEST_SOFTPLUS_STD if kind == "softplus" else spec.SMALLEST_LINEAR_STD

    def forward(self, input: Tensor) -> Tensor:
        output = functional.linear(input, self.weight, self.bias)
        if self.kind == "softplus":
            return torch.log(functional.softplus(output) + self.smallest)
        if self.kind == "linear":
            return torch.log(output.clamp(min=self.smallest))
        if self.kind == "tanh":
            return (self.high + self.low) / 2 + (self.high - self.low) / 2 * torch.tanh(output)
        return output.clamp(self.low, self.high)


class ClampedLinear(LogStd):
    """The log σ layer of `std="state"`, which clips its output."""

    def __init__(self, layer: Params) -> None:
        super().__init__(layer, "state")


def gumbel(like: Tensor) -> Tensor:
    """Draw standard Gumbel noise. The argmax of logits plus this noise is a sample of their distribution."""
    return -torch.log(-torch.log(torch.rand_like(like).clamp(min=1e-20)))


def normal_log_density(standardized: Tensor, log_std: Tensor) -> Tensor:
    """Compute the Gaussian log-density of each dimension from (x − μ)/σ."""
    return -0.5 * standardized**2 - log_std - 0.5 * math.log(2 * math.pi)


def tanh_log_det_jacobian(draw: Tensor) -> Tensor:
    """Compute ln(1 − tanh² u) in a form that stays accurate where tanh rounds to 1."""
    return 2 * (math.log(2.0) - draw - functional.softplus(-2 * draw))


def unsquash(action: Tensor) -> Tensor:
    """Compute atanh, kept finite at ±1."""
    return torch.atanh(action.clamp(-1 + 1e-6, 1 - 1e-6))
