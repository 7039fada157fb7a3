"""SAC and TD3 through `train`: known answers, resuming, starting from a policy, and the command."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict

import jaxrl
from jaxrl import Network, sac, td3
from jaxrl.addons import LossTerm
from jaxrl.core import stepping
from jaxrl.envs import probes
from tests.support import agents as toys
from tests.support.agents import TINY, assert_close, assert_identical
from tests.support.command import succeed
from tests.support.ordinary_envs import Showing

KEY = jax.random.key(0)
SMALL = {"network": Network(hidden=(32, 32)), "batch_size": 64, "buffer_size": 4000, "learning_starts": 200}


def q_values(run, obs, continuous, choices=None):
    """The first critic's, in the env's units."""
    policy, critics = run.policy, run.agent.q_ensemble
    embedding, _ = critics.embed(policy.q_function.params, policy.features(obs))
    return policy.value_scale * critics(policy.q_function.params, embedding, continuous, choices)[0, :, 0]


class MaskedChain(probes.MaskedChoice):
    """It goes on at −1, where the best choice is forbidden, until a time limit."""

    max_episode_steps: int = 2

    def step(self, key, state, action):
        return state, -jnp.ones(1), action, False, False

    def reset(self, key):
        return -jnp.ones(1), -jnp.ones(1)


@pytest.mark.heavy
def test_discrete_sac_bootstraps_at_a_time_limit_from_the_allowed_choices_alone():
    agent = sac.standard(MaskedChain(), gamma=0.5, temperature=0.5, tau=0.05, learning_rate=3e-3, **SMALL)
    run = jaxrl.train(agent, 1500, progress=False)
    soft_value = 0.5 * np.log(1 + np.exp(1 / 0.5)) / (1 - 0.5)
    values = q_values(run, -np.ones((2, 1), np.float32), jnp.zeros((2, 0)), jnp.eye(3)[:2])
    np.testing.assert_allclose(values, np.array([0, 1]) + 0.5 * soft_value, atol=0.02)


class Aiming(probes.MatchingNumber):
    """The best action is 22 at −1 and 26 at +1, and it pays 50."""

    action_space = Box(15, 30, (1,))

    def step(self, key, state, action):
        return state, state, 50 - (action[0] - 24 - 2 * state[0]) ** 2, True, False


@pytest.mark.heavy
@pytest.mark.parametrize("algorithm", [sac, td3])
def test_the_best_action_is_learned_within_any_bounds_and_init_from_keeps_the_critics_in_the_envs_units(algorithm):
    agent = algorithm.standard(Aiming(), normalize_rewards=True, normalize_observations=True, **SMALL)
    run, obs = jaxrl.train(agent, 4000, progress=False), np.float32([[-1], [1]])
    np.testing.assert_allclose(run.policy.act(obs)[0], [[22], [26]], atol=0.05 * 15)
    best = (np.float32([[22], [26]]) - 22.5) / 7.5
    np.testing.assert_allclose(values := q_values(run, obs, best), 50, atol=2)
    for settings in ({"normalize_rewards": True}, {"reward_strength": 0.1}):
        after = algorithm.standard(Aiming(), init_from=run.policy, buffer_size=1000, **settings)
        started = jaxrl.Run(after, jaxrl.init(after, KEY))
        assert_close((q_values(started, obs, best), started.policy.act(obs)), (values, run.policy.act(obs)))
        assert not after.actor(started.state).is_random


@pytest.mark.heavy
def test_sac_with_memory_recalls_a_cue_with_hybrid_masked_actions():
    settings = SMALL | {"network": Network(hidden=(16,), memory_size=16), "rollout_length": 10, "update_period": 4}
    env = jaxrl.envs.make("CueRecall", delay=2)
    run = jaxrl.train(sac.standard(env, initial_temperature=0.05, learning_rate=5e-3, **settings), 6000, progress=False)
    assert jaxrl.evaluate(run.policy, env, episodes=20).min() > 0.9
    assert np.nanmin(run.metrics["episode_return"]) >= 0  # A forbidden door costs 100.


@pytest.mark.heavy
@pytest.mark.parametrize("algorithm", ["sac", "td3"])
def test_a_resumed_run_is_identical_with_its_replay(algorithm, tmp_path):
    agent = toys.every_algorithm()[algorithm].with_horizon(96)
    jaxrl.train(agent, 48, out=tmp_path, progress=False)
    resumed = jaxrl.train(jaxrl.load(tmp_path).agent, 96, out=tmp_path, resume=True, progress=False)
    assert_identical(resumed.state, jaxrl.train(agent, 96, progress=False).state)
    # A gradient step for every 8 transitions, of which TD3's actor takes every second.
    assert agent.training_parts(resumed.state).gradient_steps == 96 // 8
    assert int(resumed.state.learners.actors[0].opt_state[0].count) == {"sac": 12, "td3": 6}[algorithm]


@pytest.mark.heavy
def test_the_command_trains_ddpg_on_a_host_env_resumes_it_and_exports_it(tmp_path):
    sizes = ["network.hidden=[8]", "batch_size=8", "learning_starts=20", "buffer_size=100"]
    command = "train", "gymnasium:Pendulum-v1", "--algo", "ddpg", "--out", tmp_path / "run"
    succeed(*command, "--steps", 40, *(part for size in sizes for part in ("--set", size)))
    succeed(*command, "--steps", 80, "--resume", "--export", tmp_path / "policy.pt")
    run = jaxrl.load(tmp_path / "run")
    assert (int(run.state.replay.size), int(run.state.rounds), set(run.policy.q_function.params)) == (
        80,
        80,
        {"encoder", "q_0"},
    )
    succeed("eval", tmp_path / "policy.pt", "--env", "Pendulum-v1", "--episodes", 1)


class Predictor(LossTerm):
    """An auxiliary head that predicts the reward from the actor's features."""

    def init(self, key, model, num_envs):
        return nn.Dense(1).init(key, jnp.zeros(model.embedding_size))

    def loss(self, policy, minibatch, distribution, prepared, params):
        return jnp.mean((nn.Dense(1).apply(params, minibatch.embedding)[..., 0] - minibatch.reward) ** 2)


@pytest.mark.heavy
def test_a_loss_terms_own_parameters_are_trained():
    sizes = {"batch_size": 4, "buffer_size": 8, "learning_starts": 0, "rollout_length": 4}
    agent = td3.standard("Pendulum-v1", network=TINY, addons={"head": Predictor()}, policy_delay=1, **sizes)
    state, metrics = toys.step(agent, jaxrl.init(agent, KEY))
    # Every reward is negative, and Adam's first four steps each have about the length of the learning rate.
    assert state.learners.addons["head"]["params"]["bias"] == pytest.approx(-4e-3, rel=0.2)
    assert metrics["head/loss"] > 0


class Own(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return nn.Dense(5)(obs["speed"])


@pytest.mark.parametrize("network", [Network(hidden=(8,), critic_hidden=(6, 4), critic_only=["speed"]), Own()])
def test_images_and_a_users_body_reach_the_critics(network):
    observed = Dict({"frame": Box(0, 255, (8, 8, 1), np.uint8), "speed": Box(-1, 1, (2,))})
    agent = sac.standard(lambda: Showing(observed, Box(-1, 1, (3,))), network=network, buffer_size=1000)
    state = stepping.state_shapes(agent)
    assert state.replay.rows.steps.obs["frame"].dtype == np.uint8
    critics = state.learners.critics[0].params
    expected = ({"custom"}, (5 + 3, 256)) if isinstance(network, Own) else ({"encoder_0"}, (6 + 2 + 3, 6))
    assert (set(critics["encoder"]), critics["q_1"]["body"]["dense_0"]["kernel"].shape) == expected
