"""Reading the policy, the critic, the spaces and the observation statistics of a saved agent or policy."""

import dataclasses
import warnings

import numpy as np

from jaxrl import spaces
from jaxrl._base import Params, UsageError, checks
from jaxrl.networks import EXTRINSIC, Model, Network
from jaxrl.networks.spec import ACTIVATIONS
from jaxrl.normalizer import Normalizer
from jaxrl.policies import Policy

from ... import weights
from ...formats.msh import Serializable
from ...formats.pickles import Array
from ...weights import StateDict
from .. import vector
from ..base import missing_hint
from . import networks
from .networks import Mlp
from .writing import actor_state, critic_state


def infer(root: Serializable, hint: object) -> Model:
    policy = _policy(root)
    actor, size = _actor(policy), policy.attributes["_action_dim"]
    network = Network(
        tuple(actor.sizes[1:-1]), _activation(actor, hint), shared_critic=False, layer_norm=actor.layer_norm
    )
    if actor.sizes[-1] != size:
        raise UsageError(f"its network has {actor.sizes[-1]} outputs, but its policy has {size} actions")
    if "_beta" in policy.attributes:
        actions: spaces.Space = vector.one_choice(size)
        network = dataclasses.replace(network, inverse_temperature=_current_value(policy.attributes["_beta"]))
    else:
        actions = _bounds(root, size)
    model = Model(spaces.Box((actor.sizes[0],)), actions, network, ())
    if root.attributes.get("_V") is None:
        return model
    try:
        return _with_critic(model, actor, _network(root.attributes["_V"], "critic"), hint)
    except UsageError as error:
        warnings.warn(f"The policy is loaded without its critic, since {error}.", stacklevel=2)
        return model


def read(root: Serializable, model: Model) -> Policy:
    policy = _policy(root)
    actor = _actor(policy)
    state = weights.prefixed("policy", actor.state)
    if isinstance(log_sigma := policy.attributes.get("_log_sigma"), Array):
        state["policy._log_sigma"] = log_sigma.values
    if model.streams:
        state |= weights.prefixed("critic", _network(root.attributes["_V"], "critic").state)

    def arrange(params: Params) -> StateDict:
        critic = critic_state(params) if model.streams else {}
        return weights.prefixed("policy", actor_state(params)) | weights.prefixed("critic", critic)

    normalizers = [each for each in (*map(_preprocessor, _preprocessors(root)), actor.normalizer) if each is not None]
    if len(normalizers) > 1:
        raise UsageError(f"it normalises its observations {len(normalizers)} times, but a policy can do so only once")
    size = vector.observation_size(model)
    for each in normalizers:
        if not (each.mean.shape == each.variance.shape == (size,) and np.isfinite([each.mean, each.variance]).all()):
            raise UsageError(f"its observation statistics are not {size} finite numbers each")
    params = weights.gather(arrange, weights.param_shapes(model), state)
    return Policy(model, params, (normalizers[0] if normalizers else None,))


def _kind(saved: object) -> str:
    """Return the short name of one of MushroomRL's own classes, or the full name of any other."""
    if not isinstance(saved, Serializable):
        raise UsageError("one of its objects is missing")
    return saved.name.rpartition(".")[2] if saved.name.startswith("mushroom_rl.") else saved.name


def _policy(root: Serializable) -> Serializable:
    policy = root.attributes.get("policy", root)
    if _kind(policy) not in ("GaussianTorchPolicy", "BoltzmannTorchPolicy"):
        raise UsageError(f"it has a {_kind(policy)}, and only a GaussianTorchPolicy or BoltzmannTorchPolicy is read")
    if root.attributes.get("phi") is not None:
        raise UsageError("its agent has features ('phi'), which are code")
    return policy


def _actor(policy: Serializable) -> Mlp:
    return _network(policy.attributes["_logits" if "_beta" in policy.attributes else "_mu"], "policy")


def _network(regressor: Serializable, name: str) -> Mlp:
    for kind, attribute in [("Regressor", "_impl"), ("GenericRegressor", "model"), ("TorchApproximator", "network")]:
        if _kind(regressor) != kind:
            raise UsageError(f"its {name} has a {_kind(regressor)} in place of a {kind}")
        regressor = regressor.attributes[attribute]
    return networks.read(regressor, name)


def _activation(mlp: Mlp, given: object) -> str:
    hint = None if given is None else checks.choice("activation", given, ACTIVATIONS)
    if hint is None and not mlp.in_sequence and len(mlp.sizes) > 2:
        raise missing_hint("which activation its network's own forward applies", "activation='relu'", "another")
    named = mlp.activations | ({hint} if hint else set())
    if len(named) > 1:
        found = " and ".join(sorted(mlp.activations))
        wanted = f"not activation={hint!r}" if hint else "and a jaxrl.Network has one activation"
        raise UsageError(f"one of its networks has {found} layers, {wanted}")
    return next(iter(named), "relu")


def _with_critic(model: Model, actor: Mlp, critic: Mlp, hint: object) -> Model:
    network, hidden = model.network, tuple(critic.sizes[1:-1])
    if (critic.sizes[0], critic.sizes[-1]) != (actor.sizes[0], 1):
        raise UsageError(f"the critic maps {critic.sizes[0]} numbers to {critic.sizes[-1]}")
    # An actor with few layers shows no activation or layer norm, so the critic's are taken.
    activation = _activation(critic, hint) if hidden else network.activation
    if network.hidden and activation != network.activation:
        raise UsageError(f"the critic has {activation} layers, and the actor has {network.activation}")
    layer_norm = actor.layer_norm if len(network.hidden) > 1 else critic.layer_norm
    if len(hidden) > 1 and critic.layer_norm != layer_norm:
        raise UsageError("only one of the two has layer norms")
    if _statistics(actor) != _statistics(critic):
        raise UsageError("the two normalise their observations differently")
    own_widths = None if hidden == network.hidden else hidden
    network = dataclasses.replace(network, activation=activation, layer_norm=layer_norm, critic_hidden=own_widths)
    return dataclasses.replace(model, network=network, streams=(EXTRINSIC,))


def _statistics(mlp: Mlp) -> object:
    own = mlp.normalizer
    return own and (own.mean.tolist(), own.variance.tolist(), own.epsilon, own.clip)


def _bounds(root: Serializable, size: int) -> spaces.Box:
    """Return the action space. It is unbounded if the policy was saved without its agent."""
    if "mdp_info" not in root.attributes:
        return spaces.Box((size,))
    if (info := root.attributes["mdp_info"]) is None:
        raise UsageError("the entry 'mdp_info.pickle' is missing")
    space = info.state["action_space"].state
    box = vector.bounded_box(space["_low"].values, space["_high"].values, "in mdp_info")
    if box.size != size:
        raise UsageError(f"its action space has {box.size} numbers, but its policy gives {size}")
    return box


def _current_value(parameter: Serializable) -> float:
    """Return the value of a constant, or of a schedule at its current step."""
    kind, own = _kind(parameter), parameter.attributes
    counts = own["_n_updates"].attributes["table"]
    is_one_schedule = kind in ("LinearParameter", "ExponentialParameter") and counts.size == 1
    if kind != "Parameter" and not is_one_schedule:
        raise UsageError(f"its β is a {kind} of size {counts.size}, and a policy has one number; use set_beta")
    value, reads = float(own["_initial_value"]), float(counts.flat[0])
    value = value / max(reads, 1) ** own.get("_exp", 0) + reads * own.get("_coeff", 0)
    low, high = own["_min_value"], own["_max_value"]
    return min(max(value, -np.inf if low is None else low), np.inf if high is None else high)


def _preprocessors(root: Serializable) -> list[Serializable]:
    if any(root.attributes.get(name) for name in ("_core_preprocessors", "_agent_preprocessors")):
        raise UsageError("it has the preprocessors of MushroomRL 2, and only those of 1.10 are read")
    found = root.attributes.get("_preprocessors", [])
    if found is None:
        raise UsageError("its list of preprocessors is missing")
    return found


def _preprocessor(saved: Serializable) -> Normalizer:
    """Read a preprocessor's statistics. They are then fixed, whereas the original keeps updating them."""
    kind, own = _kind(saved), saved.attributes
    if kind not in ("StandardizationPreprocessor", "MinMaxPreprocessor"):
        raise UsageError(f"its agent has the preprocessor {kind}, which is code")
    running, clip = own["_obs_runstand"].attributes, own["_clip_obs"]
    mean, variance = running["_m"].values.copy(), running["_s"].values / running["_n"]
    if kind == "MinMaxPreprocessor":
        bounded = own["_obs_mask"].ravel()
        mean[bounded], variance[bounded] = own["_obs_mean"][bounded], own["_obs_delta"][bounded] ** 2
        if not own["_run_norm_obs"]:
            clip = np.inf
        elif clip < 1:
            raise UsageError(f"its MinMaxPreprocessor clips only some of the observation, at ±{clip:g}")
    return weights.normalizer(mean, variance, running["_n"], 0.0, clip)
