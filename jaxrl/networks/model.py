"""A network fitted to an env's spaces: everything about a policy that is not an array."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl import spaces
from jaxrl._base import records
from jaxrl._base.errors import UsageError, suggest
from jaxrl._base.types import Params
from jaxrl.distributions import Hybrid, Sample, unsquash
from jaxrl.networks.body import Body
from jaxrl.networks.heads import ActionHead, ValueHead
from jaxrl.networks.spec import Network
from jaxrl.spaces import Space, encoding
from jaxrl.spaces.encoding import Features

EXTRINSIC = "extrinsic"
PRIVILEGED = "privileged_state"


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
        self._check_critic_only()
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

    def _check_critic_only(self) -> None:
        keys = getattr(self.observation_space, "keys", ())
        for key in self.critic_only:
            if key not in keys:
                hint = suggest(key, keys) if keys else "it needs a Dict observation."
                raise UsageError(f"critic_only names {key!r}, which is not a key of the observation; {hint}")
        if self.critic_only and set(keys) == set(self.critic_only):
            raise UsageError(f"critic_only={self.critic_only} leaves the actor nothing to see; leave a key out.")
        if self.critic_only and self.network.shared_critic:
            raise UsageError(
                f"A shared critic cannot see {self.critic_only[0]!r} while the actor does not; set "
                "shared_critic=False, or critic_only=() to show it to both."
            )

    @property
    def critic_only(self) -> tuple[str, ...]:
        """The keys of the observation that the actor does not see."""
        if self.network.critic_only is not None:
            return self.network.critic_only
        keys = getattr(self.observation_space, "keys", ())
        return (PRIVILEGED,) if PRIVILEGED in keys and len(keys) > 1 else ()

    @property
    def actor_space(self) -> Space:
        """The observation space without the critic's own entries."""
        space = self.observation_space
        if not self.critic_only or not isinstance(space, spaces.Dict):
            return space
        keys = tuple(key for key in space.keys if key not in self.critic_only)
        return spaces.Dict(keys, tuple(space[key] for key in keys))

    def seen_by_actor(self, by_leaf: tuple[Any, ...]) -> tuple[Any, ...]:
        """From one item for each leaf of the observation space to one for each leaf of `actor_space`."""
        if not self.critic_only:
            return by_leaf
        return tuple(spaces.split(self.actor_space, spaces.join(self.observation_space, by_leaf)))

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
            return network.critic_hidden is None and not self.critic_only and bool(network.memory_size or self.images)
        return network.shared_critic

    def body(self, name: str) -> Body:
        """The flax module of the "actor" or the "critic"."""
        network = self.network
        if name == "critic" and network.critic_hidden is not None:
            network = dataclasses.replace(network, hidden=network.critic_hidden)
        return Body(network, self.actor_space if name == "actor" else self.observation_space)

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
            features = self.seen_by_actor(self.blank_features()) if name == "actor" else self.blank_features()
            (embedding, _), variables = self.body(name).init_with_output(key, features)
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
        features = self.seen_by_actor(features) if name == "actor" else features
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
