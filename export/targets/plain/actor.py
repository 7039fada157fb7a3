"""One policy in PyTorch, on a list of observations and a list of actions: one tensor for each leaf of a space."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from jaxrl import encoding, spaces
from jaxrl.normalizer import Normalizer
from jaxrl.policy import Policy

from ... import layers


class Actor(nn.Module):
    """Encodings, normalisers, the network and the way to the env's actions. Any leading axes are a batch.

    At batch 1, PyTorch's bookkeeping would take longer than this glue does. So its parts are called through `forward`
    and are `within_reach`, and their `__constants__` let TorchScript drop the branches that are not taken.
    """

    __constants__ = ("logits_size",)

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        model, network, body, action = (
            policy.model,
            policy.model.network,
            policy.params["actor"],
            policy.params["action"],
        )
        self.inputs = nn.ModuleList()
        for index, leaf in enumerate(spaces.leaves(model.observation_space)):
            if isinstance(leaf, spaces.Box) and leaf.is_image:
                encoder = layers.image_encoder(network.encoder_for(leaf.shape), body[f"encoder_{index}"])
                self.inputs.append(ImageInput(leaf, encoder))
            else:
                self.inputs.append(VectorInput(leaf, policy.normalizers[index]))
        self.batch_norm = Affine(len(body["input_scale"])) if network.batch_norm else None
        self.mlp = layers.mlp(body, network.activation)
        self.lstm = layers.LSTM(body["lstm"]) if network.memory_size else None
        self.continuous = Continuous(policy) if model.continuous_size else None
        self.discrete = Discrete(policy) if model.branches else None
        self.logits_size = len(action["logits"]["bias"]) if model.branches else 0

        self.outputs = nn.ModuleList()
        used = {True: 0, False: 0}
        for leaf in spaces.leaves(model.action_space):
            is_box = isinstance(leaf, spaces.Box)
            alone = leaf.size == (model.continuous_size if is_box else len(model.branches))
            self.outputs.append(Output(leaf, used[is_box], alone))
            used[is_box] += leaf.size
        within_reach(self, "inputs", "mlp", "continuous", "discrete", "outputs")

    def embed(self, obs: list[Tensor], memory: Tensor | None) -> tuple[Tensor, Tensor | None]:
        parts: list[Tensor] = []
        for encode in self.inputs:
            parts.append(encode.forward(obs[len(parts)]))
        values = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
        if self.batch_norm is not None:
            values = self.batch_norm.forward(values)
        values = self.mlp.forward(values)
        if self.lstm is not None:
            values, memory = self.lstm.forward(values, memory)
        return values, memory

    def act(
        self, obs: list[Tensor], memory: Tensor | None, mask: Tensor | None, draw: bool
    ) -> tuple[list[Tensor], Tensor | None]:
        """The env's actions and the next memory."""
        if mask is not None and self.logits_size == 0:
            raise ValueError("A mask was given, but this policy has no discrete actions; leave it out.")
        embedding, memory = self.embed(obs, memory)
        numbers = choices = embedding
        if self.continuous is not None:
            numbers = self.continuous.forward(embedding, draw)
        if self.discrete is not None:
            choices = self.discrete.forward(embedding, mask, draw)
        actions: list[Tensor] = []
        for decode in self.outputs:
            actions.append(decode.forward(numbers, choices))
        return actions, memory

    def heads(self, obs: list[Tensor], memory: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """The mean and log σ [B, C], before any squash or scaling, and the logits [B, N], before any mask."""
        embedding, _ = self.embed(obs, memory)
        mean = log_std = logits = embedding[..., :0]
        if self.continuous is not None:
            mean, log_std = self.continuous.mean(embedding), self.continuous.log_std_at(embedding)
        if self.discrete is not None:
            logits = self.discrete.scores(embedding)
        return mean, log_std.expand_as(mean), logits


class VectorInput(nn.Module):
    """A Box that is no image, or choices, to features [..., D]."""

    __constants__ = ("rank", "size", "pixels")

    def __init__(self, leaf: spaces.Leaf, normalizer: Normalizer | None) -> None:
        super().__init__()
        self.shape, self.rank, self.size = list(leaf.shape) or [0], len(leaf.shape), leaf.size
        self.pixels = isinstance(leaf, spaces.Box) and leaf.is_pixels
        self.one_hot = OneHot(leaf) if isinstance(leaf, spaces.Discrete) and not leaf.binary else None
        self.normalizer = None if normalizer is None else Normalize(normalizer)
        within_reach(self, "normalizer")

    def forward(self, obs: Tensor) -> Tensor:
        if self.rank == 0:
            obs = obs.unsqueeze(-1)
        elif obs.size(-1) != self.size if self.rank == 1 else list(obs.shape[-self.rank :]) != self.shape:
            raise ValueError(f"obs has shape {list(obs.shape)}, but the space needs a batch of {self.shape}.")
        elif self.rank > 1:
            obs = obs.flatten(-self.rank)
        if self.one_hot is not None:
            obs = self.one_hot.forward(obs)
        values = obs.float() / 255.0 if self.pixels else obs.float()
        if self.normalizer is not None:
            values = self.normalizer.forward(values)
        return values


class ImageInput(nn.Module):
    """[..., H, W, C] to features [..., D]."""

    def __init__(self, leaf: spaces.Box, encoder: nn.Module) -> None:
        super().__init__()
        self.shape, self.pixels, self.encoder = list(leaf.shape), leaf.is_pixels, encoder

    def forward(self, obs: Tensor) -> Tensor:
        if list(obs.shape[-3:]) != self.shape:
            raise ValueError(f"obs has shape {list(obs.shape)}, but the space needs a batch of {self.shape}.")
        images = obs.float() / 255.0 if self.pixels else obs.float()
        features = self.encoder(images.reshape([-1] + self.shape).permute(0, 3, 1, 2))  # noqa: RUF005
        return features.reshape(list(obs.shape[:-3]) + [features.shape[-1]])  # noqa: RUF005


class OneHot(nn.Module):
    def __init__(self, leaf: spaces.Discrete) -> None:
        super().__init__()
        fix(self, **dict(zip(("columns", "values"), one_hot_table(leaf), strict=True)))

    def forward(self, choices: Tensor) -> Tensor:
        return choices.long().index_select(-1, self.fixed_columns) == self.fixed_values


def one_hot_table(leaf: spaces.Discrete) -> tuple[np.ndarray, np.ndarray]:
    """For each one-hot feature, the choice that it looks at and the value that it stands for."""
    values = [start + np.arange(size, dtype=np.int64) for start, size in zip(leaf.start, leaf.sizes, strict=True)]
    return np.repeat(np.arange(leaf.size, dtype=np.int64), leaf.sizes), np.concatenate(values)


class Normalize(nn.Module):
    """Its statistics are buffers, which nothing here updates."""

    __constants__ = ("clip",)
    mean: Tensor
    variance: Tensor

    def __init__(self, normalizer: Normalizer) -> None:
        super().__init__()
        self.epsilon, self.clip = float(normalizer.epsilon), float(normalizer.clip)
        self.register_buffer("mean", torch.zeros(normalizer.mean.shape))
        self.register_buffer("variance", torch.ones(normalizer.mean.shape))
        fix(self, std=np.ones(normalizer.mean.shape, np.float32))

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self.fixed_std = (self.variance + self.epsilon).clamp(min=1e-30).sqrt()

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean).div_(self.fixed_std).clamp_(-self.clip, self.clip)


class Affine(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(size)), nn.Parameter(torch.zeros(size))

    def forward(self, values: Tensor) -> Tensor:
        return values * self.weight + self.bias


class Continuous(nn.Module):
    """An embedding to the env's numbers [..., C]: squashed, scaled and clipped."""

    __constants__ = ("squash", "stretch", "same_bounds", "low", "high")

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        network, action = policy.model.network, policy.params["action"]
        self.squash, self.stretch = network.squash, network.output_range is not None
        self.mean = layers.linear(action["mean"])
        self.log_std_layer = layers.ClampedLinear(action["log_std"]) if network.std == "state" else None
        self.log_std = nn.Parameter(torch.zeros(len(action["log_std"]))) if network.std == "free" else None
        scaling = encoding.action_scaling(policy.model.action_space, network.output_range)
        self.low, self.high = float(scaling.low[0]), float(scaling.high[0])
        self.same_bounds = bool((scaling.low == self.low).all() and (scaling.high == self.high).all())
        fix(self, **scaling._asdict())

    def log_std_at(self, embedding: Tensor) -> Tensor:
        if self.log_std_layer is not None:
            return self.log_std_layer(embedding)
        if self.log_std is not None:
            return self.log_std
        return embedding.new_full([1], -math.inf)

    def forward(self, embedding: Tensor, draw: bool) -> Tensor:
        values = self.mean(embedding)
        if draw:
            values = values + self.log_std_at(embedding).exp() * torch.randn_like(values)
        if self.squash:
            values = torch.tanh(values)
        if self.stretch:
            values = torch.addcmul(self.fixed_center, self.fixed_scale, values)
        if self.same_bounds:
            return values.clamp(self.low, self.high)
        return torch.clamp(values, self.fixed_low, self.fixed_high)


class Discrete(nn.Module):
    """An embedding to choices [..., K], or [...] if K is 1, from zero. A branch that allows nothing is uniform."""

    __constants__ = ("count", "inverse_temperature")

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.sizes, self.inverse_temperature = list(policy.model.branches), policy.model.network.inverse_temperature
        self.count, self.logits = len(self.sizes), layers.linear(policy.params["action"]["logits"])

    def scores(self, embedding: Tensor) -> Tensor:
        logits = self.logits(embedding)
        return logits if self.inverse_temperature == 1.0 else logits * self.inverse_temperature

    def forward(self, embedding: Tensor, mask: Tensor | None, draw: bool) -> Tensor:
        scores = self.scores(embedding)
        if mask is not None:
            if mask.shape != scores.shape:
                raise ValueError(f"mask has shape {list(mask.shape)}, but {list(scores.shape)} is needed.")
            allowed = mask != 0
            has_choice = [part.any(-1, keepdim=True).expand_as(part) for part in allowed.split(self.sizes, -1)]
            scores = torch.where(allowed, scores, torch.cat(has_choice, -1).float() * -1e30)
        if draw:
            scores = scores + layers.gumbel(scores)
        if self.count == 1:
            return scores.argmax(-1)
        return torch.stack([part.argmax(-1) for part in scores.split(self.sizes, -1)], -1)


class Output(nn.Module):
    """One leaf of the action, in the env's shape and dtype. It is `alone` if it takes all numbers or all choices."""

    __constants__ = ("alone", "flat", "rank", "is_box", "rounds", "converts", "shifts")

    def __init__(self, leaf: spaces.Leaf, first: int, alone: bool) -> None:
        super().__init__()
        self.first, self.size, self.alone = first, leaf.size, alone
        self.shape, self.rank = list(leaf.shape) or [0], len(leaf.shape)
        self.is_box, self.dtype = isinstance(leaf, spaces.Box), getattr(torch, leaf.dtype)
        self.flat = alone and not self.is_box and leaf.size == 1  # A single choice comes without a last axis.
        self.rounds = self.is_box and np.dtype(leaf.dtype).kind != "f"
        self.converts = leaf.dtype != ("float32" if self.is_box else "int64")
        start = leaf.start if isinstance(leaf, spaces.Discrete) else (0,)
        self.shifts = any(start)
        fix(self, start=np.array(start[0] if self.flat else start, np.int64))

    def forward(self, numbers: Tensor, choices: Tensor) -> Tensor:
        values = numbers if self.is_box else choices
        if not self.alone:
            values = values.narrow(-1, self.first, self.size)
        if self.rounds:
            values = values.round()
        if self.shifts:
            values = values + self.fixed_start
        if self.flat and self.rank > 0:
            values = values.unsqueeze(-1).unflatten(-1, self.shape)
        elif not self.flat and self.rank != 1:
            values = values.squeeze(-1) if self.rank == 0 else values.unflatten(-1, self.shape)
        return values.to(self.dtype) if self.converts else values


def fix(module: nn.Module, **arrays: np.ndarray) -> None:
    """Tensors named `fixed_…`, which move with `module` but follow from the rest, and so are not in its state_dict."""
    for name, array in arrays.items():
        module.register_buffer(f"fixed_{name}", layers.tensor(array), persistent=False)


def within_reach(module: nn.Module, *names: str) -> None:
    """Let Python find these submodules without `nn.Module.__getattr__`. Assigning another one undoes it."""
    vars(module).update({name: getattr(module, name) for name in names})
