"""The stock classes that a zip can name: policies, features extractors and activations."""

from typing import Literal

from jaxrl._base import UsageError

from ... import layers

Kind = Literal["ppo", "maskable", "recurrent", "sac", "td3"]
"""A family of policies. A2C and TRPO use PPO's policies, TQC uses SAC's actor, and DDPG uses TD3's policies."""

_ON_POLICY = ("ActorCriticPolicy", "ActorCriticCnnPolicy", "MultiInputActorCriticPolicy")
_FAMILIES: list[tuple[Kind, str, tuple[str, ...]]] = [
    ("ppo", "stable_baselines3.common.policies.", _ON_POLICY),
    ("maskable", "sb3_contrib.common.maskable.policies.Maskable", _ON_POLICY),
    ("recurrent", "sb3_contrib.common.recurrent.policies.Recurrent", _ON_POLICY),
    ("sac", "stable_baselines3.sac.policies.", ("SACPolicy", "CnnPolicy", "MultiInputPolicy")),
    ("td3", "stable_baselines3.td3.policies.", ("TD3Policy", "CnnPolicy", "MultiInputPolicy")),
    ("sac", "sb3_contrib.tqc.policies.", ("TQCPolicy", "CnnPolicy", "MultiInputPolicy")),
]
"""Each family has three classes: for vectors, for an image and for a Dict."""

_KINDS = {start + name: kind for kind, start, names in _FAMILIES for name in names}
_EXTRACTORS = [
    f"stable_baselines3.common.torch_layers.{name}" for name in ("FlattenExtractor", "NatureCNN", "CombinedExtractor")
]
ACTIVATIONS = {
    name: f"{kind.__module__}.{kind.__name__}"
    for name, kind in layers.ACTIVATIONS.items()
    if kind.__module__.startswith("torch.")
}


def policy_class(kind: Kind, has_images: bool, is_dict: bool) -> str:
    start, names = next((start, names) for family, start, names in _FAMILIES if family == kind)
    return start + names[2 if is_dict else has_images]


def kind_of(policy: object) -> Kind:
    """Return the family of the pickled policy class."""
    if _name(policy) not in _KINDS:
        raise _refusal(
            "policy class", policy, "the stock policies of PPO, A2C, MaskablePPO, RecurrentPPO, SAC, TD3 and DDPG"
        )
    return _KINDS[_name(policy)]


def has_quantile_critics(policy: object) -> bool:
    return _name(policy).startswith("sb3_contrib.tqc.")


def check_extractor(extractor: object) -> None:
    if _name(extractor) not in _EXTRACTORS:
        raise _refusal("features extractor", extractor, "FlattenExtractor, NatureCNN and CombinedExtractor")


def activation_of(activation: object) -> str:
    """Return our name for the pickled activation class."""
    names = {full: name for name, full in ACTIVATIONS.items()}
    if _name(activation) not in names:
        raise _refusal("activation_fn", activation, ", ".join(full.rpartition(".")[2] for full in names))
    return names[_name(activation)]


def _name(stored: object) -> str:
    """Return the name of a pickled class. An instance gets "a" in front, so that it is not mistaken for its class."""
    name = getattr(stored, "name", "missing" if stored is None else repr(stored)[:80])
    if isinstance(stored, type) or stored is None:
        return name
    return "a function" if name.startswith("cloudpickle") else f"a {name}"


def _refusal(what: str, stored: object, known: str) -> UsageError:
    return UsageError(
        f"its {what} is {_name(stored)}, but loading never runs code, so it reads only {known}; load the agent in "
        "Stable-Baselines3, and give its actor to export.from_torch"
    )
