"""One policy in PyTorch. Observations and actions are lists, with one tensor for each leaf of their space."""

import torch
from torch import Tensor, nn

from jaxrl import spaces
from jaxrl.policies import Policy

from ... import layers
from ...tracing import own_body
from .inputs import Affine, ImageInput, ObservedMask, VectorInput
from .outputs import Continuous, Discrete, Output


class Actor(nn.Module):
    """Observation encoding, normalisers, the network and action decoding. Any leading axes are a batch.

    At batch 1, the overhead of `nn.Module` outweighs the arithmetic. So submodules are cached and called through
    `forward`, and their `__constants__` let TorchScript drop the branches that are not taken.
    """

    __constants__ = ("logits_size", "memory_first")

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        model, network, body = policy.model, policy.model.network, policy.params["actor"]
        self.inputs = nn.ModuleList()
        for index, leaf in enumerate(spaces.leaves(model.observation_space)):
            if isinstance(leaf, spaces.Box) and leaf.is_image and network.body is not None:
                self.inputs.append(ImageInput(leaf, nn.Flatten()))
            elif isinstance(leaf, spaces.Box) and leaf.is_image:
                kind = network.encoder_for(leaf.image_shape)
                encoder = layers.image_encoder(kind, body[f"encoder_{index}"], network.encoder_activation)
                self.inputs.append(ImageInput(leaf, encoder))
            else:
                self.inputs.append(VectorInput(leaf, policy.normalizers[index]))
        self.batch_norm = Affine(len(body["input_scale"])) if "input_scale" in body else None
        self.body = None if network.body is None else own_body.module(policy)
        self.mlp = layers.mlp(body, network.activation)
        self.lstm = layers.memory(network, body) if network.memory_size else None  # A GRU has this name too.
        self.memory_first = network.memory_first
        self.continuous = Continuous(policy) if model.continuous_size else None
        self.discrete = Discrete(policy) if model.branches else None
        self.logits_size = sum(model.branches)
        self.observed_mask = ObservedMask(model) if model.mask_leaves else None

        self.outputs = nn.ModuleList()
        totals = {spaces.Box: model.continuous_size, spaces.Discrete: len(model.branches)}
        used = dict.fromkeys(totals, 0)
        for leaf in spaces.leaves(model.action_space):
            self.outputs.append(Output(leaf, first=used[type(leaf)], alone=leaf.size == totals[type(leaf)]))
            used[type(leaf)] += leaf.size
        layers.cache_submodules(self, "inputs", "mlp", "continuous", "discrete", "outputs")

    def embed(self, obs: list[Tensor], memory: Tensor | None) -> tuple[Tensor, Tensor | None]:
        parts: list[Tensor] = []
        for encode in self.inputs:
            parts.append(encode.forward(obs[len(parts)]))
        values = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
        if self.batch_norm is not None:
            values = self.batch_norm.forward(values)
        if self.body is not None:
            rows = self.body.forward(values.reshape(-1, values.size(-1)))
            values = rows.reshape(list(values.shape[:-1]) + [rows.size(1)])  # noqa: RUF005
        if not self.memory_first:
            values = self.mlp.forward(values)
        if self.lstm is not None:
            values, memory = self.lstm.forward(values, memory)
        if self.memory_first:
            values = self.mlp.forward(values)
        return values, memory

    def act(
        self, obs: list[Tensor], memory: Tensor | None, mask: Tensor | None, draw: bool
    ) -> tuple[list[Tensor], Tensor | None]:
        """Return the env's actions and the next memory. With `draw` the actions are sampled."""
        if mask is not None and self.logits_size == 0:
            raise ValueError("A mask was given, but this policy has no discrete actions; leave it out.")
        embedding, memory = self.embed(obs, memory)
        if self.observed_mask is not None:
            mask = self.observed_mask.forward(obs, mask)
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
        """Return the mean and log σ [B, C] before any squash or scaling, and the logits [B, N] before any mask."""
        embedding, _ = self.embed(obs, memory)
        mean = log_std = logits = embedding[..., :0]
        if self.continuous is not None:
            mean, log_std = self.continuous.mean(embedding), self.continuous.log_std_at(embedding)
        if self.discrete is not None:
            logits = self.discrete.scores(embedding)
        return mean, log_std.expand_as(mean), logits
