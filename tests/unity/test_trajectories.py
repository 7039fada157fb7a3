"""From a game's steps to trajectories and rollouts, for agents that take turns, appear and vanish."""

import types
from unittest import mock

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl import spaces
from jaxrl.envs.unity.env import UnityEnv, spec_of
from jaxrl.envs.unity.options import GameOptions
from jaxrl.experience import rollout as rollouts
from jaxrl.experience.unity import trajectories
from jaxrl.experience.unity.player import Player
from jaxrl.ppo import estimation
from jaxrl.unity import agents, plan
from tests.support.originals import import_mlagents
from tests.support.unity_game import LocalGame, behavior
from tests.support.unity_runs import trainer

STAGGERED = behavior(
    "A", obs=["3", "2"], continuous=2, branches=[3, 2], agents=4, masks=True, group=True,
    episode=[1, 14], interrupt=0.3, period=3, vanish=0.3,
)  # fmt: skip
HORIZON, RESET_AT = 5, 70
MEMORY = {"network_settings": {"memory": {"memory_size": 4, "sequence_length": 4}, "normalize": False}}


def played(section, ticks):
    """The agent, its state, and for each tick the game's step, the actions and the trajectories that were cut."""
    with LocalGame(GameOptions(num_envs=2), STAGGERED) as game:
        step, log, cutter = game.reset(), [], trajectories.Cutter(HORIZON)
        layer = plan.make({"behaviors": {"A": section | {"time_horizon": HORIZON}}}, {}).behavior("A").layer
        agent = agents.build(UnityEnv(spec_of(game.behaviors["A"])), layer, {})
        state, player = jaxrl.init(agent, jax.random.key(0)), Player(agent.env_spec, 0)
        player.use(*agent.acting(state))
        for tick in range(ticks):
            cut = cutter.cut(player.observe(step), step.is_reset)
            actions = {name: player.act(reports) for name, reports in step.decisions.items()}
            log.append((step, actions.get("A"), cut))
            step = game.reset() if tick == RESET_AT else game.step(actions)
    return agent, state, log


def cut_by_mlagents(log):
    """The trajectories of each tick, and the episode lengths that it reports."""
    import_mlagents()
    from mlagents.trainers.action_info import ActionInfo
    from mlagents.trainers.agent_processor import AgentManager
    from mlagents_envs.base_env import ActionTuple, DecisionSteps, TerminalSteps

    reporter, previous = mock.Mock(), ActionInfo.empty()
    manager = AgentManager(mock.MagicMock(use_recurrent=False), "A", reporter, HORIZON, threaded=False)
    nobody = types.SimpleNamespace(agents=[], obs=[], reward=[], group_reward=[], grouped=[], interrupted=[], mask=None)
    by_tick, queue = [], manager.trajectory_queue
    for step, actions, _ in log:
        if step.is_reset:  # `end_episode` misses an agent that has no row yet, which would then skip the reset.
            manager._experience_buffers.update({agent: [] for agent in manager._last_step_result})
            manager.end_episode()
        on, over = step.decisions.get("A", nobody), step.endings.get("A", nobody)
        blocked = None if on.mask is None else np.split(~on.mask, [3], axis=1)
        decisions = DecisionSteps(on.obs, on.reward, on.agents, blocked, on.grouped, on.group_reward)
        endings = TerminalSteps(over.obs, over.reward, over.interrupted, over.agents, over.grouped, over.group_reward)
        manager.add_experiences(decisions, endings, 0, previous)
        outputs = actions and {"action": ActionTuple(*actions)}
        previous = ActionInfo(None, None, outputs, on.agents) if actions else ActionInfo.empty()
        by_tick.append([queue.get_nowait() for _ in range(queue.qsize())])
    return by_tick, [call.args[1] for call in reporter.add_stat.call_args_list if "Length" in call.args[0]]


def test_we_cut_the_trajectories_that_the_agent_processor_of_mlagents_cuts():
    _, _, log = played(trainer(), 150)
    by_tick, lengths = cut_by_mlagents(log)
    pairs = [pair for (_, _, cut), theirs in zip(log, by_tick, strict=True) for pair in zip(cut, theirs, strict=True)]
    for (rows, _), theirs in pairs:
        assert f"agent_0-{rows[0].agent}" == theirs.agent_id
        np.testing.assert_equal(list(rows[-1].next_obs), theirs.next_obs)
        for row, step in zip(rows, theirs.steps, strict=True):
            own = row.decision
            np.testing.assert_equal(
                [list(own.obs), own.continuous, own.discrete, ~own.mask],
                [step.obs, step.action.continuous, step.action.discrete, np.concatenate(step.action_mask)],
            )
            assert (row.reward, row.group_reward) == (step.reward, step.group_reward)
            assert (row.ended, row.truncated) == (step.done, step.interrupted)
    assert [episode.length - 1 for (_, episode), _ in pairs if episode] == lengths
    endings = {(rows[-1].terminated, rows[-1].truncated) for (rows, _), _ in pairs}
    assert len(endings) == 3 and len({rows[0].agent for (rows, _), _ in pairs}) > 12


def packed(agent, log):
    column, cut = [], [trajectory for _, _, each in log for trajectory in each]
    for rows, _ in cut:
        trajectories.append(column, rows, agent.rows_per_sequence)
    rollout = trajectories.as_rollout(agent.env_spec, [column], agent.length_for(len(column)))
    return cut, rollouts.checked(rollout, agent.env_spec, 1)


@pytest.mark.heavy
def test_ppo_sees_in_one_column_what_each_agent_saw_in_its_own_episode():
    agent, state, log = played(trainer(**MEMORY), 100)
    (cut, rollout), policy, expected, memories = packed(agent, log), agent.policy(state), [], {}

    def value(sensors, memory):
        found, memory = policy.value_and_memory(
            spaces.join(agent.env_spec.observation_space, [x[None] for x in sensors]), memory
        )
        return float(found[0]), memory

    for rows, _ in cut:  # GAE by its definition, with the critic led through each episode from its start.
        values, memory, advantages = [], None if rows[0].is_first else memories[rows[0].agent], [0.0]
        for row in rows:
            now, memory = value(row.decision.obs, memory)
            values.append(now)
        memories[rows[0].agent], after = memory, 0.0 if rows[-1].terminated else value(rows[-1].next_obs, memory)[0]
        for row, now, then in reversed(list(zip(rows, values, [*values[1:], after], strict=True))):
            advantages.insert(0, row.reward + row.group_reward + 0.99 * then - now + 0.99 * 0.95 * advantages[0])
        expected += list(np.add(advantages[:-1], values))

    @jax.jit
    def seen(agent, state, rollout):
        agent = agent.with_schedules_at(state, 0.0)
        batch = agent.estimate(state, rollout)[1]
        sequences, objective = batch.in_sequences(agent.rows_per_sequence), agent.objective(state)
        values = agent.model.values(state.params, objective.embed(state.params, "critic", sequences))
        value_errors = (values - sequences.old_values)[..., 0] * sequences.steps.valid
        order = agent.phases(state, sequences, len(rollout.valid), jax.random.key(0))["policy"].order
        kl = objective.actor_loss(state.params, sequences)[1]["approx_kl"]
        return batch.returns[:, 0, 0], value_errors, kl, order, sequences.steps.valid.any(0)

    returns, value_errors, kl, order, is_used = jax.device_get(seen(agent, state, rollout))
    np.testing.assert_allclose(returns[rollout.valid[:, 0]], expected, atol=1e-5)
    assert abs(value_errors).max() < 1e-5 and kl < 1e-9
    np.testing.assert_allclose(
        estimation.log_probs(policy, rollout) * rollout.valid[..., None], rollout.log_prob, atol=1e-5
    )
    assert not is_used.all() and order.shape[-1] == 4
    for epoch in order:
        taken = epoch[epoch >= 0]
        assert is_used[taken].all() and len(set(taken)) == len(taken) == is_used.sum() // 4 * 4


@pytest.mark.heavy
def test_sac_stores_the_memories_with_which_each_sequence_began():
    agent, state, log = played(trainer("sac", **MEMORY), 40)
    _, rollout = packed(agent.replace(rollout_length=512), log)
    replay = jax.jit(type(agent).store)(agent, state, rollout).replay
    rows, is_used = jax.tree.map(lambda x: x[: replay.size], replay.rows), rollout.valid.reshape(-1, 4).any(1)
    assert replay.size == is_used.sum() < replay.capacity

    # Led through a sequence from the stored memory, the critics reach those that they had while the agents acted.
    steps = jax.tree.map(lambda x: x.swapaxes(0, 1), rows.steps)
    features, params = agent.policy(state).features(steps.obs), state.learners.critics[0].params
    after = agent.q_ensemble.embed(params, features, rows.critic_memory, steps.ended, steps.valid)[1]
    before = np.where(steps.ended[:-1, :, None], 0, after[:-1])
    acted = rollout.critic_memory.reshape(-1, 4, 4)[is_used].swapaxes(0, 1)[1:]
    np.testing.assert_allclose(before[steps.valid[1:]], acted[steps.valid[1:]], atol=1e-5)
    assert abs(rows.critic_memory).max() > 0.01


@pytest.mark.parametrize(("rows", "length"), [(0, 80), (80, 80), (81, 160), (161, 320), (1000, 1280)])
def test_a_rollout_has_one_of_a_few_lengths(rows, length):
    agent = types.SimpleNamespace(rollout_length=64, rows_per_sequence=1)
    assert agents.LivePPO.length_for(agent, rows) == length
