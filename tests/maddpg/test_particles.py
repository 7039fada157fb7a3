"""The particle tasks against the real `mpe2`, and the payoffs of the miscoordination game."""

import functools

import jax
import numpy as np
import pytest
from mpe2 import simple_speaker_listener_v4, simple_spread_v4, simple_tag_v4

import jaxrl
from jaxrl.envs import registry
from jaxrl.envs.jax import batched
from jaxrl.envs.jax.particles import World

ORIGINALS = {
    "simple_spread": simple_spread_v4,
    "simple_speaker_listener": simple_speaker_listener_v4,
    "simple_tag": simple_tag_v4,
}
THEIR_NAMES = {"num_agents": "N", "max_episode_steps": "max_cycles"}
CASES = [
    *((name, {"continuous_actions": continuous}) for name in ORIGINALS for continuous in (False, True)),
    ("simple_spread", {"num_agents": 5, "local_ratio": 0.2, "max_episode_steps": 9}),
    ("simple_tag", {"num_good": 2, "num_adversaries": 1, "num_obstacles": 0}),
]


def world_of(original):
    world = original.unwrapped.world
    movers, goal = [agent for agent in world.agents if agent.movable], getattr(world.agents[0], "goal_b", None)
    columns = [(movers, "p_pos"), (movers, "p_vel"), (world.landmarks, "p_pos")]
    arrays = (np.float32([getattr(each.state, name) for each in group]).reshape(-1, 2) for group, name in columns)
    return World(*arrays, np.int32(world.landmarks.index(goal) if goal else 0))


@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_each_step_gives_what_mpe2_gives(name, options):
    env = jaxrl.envs.make(name, **options)
    original = ORIGINALS[name].parallel_env(**{THEIR_NAMES.get(key, key): value for key, value in options.items()})
    assert list(env.agents) == original.possible_agents
    for agent in env.agents:
        assert env.observation_space[agent] == original.observation_space(agent)
        assert env.action_space[agent] == original.action_space(agent)
        original.action_space(agent).seed(len(agent) + int(agent[-1]))
    advance = jax.jit(functools.partial(batched.advance, env, registry.describe(env), jax.random.key(0)))
    rewards = []
    # Crowded starts bring collisions about, and wide ones the fine for leaving the arena.
    for seed, spread in enumerate([1, 0.15, 0.25, 1.2, 2.5]):
        original.reset(seed=seed)
        for entity in original.unwrapped.world.entities:
            entity.state.p_pos *= spread
        for time in range(env.max_episode_steps):
            action = {agent: original.action_space(agent).sample() for agent in env.agents}
            before = batched.Episode(world_of(original), None, None, np.int32(time))
            after, ours = jax.device_get(advance(before, action))
            obs, reward, terminated, truncated, _ = original.step(action)
            for k, agent in enumerate(env.agents):
                np.testing.assert_allclose(ours.next_obs[agent], obs[agent], atol=1e-5)
                np.testing.assert_allclose(ours.reward[k], reward[agent], atol=1e-5, rtol=1e-5)
                assert (ours.terminated, ours.truncated) == (terminated[agent], truncated[agent])
            for mine, theirs in zip(after.state, world_of(original), strict=True):
                np.testing.assert_allclose(mine, theirs, atol=1e-5)
            rewards.append(ours.reward)
        assert not original.agents
    assert (np.ptp(rewards, axis=1).max() > 0) == (name != "simple_speaker_listener"), "Nobody ever collided."


@pytest.mark.parametrize("name", ORIGINALS)
def test_episodes_start_as_those_of_mpe2_do(name):
    env, original = jaxrl.envs.make(name), ORIGINALS[name].parallel_env()
    ours = jax.device_get(jax.jit(lambda key: jax.vmap(env.reset)(jax.random.split(key, 4000))[1])(jax.random.key(0)))
    theirs = [original.reset(seed=seed)[0] for seed in range(1000)]
    for agent in env.agents:
        seen = np.array([obs[agent] for obs in theirs])
        np.testing.assert_allclose(ours[agent].std(0), seen.std(0), rtol=0.06, atol=1e-4)
        assert (abs(ours[agent].mean(0) - seen.mean(0)) <= 0.15 * seen.std(0) + 1e-4).all()


def test_the_miscoordination_game_pays_its_table_once():
    env, (rows, columns) = jaxrl.envs.make("Miscoordination"), np.indices((4, 4))
    _, _, reward, terminated, _ = env.step(None, (), {"chaser_0": rows, "chaser_1": columns})
    table = [[11, -30, 0, -30], [-30, 7, 6, -20], [0, 6, 5, 0], [-30, -20, 0, 0]]
    assert reward["chaser_0"].tolist() == reward["chaser_1"].tolist() == table and terminated


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [("simple_spread", "num_agents", 0), ("simple_spread", "local_ratio", 1.5), ("simple_tag", "num_good", 0)],
)
def test_an_impossible_option_is_refused(name, option, value):
    with pytest.raises(jaxrl.UsageError, match=f"{option}={value}"):
        jaxrl.maddpg.standard(jaxrl.envs.make(name, **{option: value}))
