"""A network fitted to an env's spaces: everything about a policy that is not an array."""

from dataclasses import dataclass
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl import spaces
from jaxrl._base import Action, Observation, Params, UsageError, records, suggest
from jaxrl.distributions import Hybrid, Sample, unsquash
from jaxrl.networks.body import Body
from jaxrl.networks.heads import ActionHead, ValueHead
from jaxrl.networks.layers import apply
from jaxrl.networks.spec import Network, as_network
from jaxrl.spaces import Space, encoding, images, masks
from jaxrl.spaces.encoding import Features

EXTRINSIC = "extrinsic"
PRIVILEGED = "privileged_state"
_Item = TypeVar("_Item")


@records.register("model")
@dataclass(frozen=True)
class Model:
    """A `Network` fitted to an env's spaces, as pure functions of parameters. Any leading axes are a batch.

    Get one from `agent.model` or `policy.model`. Add-ons receive that of the learning agent.

    >>> from gymnasium.spaces import Box, Discrete
    >>> model = Model(Box(-1, 1, (3,)), Discrete(2), Network(hidden=(8,)))
    >>> params = model.init(jax.random.key(0))
    >>> embedding, _ = model.embed(params, "actor", model.encode(jnp.zeros((5, 3))))
    >>> embedding.shape, model.distribution(params, embedding).entropy().shape
    ((5, 8), (5,))

    Attributes:
        observation_space: a Gymnasium space. It is stored as a frozen copy, which also has a Box's `shape`.
        action_space: a Gymnasium space, stored in the same way.
        streams: the names of the reward streams that have a value head, with the env's first. It is empty if there is
            no critic.
    """

    observation_space: Space
    action_space: Space
    network: Network
    streams: tuple[str, ...] = (EXTRINSIC,)

    def __post_init__(self) -> None:
        for name in ("observation_space", "action_space"):
            vars(self)[name] = spaces.from_gymnasium(getattr(self, name), name)
        vars(self).update(network=as_network("network", self.network), streams=tuple(self.streams))
        if self.network.image_layout is not None:
            vars(self)["observation_space"] = images.laid_out(self.observation_space, self.network.image_layout)
        self._check_unshared_keys()
        self.mask_leaves  # noqa: B018 (It refuses a mask that does not fit.)
        if self.network.body is None:
            for image in self.images:
                self.network.encoder_for(image.image_shape)
                if not self.network.encoder_size and (not self.network.hidden or self.network.critic_hidden == ()):
                    raise UsageError(
                        "An image encoder is as wide as the first hidden layer; give at least one, or an encoder_size."
                    )
        scaling = encoding.action_scaling(self.action_space, None)
        if self.network.squash and not encoding.is_bounded(scaling.low, scaling.high).all():
            raise UsageError(
                f"squash=True needs bounded actions, but the space is {spaces.describe(self.action_space)}; "
                "bound it or set squash=False."
            )

    def _check_unshared_keys(self) -> None:
        keys, actor_only = getattr(self.observation_space, "keys", ()), self.network.actor_only
        for name, named, other in [("critic_only", self.critic_only, "actor"), ("actor_only", actor_only, "critic")]:
            for key in named:
                if key not in keys:
                    hint = suggest(key, keys) if keys else "it needs a Dict observation."
                    raise UsageError(f"{name} names {key!r}, which is not a key of the observation; {hint}")
            if named and set(keys) == set(named):
                raise UsageError(f"{name}={named} leaves the {other} nothing to see; leave a key out.")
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
        return self._without(self.critic_only)

    @property
    def critic_space(self) -> Space:
        """The observation space without the actor's own entries."""
        return self._without(self.network.actor_only)

    def _without(self, unseen: tuple[str, ...]) -> Space:
        space = self.observation_space
        if not unseen or not isinstance(space, spaces.Dict):
            return space
        keys = tuple(key for key in space.keys if key not in unseen)
        return spaces.Dict(keys, tuple(space[key] for key in keys))

    def seen_by_actor(self, by_leaf: tuple[_Item, ...]) -> tuple[_Item, ...]:
        """From one item for each leaf of the observation space to one for each leaf of `actor_space`."""
        if not self.critic_only:
            return by_leaf
        return tuple(spaces.split(self.actor_space, spaces.join(self.observation_space, by_leaf)))

    def seen_by_critic(self, by_leaf: tuple[_Item, ...]) -> tuple[_Item, ...]:
        """From one item for each leaf of the observation space to one for each leaf of `critic_space`."""
        if not self.network.actor_only:
            return by_leaf
        return tuple(spaces.split(self.critic_space, spaces.join(self.observation_space, by_leaf)))

    @property
    def images(self) -> list[spaces.Box]:
        return [x for x in spaces.leaves(self.observation_space) if isinstance(x, spaces.Box) and x.is_image]

    @property
    def mask_leaves(self) -> tuple[int, ...]:
        """The leaves of `actor_space` that hold the action mask; empty if the observation has none."""
        return masks.leaves_in_observation(self.actor_space, self.action_space, self.network.action_mask)

    def allowed(self, obs: Observation, mask: Array | None = None) -> Array | None:
        """The actions [..., N] that both `mask` and any mask in `obs` allow, or None if there is no mask at all."""
        if not (indices := self.mask_leaves):
            return mask
        parts, batch = spaces.split(self.actor_space, obs), encoding.batch_shape(self.actor_space, obs)
        observed = jnp.concatenate([jnp.reshape(parts[index], (*batch, -1)) != 0 for index in indices], -1)
        observed = observed[..., -sum(self.branches) :]
        return observed if mask is None else observed & (mask != 0)

    @property
    def continuous_size(self) -> int:
        """C, the number of continuous action dimensions."""
        return spaces.continuous_size(self.action_space)

    @property
    def branches(self) -> tuple[int, ...]:
        """The number of choices in each of the K discrete action branches."""
        return spaces.branches(self.action_space)

    @property
    def shared_critic(self) -> bool:
        network = self.network
        if network.shared_critic is None:
            return not network.critic_settings and not self.critic_only and bool(network.memory_size or self.images)
        return network.shared_critic

    def body(self, name: str) -> Body:
        """The flax module of the "actor" or the "critic"."""
        if name == "actor":
            return Body(self.network, self.actor_space)
        return Body(self.network.of_critic, self.critic_space)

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

    @property
    def embedding_size(self) -> int:
        """E, the width of the features that the actor's body gives to the heads."""
        features = self.seen_by_actor(self.blank_features())
        (embedding, _), _ = jax.eval_shape(self.body("actor").init_with_output, jax.random.key(0), features)
        return embedding.shape[-1]

    def init(self, key: Array) -> Params:
        """New weights: the bodies `actor` and `critic` (unless it is shared), and their heads `action` and `value`."""
        actor_key, action_key, critic_key, value_key = jax.random.split(key, 4)
        params: Params = {}

        def init_body(name: str, key: Array) -> Array:
            features = (self.seen_by_actor if name == "actor" else self.seen_by_critic)(self.blank_features())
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

    def encode(self, obs: Observation) -> Features:
        """Raw `obs` [..., *shape] as a float32 array for each part of the space. `Policy.features` also normalises."""
        return encoding.encode_observation(self.observation_space, obs)

    def embed(
        self,
        params: Params,
        name: str,
        features: Features,
        memory: Array | None = None,
        ended: Array | None = None,
        valid: Array | None = None,
    ) -> tuple[Array, Array | None]:
        """Run the body named "actor" or "critic". Return its embedding [..., E] and its memory after each step.

        `features` are encoded observations. If `ended` [T, B] is given, they are sequences [T, B, ...] that start from
        `memory` [B, M]. The memory is cleared after the end of an episode, and is left unchanged by steps that are not
        `valid` [T, B].
        """
        name = "actor" if self.shared_critic else name
        features = (self.seen_by_actor if name == "actor" else self.seen_by_critic)(features)
        return apply(self.body(name), params[name], features, memory, ended, valid)

    def distribution(self, params: Params, embedding: Array, mask: Array | None = None) -> Hybrid:
        """The distribution of raw samples for the actor's `embedding` [..., E], under an action `mask` [..., N]."""
        return apply(self.action_head, params["action"], embedding, mask)

    def check_body(self) -> None:
        """Trace a user's body as acting calls it, so that its mistakes show before anything compiles."""
        if self.network.body is not None:
            features = tuple(jnp.concatenate([row] * 2) for row in self.blank_features())
            jax.eval_shape(lambda key: self.embed(self.init(key), "actor", features), jax.random.key(0))

    def values(self, params: Params, embedding: Array) -> Array:
        """The values [..., streams] for the critic's `embedding` [..., E], in the units that the critic learns."""
        return apply(self.value_head, params["value"], embedding)

    def to_action(self, sample: Sample, offset: Array | None = None) -> Action:
        """The env's action for a raw sample: squashed, scaled, clipped and in the structure of the space.

        `offset` [..., C] is exploration noise, which is added to the continuous outputs after any squash.
        """
        output = jnp.tanh(sample.continuous) if self.network.squash else sample.continuous
        output = output if offset is None else output + offset
        return encoding.decode_action(self.action_space, sample._replace(continuous=output), self.network.output_range)

    def to_sample(self, action: Action) -> Sample:
        """The raw sample that gives the env's `action`."""
        output = encoding.encode_action(self.action_space, action, self.network.output_range)
        return output._replace(continuous=unsquash(output.continuous)) if self.network.squash else output
