"""The targets `mlagents` and `mlagents-legacy`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
import torch

from jaxrl._base import checks
from jaxrl.core.training_parts import TrainingParts
from jaxrl.distributions import split_branches
from jaxrl.networks.model import EXTRINSIC, Model
from jaxrl.policies.policy import Policy

from ... import folding, layers, weights
from ...description import Description, Port
from ...formats import checkpoint, onnx_network
from ...formats.onnx_graph import Graph, Value
from ...verification import Inputs, Outputs, Probe, in_env_units
from ...weights import State
from ..base import Target
from . import actor, keys, legacy_actor, legacy_keys, recognition, training, unity


class _Release(Target):
    """What both releases share."""

    hints = ("observation_shapes", "action_squashing", "reward_strength")
    opset = unity.OPSET
    layout: ClassVar[recognition.Layout]
    marks: ClassVar[tuple[str, ...]]
    """How keys start that only this release's actor has."""

    def adapt(self, policy: Policy, parts: TrainingParts) -> Policy:
        policy = training.with_known_streams(policy, parts, separate=self.layout is recognition.LEGACY)
        policy = folding.without_temperature(folding.in_units(policy, keys.ACTION_RANGE))
        policy = folding.without_input_layers(policy, keys.CLIP)
        if not (counts := [int(each.count) for each in policy.normalizers if each is not None]):
            return policy
        # The original normalises every vector or none. Those without statistics are one-hot, and pass the clip.
        pairs = zip(weights.feature_shapes(policy.model), policy.normalizers, strict=True)
        normalizers = (
            each or (keys.identity(*shape, max(counts)) if len(shape) == 1 else None) for shape, each in pairs
        )
        return policy.replace(normalizers=tuple(normalizers))

    def details(self, policy: Policy) -> dict[str, Any]:
        shapes = keys.observation_shapes if self.layout.channels_first else weights.feature_shapes
        return {
            "observation_shapes": shapes(policy.model),
            "action_squashing": "tanh" if policy.model.network.squash else "none",
            "reward_strength": np.float32(1 / policy.value_scale),
        }

    def recognises(self, contents: Any) -> bool:
        state = contents.get("Policy", contents) if isinstance(contents, dict) else None
        return isinstance(state, dict) and any(str(key).startswith(self.marks) for key in state)

    def infer(self, contents: Any, **hints: Any) -> Model:
        own, critic = self._state_dicts(contents)
        squashing = hints.get("action_squashing", "tanh" if "Optimizer:q_network" in contents else None)  # SAC's.
        streams = recognition.streams_of(own, critic)
        return recognition.model_of(own, self.layout, streams, hints.get("observation_shapes"), squashing)

    def read(self, contents: Any, description: Description) -> Policy:
        strength = checks.number("reward_strength", description.details.get("reward_strength", 1.0), above=True)
        return self._read(description.models, *self._state_dicts(contents)).replace(value_scale=1 / strength)

    def _state_dicts(self, contents: Any) -> tuple[State, State]:
        """The actor's, and the critic's or an empty one."""
        raise NotImplementedError

    def _read(self, model: Any, own: State, critic: State) -> Policy:
        raise NotImplementedError


class Current(_Release):
    layout = recognition.CURRENT
    marks = ("action_model.", "network_body._body_endoder.")

    def module(self, policy: Policy) -> layers.Exported:
        kind = actor.SharedActorCritic if policy.model.shared_critic else actor.SimpleActor
        return layers.filled(functools.partial(kind, policy), _actor_state(policy))

    def probe(self, module: Any, policy: Policy) -> Probe:
        model, names = policy.model, [port.name for port in unity.ports(policy.model)[1]]
        critic = module
        if not model.shared_critic:
            critic = layers.filled(functools.partial(actor.separate_critic, policy), _critic_state(policy))

        def step(team: list[Inputs]) -> list[Outputs]:
            ((_, features, mask, memory),) = team
            obs = [layers.tensor(unity.channels_first(each)) for each in features]
            masks = None if mask is None else layers.tensor(mask).float()
            memories = None if memory is None else layers.tensor(memory[None])
            results = dict(zip(names, module(obs, masks, memories), strict=True))
            value = critic.value_heads(critic.network_body(obs, memories)[0])[EXTRINSIC] * float(policy.value_scale)
            after = None if memory is None else results["recurrent_out"][0]
            mean, log_std, scores = module.heads(obs, memories)
            return [Outputs(*_deterministic(model, results), mean, log_std, scores, after, value)]

        return step

    def signature(self, policy: Policy) -> tuple[list[Port], list[Port]]:
        inputs, outputs = self.ports(policy)
        return list(map(unity.in_pytorch, inputs)), list(map(unity.in_pytorch, outputs))

    def ports(self, policy: Policy) -> tuple[list[Port], list[Port]]:
        return unity.ports(policy.model)

    def graph(self, graph: Graph, policy: Policy) -> list[Value]:
        return unity.build(graph, policy)

    def probe_graph(self, run: Callable[..., dict[str, np.ndarray]], policy: Policy) -> Probe:
        def step(team: list[Inputs]) -> list[Outputs]:
            results = run(unity.feeds(self.ports(policy)[0], *team[0][1:]))
            after = results["recurrent_out"][:, 0] if "recurrent_out" in results else None
            return [Outputs(*_deterministic(policy.model, results), **onnx_network.probed(results), memory=after)]

        return step

    def contents(self, policy: Policy, parts: TrainingParts, original: Policy) -> Mapping[str, Any]:
        curiosity = training.curiosity(policy, parts, original.model)
        return {
            "Policy": _actor_state(policy),
            "global_step": {"_GlobalSteps__global_step": np.array([parts.steps], np.int64)},
            "Optimizer:value_optimizer": training.optimizer(policy, parts, original.model),
            "Optimizer:critic": (_actor_state if policy.model.shared_critic else _critic_state)(policy),
        } | ({} if curiosity is None else {"Module:Curiosity": curiosity})

    def _state_dicts(self, contents: Any) -> tuple[State, State]:
        own = checkpoint.state_dict(contents.get("Policy", contents), "Policy")
        if weights.section(own, keys.VALUE_HEADS):
            return own, own
        # POCA, whose optimiser has this name, has a critic of the whole team.
        has_critic = "Optimizer:critic" in contents and "Optimizer:adam" not in contents
        return own, checkpoint.state_dict(contents["Optimizer:critic"], "Optimizer:critic") if has_critic else {}

    def _read(self, model: Any, own: State, critic: State) -> Policy:
        if not model.streams:
            own = {key: array for key, array in own.items() if not key.startswith(keys.VALUE_HEADS)}
        return keys.read_policy(model, own, critic)


class Legacy(_Release):
    layout = recognition.LEGACY
    marks = ("distribution.", "act_size_vector")

    def recognises(self, contents: Any) -> bool:
        return super().recognises(contents) and not Current().recognises(contents)

    def module(self, policy: Policy) -> layers.Exported:
        make = functools.partial(legacy_actor.SeparateActorCritic, legacy_keys.joined(policy))
        return layers.filled(make, self.contents(policy, TrainingParts(), policy))

    def outputs(self, module: Any, policy: Policy, inputs: Inputs) -> Outputs:
        model, features = policy.model, list(map(layers.tensor, legacy_keys.join_features(inputs.features)))
        obs = [[each for each in features if each.ndim == rank] for rank in (2, 4)]
        masks = None if inputs.mask is None else layers.tensor(inputs.mask).float()
        memories = None if inputs.memory is None else layers.tensor(inputs.memory[None])
        mean, log_std, scores = module.heads(*obs, memories)
        with torch.random.fork_rng(devices=[]):  # The noise that `forward` is about to draw.
            noise = torch.randn_like(mean) * log_std.exp()
        action = module(*obs, masks, memories)[0]
        if model.continuous_size:  # `forward` only samples, so take out what its noise has added.
            bounded = module.distribution.bounded
            action = action + (bounded(mean) - bounded(mean + noise))[..., None]
        value, after = module.critic(*obs, memories)[0][EXTRINSIC], module.network_body(*obs, memories)[1]
        after = None if after is None else after[0]
        value = value * float(policy.value_scale)
        return Outputs(*_legacy_action(model, action.numpy()), mean, log_std, scores, after, value)

    def signature(self, policy: Policy) -> tuple[list[Port], list[Port]]:
        inputs, (action, *constants) = self.ports(policy)
        action = action._replace(shape=(*action.shape, 1)) if policy.model.continuous_size else action
        return list(map(unity.in_pytorch, inputs)), [action, *constants]

    def ports(self, policy: Policy) -> tuple[list[Port], list[Port]]:
        return unity.legacy_ports(legacy_keys.joined_model(policy.model))

    def graph(self, graph: Graph, policy: Policy) -> list[Value]:
        return unity.build_legacy(graph, legacy_keys.joined(policy))

    def probe_graph(self, run: Callable[..., dict[str, np.ndarray]], policy: Policy) -> Probe:
        def step(team: list[Inputs]) -> list[Outputs]:
            ((_, features, mask, memory),) = team
            results = run(unity.feeds(self.ports(policy)[0], legacy_keys.join_features(features), mask, memory))
            return [Outputs(*_legacy_action(policy.model, results["action"]), **onnx_network.probed(results))]

        return step

    def contents(self, policy: Policy, parts: TrainingParts, original: Policy) -> State:
        policy = legacy_keys.joined(policy)
        state = legacy_keys.state(policy.model, policy.params, keys.statistics_of(policy.normalizers))
        return legacy_keys.constants(policy.model) | state

    def _state_dicts(self, contents: Any) -> tuple[State, State]:
        state = checkpoint.state_dict(contents.get("Policy", contents), "Policy")
        own = {key: array for key, array in state.items() if not key.startswith("critic.")}
        return own, weights.section(state, "critic")

    def _read(self, model: Any, own: State, critic: State) -> Policy:
        return legacy_keys.read_policy(model, own | weights.under("critic", critic if model.streams else {}))


def _actor_state(policy: Policy) -> State:
    statistics = keys.statistics_of(policy.normalizers)
    return keys.constants(policy.model) | keys.actor_state(policy.model, policy.params, statistics)


def _critic_state(policy: Policy) -> State:
    return keys.critic_state(policy.model, policy.params, keys.statistics_of(policy.normalizers))


def _deterministic(model: Model, results: Mapping[str, Any]) -> tuple[Any, Any]:
    """The action in the env's units and the choices, from the current outputs by name."""
    numbers, choices = (results.get(f"deterministic_{kind}_actions") for kind in ("continuous", "discrete"))
    return None if numbers is None else in_env_units(model, numbers, 1.0), choices


def _legacy_action(model: Model, action: Any) -> tuple[Any, Any]:
    """The same from the legacy `action`, without its noise."""
    if model.continuous_size:
        return in_env_units(model, action[..., 0], 1.0), None
    return None, np.stack([branch.argmax(1) for branch in split_branches(action, model.branches)], 1)
