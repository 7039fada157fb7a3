"""A PPO agent as MushroomRL saves one. Its networks are stock PyTorch layers, so loading needs no code of ours."""

import collections
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from jaxrl import schedules, spaces
from jaxrl._base import AnyArray, Params
from jaxrl.core import TrainingParts
from jaxrl.networks import Model
from jaxrl.normalizer import Normalizer
from jaxrl.policies import Policy

from ... import adam, layers, weights
from ...formats import checkpoint
from ...formats.msh import Serializable
from ...formats.pickle_writer import Global
from ...weights import StateDict
from .. import vector

_DEFAULTS = {"_n_epochs_policy": 4, "_batch_size": 64, "_eps_ppo": 0.2, "_ent_coeff": 0.0, "_lambda": 0.95}
_LEARNING_RATE, _GAMMA, _CRITIC_EPOCHS = 3e-4, 0.99, 10


def actor_state(params: Params) -> StateDict:
    state = weights.mlp("network", params["actor"], weights.head(params))
    return state | ({"_log_sigma": params["action"]["log_std"]} if "log_std" in params["action"] else {})


def critic_state(params: Params) -> StateDict:
    return weights.mlp("network", params["critic" if "critic" in params else "actor"], params["value"])


def agent(policy: Policy, parts: TrainingParts) -> Serializable:
    """Build the agent. Without an on-policy run, it gets new optimisers and the defaults of `ppo.mushroom`."""
    model, params = policy.model, policy.params
    actor = _network(policy, params["actor"], weights.head(params))
    critic = _network(policy, params["critic"], params["value"])
    parameters, size = list(actor.parameters()), vector.output_size(model)
    common = {"_use_cuda": ("primitive", False), "_action_dim": ("primitive", size), "_predict_params": ("pickle", {})}
    own: dict[str, tuple[str, object]]
    if model.branches:
        beta = _parameter(model.network.inverse_temperature)
        kind, own = "Boltzmann", {"_beta": ("mushroom", beta), "_logits": ("mushroom", _regressor(model, actor))}
    else:
        parameters.append(nn.Parameter(layers.tensor(params["action"]["log_std"])))
        kind, own = "Gaussian", {"_mu": ("mushroom", _regressor(model, actor)), "_log_sigma": ("torch", parameters[-1])}

    fit, batch_size = _critic_settings(parts)
    critic_adam = _optimizer(parts, "value", critic_state, params, list(critic.parameters()))
    attributes = {
        "_critic_fit_params": ("pickle", fit),
        **{name: ("mushroom", value) for name, value in _settings(parts).items()},
        "_optimizer": ("torch", _optimizer(parts, "action", actor_state, params, parameters)),
        "_V": ("mushroom", _regressor(model, critic, critic_adam, batch_size)),
        "_iter": ("primitive", parts.updates + 1 if parts.policy_groups else 1),
        "mdp_info": ("pickle", _mdp_info(model, parts)),
        "policy": ("mushroom", Serializable(f"mushroom_rl.policy.torch_policy.{kind}TorchPolicy", common | own)),
        "phi": ("pickle", None),
        "next_action": ("numpy", None),
        "_preprocessors": ("mushroom", []),
        "_logger": ("none", None),
    }
    return Serializable("mushroom_rl.algorithms.actor_critic.deep_actor_critic.ppo.PPO", attributes)


def _network(policy: Policy, body: Params, last: Params) -> nn.Sequential:
    state = weights.unprefixed(weights.mlp("network", body, last), "network")
    mlp = layers.build(lambda: layers.mlp(body, policy.model.network.activation, last), state)
    normalizer = policy.normalizers[0]
    return mlp if normalizer is None else nn.Sequential(*_normalizer_layers(normalizer), *mlp).eval()


def _normalizer_layers(normalizer: Normalizer) -> list[nn.Module]:
    """Express the normaliser as PyTorch layers.

    MushroomRL's preprocessors would not do: they never stop learning, and only its run loop calls them. There are two
    batch norms, of which the first only subtracts the mean. A single one would compute x/σ − μ/σ, which is inaccurate
    where σ is tiny.
    """

    def batch_norm(mean: AnyArray | float, variance: AnyArray | float, epsilon: float) -> nn.Module:
        size = len(normalizer.mean)
        state = {
            "running_mean": np.broadcast_to(np.asarray(mean, np.float32), size),
            "running_var": np.broadcast_to(np.asarray(variance, np.float32), size),
            "num_batches_tracked": weights.batches_tracked(normalizer),
        }
        return layers.build(lambda: nn.BatchNorm1d(size, epsilon, momentum=0.0, affine=False), state)

    stages = [batch_norm(normalizer.mean, 0.75, 0.25), batch_norm(0, normalizer.variance, normalizer.epsilon or 1e-30)]
    return stages + ([] if math.isinf(normalizer.clip) else [nn.Hardtanh(-normalizer.clip, normalizer.clip)])


def _regressor(
    model: Model, network: nn.Sequential, optimizer: torch.optim.Adam | None = None, batch_size: int = 0
) -> Serializable:
    flags = {"_reinitialize": False, "_use_cuda": False, "_dropout": False, "_quiet": True, "_n_fit_targets": 1}
    approximator = _primitives(_batch_size=batch_size, **flags) | {
        "network": ("torch", network),
        "_optimizer": ("torch", optimizer),
        "_loss": ("pickle", None if optimizer is None else Global("torch.nn.functional.mse_loss")),
        "_last_loss": ("none", None),
    }
    package = "mushroom_rl.approximators"
    inner = Serializable(f"{package}.parametric.torch_approximator.TorchApproximator", approximator)
    attributes = _primitives(_n_inputs=1) | {"model": ("mushroom", inner)}
    generic = Serializable(f"{package}._implementations.generic_regressor.GenericRegressor", attributes)
    shapes = {"_input_shape": (vector.observation_size(model),), "_output_shape": (network[-1].out_features,)}
    rest = {"_impl": ("mushroom", generic), "_logger": ("none", None)}
    return Serializable(f"{package}.regressor.Regressor", _primitives(**shapes, n_actions=None, _n_models=None) | rest)


def _optimizer(
    parts: TrainingParts,
    head: str,
    arrange: Callable[[Params], StateDict],
    params: Params,
    parameters: list[nn.Parameter],
) -> torch.optim.Adam:
    """Build the Adam that trains `head`.

    It bypasses PyTorch's constructor, as unpickling does, since that takes seconds.
    """
    trained = next((group for group in parts.policy_groups if head in group.params), None)
    stored = checkpoint.with_tensors(adam.state_dict(arrange(params), arrange, trained, parts.steps, _LEARNING_RATE))
    defaults = {name: value for name, value in stored["param_groups"][0].items() if name != "params"}
    optimizer = torch.optim.Adam.__new__(torch.optim.Adam)
    optimizer.defaults, optimizer.param_groups = defaults, [defaults | {"params": parameters}]
    optimizer.state = collections.defaultdict(dict, {parameters[k]: moments for k, moments in stored["state"].items()})
    return optimizer


def _settings(parts: TrainingParts) -> dict[str, Serializable]:
    """Return PPO's settings.

    A schedule that counts steps as the original does stays one, and others become constants.
    """
    if not parts.policy_groups:
        return {name: _parameter(value) for name, value in _DEFAULTS.items()}

    def coefficient(name: str, reads: int) -> Serializable:
        value = parts.settings[name]
        return _parameter(value if name in parts.own_clocks else adam.value_at(value, parts.steps), reads)

    # Sizes are written as constants: MushroomRL's schedules give fractions, which it cannot use as sizes.
    epochs = int(adam.value_at(parts.settings["num_epochs"], parts.updates + 1))
    return {
        "_n_epochs_policy": _parameter(epochs, parts.updates),
        "_batch_size": _parameter(_batch_size(parts), parts.epochs),
        "_eps_ppo": coefficient("clip_range", parts.gradient_steps),
        "_ent_coeff": coefficient("entropy_coefficient", parts.gradient_steps),
        "_lambda": coefficient("gae_lambda", parts.updates),
    }


def _batch_size(parts: TrainingParts) -> int:
    settings = parts.settings
    if settings["num_minibatches"] is not None:
        return settings["num_envs"] * settings["rollout_length"] // settings["num_minibatches"]
    return int(adam.value_at(settings["batch_size"], parts.epochs + 1))


def _critic_settings(parts: TrainingParts) -> tuple[dict[str, float], int]:
    """Return the arguments of the critic's `fit`, and its batch size. A size of 0 means the whole rollout."""
    settings = parts.settings
    if not parts.policy_groups:
        return {"n_epochs": _CRITIC_EPOCHS}, 0
    if "critic_epochs" not in settings:
        return {"n_epochs": settings["num_epochs"]}, _batch_size(parts)
    fit = {"n_epochs": settings["critic_epochs"], "validation_split": settings["critic_validation_split"]}
    if settings["critic_tolerance"] is not None:
        fit |= {"epsilon": adam.value_at(settings["critic_tolerance"], 0), "patience": settings["critic_patience"]}
    return fit, settings["critic_batch_size"] or 0


def _parameter(value: schedules.Coefficient, reads: int = 0) -> Serializable:
    """Convert a number or a schedule. MushroomRL advances a schedule each time it is read, so `reads` is its step."""
    kind = "Parameter"
    own: dict[str, float | None] = {"_min_value": None, "_max_value": None}
    if isinstance(value, schedules.Schedule):
        start, end = (adam.value_at(side, 0) for side in (value.start, value.end))
        if isinstance(value, schedules.Power):
            kind, own = "ExponentialParameter", own | {"_min_value": end, "_exp": float(value.exponent)}
        else:
            bound = {"_max_value" if end >= start else "_min_value": end}
            kind, own = "LinearParameter", own | bound | {"_coeff": (end - start) / float(value.horizon)}
        value = start
    count = Serializable("mushroom_rl.utils.table.Table", {"table": ("numpy", np.array([float(reads)]))})
    value = value if type(value) in (int, float) else adam.value_at(value, 0)
    attributes = _primitives(_initial_value=value, **own) | {"_n_updates": ("mushroom", count)}
    return Serializable(f"mushroom_rl.utils.parameters.{kind}", attributes)


def _mdp_info(model: Model, parts: TrainingParts) -> Global:
    def stored(name: str, methods: dict[str, str], **state: object) -> Global:
        return Global(f"mushroom_rl.{name}", state | {"_save_attributes": methods})

    def space(own: spaces.Space) -> Global:
        if sizes := spaces.branches(own):
            methods = {"n": "primitive", "values": "numpy"}
            return stored("utils.spaces.Discrete", methods, n=sizes[0], values=np.arange(sizes[0]))
        low, high = map(np.concatenate, zip(*(leaf.bounds() for leaf in spaces.leaves(own)), strict=True))  # type: ignore[union-attr]
        return stored("utils.spaces.Box", {"_low": "numpy", "_high": "numpy"}, _low=low, _high=high, _shape=low.shape)

    both = {"observation_space": space(model.observation_space), "action_space": space(model.action_space)}
    limit = getattr(parts.settings.get("env"), "max_episode_steps", None)
    gamma = adam.value_at(parts.settings.get("gamma", _GAMMA), parts.steps)
    numbers = {"gamma": gamma, "horizon": int(limit) if limit else math.inf, "dt": 0.1}
    methods = dict.fromkeys(both, "mushroom") | dict.fromkeys(numbers, "primitive")
    return stored("core.environment.MDPInfo", methods, **both, **numbers)


def _primitives(**values: object) -> dict[str, tuple[str, object]]:
    return {name: ("primitive", value) for name, value in values.items()}
