"""The targets `mlagents` and `mlagents-legacy`."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from jaxrl._base import UsageError, checks
from jaxrl.core import TrainingParts
from jaxrl.networks import EXTRINSIC, Model
from jaxrl.policies import Policy

from ... import layers, weights
from ...description import Description, Signature
from ...formats.checkpoint import Contents
from ...formats.onnx_graph import Graph, Session, Value
from ...verification import Inputs, Outputs
from ...weights import StateDict
from ..base import ModuleT, Target, missing_hint
from . import actor, architecture, graphs, keys, legacy_actor, legacy_keys, signatures, writing


class _MLAgents(Target[Policy, ModuleT]):
    """What both releases share."""

    hints = ("observation_shapes", "action_squashing", "reward_strength")
    opset = signatures.OPSET
    layout: ClassVar[architecture.Layout]

    def adapt(self, policy: Policy, parts: TrainingParts) -> Policy:
        return writing.adapted(policy, parts, separate_critic=self.layout is architecture.LEGACY)

    def details(self, policy: Policy) -> Mapping[str, object]:
        shapes = keys.observation_shapes if self.layout.channels_first else weights.feature_shapes
        return writing.details(policy, shapes(policy.model))

    def recognises(self, contents: Contents) -> bool:
        return isinstance(state := contents.get(keys.ACTOR, contents), dict) and super().recognises(state)

    def infer(self, contents: Contents, hints: Mapping[str, object]) -> Model:
        own, critic = self._state_dicts(contents)
        is_sac = "Optimizer:q_network" in contents
        squashing = hints.get("action_squashing", "tanh" if is_sac else None)
        streams = architecture.streams_of(own, critic)
        if "observation_shapes" not in hints and architecture.sizes_of(own, self.layout).encoders:
            order = "channels, height, width" if self.layout.channels_first else "height, width, channels"
            raise missing_hint("how large its images are", f"observation_shapes=[({order}), (size,), ...]")
        return architecture.model_of(own, self.layout, streams, hints.get("observation_shapes"), squashing)

    def read(self, contents: Contents, description: Description) -> Policy:
        strength = checks.number("reward_strength", description.details.get("reward_strength", 1.0), above=True)
        return self._read(description.model, *self._state_dicts(contents)).replace(value_scale=1 / strength)

    def _state_dicts(self, contents: Contents) -> tuple[StateDict, StateDict]:
        """The state_dicts of the actor and of the critic. The second is empty if there is no critic to read."""
        raise NotImplementedError

    def _read(self, model: Model, own: StateDict, critic: StateDict) -> Policy:
        """Read the policy of `model` from what `_state_dicts` gave."""
        raise NotImplementedError


class MLAgents(_MLAgents[actor.SimpleActor]):
    """It writes the files of release 1.1, and reads those of 0.25 to 1.1."""

    layout = architecture.CURRENT
    key_prefixes = ("action_model.", "network_body._body_endoder.")

    def module(self, policy: Policy) -> actor.SimpleActor:
        kind = actor.SharedActorCritic if policy.model.shared_critic else actor.SimpleActor
        return layers.build(lambda: kind(policy), keys.actor_entry(policy))

    def run_one(self, module: actor.SimpleActor, policy: Policy, inputs: Inputs) -> Outputs:
        model, names = policy.model, [spec.name for spec in signatures.current(policy.model)[1]]
        obs = [layers.tensor(graphs.channels_first(each)) for each in inputs.features]
        masks, memories = _masks_and_memories(inputs)
        results = dict(zip(names, module(obs, masks, memories), strict=True))
        critic: Any = module
        if not model.shared_critic:
            critic = layers.build(lambda: actor.separate_critic(policy), keys.critic_entry(policy))
        value = critic.value_heads(critic.network_body(obs, memories)[0])[EXTRINSIC] * float(policy.value_scale)
        after = None if memories is None else results["recurrent_out"][0]
        return Outputs(*graphs.deterministic(model, results), *module.heads(obs, memories), after, value)

    def signature(self, policy: Policy) -> Signature:
        inputs, outputs = self.onnx_signature(policy)
        return list(map(signatures.in_pytorch, inputs)), list(map(signatures.in_pytorch, outputs))

    def onnx_signature(self, policy: Policy) -> Signature:
        return signatures.current(policy.model)

    def build_onnx(self, graph: Graph, policy: Policy) -> list[Value]:
        return graphs.build(graph, policy)

    def run_onnx(self, session: Session, policy: Policy, team: list[Inputs]) -> list[Outputs]:
        return [graphs.run(session, policy.model, *team)]

    def contents(self, policy: Policy, parts: TrainingParts) -> Contents:
        return writing.contents(policy, parts)

    def infer(self, contents: Contents, hints: Mapping[str, object]) -> Model:
        model = super().infer(contents, hints)
        if "observation_shapes" not in hints:
            state: Any = contents.get(keys.ACTOR, contents)
            architecture.warn_if_sensors_are_joined(model, state, getattr(state, "modules", ()))
        return model

    def _state_dicts(self, contents: Contents) -> tuple[StateDict, StateDict]:
        own = keys.with_current_names(weights.checked(contents.get(keys.ACTOR, contents), keys.ACTOR))
        if weights.unprefixed(own, "critic"):
            raise UsageError(
                "it has its critic inside its actor, as releases 0.23 and 0.24 of ML-Agents write it, and only "
                "checkpoints of 0.22 and of 0.25 to 1.1 are read"
            )
        if weights.unprefixed(own, keys.VALUE_HEADS):
            return own, own
        # Only POCA has "Optimizer:adam". Its critic values a whole team, so it is not read.
        if keys.CRITIC not in contents or "Optimizer:adam" in contents:
            return own, {}
        return own, keys.with_current_names(weights.checked(contents[keys.CRITIC], keys.CRITIC))

    def _read(self, model: Model, own: StateDict, critic: StateDict) -> Policy:
        if not model.streams:
            own = weights.without(own, keys.VALUE_HEADS)
        return keys.read_policy(model, own, critic)


class LegacyMLAgents(_MLAgents[legacy_actor.SeparateActorCritic]):
    """It writes and reads the files of release 0.22."""

    layout = architecture.LEGACY
    key_prefixes = ("distribution.", "act_size_vector")

    def module(self, policy: Policy) -> legacy_actor.SeparateActorCritic:
        policy = legacy_keys.joined(policy)
        state = legacy_keys.state(policy.model, policy.params, keys.statistics_of(policy.normalizers))
        state |= legacy_keys.constants(policy.model)
        return layers.build(lambda: legacy_actor.SeparateActorCritic(policy), state)

    def run_one(self, module: legacy_actor.SeparateActorCritic, policy: Policy, inputs: Inputs) -> Outputs:
        model, features = policy.model, list(map(layers.tensor, legacy_keys.join_features(inputs.features)))
        vectors, images = ([each for each in features if each.ndim == rank] for rank in (2, 4))
        masks, memories = _masks_and_memories(inputs)
        mean, log_std, scores = module.heads(vectors, images, memories)
        with torch.random.fork_rng(devices=[]):  # This is the noise that `forward` is about to draw.
            noise = torch.randn_like(mean) * log_std.exp()
        action = module(vectors, images, masks, memories)[0]
        if model.continuous_size:  # `forward` only samples, so take out what its noise has added.
            bounded = module.distribution.bounded
            action = action + (bounded(mean) - bounded(mean + noise))[..., None]
        value = module.critic(vectors, images, memories)[0][EXTRINSIC] * float(policy.value_scale)
        after = None if memories is None else module.network_body(vectors, images, memories)[1][0]
        return Outputs(*graphs.legacy_deterministic(model, action.numpy()), mean, log_std, scores, after, value)

    def signature(self, policy: Policy) -> Signature:
        inputs, (action, *constants) = self.onnx_signature(policy)
        action = action._replace(shape=(*action.shape, 1)) if policy.model.continuous_size else action
        return list(map(signatures.in_pytorch, inputs)), [action, *constants]

    def onnx_signature(self, policy: Policy) -> Signature:
        return signatures.legacy(legacy_keys.joined_model(policy.model))

    def build_onnx(self, graph: Graph, policy: Policy) -> list[Value]:
        return graphs.build_legacy(graph, legacy_keys.joined(policy))

    def run_onnx(self, session: Session, policy: Policy, team: list[Inputs]) -> list[Outputs]:
        return [graphs.run_legacy(session, policy.model, *team)]

    def _state_dicts(self, contents: Contents) -> tuple[StateDict, StateDict]:
        state = weights.checked(contents.get(keys.ACTOR, contents), keys.ACTOR)
        return weights.without(state, "critic."), weights.unprefixed(state, "critic")

    def _read(self, model: Model, own: StateDict, critic: StateDict) -> Policy:
        return legacy_keys.read_policy(model, own | weights.prefixed("critic", critic if model.streams else {}))


def _masks_and_memories(inputs: Inputs) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    masks = None if inputs.mask is None else layers.tensor(inputs.mask).float()
    return masks, None if inputs.memory is None else layers.tensor(inputs.memory[None])
