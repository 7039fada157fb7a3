"""The PyTorch modules that encode observations and estimate values, under ML-Agents' attribute names."""

import torch
from torch import Tensor, nn

from jaxrl.policies import Policy

from ... import layers, weights
from . import keys


class Normalizer(nn.Module):
    """`running_variance` is a sum of squared deviations. Nothing here updates the statistics."""

    normalization_steps: Tensor
    running_mean: Tensor
    running_variance: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.clip = keys.CLIP
        self.register_buffer("normalization_steps", torch.tensor(1))
        self.register_buffer("running_mean", torch.zeros(size))
        self.register_buffer("running_variance", torch.ones(size))

    def forward(self, vectors: Tensor) -> Tensor:
        std = (self.running_variance / self.normalization_steps).sqrt()
        return ((vectors - self.running_mean) / std).clamp(-self.clip, self.clip)


class VectorInput(nn.Module):
    def __init__(self, size: int, normalize: bool) -> None:
        super().__init__()
        self.normalizer = Normalizer(size) if normalize else None

    def forward(self, vectors: Tensor) -> Tensor:
        if self.normalizer is not None:
            vectors = self.normalizer.forward(vectors)
        return vectors


class LinearEncoder(nn.Module):
    def __init__(self, policy: Policy, part: str) -> None:
        super().__init__()
        self.seq_layers = layers.mlp(policy.params[part], "swish")

    def forward(self, features: Tensor) -> Tensor:
        return self.seq_layers.forward(features)


class Memory(nn.Module):
    def __init__(self, policy: Policy, part: str) -> None:
        super().__init__()
        self.lstm = layers.LSTM(policy.params[part]["lstm"])

    def forward(self, rows: Tensor, memories: Tensor | None, length: int) -> tuple[Tensor, Tensor]:
        """Run S sequences of `length` L from `memories` [1, S, M].

        `rows` [S·L, H] has one sequence after another. The results are the outputs [S·L, M / 2] and the last memory.
        """
        sequences = rows.reshape(-1, length, rows.shape[-1]).transpose(0, 1)
        hidden, after = self.lstm.forward(sequences[:1], memories)
        outputs = [hidden]
        for step in range(1, length):
            hidden, after = self.lstm.forward(sequences[step : step + 1], after)
            outputs.append(hidden)
        return torch.cat(outputs).transpose(0, 1).flatten(0, 1), after


def processors(policy: Policy, part: str) -> list[nn.Module]:
    """For each observation, what the body of the "actor" or the "critic" does to it first."""
    body, network = policy.params[part], policy.model.network
    return [
        layers.image_encoder(network.encoder_for(shape), body[f"encoder_{index}"])
        if len(shape) == 3
        else VectorInput(shape[0], policy.normalizers[index] is not None)
        for index, shape in enumerate(weights.feature_shapes(policy.model))
    ]


def check_shapes(inputs: list[Tensor], shapes: list[list[int]]) -> None:
    """Refuse observations of other shapes, which would be concatenated or flattened in the wrong order."""
    given = [list(each.shape[1:]) for each in inputs]
    fits = len(given) == len(shapes)
    for own, needed in zip(given, shapes):  # noqa: B905
        fits = fits and own == needed
    if not fits:
        raise ValueError(f"The observations have rows of shapes {given}, but {shapes} are needed.")


class ObservationEncoder(nn.Module):
    def __init__(self, policy: Policy, part: str) -> None:
        super().__init__()
        self.shapes = list(map(list, keys.observation_shapes(policy.model)))
        self.processors = nn.ModuleList(processors(policy, part))

    def forward(self, inputs: list[Tensor]) -> Tensor:
        check_shapes(inputs, self.shapes)
        parts: list[Tensor] = []
        for process in self.processors:
            parts.append(process.forward(inputs[len(parts)]))
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


class NetworkBody(nn.Module):
    def __init__(self, policy: Policy, part: str) -> None:
        super().__init__()
        self.observation_encoder = ObservationEncoder(policy, part)
        self.processors = self.observation_encoder.processors
        self._body_endoder = LinearEncoder(policy, part)  # ML-Agents spells it so.
        self.lstm = Memory(policy, part) if policy.model.network.memory_size else None

    def forward(
        self, inputs: list[Tensor], memories: Tensor | None = None, sequence_length: int = 1
    ) -> tuple[Tensor, Tensor | None]:
        """Map vectors [B, D] and images [B, C, H, W] to the encoding [B, E] and the next memory [1, B / L, M]."""
        encoding = self._body_endoder.forward(self.observation_encoder.forward(inputs))
        if self.lstm is not None:
            encoding, memories = self.lstm.forward(encoding, memories, sequence_length)
        return encoding, memories


class ValueHeads(nn.Module):
    def __init__(self, policy: Policy) -> None:
        super().__init__()
        width = len(policy.params["value"]["kernel"])
        self.value_heads = nn.ModuleDict({stream: nn.Linear(width, 1) for stream in policy.model.streams})

    def forward(self, encoding: Tensor) -> dict[str, Tensor]:
        """Values [B] by reward stream."""
        values: dict[str, Tensor] = {}
        for stream, head in self.value_heads.items():
            values[stream] = head(encoding).squeeze(-1)
        return values
