"""A network fitted to an env's spaces: everything about a policy that is not an array."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl import encoding, records, spaces
from jaxrl.distributions import Hybrid, Sample, unsquash
from jaxrl.encoding import Features
from jaxrl.errors import UsageError
from jaxrl.networks.body import Body
from jaxrl.networks.heads import ActionHead, ValueHead
from jaxrl.networks.spec import Network
from jaxrl.spaces import Space

Params = dict[str, Any]
"""`actor` and `critic` are bodies, `action` and `value` their heads. A shared critic has no body of its own."""

EXTRINSIC = "extrinsic"


@records.register("model")
@dataclass(frozen=True)
class Model:
    """Pure functions of parameters and features. Any leading axes are a batch.

    Attributes:
        streams: the reward streams that have a value head, the environment's first; empty for no critic.
    """

    observation_space: Space
    action_space: Space
    network: Network
    streams: tuple[str, ...] = (EXTRINSIC,)

    def __post_init__(self) -> None:
        if self.network.body is None:
            for image in self.images:
                self.network.encoder_for(image.shape)
                if not self.network.hidden or self.network.critic_hidden == ():
                    raise UsageError("An image encoder is as wide as the first hidden layer; give at least one.")
        scaling = encoding.action_scaling(self.action_space, None)
        if self.network.squash and not encoding.is_bounded(scaling.low, scaling.high).all():
            raise UsageError(
                f"squash=True needs bounded actions, but the space is {spaces.describe(self.action_space)}; "
                "bound it or set squash=False."
            )

    @property
    def images(self) -> list[spaces.Box]:
        return [x for x in spaces.leaves(self.observation_space) if isinstance(x, spaces.Box) and x.is_image]

    @property
    def continuous_size(self) -> int:
        return spaces.continuous_size(self.action_space)

    @property
    def branches(self) -> tuple[int, ...]:
        return spaces.branches(self.action_space)

    @property
    def shared_critic(self) -> bool:
        network = self.network
        if network.shared_critic is None:
            return network.critic_hidden is None and bool(network.memory_size or self.images)
        return network.shared_critic

    def body(self, name: str) -> Body:
        """The flax module of the "actor" or the "critic"."""
        network = self.network
        if name == "critic" and network.critic_hidden is not None:
            network = dataclasses.replace(network, hidden=network.critic_hidden)
        return Body(network, self.observation_space)

    @property
    def action_head(self) -> ActionHead:
        return ActionHead(self.network, self.continuous_size, self.branches)

    @property
    def value_head(self) -> ValueHead:
        return ValueHead(len(self.streams), self.network.initializer)

    def blank_features(self) -> Features:
        """One row of zeros."""
        shapes = map(encoding.feature_shape, spaces.leaves(self.observation_space))
        return tuple(jnp.zeros((1, *shape), jnp.float32) for shape in shapes)

    def init(self, key: Array) -> Params:
        actor_key, action_key, critic_key, value_key = jax.random.split(key, 4)
        params: Params = {}

        def init_body(name: str, key: Array) -> Array:
            (embedding, _), variables = self.body(name).init_with_output(key, self.blank_features())
            if others := sorted(set(variables) - {"params"}):
                raise UsageError(f"The network keeps {others} beside its parameters; use layers without state.")
            params[name] = variables.get("params", {})
            return embedding

        embedding = init_body("actor", actor_key)
        params["action"] = self.action_head.init(action_key, embedding)["params"]
        if self.streams:
            embedding = embedding if self.shared_critic else init_body("critic", critic_key)
            params["value"] = self.value_head.init(value_key, embedding)["params"]
        return params

    def embed(
        self, params: Params, name: str, features: Features, memory: Array | None = None, ended: Array | None = None
    ) -> tuple[Array, Array | None]:
        """The embedding [..., E] of the "actor" or the "critic", and its memory after each step.

        With `ended` [T, B] the features are sequences [T, B, ...] that start from `memory` [B, M].
        """
        name = "actor" if self.shared_critic else name
        result: Any = self.body(name).apply({"params": params[name]}, features, memory, ended)
        return result

    def distribution(self, params: Params, embedding: Array, mask: Array | None = None) -> Hybrid:
        result: Any = self.action_head.apply({"params": params["action"]}, embedding, mask)
        return result

    def values(self, params: Params, embedding: Array) -> Array:
        """[..., streams], in the units that the critic learns."""
        result: Any = self.value_head.apply({"params": params["value"]}, embedding)
        return result

    def to_action(self, sample: Sample) -> Any:
        """The env's action for a raw sample: squashed, scaled, clipped and in the structure of the space."""
        output = sample._replace(continuous=jnp.tanh(sample.continuous)) if self.network.squash else sample
        return encoding.decode_action(self.action_space, output, self.network.output_range)

    def to_sample(self, action: Any) -> Sample:
        """The raw sample that gives the env's `action`."""
        output = encoding.encode_action(self.action_space, action, self.network.output_range)
        return output._replace(continuous=unsquash(output.continuous)) if self.network.squash else output
