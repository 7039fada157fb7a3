"""SAC's and TD3's updates against closed forms. tests/parity compares them with Stable-Baselines3."""

import functools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from scipy import special, stats

import jaxrl
from jaxrl import sac, td3
from jaxrl.addons import RewardSignal
from jaxrl.core import stepping
from jaxrl.experience import sequences
from tests.support.agents import TINY, assert_close, assert_identical

KEY = jax.random.key(0)
WIDE = Box(np.float32([-1, -100]), np.float32([1, 100]))


def env_with(acted, masked=False):
    class Still(jaxrl.Env):
        observation_space, action_space = Box(-1e4, 1e4, (1,)), acted

        def reset(self, key):
            return jnp.zeros(1), jnp.zeros(1)

        def step(self, key, state, action):
            return state, state, 0.0, False, False

        def action_mask(self, state):
            return jnp.array([1, 0, 1]) if masked else None

    return Still()


def steps_of(obs, action, reward=0.0, **fields):
    """A rollout of one env that stays where it is."""
    obs, no = np.float32(obs).reshape(-1, 1, 1), np.zeros((len(obs), 1), bool)
    action = jax.tree.map(lambda x: np.broadcast_to(x, (*no.shape, *np.shape(x))), action)
    reward = np.broadcast_to(np.float32(reward).reshape(-1, 1), no.shape)
    return jaxrl.Rollout(obs, action, reward, obs, no, no, valid=~no).replace(**fields)


def with_biases(params, **biases):
    """An actor that gives the same outputs everywhere."""
    head = {
        name: {"kernel": 0 * params["action"][name]["kernel"], "bias": jnp.float32(x)} for name, x in biases.items()
    }
    return params | {"action": head}


@jax.jit
def stored_and_drawn(agent, state, rollout):
    state = agent.store(state, rollout)
    return state, agent.batch_at(state, state.learners, state.replay.draw_places(KEY, agent.batch_size))[0]


def test_a_hybrid_target_and_the_temperatures_gradients_equal_their_closed_forms():
    space = Dict({"a": Box(0, 4, (3,)), "b": MultiDiscrete([2, 3])})
    agent = sac.standard(
        env_with(space),
        network=TINY,
        batch_size=1,
        buffer_size=1,
        learning_starts=0,
        gamma=0.9,
        initial_temperature=0.5,
        target_entropy_share=0.25,
        optimizer=optax.sgd,
        learning_rate=1.0,
    )
    state, noise = jaxrl.init(agent, KEY), np.float32([[[0.3, -1.0, 2.0]]])
    mean, log_std, logits = np.array([0.1, 0.2, -0.3]), np.array([-1, -0.5, -2.0]), np.array([1, 0, 0.5, 2, -1])
    (actor,), (critic,) = state.learners.actors, state.learners.critics
    by_choice = np.array([[1.0, 2, 3, 4, 5], [4, 1, 0, 3, 9]])
    target = jax.tree.map(jnp.zeros_like, critic.target)
    for name, values in zip(("q_0", "q_1"), by_choice, strict=True):
        target[name]["values"]["extrinsic"]["bias"] = jnp.float32(values)
    actor = actor.replace(params=with_biases(actor.params, mean=mean, log_std=log_std, logits=logits))
    learners = state.learners._replace(actors=(actor,), critics=(critic.replace(target=target),))
    _, batch = stored_and_drawn(agent, state, steps_of([0], {"a": np.ones(3), "b": np.array([1, 2])}, reward=7))
    after, metrics = jax.jit(agent.minibatch_step().__call__)(learners, batch, noise, noise)

    draw, probs = mean + np.exp(log_std) * noise[0, 0], [special.softmax(logits[:2]), special.softmax(logits[2:])]
    log_prob = (stats.norm.logpdf(draw, mean, np.exp(log_std)) - np.log(1 - np.tanh(draw) ** 2)).sum()
    entropies = np.array([-log_prob, *map(stats.entropy, probs)])
    least = (by_choice @ np.concatenate(probs) / 2).min()
    assert metrics["q_target"] == pytest.approx(7 + 0.9 * (least + 0.5 * entropies.sum()), rel=1e-5)
    # The continuous target is −3, not −9, so each gradient is zero at its own target and nowhere else.
    wanted = np.array([-3, 0.25 * np.log(2), 0.25 * np.log(3)])
    np.testing.assert_allclose(after.temperature.params, np.log(0.5) - (entropies - wanted), atol=1e-5)


def test_td3_draws_a_target_noise_for_each_row_in_units_of_each_actions_range():
    agent = td3.standard(env_with(WIDE), network=TINY, buffer_size=256, learning_starts=0, policy_delay=1)
    state, seen = jaxrl.init(agent, KEY), []
    (actor,) = state.learners.actors
    learners = state.learners._replace(actors=(actor.replace(target=with_biases(actor.params, mean=[0, 0])),))
    state, _ = stored_and_drawn(agent, state, steps_of([0], np.zeros(2)))

    step = agent.minibatch_step()

    class Watched(type(step)):
        def next_values(self, learners, batch, continuous, choices):
            seen.append(continuous[0])
            return super().next_values(learners, batch, continuous, choices)

    class Watching(type(agent)):
        def minibatch_step(self):
            return Watched(**vars(step))

    actions = (
        jax.jit(
            lambda: (Watching(**vars(agent)).train_round(state, learners, agent.draw_round(state, KEY)), seen[0])[1]
        )()
        * WIDE.high[None]
    )
    np.testing.assert_allclose(actions.std(0), [0.2, 20], rtol=0.15)
    assert len(np.unique(actions[:, 0])) > 240
    np.testing.assert_allclose(np.abs(actions).max(0), [0.5, 50], rtol=1e-6)


def test_replay_is_normalised_by_todays_statistics():
    settings = {"normalize_observations": True, "normalize_rewards": True, "gamma": 0.0, "batch_size": 4096}
    agent = td3.standard(env_with(WIDE), network=TINY, buffer_size=4096, **settings)
    values = np.concatenate([[5], np.random.default_rng(0).normal(100, 30, 1000), [5]])
    state, marks = jaxrl.init(agent, KEY), np.float32([[-1, 0], [0, 0], [1, 0]])
    for part, mark in zip(np.split(values, [1, 1001]), marks, strict=True):
        state, batch = stored_and_drawn(agent, state, steps_of(part, mark, part))
    for mark in (-1, 1):
        rows = np.asarray(batch.continuous[0, :, 0] == mark)
        assert rows.any()
        np.testing.assert_allclose(batch.features[0][0, rows], (5 - values.mean()) / values.std(), rtol=1e-4)
        np.testing.assert_allclose(batch.rewards[0, rows], 5 / values.std(), rtol=1e-4)


def test_the_warm_up_is_uniform_within_the_bounds_and_among_the_allowed_choices():
    agent = sac.standard(env_with(Dict({"a": Box(15, 30, (1,)), "b": Discrete(3)}), masked=True), network=TINY)
    agent = agent.replace(rollout_length=2000, buffer_size=2000)
    action = jaxrl.collect(agent, jaxrl.init(agent, KEY))[1].action
    assert stats.kstest(np.ravel(action["a"]), stats.uniform(15, 15).cdf).pvalue > 1e-3
    counts = np.bincount(np.ravel(action["b"]))
    assert counts[1] == 0 and stats.binomtest(counts[0], 2000).pvalue > 1e-3


def test_sequences_start_with_the_memory_of_their_first_valid_step_and_end_in_filler():
    valid, memory = np.array([[0], [1], [1], [1], [1]], bool), np.float32([0, 1, 2, 3, 4]).reshape(5, 1, 1)
    rows = sequences.cut(steps_of(range(5), 0, valid=valid, memory=memory), -memory, 2)
    assert rows.steps.valid.tolist() == [[False, True], [True, True], [True, False]]
    assert rows.steps.obs[..., 0].tolist() == [[0, 1], [2, 3], [4, 0]]
    assert (rows.memory[:, 0].tolist(), rows.critic_memory[:, 0].tolist()) == ([1, 2, 4], [-1, -2, -4])


def test_replayed_sequences_give_what_whole_episodes_give_to_the_actor_and_the_critics():
    network = jaxrl.Network(hidden=(8,), memory_size=4)
    sizes = {"num_envs": 1, "rollout_length": 6, "sequence_length": 3, "buffer_size": 12, "batch_size": 12}
    agent = sac.standard("CueRecall", network=network, learning_starts=12, **sizes)

    @jax.jit
    def replayed_and_whole(state):
        state, first = jaxrl.collect(agent, state)
        state, second = jaxrl.collect(agent, agent.store(state, first))
        state, whole = agent.store(state, second), jax.tree.map(lambda *xs: jnp.concatenate(xs), first, second)
        rows, policy = state.replay.rows, agent.policy(state)
        actor = functools.partial(agent.model.embed, policy.params, "actor")
        critics = functools.partial(agent.q_ensemble.embed, policy.q_function.params)
        steps = sequences.time_first(rows.steps)
        return [
            (
                embed(policy.features(steps.obs), memory, steps.ended)[0].swapaxes(0, 1).reshape(12, -1),
                embed(policy.features(whole.obs), None, whole.ended)[0][:, 0],
            )
            for embed, memory in [(actor, rows.memory), (critics, rows.critic_memory)]
        ]

    for replayed, whole in replayed_and_whole(jaxrl.init(agent, KEY)):
        assert_close(replayed, whole)


class Counting(gymnasium.Env):
    """After t steps it allows only choice t, and it is cut off after two."""

    observation_space, action_space = Discrete(3), Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return 0, {"action_mask": np.arange(3) == 0}

    def step(self, action):
        self.time += 1
        return self.time, 0.0, False, self.time == 2, {"action_mask": np.arange(3) == self.time}


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_a_host_env_gives_the_mask_of_each_next_observation_also_at_a_time_limit(mode):
    env = Counting if mode is None else SyncVectorEnv([Counting], autoreset_mode=mode)
    agent = sac.standard(env, network=TINY, rollout_length=6, buffer_size=1000)
    rollout = jaxrl.collect(agent, jaxrl.init(agent, KEY))[1]
    assert rollout.truncated.sum() >= 2
    np.testing.assert_array_equal(
        rollout.next_mask[rollout.valid], np.eye(3, dtype=bool)[rollout.next_obs[rollout.valid]]
    )
    assert_identical(
        *(jax.tree.map(np.shape, x) for x in (rollout, stepping.blank_rollout(agent, jaxrl.init(agent, KEY))))
    )


class Bonus(RewardSignal):
    def reward(self, state, model, rollout):
        return rollout.obs[..., 0]


def test_each_reward_stream_has_its_own_strength_discount_and_ends():
    addons = {"endless": Bonus(strength=2.0, gamma=0.5), "episodic": Bonus(gamma=0.25, ignore_done=False)}
    agent = td3.standard(env_with(WIDE), network=TINY, buffer_size=1000, addons=addons, reward_strength=3, gamma=0.75)
    rollout = steps_of([1, 2, 3], np.zeros(2), 10, terminated=np.array([[0], [1], [0]], bool))
    _, batch = stored_and_drawn(agent, jaxrl.init(agent, KEY), rollout.replace(truncated=rollout.obs[..., 0] == 3))
    rows = np.unique(np.concatenate([batch.rewards[0], batch.discounts[0]], -1), axis=0)
    assert rows.tolist() == [[30, 2, 1, 0.75, 0.5, 0.25], [30, 4, 2, 0, 0.5, 0], [30, 6, 3, 0.75, 0.5, 0.25]]


@pytest.mark.parametrize("env", ["gymnasium:Pendulum-v1", "gymnasium:CartPole-v1"])
def test_sac_acts_on_a_host_env_in_numpy_as_it_does_in_jax(env, monkeypatch):
    agent = sac.standard(env, network=TINY, num_envs=2, rollout_length=4, buffer_size=256, learning_starts=0)
    state = jaxrl.init(agent, KEY)
    with monkeypatch.context() as patched:
        patched.setattr("jaxrl.experience.host_source._jitted_explorer", None)
        in_numpy = jaxrl.collect(agent, state)[1]
    monkeypatch.setattr("jaxrl.policies.numpy_actor.explorer", lambda *_: None)
    in_jax = jaxrl.collect(agent, state)[1]
    assert jax.tree.structure(in_numpy) == jax.tree.structure(in_jax)
    assert_close((in_numpy.action, in_numpy.next_obs), (in_jax.action, in_jax.next_obs))
