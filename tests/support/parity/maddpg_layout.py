"""The MADDPG recordings in our terms: agents of a case's sizes, and weights under our names."""

import jax
import numpy as np
from gymnasium import spaces

import jaxrl
from jaxrl import maddpg
from jaxrl.experience.transitions import Transitions

GASIL_SETTINGS = "gasil", "dlr", "lambda_disc", "batch_size_disc", "dynamic", "rew_shape", "episode"
CRITIC_SETTINGS = "alg_type", "gamma", "lr", "commonCritic", "stochastic"


class Sized(jaxrl.Env):
    """Agents with the given spaces. Nothing is ever played in it."""

    observed: str
    acted: str
    discrete: bool

    @property
    def agents(self):
        return tuple(f"agent_{k}" for k in range(len(self.observed.split())))

    @property
    def observation_space(self):
        return self._space(self.observed, lambda size: spaces.Box(-np.inf, np.inf, (size,)))

    @property
    def action_space(self):
        return self._space(self.acted, spaces.Discrete if self.discrete else lambda size: spaces.Box(-1, 1, (size,)))

    def _space(self, sizes, make):
        return spaces.Dict([(name, make(int(size))) for name, size in zip(self.agents, sizes.split(), strict=True)])

    def reset(self, key):
        return (), {name: np.zeros(space.shape, np.float32) for name, space in self.observation_space.items()}

    def step(self, key, state, action):
        return *self.reset(key), dict.fromkeys(self.agents, 0.0), False, False


def build(observed, acted, discrete, hidden, batch_norm=False, builder=maddpg.standard, **settings):
    env = Sized(" ".join(map(str, observed)), " ".join(map(str, acted)), discrete)
    return builder(env, network=jaxrl.Network(hidden=(hidden, hidden), batch_norm=batch_norm), **settings)


def is_shared(case):
    """Which of the two originals made the recording."""
    source = case.entry["source"]
    assert source.startswith(("shared", "per-agent")), f"source is {source!r}"
    return source.startswith("shared")


def by_agent(case, name):
    return [case[f"{name}{k}"] for k in range(case.config["n_agents"])]


def pairs(case, prefix=""):
    """Each agent's features, and each agent's actions."""
    return [(obs,) for obs in by_agent(case, f"{prefix}obs")], by_agent(case, f"{prefix}action")


def batch(case):
    next_obs, terminated = [(obs,) for obs in by_agent(case, "next_obs")], [d != 0 for d in by_agent(case, "done")]
    return Transitions(*pairs(case), by_agent(case, "reward"), next_obs, terminated)


def params(case, folder, head=None):
    """The state_dict in `folder` as a critic's parameters, or with a `head` ("mean" or "logits") as an actor's."""
    stored = case.under(folder)
    first, second, last = ({"kernel": stored[f"fc{k}.weight"].T, "bias": stored[f"fc{k}.bias"]} for k in (1, 2, 3))
    body = {"dense_0": first, "dense_1": second}
    if "in_fn.weight" in stored:
        body |= {"input_scale": stored["in_fn.weight"], "input_shift": stored["in_fn.bias"]}
    return {"body": body, "value": last} if head is None else {"actor": body, "action": {head: last}}


def check_tree(case, actual, expected, label, **flags):
    def check(path, ours, theirs):
        case.check(ours, theirs, label=label + jax.tree_util.keystr(path), **flags)

    jax.tree.map_with_path(check, actual, expected)
