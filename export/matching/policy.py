"""Building a policy from a module's actor and critic, and verifying it against them."""

import contextlib
import copy
import dataclasses
import re
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor, nn

from jaxrl import spaces
from jaxrl._base import UsageError
from jaxrl.networks import EXTRINSIC, Model, Network
from jaxrl.policies import Policy
from jaxrl.policies.policy import Normalizers

from .. import folding, layers, locking, probing, verification
from . import heads, inputs
from .chains import Body, Chain, agree, weights_of
from .recording import to_numpy

_ACTORS = ("get_action_and_value", "get_action", "forward", "actor_mean", "actor")
_CRITICS = ("get_value", "critic")
_TOLERANCE = 1e-4


@locking.one_at_a_time()
def from_torch(module: object, observation_space: object, action_space: object) -> Policy:
    if not isinstance(module, nn.Module):
        raise UsageError(f"module is a {type(module).__name__}; pass a torch.nn.Module, with any state_dict loaded.")
    observed = spaces.from_gymnasium(observation_space, "observation_space")
    acted = spaces.from_gymnasium(action_space, "action_space")
    try:
        with layers.fixed_seed(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            own = _private_copy(module)
            policy, used = _actor(own, observed, acted)
            try:
                policy, reason = _with_critic(own, observed, policy, used), "neither its action nor its value uses them"
            except UsageError as error:
                reason = f"its critic does not fit, since {error}"
    except UsageError as error:
        raise UsageError(f"Cannot match {type(module).__name__} to a Network: {error}.") from error
    if unused := [name for name, _ in own.named_parameters() if name not in used]:
        shown = ", ".join(unused[:8]) + f" and {len(unused) - 8} more" * (len(unused) > 8)
        warnings.warn(f"The policy leaves out {type(module).__name__}'s {shown}: {reason}.", stacklevel=5)
    return folding.to_jax(policy)


def _private_copy(module: nn.Module) -> nn.Module:
    """Copy the module to the CPU, in float32 and in evaluation mode."""
    for name, part in module.named_modules():
        if isinstance(part, torch.jit.ScriptModule | nn.RNNBase | nn.RNNCellBase):
            raise UsageError(
                f"{name or 'it'} is a {type(part).__name__}, and only eager modules without memory are read"
            )
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.isnan().any():
            raise UsageError(f"{name} holds a NaN or no values; load the weights first")
    # Tensors that are plain attributes may be on a GPU too, or be results, which deepcopy refuses.
    plain = [x for part in module.modules() for x in vars(part).values() if isinstance(x, Tensor)]
    return copy.deepcopy(module, {id(x): x.detach().cpu().clone() for x in plain}).cpu().float().eval()


def _method(module: nn.Module, names: tuple[str, ...]) -> Callable[..., Any] | None:
    for name in names:
        found = getattr(module, name, None)
        if callable(found) and getattr(found, "__func__", None) is not nn.Module.forward:
            return module if name == "forward" else found  # Calling the module runs its hooks too.
    return None


def _part(result: object, index: int) -> Tensor:
    """Pick a tensor from what a method returned. A distribution is replaced by a sample from it."""
    result = result[index] if isinstance(result, tuple | list) else result
    result = result.sample() if isinstance(result, torch.distributions.Distribution) else result
    if not isinstance(result, Tensor):
        raise UsageError(f"it returns a {type(result).__name__}, not a tensor or a distribution")
    return result


def _actor(module: nn.Module, observed: spaces.Space, acted: spaces.Space) -> tuple[Policy, set[int | str]]:
    """Return the verified policy without a critic, and the names of the module's parameters that it uses."""
    if (method := _method(module, _ACTORS)) is None:
        raise UsageError(f"it has none of {', '.join(_ACTORS)}")
    if not isinstance(acted, spaces.Leaf) or getattr(acted, "binary", False):
        raise UsageError(f"the actions are {spaces.describe(acted)}, not a Box, a Discrete or a MultiDiscrete")
    chain = Chain(module, lambda obs: _part(method(obs), 0), observed, "action")
    body, normalizers = _body(chain, acted)
    obs = _observations(observed, normalizers)
    run = chain.run(obs)
    head = heads.continuous(chain, acted, run) if isinstance(acted, spaces.Box) else heads.discrete(chain, acted)
    model = Model(observed, acted, Network(**body.fields, **head.fields), ())
    policy = Policy(model, {"actor": body.params, "action": head.params}, normalizers)

    ours = verification.reference(policy, obs)[1]
    theirs = chain.head_output(run)
    if isinstance(acted, spaces.Discrete):
        _check("logits", ours.scores, theirs)
    elif model.network.squash:
        _check("mean", ours.mean, theirs)
    else:
        action = to_numpy(run.output).reshape(theirs.shape)
        _check("action", np.clip(ours.mean, *acted.bounds()), np.clip(action, *acted.bounds()), np.abs(ours.mean).max())
    return policy, chain.parameters | head.parameters


def _with_critic(module: nn.Module, observed: spaces.Space, policy: Policy, used: set[int | str]) -> Policy:
    """Add the module's critic to `policy`, if there is one, and add the names of its parameters to `used`."""
    model = policy.model
    if all(name in used for name, _ in module.named_parameters()) or not (
        chain := _critic(module, observed, model, used)
    ):
        return policy
    body, _ = _body(chain, model.action_space)
    for name, value in body.fields.items():
        if (
            name != "hidden"
            and value != getattr(model.network, name)
            and (name != "activation" or model.network.hidden)
        ):
            raise UsageError(f"it has {name}={value!r}, and the actor {getattr(model.network, name)!r}")
    actor = policy.params["actor"]
    shared = body.fields["hidden"] == model.network.hidden and all(
        map(np.array_equal, jax.tree.leaves(actor), jax.tree.leaves(body.params))
    )
    fields: dict[str, Any] = body.fields | {"hidden": model.network.hidden, "shared_critic": shared}
    fields |= {} if body.fields["hidden"] == model.network.hidden else {"critic_hidden": body.fields["hidden"]}
    model = Model(observed, model.action_space, dataclasses.replace(model.network, **fields), (EXTRINSIC,))
    params = policy.params | {"value": weights_of(chain.head)} | ({} if shared else {"critic": body.params})
    policy, obs = Policy(model, params, policy.normalizers), _observations(observed, policy.normalizers)
    _check("value", verification.reference(policy, obs)[1].value, to_numpy(chain.run(obs).output).reshape(-1))
    used |= chain.parameters
    return policy


def _critic(module: nn.Module, observed: spaces.Space, model: Model, used: set[int | str]) -> Chain | None:
    """Find the critic: `get_value`, or else a number that the actor returns last, or else `critic`."""

    def last_output_of(method: Any) -> Chain:
        chain = Chain(module, lambda obs: _part(method(obs), -1), observed, "value")
        run = chain.probe_far()
        if chain.head.parameters <= used or not agree(to_numpy(run.output), chain.head_output(run)[:, :1]):
            raise UsageError(f"its value is not the one output of {chain.head}")
        return chain

    if not hasattr(module, "get_value"):
        with contextlib.suppress(UsageError):
            chain = last_output_of(_method(module, _ACTORS))
            # If the action is one number, a second output could be its σ and not a value.
            if model.continuous_size != 1 or hasattr(module, _ACTORS[0]) or re.search("critic|value", str(chain.head)):
                return chain
    method = _method(module, _CRITICS)
    return None if method is None else last_output_of(method)


def _body(chain: Chain, acted: spaces.Space) -> tuple[Body, Normalizers]:
    fields, params = chain.body()
    fields["image_layout"] = inputs.image_layout(chain)
    space = Model(chain.space, acted, Network(**fields)).observation_space
    if not (isinstance(space, spaces.Box) and space.is_image):
        return Body(fields, params), inputs.normalizers(chain, space)
    first = params["encoder_0"]["conv_0"]
    first["kernel"] = first["kernel"] * np.float32(inputs.image_gain(chain, space))
    return Body(fields, params), (None,)


def _observations(space: spaces.Space, normalizers: Normalizers) -> list[np.ndarray]:
    return probing.draw_all(space, normalizers, verification.BATCH, np.random.default_rng(1))


def _check(name: str, ours: Any, theirs: np.ndarray, scale: float = 1.0) -> None:
    difference = np.abs(ours - theirs).max() / max(np.abs(theirs).max(), scale, 1.0)
    if not difference <= _TOLERANCE:
        raise UsageError(f"the closest Network differs from it in the {name}, by {difference:.1e} of their scale")
