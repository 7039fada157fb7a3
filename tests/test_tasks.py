"""The three small tasks, each played in every way that matters."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxrl import UsageError, ppo
from jaxrl.envs.jax.tasks import CueRecall, DeepSea, TwoGoals

KEY = jax.random.key(0)


@jax.jit
def play(env, keys, actions):
    """Observations from the first on, rewards, terminations and masks [episodes, steps, ...]."""

    def episode(key, actions):
        def step(state, action):
            after, obs, reward, terminated, _ = env.step(key, state, action)
            return after, (obs, reward, terminated, env.action_mask(state))

        state, first = env.reset(key)
        obs, *rest = jax.lax.scan(step, state, actions)[1]
        return jnp.concatenate([first[None], obs]), *rest

    return jax.vmap(episode)(keys, actions)


def test_one_path_in_all_finds_the_treasure_and_its_actions_depend_on_the_layout():
    paths, best = np.array(list(itertools.product([0, 1], repeat=6))), []
    for layout_seed in range(3):
        obs, rewards, terminated, _ = jax.device_get(play(DeepSea(6, layout_seed), jax.random.split(KEY, 64), paths))
        returns = rewards.sum(1)
        assert_allclose(np.sort(returns)[-2:], [0, 0.99], atol=1e-6)
        assert returns.min() == pytest.approx(-0.01 * 5 / 6)
        assert (terminated == (np.arange(6) == 5)).all()
        assert_array_equal(obs[returns.argmax(), :6], [np.diag(row) for row in np.eye(6)])
        assert not obs[:, 6].any()
        best.append(tuple(paths[returns.argmax()]))
    assert len(set(best)) == 3


def test_the_cue_shows_once_and_only_recalling_it_pays_in_full():
    keys = jax.random.split(KEY, 400)

    def answer(doors, dials):
        door = np.pad(np.broadcast_to(doors, 400)[:, None], [(0, 0), (2, 0)])
        dial = np.broadcast_to(np.reshape(dials, (-1, 1, 1)), (400, 3, 1)).astype(np.float32)
        return jax.device_get(play(CueRecall(delay=2), keys, {"door": door, "dial": dial}))

    obs, blind, terminated, masks = answer(1, 0.3)
    cue = obs[:, 0, 0]
    assert abs(cue.mean()) < 0.2
    assert (obs[:, 1:3] == [[0, 0], [0, 1]]).all()
    assert (masks == [[1, 0, 0], [1, 0, 0], [0, 1, 1]]).all()
    assert (terminated == [0, 0, 1]).all()
    assert (blind[cue > 0].sum(1).mean() + blind[cue < 0].sum(1).mean()) / 2 == pytest.approx(0.5)
    assert (answer(1 + (cue > 0), cue)[1] == [0, 0, 1]).all()
    assert (answer(0, cue)[1][:, 2] == -99.5).all()


def test_each_end_of_the_corridor_pays_its_own_reward():
    cells, rewards, terminated, _ = play(TwoGoals(), jax.random.split(KEY), np.array([[0] * 6, [1] * 6]))
    assert_array_equal(cells[1], np.arange(3, 10))
    assert_array_equal(np.argmax(terminated, 1), [2, 5])
    assert_allclose(rewards[0, :3], [0, 0, 1])
    assert_allclose(rewards[1], [0, 0, 0, 0, 0, 0.8])


@pytest.mark.parametrize(
    ("task", "name"), [(DeepSea, "size"), (CueRecall, "delay"), (TwoGoals, "near"), (TwoGoals, "far")]
)
def test_a_task_of_no_size_is_refused(task, name):
    with pytest.raises(UsageError, match=f"{name}=0"):
        ppo.standard(task(**{name: 0}))
