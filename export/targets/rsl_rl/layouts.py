"""Where each release of rsl_rl keeps the parts of an agent.

Everything else in this package uses one set of names: `actor.mlp.0.weight`, `critic.rnn.weight_ih_l0`,
`actor.normalizer._mean`, `std` and so on.
"""

import collections
from collections.abc import Iterator

import numpy as np

from jaxrl._base import Params

from ... import weights
from ...formats.checkpoint import Contents
from ...weights import StateDict

Layout = list[tuple[str, str]]
"""Pairs of our name for a part and its path in the file, in the order of the optimiser's parameters."""


def _separate_models(std: str) -> Layout:
    parts = {"mlp": "mlp", "rnn": "rnn.rnn", "normalizer": "obs_normalizer"}
    paths = [(f"{x}.{ours}", f"{x}_state_dict.{theirs}") for x in ("actor", "critic") for ours, theirs in parts.items()]
    return [("std", f"actor_state_dict.{std}"), *paths]


LAYOUTS: dict[int, Layout] = {
    2: [
        ("std", "model_state_dict.std"),
        ("actor.mlp", "model_state_dict.actor"),
        ("critic.mlp", "model_state_dict.critic"),
        ("actor.rnn", "model_state_dict.memory_a.rnn"),
        ("critic.rnn", "model_state_dict.memory_c.rnn"),
        ("actor.normalizer", "obs_norm_state_dict"),
        ("critic.normalizer", "critic_obs_norm_state_dict"),  # Until 2.2.
        ("critic.normalizer", "privileged_obs_norm_state_dict"),
    ],
    3: [
        ("std", "model_state_dict.std"),
        ("actor.rnn", "model_state_dict.memory_a.rnn"),
        ("actor.mlp", "model_state_dict.actor"),
        ("actor.normalizer", "model_state_dict.actor_obs_normalizer"),
        ("critic.rnn", "model_state_dict.memory_c.rnn"),
        ("critic.mlp", "model_state_dict.critic"),
        ("critic.normalizer", "model_state_dict.critic_obs_normalizer"),
    ],
    4: _separate_models("std"),
    5: _separate_models("distribution.std_param"),
}
_ONLY_READ: Layout = [
    ("log_std", "model_state_dict.log_std"),
    ("log_std", "actor_state_dict.log_std"),
    ("log_std", "actor_state_dict.distribution.log_std_param"),
    ("range_scale", "actor_state_dict.distribution.range_scale"),
    ("range_offset", "actor_state_dict.distribution.range_offset"),
    ("actor.mlp", "model_state_dict.student"),
    ("actor.rnn", "model_state_dict.memory_s.rnn"),
    ("actor.normalizer", "model_state_dict.student_obs_normalizer"),
    ("teacher", "model_state_dict.teacher"),
    ("teacher", "model_state_dict.memory_t"),
    ("teacher", "model_state_dict.teacher_obs_normalizer"),
]
_ALL = [pair for layout in (*LAYOUTS.values(), _ONLY_READ) for pair in layout]
_SECTIONS = {path.partition(".")[0] for _, path in _ALL}


def is_checkpoint(contents: Contents) -> bool:
    """Whether the file is rsl_rl's. Many programs save a `model_state_dict`, so it must also have `iter` or a σ."""
    sections = [contents.get(name) for name in ("model_state_dict", "actor_state_dict", "student_state_dict")]
    keys = {key for section in sections if isinstance(section, dict) for key in section}
    has_std = keys & {"std", "log_std", "distribution.std_param", "distribution.log_std_param"}
    return bool(keys) and ("iter" in contents or bool(has_std))


def parts_of(contents: Contents) -> tuple[StateDict, list[str]]:
    """Return the tensors of any release under our names, and the names of the networks that a policy cannot hold.

    An unknown key keeps its path in the file.
    """
    sections = {str(name): part for name, part in contents.items() if _is_section(str(name), part)}
    if "student_state_dict" in sections:
        sections["actor_state_dict"] = sections.pop("student_state_dict")
    known = _SECTIONS - ({"critic_state_dict"} if "target_critic_state_dict" in sections else set())  # SAC's.
    state: StateDict = {}
    for name in sorted(known & set(sections)):
        for path, array in weights.prefixed(name, weights.checked(sections[name], name)).items():
            state[next((key for ours, theirs in _ALL for key in _moved(path, theirs, ours)), path)] = array
    others = [name for name in sections if name not in known and "optimizer" not in name]
    if weights.unprefixed(state, "teacher"):  # In release 2, the teacher has the critic's normaliser.
        return weights.without(state, "teacher.", "critic.normalizer."), ["teacher", *others]
    return state, others


def _is_section(name: str, part: object) -> bool:
    """Whether an entry is a state_dict. A fork may store one, such as a normaliser's, under any name."""
    has_tensors = isinstance(part, dict) and any(isinstance(x, np.ndarray) for x in part.values())
    return name.endswith("_state_dict") or (has_tensors and name != "infos")


def in_order(version: int, state: StateDict) -> StateDict:
    """Sort `state` into the order of that release's modules."""
    return {key: state[key] for ours, _ in LAYOUTS[version] for key in state if any(_moved(key, ours, ours))}


def sections_of(version: int, state: StateDict) -> dict[str, StateDict]:
    """Split `state` into the state_dicts that a file of that release has."""
    sections: dict[str, StateDict] = collections.defaultdict(dict)
    for ours, theirs in LAYOUTS[version]:
        for key, array in state.items():
            for path in _moved(key, ours, theirs):
                section, _, name = path.partition(".")
                sections[section][name] = array
    return dict(sections)


def _moved(key: str, old: str, new: str) -> Iterator[str]:
    """Yield `key` with the prefix `old` replaced by `new`, or nothing if it does not have that prefix."""
    if key == old or key.startswith(f"{old}."):
        yield new + key.removeprefix(old)


def networks(params: Params) -> StateDict:
    """Return the layers of the actor and the critic, as far as `params` has them. Any rows for σ follow the mean's."""
    state: StateDict = {}
    if "actor" in params and "action" in params:
        state |= weights.prefixed("actor", _network(params["actor"], weights.joined_head(params)))
    if "critic" in params and "value" in params:
        state |= weights.prefixed("critic", _network(params["critic"], params["value"]))
    return state


def _network(body: Params, last: Params) -> StateDict:
    return weights.mlp("mlp", body, last) | weights.recurrent("rnn", body)
