"""A network that scores observations and actions together."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl import spaces
from jaxrl._base import Params
from jaxrl.networks.batch_norm import standardize
from jaxrl.networks.body import Body
from jaxrl.networks.heads import ValueHead
from jaxrl.networks.layers import apply
from jaxrl.networks.model import Model
from jaxrl.networks.spec import Network
from jaxrl.spaces.encoding import Features


def action_size(model: Model) -> int:
    return model.continuous_size + sum(model.branches)


@dataclass(frozen=True)
class QNetwork:
    """A critic or a discriminator: one number from the observations and actions [o_1 … o_K, a_1 … a_K] of K agents.

    An action is one vector [B, A]: the continuous outputs after any squash, then a one-hot vector for each branch.

    Attributes:
        models: those of all agents.
        seen: the K agents whose observations and actions it takes.
    """

    network: Network
    models: tuple[Model, ...]
    seen: tuple[int, ...]

    @property
    def architecture(self) -> tuple[Network, tuple[Model, ...]]:
        """Equal for networks that differ only in which agents they see."""
        return self.network, tuple(self.models[k] for k in self.seen)

    @property
    def _body(self) -> Body:
        observed = (self.models[k].critic_space for k in self.seen)
        acted = (spaces.Box((action_size(self.models[k]),)) for k in self.seen)
        return Body(self.network, spaces.Tuple((*observed, *acted)))

    def init(self, key: Array) -> Params:
        body_key, head_key = jax.random.split(key)
        obs = [model.blank_features() for model in self.models]
        actions = [jnp.zeros((1, action_size(model)), jnp.float32) for model in self.models]
        (embedding, _), body = self._body.init_with_output(body_key, self._inputs(obs, actions))
        head = ValueHead(1, self.network.initializer).init(head_key, embedding)
        return {"body": body.get("params", {}), "value": head["params"]}

    def __call__(self, params: Params, obs: Sequence[Features], actions: Sequence[Array]) -> Array:
        """[B], from every agent's encoded observation [B, ...] and action [B, A]."""
        embedding, _ = apply(self._body, params["body"], self._inputs(obs, actions))
        return apply(ValueHead(1, self.network.initializer), params["value"], embedding)[:, 0]

    def _inputs(self, obs: Sequence[Features], actions: Sequence[Array]) -> Features:
        observed = (part for k in self.seen for part in self.models[k].seen_by_critic(obs[k]))
        inputs = (*observed, *(actions[k] for k in self.seen))
        return standardize(inputs) if self.network.batch_norm else inputs
