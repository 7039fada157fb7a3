"""Each cell of the table in docs/support.md, against what the algorithm's builder accepts."""

import functools
import itertools
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import jaxrl
from jaxrl import Network, addons, maddpg, ppo, sac, td3
from jaxrl.core.targets import TARGETS

pytestmark = pytest.mark.heavy
PAGE = Path(__file__).parents[2] / "docs" / "support.md"
VECTOR, CHOICE = spaces.Box(-1, 1, (3,)), spaces.Discrete(3)
BUILDERS = {
    "PPO": [ppo.standard, ppo.mlagents, ppo.mushroom],
    "SAC": [functools.partial(sac.standard, buffer_size=2000)],
    "TD3, DDPG": [functools.partial(td3.standard, buffer_size=2000)],
    "MAPPO, IPPO": [ppo.multiagent, functools.partial(ppo.multiagent, critic="own")],
    "MADDPG, GASIL": [functools.partial(each, buffer_size=2000) for each in (maddpg.standard, maddpg.gasil)],
}


def zeros(space):
    return jax.tree.map(lambda value: jnp.zeros_like(value), space.sample())


def env(team, observed=VECTOR, actions=VECTOR, masked=False, leaving=False):
    names = ("agent_0", "agent_1") if team else ()

    def each(value, kind=dict):
        return kind(dict.fromkeys(names, value)) if team else value

    class Still(jaxrl.Env):
        agents, max_episode_steps = names, 5
        observation_space, action_space = each(observed, spaces.Dict), each(actions, spaces.Dict)

        def reset(self, key):
            return jnp.zeros(()), each(zeros(observed))

        def step(self, key, state, action):
            return state, each(zeros(observed)), each(0.0), False, False

        def action_mask(self, state):
            return jnp.ones(3 * max(len(names), 1)) if masked else None

        def agents_present(self, state):
            return jnp.array([True, False]) if leaving else None

    return Still()


class Body(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return nn.Dense(4)(obs)


def prior(build):
    """A policy of the same algorithm, since the KL terms refuse to compare a squashed Gaussian with a plain one."""
    agent = build(env(False))
    shapes = jax.eval_shape(lambda: agent.policy(jaxrl.init(agent, jax.random.key(0))))
    return jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), shapes)


def on_env(**options):
    return lambda build, team: build(env(team, **options))


def with_settings(**settings):
    return lambda build, team: build(env(team), **settings)


def with_kl(kind):
    return lambda build, team: build(env(team), addons={"part": kind([prior(build)])})


DEMOS = addons.Demonstrations(np.zeros((4, 3)), np.zeros((4, 3)))
# From the first words of a row, to a function that builds an agent for each thing that the row names.
ROWS = {
    "Continuous, with bounds": [on_env()],
    "Continuous, without bounds": [on_env(actions=spaces.Box(-np.inf, np.inf, (2,)))],
    "Discrete": [on_env(actions=each) for each in (CHOICE, spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2))],
    "Hybrid": [on_env(actions=spaces.Tuple((VECTOR, CHOICE)))],
    "Action masks": [on_env(actions=CHOICE, masked=True)],
    "Vectors": [on_env(observed=spaces.Dict(a=CHOICE, b=spaces.Tuple((VECTOR, spaces.MultiBinary(2)))))],
    "Images": [on_env(observed=spaces.Box(0, 255, (20, 20, 3), np.uint8))],
    "Keys that only": [on_env(observed=spaces.Dict(state=VECTOR, privileged_state=VECTOR))],
    "Memory": [with_settings(network=Network(memory_size=4, memory_cell=cell)) for cell in ("lstm", "gru")],
    "Your own flax": [with_settings(network=Body())],
    "One agent": [lambda build, team: build(env(False)), lambda build, team: build("gymnasium:Pendulum-v1")],
    "Several agents": [
        lambda build, team: build(env(True)),
        lambda build, team: build(jaxrl.envs.make("pettingzoo:mpe2.simple_spread_v4", continuous_actions=True)),
    ],
    "Agents that leave": [lambda build, team: build(env(True, leaving=True))],
    "Reward signals": [with_settings(addons={"part": x}) for x in (addons.ICM(), addons.RND(), addons.GAIL(DEMOS))],
    "KL terms": [with_kl(addons.AttractionKL), with_kl(addons.RepulsionKL)],
    "Behaviour cloning": [with_settings(addons={"part": addons.BehaviorCloning(DEMOS)})],
    **{f"`{name}`": [with_settings(target=name)] for name in TARGETS if not name.startswith("rsl_rl-")},
}


def cells(start):
    """What the row that begins with `start` says about each column."""
    header, _, *rows = (line.split("|")[1:-1] for line in PAGE.read_text("utf-8").splitlines() if line[:1] == "|")
    (row,) = (row for row in rows if row[0].strip().startswith(start))
    assert [name.strip(" [").partition("]")[0] for name in header[1:]] == list(BUILDERS)
    return dict(zip(BUILDERS, map(str.strip, row[1:]), strict=True))


def trace(agent):
    jax.eval_shape(lambda: jaxrl.step(agent, jaxrl.init(agent, jax.random.key(0))))


@pytest.mark.parametrize("start", ROWS)
def test_a_row_says_what_each_algorithm_accepts(start):
    for column, cell in cells(start).items():
        assert cell in ("yes", "no")
        for build, case in itertools.product(BUILDERS[column], ROWS[start]):
            is_team = column.startswith("MA")
            if cell == "yes":
                case(build, is_team)
            else:
                with pytest.raises(jaxrl.UsageError):
                    trace(case(build, is_team))


def test_every_row_is_tested():
    rows = [line for line in PAGE.read_text("utf-8").splitlines() if line.endswith((" yes |", " no |"))]
    assert len(rows) == len(ROWS)
