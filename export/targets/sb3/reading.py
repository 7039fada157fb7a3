"""Building a policy from a saved agent. Sizes come from the tensors, and the rest from `policy_kwargs`."""

import itertools
import warnings
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl import spaces
from jaxrl._base import Params, PyTree, UsageError
from jaxrl.core import sb3_limits
from jaxrl.networks import EXTRINSIC, Model, Network
from jaxrl.policies import Normalizers, Policy, QFunction
from jaxrl.spaces import FLAT, Space

from ... import description, folding, q_networks, weights
from ...formats.sb3_zip import Saved
from ...weights import StateDict
from . import classes, gsde, gym_spaces, keys, units
from .classes import Kind
from .keys import Tower
from .units import Units

MASK = "env.action_masks"
_TRAINING_ONLY = ("critic.", "critic_target.", "actor_target.")
"""The keys of an off-policy agent that acting does not need."""
_DEFAULT_ACTIVATIONS = {"sac": "relu", "td3": "relu"}


class Agent(NamedTuple):
    """A saved agent that uses only stock classes. `options` are its `policy_kwargs`."""

    kind: Kind
    observation_space: Space
    action_space: Space
    options: dict[str, Any]
    uses_sde: bool
    saved: Saved

    @classmethod
    def of(cls, saved: Saved) -> "Agent":
        kind, options = classes.kind_of(saved.attribute("policy_class")), saved.attribute("policy_kwargs") or {}
        if not isinstance(options, dict):
            kind_of_options = getattr(options, "name", type(options).__name__)
            raise UsageError(f"its policy_kwargs are a {kind_of_options}, and loading never runs code; give SB3 a dict")
        if "features_extractor_class" in options:
            classes.check_extractor(options["features_extractor_class"])
        if others := sorted(set(options.get("lstm_kwargs") or ()) - {"dropout"}):
            raise UsageError(f"its lstm_kwargs set {others[0]}, and only an LSTM with PyTorch's defaults is read")
        observed, acted = (
            gym_spaces.read(saved.attribute(name), name) for name in ("observation_space", "action_space")
        )
        description.check_limits({"discrete branches": len(spaces.branches(acted))})
        uses_sde = bool(saved.attribute("use_sde"))
        if options.get("squash_output") and not uses_sde and isinstance(acted, spaces.Box):
            raise UsageError(
                "it has squash_output=True without use_sde, with which older releases apply no tanh and scale actions "
                "differently in training and in predict; give its actor to export.from_torch"
            )
        return cls(kind, observed, acted, options, uses_sde, saved)

    @property
    def state(self) -> StateDict:
        return self.saved.state

    @property
    def num_critics(self) -> int:
        """The number of Q-networks that can be read. TQC's cannot, since they give quantiles."""
        if not self.is_off_policy or classes.has_quantile_critics(self.saved.attribute("policy_class")):
            return 0
        return next(index for index in itertools.count() if f"critic.qf{index}.0.weight" not in self.state)

    @property
    def is_off_policy(self) -> bool:
        return self.kind in ("sac", "td3")

    def towers(self) -> tuple[Tower, Tower | None]:
        """Return the actor's tower, and the critic's if the agent is on-policy."""
        state, options = self.state, self.options
        if self.kind == "td3":
            return keys.td3_actor(max(len(keys.layers_in(state, "actor.mu")) - 1, 0)), None
        if self.kind == "sac":
            actor = keys.sac_actor(len(keys.layers_in(state, "actor.latent_pi")))
            return actor._replace(heads=actor.heads | {"mean": "actor.mu.0"}) if self.mean_limit else actor, None
        shared = options.get("share_features_extractor", True)
        towers = keys.actor_critic(shared, self.kind == "recurrent", (0, 0))
        # Before release 1.7 an extractor had one name, and before 1.8 both MLPs could start with the same layers.
        is_old = shared and not any(key.startswith(keys.EXTRACTORS[1:]) for key in state)
        actor, critic = (
            tower._replace(
                extractors=keys.EXTRACTORS[:1] if is_old else tower.extractors,
                layers=keys.layers_in(state, "mlp_extractor.shared_net")
                + keys.layers_in(state, f"mlp_extractor.{own}"),
            )
            for tower, own in zip(towers, ("policy_net", "value_net"), strict=True)
        )
        if self.kind == "recurrent" and not options.get("enable_critic_lstm", True):
            own = (
                {"lstm": actor.lstm}
                if options.get("shared_lstm")
                else {"lstm": None, "layers": ("critic", *critic.layers)}
            )
            critic = critic._replace(**own)
        return actor, critic

    @property
    def mean_limit(self) -> float:
        """The limit at which SAC with gSDE clips its mean. It is 0 if there is no clip."""
        return max(float(self.options.get("clip_mean", 2.0)), 0.0) if self.kind == "sac" and self.uses_sde else 0.0


def infer(agent: Agent, channels_last: bool) -> Model:
    """Work out the agent's model. With `channels_last`, it takes images as they were before `VecTransposeImage`."""
    (actor, critic), state, options = agent.towers(), agent.state, agent.options
    fields: dict[str, Any] = {"hidden": _widths(state, actor.layers), "critic_only": None}
    fields["activation"] = _DEFAULT_ACTIVATIONS.get(agent.kind, "tanh")
    if "activation_fn" in options:
        fields["activation"] = classes.activation_of(options["activation_fn"])
    if "privileged_state" in spaces.paths(agent.observation_space):
        fields["critic_only"] = ()
    if actor.lstm:
        depth = max(sum(key.startswith(f"{actor.lstm}.weight_hh_l") for key in state), 1)
        width = weights.shape_of(state, f"{actor.lstm}.weight_hh_l0", 2)[1]
        fields |= {"memory_size": 2 * width * depth, "memory_layers": depth, "memory_first": True}
    if agent.is_off_policy or options.get("squash_output"):
        fields |= {
            "squash": True,
            "std": {"sac": "free" if agent.uses_sde else "state", "td3": "none"}.get(agent.kind, "free"),
        }
    if agent.kind == "maskable":
        fields["action_mask"] = MASK
    space, of_images = _images(agent, actor, channels_last)
    if critic is not None:
        # A critic that has the actor's modules is shared, unless there are none.
        fields["shared_critic"] = critic[:3] == actor[:3] and bool(actor.layers or actor.lstm or "encoder" in of_images)
        fields |= {"critic_memory_size": 0} if actor.lstm and not critic.lstm else {}
    if critic is not None or agent.num_critics:
        widths = _widths(state, keys.layers_in(state, "critic.qf0")[:-1] if critic is None else critic.layers)
        fields |= {} if widths == fields["hidden"] else {"critic_hidden": widths}
    return Model(space, agent.action_space, Network(**fields | of_images), () if critic is None else (EXTRINSIC,))


def read(agent: Agent, model: Model, normalizers: Normalizers, reward_scale: float) -> Policy:
    """Read the agent's weights into a policy. `normalizers` and `reward_scale` come from its `VecNormalize`."""
    (actor, critic), shapes, space = agent.towers(), weights.param_shapes(model), model.observation_space
    in_file = Units(
        agent.observation_space,
        bool(agent.options.get("normalize_images", True)),
        units.has_bits(model.action_space) and agent.kind != "maskable",
    )
    heads = dict(shapes["action"])
    if in_file.bernoulli:
        heads["logits"] = jax.tree.map(lambda x: weights.placeholder(*x.shape[:-1], x.shape[-1] // 2), heads["logits"])
    if agent.uses_sde:
        latent, size = heads["mean"]["kernel"].shape
        heads["log_std"] = weights.placeholder(latent, size if agent.options.get("full_std", True) else 1)

    def gather(tower: Tower, body: Params, heads: Params) -> tuple[Params, Params]:
        return weights.gather(lambda tree: tower.arrange(space, *tree), (body, heads), tower.own(agent.state))

    params = dict(zip(("actor", "action"), gather(actor, shapes["actor"], heads), strict=True))
    if critic is not None:
        body, head = gather(critic, shapes["actor" if model.shared_critic else "critic"], {"value": shapes["value"]})
        params |= head | ({} if model.shared_critic else {"critic": body})
    _check_the_rest(agent, actor, critic)
    q_function = _q_function(agent, model) if agent.num_critics else None
    value_scale = 1.0 if critic is None and q_function is None else reward_scale
    policy = in_file.ours(Policy(model, params, normalizers, value_scale, q_function))
    if critic is not None and critic.layers[:1] == ("critic",):
        policy = _without_linear_layer(policy)
    if agent.uses_sde:
        policy = gsde.with_plain_noise(policy, bool(agent.options.get("use_expln")))
    return gsde.with_clipped_mean(policy, agent.mean_limit) if agent.mean_limit else policy


def _q_function(agent: Agent, model: Model) -> QFunction:
    ensemble = q_networks.shapes(model, agent.num_critics)
    template = QFunction(ensemble, ensemble, None, weights.param_shapes(model) if agent.kind == "td3" else None)
    state = {key: array for key, array in agent.state.items() if key.startswith(_TRAINING_ONLY)}
    q_function = weights.gather(lambda tree: keys.q_function(model, tree), template, state)
    return q_function.replace(log_temperature=_log_temperature(agent.saved) if agent.kind == "sac" else None)


def _log_temperature(saved: Saved) -> PyTree:
    """Return SAC's log temperature [1], whether it is learned or fixed. It is None if there is no entropy bonus."""
    for name in ("log_ent_coef", "ent_coef_tensor"):
        if (value := saved.variable(name)) is None:
            continue
        lowest = -np.inf if name == "log_ent_coef" else 0
        if not isinstance(value, np.ndarray) or value.size != 1 or not (np.isfinite(value) & (value >= lowest)).all():
            raise UsageError(f"its {name} is {str(value)[:40]}, which is not a valid temperature")
        value = value.astype(np.float32).reshape(1)
        return value if name == "log_ent_coef" else np.log(value) if value[0] else None
    return None


def _widths(state: StateDict, layers: tuple[str, ...]) -> tuple[int, ...]:
    description.check_limits({"layers": len(layers)})
    return tuple(weights.shape_of(state, f"{layer}.weight", 2)[0] for layer in layers)


def _images(agent: Agent, actor: Tower, channels_last: bool) -> tuple[Space, dict[str, Any]]:
    """Return the observation space, and the `Network` fields that say how each Box with three axes is read."""
    fields: dict[str, Any] = {}
    leaves, layouts = [], {}
    for path, leaf in spaces.by_path(agent.observation_space).items():
        is_moved = (
            channels_last
            and sb3_limits.is_picture(leaf)
            and sb3_limits.is_transposed(units.transposed(leaf, (1, 2, 0)))
        )
        leaves.append(units.transposed(leaf, (1, 2, 0)) if is_moved else leaf)
        if not isinstance(leaf, spaces.Box) or len(leaf.shape) != 3:
            continue
        layouts[path], prefix = FLAT, keys.cnn_prefix(actor.extractors[0], path)
        if weights.unprefixed(agent.state, prefix):
            width = weights.shape_of(agent.state, f"{prefix}.linear.0.weight", 2)[0]
            layouts[path] = "hwc" if is_moved else "chw"
            fields |= {"encoder": "nature_cnn", "encoder_activation": "relu", "encoder_size": width}
    fields |= {"image_layout": layouts.get("", layouts)} if layouts else {}
    return spaces.replace_leaves(agent.observation_space, leaves), fields


def _check_the_rest(agent: Agent, actor: Tower, critic: Tower | None) -> None:
    used = actor.own(agent.state) | ({} if critic is None else critic.own(agent.state))
    rest = {key: array for key, array in agent.state.items() if key not in used}
    if extra := weights.without(rest, *(_TRAINING_ONLY if agent.is_off_policy else ())):
        raise UsageError(f"the key {next(iter(extra))!r} belongs to no layer that this network has")
    if rest and not agent.num_critics:
        names = ", ".join(sorted({key.partition(".")[0] for key in rest}))
        warnings.warn(f"Only the actor is read, which is all that acting needs. Left out: {names}.", stacklevel=2)


def _without_linear_layer(policy: Policy) -> Policy:
    """Multiply the critic's first layer into the next. RecurrentPPO has this bare layer in place of a critic's LSTM."""
    widths, body = policy.model.network.of_critic.hidden, dict(policy.params["critic"])
    first, *rest = *(body.pop(f"dense_{k}") for k in range(len(widths))), policy.params["value"]
    *hidden, head = folding.composed(first, rest[0]), *rest[1:]
    body |= {f"dense_{k}": layer for k, layer in enumerate(hidden)}
    return folding.with_network(policy, {"critic": body, "value": head}, critic_hidden=widths[1:])
