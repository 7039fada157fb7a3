"""What a step of MADDPG and of GASIL does to the state."""

import os

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl import Network, Rollout, maddpg
from jaxrl._base.counter import Counter
from jaxrl.core.stepping import state_shapes
from jaxrl.experience import transitions
from jaxrl.schedules import Linear
from tests.support.teams import NAMES, Aim, advance, flat, on_clock, started, step, zeros


def weights(state, part="params"):
    return flat([getattr(learner, part) for learner in (*state.learners.actors, *state.learners.critics)])


def test_returns_are_labelled_per_agent_and_for_the_team():
    _, metrics = advance(*started(), 5)
    assert metrics["episode_return/per_agent"] == metrics["episode_return/agent/a"] == -25
    assert metrics["episode_return/team"] == metrics["episode_return"] == -75


def test_replay_gets_the_true_next_observation_at_a_time_limit():
    rows = advance(*started(), 6)[0].replay.rows
    assert rows.obs["a"][46:52, 0].tolist() == [23, 23, 24, 24, 0, 0]
    assert rows.next_obs["a"][46:52, 0].tolist() == [24, 24, 25, 25, 1, 1]
    assert np.flatnonzero(rows.truncated).tolist() == [48, 49] and not rows.terminated.any()


def test_each_critic_row_holds_one_envs_data_and_flag():
    agent, state = started()
    codes = np.float32([[[0, 1, 2], [10, 11, 12]]] * 5)
    obs = {name: codes[..., k, None] for k, name in enumerate(NAMES)}
    rollout = Rollout(obs, jax.tree.map(lambda x: x / 16, obs), codes, obs, codes[..., 0] == 10, codes[..., 0] < 0)

    @jax.jit
    def sample(state, rollout):
        rows = agent.store(state, rollout).replay.sample(jax.random.key(0), 32)
        batch = transitions.by_agent(agent.env_spec.team, agent.models, rows)
        return batch, agent.q_networks()[1]._inputs(batch.obs, batch.action)

    batch, inputs = jax.device_get(sample(state, rollout.replace(valid=np.ones((5, 2), bool))))
    expected = 10.0 * batch.terminated[1][:, None] + np.arange(3)[None]
    assert 0 < batch.terminated[1].mean() < 1
    np.testing.assert_array_equal(np.hstack(inputs), np.hstack([expected, expected / 16]))
    np.testing.assert_array_equal(np.transpose(batch.reward), expected)


@pytest.mark.parametrize("num_envs", [1, 64, 256])
def test_a_round_runs_for_every_period_of_real_steps_whatever_the_number_of_envs(num_envs):
    sizes = {"num_envs": num_envs, "rollout_length": 1, "buffer_size": 8, "batch_size": 1, "gradient_steps": 2}
    agent = maddpg.standard(Aim(), update_period=100, network=Network(hidden=()), **sizes)
    state, ones, count = zeros(state_shapes(agent)), np.ones((1, num_envs, 1), np.float32), 0
    for valid in np.random.default_rng(0).random((1000 // num_envs, 1, num_envs)) < 0.9:
        state, _ = jaxrl.update(agent, state, Rollout(ones, ones, ones[..., 0], ones, valid, valid, valid=valid))
        count += valid.sum()
        assert int(state.rounds) == count // 100
    assert state.learners.critics[0].opt_state[0].count == state.learners.actors[0].opt_state[0].count
    assert state.learners.critics[0].opt_state[0].count == 2 * (count // 100) > 0
    assert np.all(state.replay.rows.obs), "Filler is zeroed, and must not have reached replay."


def test_nothing_is_learned_before_replay_can_fill_a_batch():
    agent, state = started()
    _, rollout = jaxrl.collect(agent, state)
    state = state.replace(backlog=state.backlog + 9)
    after, _ = jaxrl.update(agent, state, rollout.replace(valid=np.arange(10).reshape(5, 2) < 7))
    assert int(after.rounds) == 0 and (weights(after) == weights(state)).all()


@pytest.mark.parametrize("tau", [0.25, 1.0])
def test_targets_move_by_tau_once_in_a_target_period(tau):
    agent, first = started()
    second, third = (advance(agent.replace(tau=tau), first, updates)[0] for updates in (1, 2))
    assert (weights(second, "target") == weights(first)).all() and (weights(second) != weights(first)).any()
    np.testing.assert_allclose(weights(third, "target"), (1 - tau) * weights(first) + tau * weights(third), atol=1e-7)


def test_noise_differs_between_updates_envs_and_agents():
    agent, state = started()
    actions = advance(agent.replace(learning_rate=0.0), state, 6)[0].replay.rows.action
    at_time_zero = [actions[name][[0, 1, 50, 51], 0] for name in NAMES]
    greedy = agent.policy(state).act({name: np.zeros((1, 1), np.float32) for name in NAMES})[0]
    noise = np.sort(flat([drawn - greedy[name][0, 0] for drawn, name in zip(at_time_zero, NAMES, strict=True)]))
    assert np.diff(noise).min() > 1e-6


def test_the_noise_follows_its_schedule_and_restarts_with_each_episode():
    agent, state = started()
    agent = agent.replace(noise_scale=Linear(0.4, 0.0, 80.0))
    (during, early), (after, late) = advance(agent, state, 3), advance(agent, state, 5)
    assert (early["noise_scale"], late["noise_scale"]) == pytest.approx((0.3, 0.2))
    assert during.collector.memory.all() and not after.collector.memory.any()


def test_new_coefficients_and_a_stepped_state_need_no_new_trace():
    agent, state = started()
    state, _ = step(agent, state)
    with jax.no_tracing():
        step(agent, state)
        step(agent.replace(learning_rate=0.5, gamma=0.5, tau=0.5, env=agent.env.replace(reward=2.0)), state)


def test_rounds_go_on_past_two_to_the_31_steps():
    agent, state = started()
    state, _ = advance(agent, state.replace(steps=Counter.of(2**31 - 10), rounds=Counter.of(2**32 - 1)), 2)
    assert (int(state.steps), int(state.rounds)) == (2**31 + 10, 2**32 + 1)


@pytest.mark.heavy
def test_an_imitation_weight_of_zero_trains_exactly_as_maddpg_does():
    gasil, state = started(maddpg.gasil)
    # Two programs agree bit for bit under XLA's usual code generator, but not under the older one that conftest picks.
    is_older = "xla_cpu_use_fusion_emitters" in os.environ["XLA_FLAGS"]
    usual = jax.jit(jaxrl.step, compiler_options={"xla_cpu_use_fusion_emitters": True} if is_older else {})
    plain = weights(advance(*started(), 8, usual)[0])
    without, metrics = advance(gasil.replace(imitation_weight=0.0), state, 8, usual)
    assert metrics["imitation_reward"] != 0
    np.testing.assert_array_equal(weights(without), plain)
    assert (weights(advance(gasil, state, 8, usual)[0]) != plain).any()


def test_imitation_waits_for_the_first_episode_to_end():
    agent, state = started(maddpg.gasil)
    waiting, metrics = advance(agent, state, 4)
    assert metrics["imitation_reward"] == metrics["discriminator_loss"] == 0 < metrics["critic_loss"]
    assert (flat(waiting.learners.discriminators) == flat(state.learners.discriminators)).all()
    ended, metrics = advance(agent, waiting, 1)
    assert metrics["discriminator_loss"] > 0 and ended.best[0].returns[:3].tolist() == [-25, -25, -np.inf]


def test_independent_agents_each_keep_their_own_best_episodes():
    agent = on_clock(maddpg.gasil, independent=True, best_episodes=1)
    obs = dict.fromkeys(NAMES, np.arange(10, dtype=np.float32).reshape(5, 2, 1))
    reward, ended = np.float32(obs["a"] == np.array([[[3, 8, 6]]])), np.ones((5, 2), bool)
    state = zeros(state_shapes(agent))
    state = jax.jit(type(agent).store)(agent, state, Rollout(obs, obs, reward, obs, ended, ended, valid=ended))
    assert [np.asarray(best.steps[0]["a"])[0, -1, 0] for best in state.best] == [3, 8, 6]


@pytest.mark.heavy
def test_a_non_finite_imitation_reward_raises_and_leaves_the_last_checkpoint(tmp_path):
    # The discriminator's first step, in update 5, leaves weights that are huge but finite.
    agent = on_clock(maddpg.gasil, discriminator_learning_rate=1e38)
    with pytest.raises(FloatingPointError, match=r"Non-finite imitation_reward .* update 6"):
        jaxrl.train(agent, 100, out=tmp_path / "run", progress=False, log_every=10, checkpoint_seconds=1e-9)
    kept = jaxrl.load(tmp_path / "run", agent=agent)
    assert kept.steps == 50 and np.isfinite(flat(kept.state.learners)).all()


@pytest.mark.heavy
@pytest.mark.parametrize("runs", [(), (2,)], ids=["alone", "swept"])
def test_a_step_never_copies_the_buffer(runs):
    agent = maddpg.gasil(Aim(), buffer_size=1_000_000, batch_size=8, network=Network(hidden=()))
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((*runs, *leaf.shape), leaf.dtype), state_shapes(agent))
    function = jax.vmap(jaxrl.step, in_axes=(None, 0)) if runs else jaxrl.step
    program = jax.jit(function, donate_argnums=1).lower(agent, shapes).compile()
    memory = program.memory_analysis()
    assert memory.alias_size_in_bytes > 18_000_000 and memory.temp_size_in_bytes < 1_000_000
    assert not [line for line in program.as_text().splitlines() if " copy(" in line and "1000000" in line]
