"""What the builders take, and what they refuse before anything is compiled or allocated."""

import inspect

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl import MultiAgentPolicy, Network, UsageError, maddpg, ppo
from jaxrl.addons import ICM, AttractionKL, LossTerm
from jaxrl.cli.train import Request, plan
from jaxrl.core.stepping import state_shapes
from jaxrl.schedules import Linear
from tests.support.addon_envs import Corridor
from tests.support.teams import NAMES, Aim, Clock, filled, on_clock, policy_of

TEAM = policy_of(on_clock())
SPEAKER = "simple_speaker_listener"
REFUSED = [
    (SPEAKER, {"shared": True}, "shared=True needs equal agents.*speaker_0.*listener_0"),
    (SPEAKER, {"permutations": 2}, "permutations=2 needs equal agents"),
    (Clock(), {"batch_size": 65, "buffer_size": 64}, "batch_size=65 is more than buffer_size=64"),
    (Clock(), {"buffer_size": 1e12}, r"buffer_size=1,000,000,000,000 takes 50,000.0 GB.*try buffer_size=\d+ or"),
    (Clock(), {"best_episodes": 1e12}, "best_episodes=1,000,000,000,000 takes"),
    (Clock(), {"episode_length": 1e12}, "episode_length=1,000,000,000,000 takes"),
    (Clock(), {"stepwise": True}, "permutations=0"),
    (Clock(), {"critics": "madpg"}, "did you mean 'maddpg'"),
    (Clock(), {"critics": ["ddpg"]}, "one entry for each"),
    (Clock(), {"critics": {"adversary": "ddpg"}}, "not an agent or a team"),
    (Clock(), {"critics": {"a": "ddpg"}, "shared": True}, "two kinds"),
    (Clock(), {"tau": 1.5}, "tau=1.5"),
    (Clock(), {"gamma": Linear(0.9, 2)}, "gamma.end=2"),
    (Clock(), {"update_period": 0}, "update_period=0"),
    (Clock(), {"update_period": 2**31}, "update_period=2,147,483,648 is too many"),
    (Clock(), {"target_period": 1e12}, "target_period=1,000,000,000,000 is too many"),
    (Clock(), {"noise_scale": float("nan")}, "noise_scale=nan"),
    (Clock(), {"imitation_weight": -1}, "imitation_weight=-1"),
    (Clock(), {"reward_shape": 0}, "Unknown reward_shape 0"),
    (Clock(), {"shared": "no"}, "true or false"),
    (Clock(), {"bufer_size": 5}, "did you mean 'buffer_size'"),
    (Clock(), {"optimizer": optax.sgd(0.1), "critic_learning_rate": 0.5}, "critic_learning_rate would be ignored"),
    (Clock(), {"network": Network(memory_size=8)}, "memory_size=8"),
    (Clock(), {"network": Network(std="free")}, "deterministic"),
    (Clock(), {"network": Network(shared_critic=True)}, "shared_critic"),
    (Clock(), {"network": Network(batch_norm=True), "batch_size": 1}, "no variance"),
    (Corridor(), {"network": Network(batch_norm=True)}, "needs Box observations"),
    (Clock(), {"target": "madpg"}, "did you mean 'maddpg'"),
    (Clock(), {"target": "maddpg", "network": Network(activation="tanh")}, "cannot hold activation='tanh'"),
    (Clock(), {"addons": {"curiosity": ICM()}}, "only loss terms"),
    (Clock(count=2), {"addons": {"kl": AttractionKL([TEAM])}}, r"has a policy for \['c', 'a', 'b'\]"),
    (Clock(), {"addons": {"kl": AttractionKL([MultiAgentPolicy(("a",), (TEAM["a"],))])}, "shared": True}, "only some"),
    (
        Clock(),
        {"addons": {"kl": AttractionKL([MultiAgentPolicy((x,), (TEAM[x],)) for x in "ab"])}},
        "no agent in common",
    ),
    (Clock(count=2), {"init_from": TEAM}, "init_from has the agents"),
    (Clock(), {"init_from": TEAM, "network": Network(hidden=(4,))}, r"init_from has \(8,\)"),
]


@pytest.mark.parametrize(("env", "settings", "message"), REFUSED, ids=[case[2][:30] for case in REFUSED])
def test_a_mistake_is_refused_in_one_line(env, settings, message):
    with pytest.raises(UsageError, match=message) as caught:
        maddpg.gasil(env, **settings)
    assert "\n" not in str(caught.value)


def test_a_sweep_whose_buffers_cannot_fit_is_refused_with_their_size():
    with pytest.raises(UsageError, match=r"takes 18,000\.0 GB for 100000 runs"):
        jaxrl.sweep(maddpg.standard(Aim(), buffer_size=10_000_000), 100, seeds=range(100_000))


def test_one_agent_gets_the_defaults_of_ddpg():
    agents = maddpg.standard(Aim()), maddpg.standard(Clock()), maddpg.standard(Aim(), update_period=7, gamma=0)
    assert [(agent.update_period, agent.gamma) for agent in agents] == [(4, 0.99), (100, 0.95), (7, 0)]


def test_gasil_has_every_setting_of_maddpg_with_the_same_default():
    plain, imitating = (inspect.signature(build).parameters for build in (maddpg.standard, maddpg.gasil))
    assert plain.items() <= imitating.items()


@pytest.mark.parametrize(
    ("env", "target", "squash"),
    [(Aim(), None, True), (Aim(bound=None), None, False), (Aim(), "policies", False), (Clock(), "maddpg", True)],
)
def test_actions_are_squashed_where_they_are_bounded_and_the_target_allows(env, target, squash):
    assert maddpg.standard(env, target=target).network.squash == squash


class OwnBody(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return nn.Dense(4)(obs)


@pytest.mark.parametrize(
    "settings",
    [
        {"shared": True, "permutations": 2, "stepwise": True, "dynamic": True, "network": Network(batch_norm=True)},
        {"shared": True, "critics": "ddpg", "independent": True, "permutations": 2, "optimizer": optax.adamw},
        {"critics": {"a": "ddpg"}, "permutations": 2, "network": Network(body=OwnBody()), "tau": Linear(1, 0.5)},
    ],
    ids=["shared", "independent", "mixed"],
)
def test_a_step_keeps_the_types_of_the_state(settings):
    agent = on_clock(maddpg.gasil, Clock(count=2), **settings)
    before = state_shapes(agent)
    after, _ = jax.eval_shape(jaxrl.step, agent, before)
    assert jax.tree.structure(after) == jax.tree.structure(before)
    assert [(x.shape, x.dtype) for x in jax.tree.leaves(after)] == [(x.shape, x.dtype) for x in jax.tree.leaves(before)]


def test_actors_start_from_the_policy_of_their_own_name():
    agent = on_clock(init_from=MultiAgentPolicy(NAMES[::-1], TEAM.policies[::-1]))
    for name, policy in zip(NAMES, agent.first_policies(None), strict=True):
        jax.tree.map(np.testing.assert_array_equal, policy.params, TEAM[name].params)


def test_actors_start_from_a_ppo_policy_whose_critic_shared_its_body():
    model = ppo.standard(Aim(), network=Network((8,), shared_critic=True)).model
    source = jaxrl.Policy(model, filled(jax.eval_shape(model.init, jax.random.key(0))), (None,))
    (actor,) = maddpg.standard(Aim(), init_from=source).first_policies(None)
    jax.tree.map(np.testing.assert_array_equal, actor.params["actor"], source.params["actor"])


def test_a_loss_term_that_gives_no_scalar_is_named():
    class Unreduced(LossTerm):
        def loss(self, policy, minibatch, distribution, prepared):
            return minibatch.reward

    agent = on_clock(env=Aim(), addons={"own": Unreduced()})
    with pytest.raises(UsageError, match=r"The loss of 'own' has shape \(1, 8\)"):
        jax.eval_shape(jaxrl.step, agent, state_shapes(agent))


@pytest.mark.parametrize(
    ("algorithm", "env"),
    [
        *(("maddpg", env) for env in ("simple_spread", SPEAKER, "Pendulum-v1", "Miscoordination")),
        ("gasil", "Miscoordination"),
    ],
)
def test_each_preset_builds(algorithm, env):
    planned = plan(Request(env=env, algo=algorithm))
    assert planned.steps == jaxrl.presets.find(algorithm, env)["steps"] and planned.agent.algorithm == algorithm
