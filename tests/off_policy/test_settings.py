"""What SAC and TD3 refuse, and how the command names them. Nothing here compiles a step."""

import re

import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import jaxrl
from jaxrl import Network, UsageError, ppo, presets, sac, td3
from jaxrl.addons import LossTerm
from jaxrl.cli import train
from jaxrl.core import stepping
from tests.support.agents import TINY
from tests.support.ordinary_envs import Showing


class ForEachEnv(LossTerm):
    def init(self, key, model, num_envs):
        return jax.numpy.zeros(num_envs)


def blank_policy(agent):
    return jax.tree.map(
        lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(agent.policy, stepping.state_shapes(agent))
    )


@pytest.mark.parametrize(
    ("build", "env", "settings", "words"),
    [
        (td3, "CartPole-v1", {}, "TD3 needs continuous actions"),
        (sac, "simple_spread", {}, "has 3 agents, and SAC trains one"),
        (sac, lambda: Showing(acted=Box(-np.inf, 1, (1,))), {}, "SAC needs bounded actions"),
        (sac, "Pendulum-v1", {"network": Network(std="none")}, "The actor of SAC samples"),
        (td3, "Pendulum-v1", {"network": Network(std="free")}, "The actor of TD3 is deterministic"),
        (td3, "Pendulum-v1", {"network": Network(squash=False)}, "leave squash=False out"),
        (sac, "Pendulum-v1", {"network": Network(shared_critic=True)}, "leave shared_critic out"),
        (sac, "Pendulum-v1", {"network": Network(batch_norm=True)}, "use normalize_observations=True"),
        (sac, "Pendulum-v1", {"buffer_size": 500}, "learning_starts=1000 is more than buffer_size=500"),
        (sac, "Pendulum-v1", {"buffer_size": 2**40}, "GB of memory"),
        (sac, "Pendulum-v1", {"target_entropy": 1}, "target_entropy=1.0 cannot be reached"),
        (sac, "CueRecall", {"network": Network(memory_size=4), "sequence_length": 8}, "try rollout_length=24"),
        (sac, "CartPole-v1", {"addons": {"own": ForEachEnv()}}, "keeps a state for each env"),
    ],
)
def test_what_cannot_work_is_refused_by_name(build, env, settings, words):
    with pytest.raises(UsageError, match=re.escape(words)):
        build.standard(env, **settings)


def test_init_from_must_have_a_fitting_head():
    with pytest.raises(UsageError, match="squashes its actions with tanh, and init_from does not"):
        sac.standard("Pendulum-v1", init_from=blank_policy(ppo.standard("Pendulum-v1")))
    with pytest.raises(UsageError, match="init_from is deterministic"):
        sac.standard("Pendulum-v1", init_from=blank_policy(td3.standard("Pendulum-v1", network=TINY)))
    agent = td3.standard("Pendulum-v1", init_from=blank_policy(sac.standard("Pendulum-v1", network=TINY)))
    assert (agent.network.hidden, agent.network.std) == ((8,), "none")
    assert sac.standard("CartPole-v1", init_from=blank_policy(ppo.standard("CartPole-v1"))).network.hidden == (64, 64)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("CartPole-v1", {"target_entropy": -1}),
        ("Pendulum-v1", {"target_entropy_share": 0.9}),
        ("Pendulum-v1", {"initial_temperature": 0.1, "temperature": 0.2}),
        ("Pendulum-v1", {"sequence_length": 4}),
    ],
)
def test_a_setting_without_an_effect_is_named(env, settings):
    with pytest.warns(UserWarning, match=f"{next(iter(settings))}=.* has no effect"):
        sac.standard(env, **settings)


def test_the_default_buffer_of_large_frames_takes_four_gigabytes(monkeypatch):
    monkeypatch.setattr("jaxrl.backend.memory.room_for_runs", lambda copies: 2**40)
    agent = sac.standard(lambda: Showing(Box(0, 255, (84, 84, 4), np.uint8), Discrete(2)))
    assert agent.buffer_size == pytest.approx(4e9 / (2 * 84 * 84 * 4), rel=1e-3)


def test_ddpg_is_td3_with_three_settings_that_the_user_can_still_change():
    planned = train.plan(train.Request("Pendulum-v1", algo="ddpg", assignments=("num_critics=3",))).agent
    loaded = presets.load("ddpg", "Pendulum-v1", num_critics=3).agent
    assert (planned.algorithm, planned.num_critics, planned.policy_delay, planned.target_noise) == ("td3", 3, 1, 0)
    assert jax.tree.flatten(planned) == jax.tree.flatten(loaded)
    assert presets.load("ddpg", "Pendulum-v1").agent.num_critics == 1


@pytest.mark.parametrize("algorithm", ["sac", "td3"])
def test_an_env_without_a_preset_gets_the_defaults(algorithm):
    agent, _ = presets.load(algorithm, "MountainCarContinuous-v0")
    assert jax.tree.flatten(agent) == jax.tree.flatten(getattr(jaxrl, algorithm).standard("MountainCarContinuous-v0"))
