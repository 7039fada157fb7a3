"""The key of each of our parameters in the state_dict of a Stable-Baselines3 policy."""

import itertools
from typing import NamedTuple

from jaxrl import spaces
from jaxrl._base import Params
from jaxrl.networks import EXTRINSIC, Model
from jaxrl.policies import QFunction

from ... import q_networks, weights
from ...weights import StateDict

EXTRACTORS = ("features_extractor", "pi_features_extractor", "vf_features_extractor")


class Tower(NamedTuple):
    """The names of the modules from an observation to the actor's outputs, or to the value. Two towers may share some.

    Attributes:
        extractors: the names of its features extractor, which are all aliases of one module.
        lstm: its LSTM, if it has one.
        layers: the linear layers of its MLP.
        heads: its last layers and any free log σ, by the name of our parameter.
    """

    extractors: tuple[str, ...]
    lstm: str | None
    layers: tuple[str, ...]
    heads: dict[str, str]

    def arrange(self, space: spaces.Space, body: Params, heads: Params) -> StateDict:
        """Return the state_dict for our `body` and `heads`, in the order in which the layers run."""
        state: StateDict = {}
        for extractor, (index, path) in itertools.product(self.extractors, enumerate(spaces.paths(space))):
            if encoder := body.get(f"encoder_{index}"):
                state |= _nature_cnn(cnn_prefix(extractor, path), encoder)
        state |= weights.recurrent(self.lstm, body) if self.lstm else {}
        state |= weights.merge(*(weights.dense(layer, body[f"dense_{k}"]) for k, layer in enumerate(self.layers)))
        for name, part in heads.items():
            state |= weights.dense(self.heads[name], part) if isinstance(part, dict) else {self.heads[name]: part}
        return state

    def own(self, state: StateDict) -> StateDict:
        """Select the entries of `state` that belong to this tower."""
        modules = (*self.extractors, self.lstm, *self.layers, *self.heads.values())
        return {key: x for key, x in state.items() if f"{key}.".startswith(tuple(f"{name}." for name in modules))}


def cnn_prefix(extractor: str, path: str) -> str:
    """Return the name of the module that takes the image at `path` in the observation."""
    return f"{extractor}.extractors.{path}" if path else extractor


def layers(prefix: str, count: int) -> tuple[str, ...]:
    """Name the first `count` linear layers of a Sequential in which an activation follows each."""
    return tuple(f"{prefix}.{2 * k}" for k in range(count))


def layers_in(state: StateDict, prefix: str) -> tuple[str, ...]:
    """Name all the linear layers that `state` has in the Sequential `prefix`."""
    return layers(prefix, next(k for k in itertools.count() if f"{prefix}.{2 * k}.weight" not in state))


def actor_critic(shared: bool, recurrent: bool, depths: tuple[int, int]) -> tuple[Tower, Tower]:
    """Return the towers of an on-policy agent's actor and critic. `shared` says whether they have one extractor."""
    actor = Tower(
        EXTRACTORS if shared else EXTRACTORS[:2],
        "lstm_actor" if recurrent else None,
        layers("mlp_extractor.policy_net", depths[0]),
        {"mean": "action_net", "logits": "action_net", "log_std": "log_std"},
    )
    critic = Tower(
        EXTRACTORS if shared else EXTRACTORS[2:],
        "lstm_critic" if recurrent else None,
        layers("mlp_extractor.value_net", depths[1]),
        {"value": "value_net"},
    )
    return actor, critic


def sac_actor(depth: int) -> Tower:
    heads = {"mean": "actor.mu", "log_std": "actor.log_std"}
    return Tower(("actor.features_extractor",), None, layers("actor.latent_pi", depth), heads)


def td3_actor(depth: int, name: str = "actor") -> Tower:
    return Tower((f"{name}.features_extractor",), None, layers(f"{name}.mu", depth), {"mean": f"{name}.mu.{2 * depth}"})


def off_policy_actor(model: Model, params: Params) -> StateDict:
    tower = (td3_actor if model.network.std == "none" else sac_actor)(len(model.network.hidden))
    return tower.arrange(model.observation_space, params["actor"], params["action"])


def critic(name: str, model: Model, ensemble: Params) -> StateDict:
    """Return the state_dict of the module `name`, whose Q-networks share one features extractor."""
    space, depth = model.observation_space, len(model.network.of_critic.hidden)
    state = Tower((f"{name}.features_extractor",), None, (), {}).arrange(space, ensemble["encoder"], {})
    for index, member in enumerate(q_networks.members(ensemble)):
        *hidden, last = layers(f"{name}.qf{index}", depth + 1)
        tower = Tower((), None, tuple(hidden), {"value": last})
        state |= tower.arrange(space, member["body"], {"value": member["values"][EXTRINSIC]})
    return state


def q_function(model: Model, own: QFunction) -> StateDict:
    """Return the state_dict of a SAC or TD3 policy without its actor: the critics and the target networks."""
    state = critic("critic", model, own.params) | critic("critic_target", model, own.target)
    if own.actor_target is None:
        return state
    tower = td3_actor(len(model.network.hidden), "actor_target")
    return state | tower.arrange(model.observation_space, own.actor_target["actor"], own.actor_target["action"])


def _nature_cnn(prefix: str, encoder: Params) -> StateDict:
    convolutions = (weights.convolution(f"{prefix}.cnn.{2 * k}", encoder[f"conv_{k}"]) for k in range(3))
    return weights.merge(*convolutions, weights.dense(f"{prefix}.linear.0", weights.on_flat_image(encoder["dense"])))
