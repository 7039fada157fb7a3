"""Replay and the best episodes, against plain Python lists."""

import collections

import jax
import numpy as np
import pytest

from jaxrl import Rollout
from jaxrl.experience.best_episodes import BestEpisodes
from jaxrl.experience.replay import Replay

add_rows, sample_rows = jax.jit(Replay.add), jax.jit(Replay.sample, static_argnums=2)
add_steps, sample_steps = jax.jit(BestEpisodes.add), jax.jit(BestEpisodes.sample, static_argnums=2)
SHAPE = (4, 2)


def empty_replay(capacity):
    return Replay(np.zeros(capacity, np.int32), np.int32(0), np.int32(0))


@pytest.mark.parametrize("capacity", [3, 11])
def test_replay_holds_the_newest_real_rows(capacity):
    draw, replay, expected = np.random.default_rng(0), empty_replay(capacity), collections.deque(maxlen=capacity)
    for rows in np.arange(1, 301, dtype=np.int32).reshape(-1, 6):
        valid = draw.random(6) < draw.choice([0, 0.5, 1])
        replay = jax.device_get(add_rows(replay, rows, valid))
        expected.extend(rows[valid])
        assert sorted(replay.rows[: replay.size]) == list(expected)


def test_replay_draws_evenly_from_what_it_holds():
    replay = add_rows(empty_replay(11), np.arange(1, 7, dtype=np.int32), np.arange(6) < 4)
    counts = np.bincount(sample_rows(replay, jax.random.key(0), 4000))
    assert counts[0] == 0
    np.testing.assert_allclose(counts[1:], [1000] * 4, atol=100)


def empty_best():
    return jax.jit(BestEpisodes.create, static_argnums=(1, 2, 3))(np.int32(0), 3, 5, SHAPE[1])


def take_in(best, steps, reward, ended, valid=True, restarted=(False, False)):
    ended, valid = (np.broadcast_to(np.asarray(flags, bool), SHAPE) for flags in (ended, valid))
    rollout = Rollout(None, None, None, None, ended, np.zeros(SHAPE, bool), valid=valid, restarted=np.array(restarted))
    steps, reward = np.reshape(np.int32(steps), SHAPE), np.broadcast_to(np.float32(reward), SHAPE)
    return jax.device_get(add_steps(best, steps, reward, rollout))


def episodes_in(best):
    kept = zip(best.returns, best.steps, best.lengths, strict=True)
    return [(total, steps[len(steps) - length :].tolist()) for total, steps, length in kept if length]


@pytest.mark.parametrize("seed", range(4))
def test_the_best_episodes_are_kept_across_rollouts_with_ties_and_negative_returns(seed):
    draw, best, finished, running = np.random.default_rng(seed), empty_best(), [], [[], []]
    for steps in np.arange(1, 161).reshape(-1, *SHAPE):
        reward, ended = draw.integers(-3, seed, SHAPE), draw.random(SHAPE) < 0.25
        best = take_in(best, steps, reward, ended)
        for place in np.ndindex(SHAPE):
            running[place[1]].append((reward[place], steps[place]))
            if ended[place]:
                rewards, own = zip(*running[place[1]], strict=True)
                finished.append((sum(rewards), list(own[-5:])))
                running[place[1]] = []
        assert episodes_in(best) == sorted(finished, key=lambda episode: episode[0])[::-1][:3]
        assert int(best.episodes) == len(finished) and best.is_empty == (not finished)


def test_an_empty_buffer_gives_zeros_and_a_filled_one_every_kept_step_alike():
    best = take_in(empty_best(), range(1, 9), -1, False)
    assert best.is_empty and not np.any(sample_steps(best, jax.random.key(0), 3000))
    best = take_in(best, range(9, 17), -1, [[1, 0], [1, 0], [0, 0], [0, 0]])
    steps, counts = np.unique(sample_steps(best, jax.random.key(0), 3000), return_counts=True)
    assert steps.tolist() == [1, 3, 5, 7, 9, 11]
    np.testing.assert_allclose(counts, 500, atol=75)


def test_neither_filler_nor_an_abandoned_episode_makes_a_return_look_better_or_worse():
    real = np.array([[1, 1], [1, 1], [0, 1], [0, 1]])
    best = take_in(empty_best(), range(1, 9), -real, False, valid=real)
    best = take_in(best, range(9, 17), -1, [[1, 1], [0, 0], [0, 0], [0, 0]], restarted=(False, True))
    assert episodes_in(best) == [(-1, [10]), (-3, [9])]
