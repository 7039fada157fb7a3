"""The policy that PPO starts from."""

from typing import TYPE_CHECKING, Any

from jax import Array

from jaxrl._base.types import Params
from jaxrl.core import targets
from jaxrl.networks.model import EXTRINSIC, Model
from jaxrl.policies.policy import Policy, create_normalizers

if TYPE_CHECKING:
    from jaxrl.ppo.core import PPO


def first_policy(agent: "PPO", key: Array) -> Policy:
    """New weights and statistics, or those of `init_from` where it has them."""
    params = agent.model.init(key)
    settings = {**agent.recipe.normalizer, **(targets.normalizer_settings(agent.target) if agent.target else {})}
    normalizers = create_normalizers(agent.env_spec.observation_space, **settings)
    normalizers = normalizers if agent.normalize_observations else (None,) * len(normalizers)
    if agent.init_from is not None:
        params = _inherit(params, agent.model, agent.init_from, agent.reward_strength)
        pairs = zip(agent.init_from.normalizers, normalizers, strict=True)
        normalizers = tuple(fresh if given is None else given for given, fresh in pairs)
    return Policy(agent.model, params, normalizers)


def _inherit(fresh: Params, model: Model, source: Policy, reward_strength: Any) -> Params:
    """The weights of `source`. A critic or a value head that it lacks stays `fresh`."""
    params = fresh | {part: source.params[part] for part in ("actor", "action")}
    if source.model.streams:
        params |= {part: source.params[part] for part in fresh if part == "critic"}
        for column, stream in enumerate(model.streams):
            if stream in source.model.streams:
                index = source.model.streams.index(stream)
                scale = source.value_scale * reward_strength if stream == EXTRINSIC else 1.0
                params["value"] = {
                    name: array.at[..., column].set(scale * source.params["value"][name][..., index])
                    for name, array in params["value"].items()
                }
    return params
