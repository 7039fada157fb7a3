"""The `torch` target, and the layout of its checkpoint. Its modules and its ONNX graph are in `plain`."""

import dataclasses
import math
from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from jaxrl import spaces
from jaxrl._base import Json, Params, PyTree, UsageError, checks
from jaxrl.core import TrainingParts, targets
from jaxrl.networks import Model, custom
from jaxrl.policies import AnyPolicy, Policy, QFunction

from .. import layers, q_networks, weights
from ..description import Description, Models
from ..formats.checkpoint import Contents
from ..tracing import own_body
from ..verification import Inputs, Outputs, from_actions
from ..weights import StateDict, Statistics
from .base import Target, missing_hint
from .plain.modules import FeedForwardPolicy, RecurrentPolicy, StructuredPolicy, TeamPolicy


class Torch(Target[AnyPolicy, StructuredPolicy]):
    suffixes: ClassVar[Mapping[str, str]] = {".pt": "torchscript", ".pt2": "pt2", ".onnx": "onnx", ".pth": "checkpoint"}
    hints = ("body",)
    q_formats = ("checkpoint",)

    def details(self, policy: AnyPolicy) -> Mapping[str, object]:
        def of(member: Policy) -> dict[str, object]:
            settings = [x and {"count": int(x.count), "epsilon": x.epsilon, "clip": x.clip} for x in member.normalizers]
            details = {"normalizers": settings, "value_scale": np.float32(member.value_scale)}
            return details | ({} if member.q_function is None else {"q_function": _q_details(member.q_function)})

        return {"agents": list(map(of, targets.members(policy)))}

    def module(self, policy: AnyPolicy) -> StructuredPolicy:
        def make() -> StructuredPolicy:
            if not isinstance(policy, Policy):
                return TeamPolicy(policy)
            return (RecurrentPolicy if policy.model.network.memory_size else FeedForwardPolicy)(policy)

        return layers.build(make, _state_dicts(policy)["state_dict"])

    def run(self, module: StructuredPolicy, policy: AnyPolicy, team: list[Inputs]) -> list[Outputs]:
        given = arguments(policy, team)
        result = module(*given)
        if not isinstance(policy, Policy):
            by_agent = ((policy[name].model.action_space, result[name]) for name in policy)
            return [Outputs(**from_actions(space, spaces.split(space, action))) for space, action in by_agent]
        space, recurrent = policy.model.action_space, policy.model.network.memory_size > 0
        action, memory = result if recurrent else (result, None)
        outputs = Outputs(**from_actions(space, spaces.split(space, action)), memory=memory)
        if (heads := getattr(module, "heads", None)) is None:  # A `.pt2` program has only `forward`.
            return [outputs]
        mean, log_std, scores = heads(given[0], given[1] if recurrent else None)
        return [outputs._replace(mean=mean, log_std=log_std, scores=scores)]

    def contents(self, policy: AnyPolicy, parts: TrainingParts) -> Contents:
        return _state_dicts(policy)

    def read(self, contents: Contents, description: Description) -> AnyPolicy:
        description = description._replace(models=_with_bodies(description.models, description.details.get("body")))
        team, agents, prefixes = description.team, description.details["agents"], _prefixes(description.models)

        def arrange(trees: list[tuple[Params, Statistics, QFunction | None]]) -> StateDict:
            states = (
                weights.prefixed(prefix, _actor_state(*tree[:2]))
                | weights.prefixed(f"critic.{prefix}", _critic_state(tree[0]))
                | weights.prefixed(f"q_function.{prefix}", _q_state(tree[2]))
                for prefix, tree in zip(prefixes, trees, strict=True)
            )
            return weights.merge(*states)

        actors, critics = (weights.checked(contents.get(name), name) for name in ("state_dict", "critic"))
        state = actors | weights.prefixed("critic", critics)
        state |= weights.prefixed("q_function", weights.checked(contents.get("q_function", {}), "q_function"))
        trees = weights.gather(arrange, list(map(_template, team, agents)), state)
        return description.combine(list(map(_policy, team, trees, agents)))


def arguments(policy: AnyPolicy, team: list[Inputs]) -> tuple[PyTree, ...]:
    """Convert one step of every agent to the arguments of the module's `forward`."""
    pairs = zip(targets.members(policy), team, strict=True)
    obs = [spaces.join(member.model.observation_space, map(layers.tensor, inputs.obs)) for member, inputs in pairs]
    if isinstance(policy, Policy):
        return obs[0], *(layers.tensor(x) for x in (team[0].memory, team[0].mask) if x is not None)
    masks = {name: layers.tensor(each.mask) for name, each in zip(policy, team, strict=True) if each.mask is not None}
    return dict(zip(policy, obs, strict=True)), *([masks] if masks else [])


def body_hint(policy: AnyPolicy) -> dict[str, object]:
    """Return the hint `body` that `export.load` needs if `policy` has a user's own flax module."""
    if isinstance(policy, Policy):
        return {} if policy.model.network.body is None else {"body": policy.model.network.body}
    bodies = {name: body for name in policy if (body := policy[name].model.network.body) is not None}
    return {"body": bodies} if bodies else {}


def _with_bodies(models: Models, given: object) -> Models:
    """Put the user's flax module into `models`, where the file has only its name. `given` may be a dict by agent."""

    def completed(model: Model, body: PyTree) -> Model:
        if not isinstance(stand_in := model.network.body, custom.StandIn):
            return model
        if body is None:
            raise missing_hint(f"what your own module {stand_in.stored_name} computes", "body=, with that module")
        if (module := custom.as_linen(body)) is None:
            raise UsageError(f"body={body!r} is not a flax module; pass the module that Network(body=...) was given")
        return dataclasses.replace(model, network=dataclasses.replace(model.network, body=stand_in.replaced_by(module)))

    team = [models] if isinstance(models, Model) else models.values()
    if given is not None and all(model.network.body is None for model in team):
        raise UsageError("its network has no module of yours; leave the hint body out")
    if isinstance(models, Model):
        return completed(models, given)
    return {name: completed(x, given.get(name) if isinstance(given, dict) else given) for name, x in models.items()}


def _prefixes(policy: AnyPolicy | Models) -> list[str]:
    return ["actor"] if isinstance(policy, Policy | Model) else [f"actors.{k}" for k in range(len(policy))]


def _state_dicts(policy: AnyPolicy) -> dict[str, StateDict]:
    actors: StateDict = {}
    critics: StateDict = {}
    q_functions: StateDict = {}
    for prefix, member in zip(_prefixes(policy), targets.members(policy), strict=True):
        statistics: PyTree = [x and {"mean": x.mean, "variance": x.variance} for x in member.normalizers]
        actors |= weights.prefixed(prefix, _actor_state(member.params, statistics))
        critics |= weights.prefixed(prefix, _critic_state(member.params))
        q_functions |= weights.prefixed(prefix, _q_state(member.q_function))
    return {"state_dict": actors, "critic": critics} | ({"q_function": q_functions} if q_functions else {})


def _body_state(body: Params) -> StateDict:
    encoders = [name for name in body if name.startswith("encoder_")]
    state = weights.merge(*(weights.encoder(f"inputs.{name.split('_')[1]}.encoder", body[name]) for name in encoders))
    if "input_scale" in body:
        state |= {"batch_norm.weight": body["input_scale"], "batch_norm.bias": body["input_shift"]}
    state |= weights.prefixed("body", own_body.state_dict(body))
    return state | weights.mlp("mlp", body) | weights.lstm("lstm", body)


def _actor_state(params: Params, statistics: Statistics) -> StateDict:
    state = _body_state(params["actor"])
    for index, entries in enumerate(statistics):
        state |= weights.prefixed(f"inputs.{index}.normalizer", entries or {})
    layer_names = {"mean": "continuous.mean", "log_std": "continuous.log_std_layer", "logits": "discrete.logits"}
    for name, part in params["action"].items():
        state |= weights.dense(layer_names[name], part) if isinstance(part, dict) else {"continuous.log_std": part}
    return state


def _critic_state(params: Params) -> StateDict:
    head = weights.dense("value", params["value"]) if "value" in params else {}
    return _body_state(params.get("critic", {})) | head


def _q_state(q_function: QFunction | None) -> StateDict:
    if q_function is None:
        return {}
    state: StateDict = {}
    for name, ensemble in [("critics", q_function.params), ("targets", q_function.target)]:
        state |= weights.prefixed(f"{name}.encoder", _body_state(ensemble["encoder"]))
        for index, member in enumerate(q_networks.members(ensemble)):
            heads = (weights.dense(f"values.{stream}", layer) for stream, layer in member["values"].items())
            state |= weights.prefixed(f"{name}.{index}", weights.merge(_body_state(member["body"]), *heads))
    if q_function.actor_target is not None:
        state |= weights.prefixed("actor_target", _actor_state(q_function.actor_target, []))
    temperature: PyTree = q_function.log_temperature
    return state | ({} if temperature is None else {"log_temperature": temperature})


def _q_details(q_function: QFunction) -> dict[str, object]:
    return {
        "size": len(q_networks.members(q_function.params)),
        "streams": q_networks.streams(q_function.params),
        "log_temperature": q_function.log_temperature is not None,
        "actor_target": q_function.actor_target is not None,
    }


def _q_template(model: Model, details: Json) -> QFunction:
    ensemble = q_networks.shapes(model, checks.count("size", details["size"]), tuple(details["streams"]))
    temperature: PyTree = weights.placeholder(bool(model.continuous_size) + len(model.branches))
    return QFunction(
        ensemble,
        ensemble,
        temperature if details["log_temperature"] else None,
        weights.param_shapes(model) if details["actor_target"] else None,
    )


def _template(model: Model, details: Json) -> PyTree:
    pairs = zip(weights.feature_shapes(model), details["normalizers"], strict=True)
    statistics = [x and dict.fromkeys(("mean", "variance"), weights.placeholder(*shape)) for shape, x in pairs]
    q_function = _q_template(model, details["q_function"]) if "q_function" in details else None
    return weights.param_shapes(model), statistics, q_function


def _policy(model: Model, tree: PyTree, details: Json) -> Policy:
    pairs = zip(tree[1], details["normalizers"], strict=True)
    normalizers = tuple(entries and weights.normalizer(**entries, **settings) for entries, settings in pairs)
    value_scale = checks.number("value_scale", details["value_scale"], -math.inf)
    return Policy(model, tree[0], normalizers, value_scale, tree[2])
