"""Several Q-networks of one agent, on an encoder that they share."""

import dataclasses
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl import spaces
from jaxrl._base import Params
from jaxrl.backend.stacking import map_alike
from jaxrl.networks import EXTRINSIC, Model, Network
from jaxrl.networks.body import Body
from jaxrl.networks.layers import Dense, apply
from jaxrl.spaces.encoding import Features


@dataclass(frozen=True)
class QEnsemble:
    """`size` Q-networks, each with a value for every reward stream.

    The encoder joins the parts of the observation, and has any image encoders, user's module or memory. Each network
    is an MLP on its output and the continuous action. With discrete branches it gives a value for each of the N
    choices, and the value of an action is the mean over the branches of those that were chosen.

    The parameters are `encoder` and `q_0`, `q_1`, …, each with a `body` and a last layer for each stream in `values`.
    """

    model: Model
    size: int
    streams: tuple[str, ...] = (EXTRINSIC,)

    @property
    def names(self) -> list[str]:
        return [f"q_{index}" for index in range(self.size)]

    @property
    def memory_size(self) -> int:
        return self.model.network.of_critic.memory_size

    def init(self, key: Array) -> Params:
        encoder_key, *own_keys = jax.random.split(key, 1 + self.size)
        features = self.model.seen_by_critic(self.model.blank_features())
        (embedding, _), encoder = self._encoder.init_with_output(encoder_key, features)
        inputs = jnp.zeros((1, embedding.shape[-1] + self.model.continuous_size), jnp.float32)

        @jax.jit
        def init_one(key: Array) -> Params:
            hidden_key, last_key = jax.random.split(key)
            (hidden, _), body = self._mlp(inputs).init_with_output(hidden_key, (inputs,))
            layers = (self._last.init(jax.random.fold_in(last_key, k), hidden) for k in range(len(self.streams)))
            values = {stream: layer["params"] for stream, layer in zip(self.streams, layers, strict=True)}
            return {"body": body.get("params", {}), "values": values}

        return {"encoder": encoder.get("params", {}), **dict(zip(self.names, map(init_one, own_keys), strict=True))}

    def embed(
        self,
        params: Params,
        features: Features,
        memory: Array | None = None,
        ended: Array | None = None,
        valid: Array | None = None,
    ) -> tuple[Array, Array | None]:
        """The encoder's output [..., E] and its memory after each step. `Model.embed` explains the arguments."""
        return apply(self._encoder, params["encoder"], self.model.seen_by_critic(features), memory, ended, valid)

    def __call__(self, params: Params, embedding: Array, continuous: Array, choices: Array | None) -> Array:
        """The values [size, ..., streams] of an action, or their expectation under a distribution of its choices.

        Args:
            continuous: [..., C], within [−1, 1].
            choices: [..., N], one-hot vectors or probabilities of all branches. None if there is no branch.
        """
        inputs = jnp.concatenate([embedding, continuous], axis=-1)

        def of_one(_: int, own: Params) -> Array:
            hidden, _memory = apply(self._mlp(inputs), own["body"], (inputs,))
            values = jnp.stack([apply(self._last, own["values"][stream], hidden) for stream in self.streams], axis=-2)
            if choices is None:
                return values[..., 0]
            return (values * choices[..., None, :]).sum(-1) / len(self.model.branches)

        return jnp.stack(map_alike(of_one, [None] * self.size, [params[name] for name in self.names]))

    @property
    def _encoder(self) -> Body:
        """The shared encoder. It does not see the action, so one pass serves any number of actions.

        With memory, it has one dense layer in front of the recurrent cell.
        """
        network = self.model.network.of_critic
        first = network.hidden[:1]
        fields = {"hidden": first if network.memory_size else (), "memory_first": False}
        fields |= {"encoder_size": network.encoder_size or next(iter(first), None)}
        return Body(dataclasses.replace(network, **fields), self.model.critic_space)  # type: ignore[arg-type]

    def _mlp(self, inputs: Array) -> Body:
        own = self.model.network.of_critic
        network = Network(own.hidden, own.activation, layer_norm=own.layer_norm, initializer=own.initializer)
        return Body(network, spaces.Box(inputs.shape[-1:]))

    @property
    def _last(self) -> Dense:
        return Dense(sum(self.model.branches) or 1, self.model.network.initializer, "value")
