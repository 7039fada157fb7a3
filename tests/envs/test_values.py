"""What a host env returns is read as it is meant, or an error names the part and the value."""

import contextlib
import warnings

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from gymnasium.wrappers import TransformObservation

import jaxrl
from jaxrl import ppo
from tests.support.ordinary_envs import Showing


def play(make, steps=6, count=3):
    """The views and the outcomes of `count` envs."""
    env = jaxrl.envs.make(make)
    with contextlib.closing(env.open(count)) as session:
        views, outcomes = [session.reset(0)], []
        for _ in range(steps):
            view, outcome, _ = session.step(np.zeros(count, np.int32))
            views.append(view)
            outcomes.append(outcome)
    return views, outcomes


def test_a_wrapper_that_divides_bytes_by_255_is_refused_before_training():
    def make():
        env = Showing(Box(0, 255, (8, 8, 1), np.uint8), show=lambda time: np.full((8, 8, 1), 51, np.uint8))
        return TransformObservation(env, lambda obs: obs / 255, env.observation_space)

    with pytest.raises(ValueError, match=r"observation of Showing holds 0.2, which its space Box\(0, 255, .*uint8"):
        ppo.standard(make)


@pytest.mark.parametrize(
    ("part", "later", "message"),
    [
        (Box(0, 255, (1,), np.uint8), np.array([0.5]), "part 'x' of Showing's observation holds 0.5"),
        (Box(0, 255, (1,), np.uint8), np.array([300]), "holds 300"),
        (Box(0, 255, (1,), np.uint8), [-1], "holds -1"),
        (Box(0, 9, (1,), np.int64), np.array([2**32]), "holds 4.29497e"),
        (Box(0, 9, (1,), np.int32), np.array([np.nan]), "holds nan"),
        (Box(0, 1, (1,), bool), np.array([2]), "holds 2"),
        (Box(0, 1, (1,)), ["0.5"], "holds .*'0.5'.*, where a number is needed"),
        (Box(0, 1, (1,)), [None], "holds None, where a number is needed"),
        (Box(0, 1, (1,)), None, r"is None, but \(1,\) is needed"),
        (Box(0, 1, (2,)), np.zeros((1, 2)), r"has shape \(1, 2\), but \(2,\) is needed, as its space"),
        (Box(0, 1, (2,)), np.zeros(3), r"has shape \(3,\)"),
        (Discrete(3), 3, r"obs.x of Showing holds 3, which is not in its space Discrete\(3\)"),
        (Discrete(3, start=1), 0, "holds 0, which is not in its space"),
        (Discrete(3), 1.5, "holds 1.5"),
        (MultiBinary(2), [0, 2], "holds 2, which is not in its space"),
    ],
)
def test_a_value_that_stops_fitting_its_space_is_named(part, later, message):
    first = part.sample()
    with pytest.raises(ValueError, match=message):
        play(lambda: Showing(Dict(x=part), show=lambda time: {"x": later if time == 2 else first}))


@pytest.mark.parametrize(
    ("space", "value"),
    [(Box(0, 255, (2,), np.uint8), [3.0, 255.0]), (Box(0, 1, (2,)), [1, 0]), (Box(0, 1, (2,)), np.float64([1.5, -2]))],
)
def test_values_of_another_type_and_floats_a_little_outside_pass_in_silence(space, value):
    agent = ppo.standard(lambda: Showing(space, show=lambda time: value), num_envs=2, rollout_length=4)
    with warnings.catch_warnings(action="error"):
        _, rollout = jaxrl.collect(agent, jaxrl.init(agent, jax.random.key(0)))
    assert (rollout.obs == value).all()


def test_the_last_observation_of_an_episode_may_lie_outside_a_discrete_space():
    _, outcomes = play(lambda: Showing(Discrete(4), show=lambda time: time))
    assert outcomes[3].next_obs.tolist() == [4, 4, 4]


def test_floats_far_outside_their_bounds_get_one_warning():
    agent = ppo.standard(lambda: Showing(Box(0, 1, (2,)), show=lambda time: [0, 255]), num_envs=2, rollout_length=4)
    with pytest.warns(UserWarning, match=r"obs of Showing holds 255, far outside its space Box\(0.0, 1.0") as caught:
        state, _ = jaxrl.collect(agent, jaxrl.init(agent, jax.random.key(0)))
        jaxrl.collect(agent, state)
    assert len(caught) == 1


def test_whole_numbers_past_32_bits_keep_their_value():
    space, value = Box(0, 2**40, (1,), np.int64), np.int64([3_000_000_000])
    agent = ppo.standard(lambda: Showing(space, show=lambda time: value), num_envs=2, normalize_observations=True)
    state, rollout = jaxrl.collect(agent, jaxrl.init(agent, jax.random.key(0)))
    by_hand = rollout.replace(obs=np.full(rollout.obs.shape, value), next_obs=np.full(rollout.obs.shape, value))
    for given in (rollout, by_hand):
        (normalizer,) = agent.policy(jaxrl.update(agent, state, given)[0]).normalizers
        assert normalizer.mean == pytest.approx(3e9, rel=1e-5)


BUFFER, MASK, REWARD, INFO = np.zeros(1, np.float32), np.zeros(3, np.int8), np.zeros(1), {}


class Sharing(gymnasium.Env):
    """All instances write into the same arrays and the same dict. Each shows its seed."""

    action_space = Discrete(3)

    def __init__(self, nested):
        self.nested, self.observation_space = nested, Dict(x=Box(0, 9, (1,))) if nested else Box(0, 9, (1,))

    def reset(self, *, seed=None, options=None):
        self.own = self.own if seed is None else seed
        return self.step(0)[::4]

    def step(self, action):
        BUFFER[:], REWARD[:], MASK[:] = self.own, self.own, np.arange(3) == self.own
        INFO.update(action_mask=MASK, is_success=self.own)
        return {"x": BUFFER[:]} if self.nested else BUFFER[:], REWARD, self.own != 1, False, INFO


@pytest.mark.parametrize("nested", [False, True])
def test_envs_that_write_into_one_buffer_each_keep_their_own_values(nested):
    views, outcomes = play(lambda: Sharing(nested), steps=2)
    for obs in [view.obs for view in views] + [outcome.next_obs for outcome in outcomes]:
        assert jax.tree.leaves(obs)[0].tolist() == [[0], [1], [2]]
    assert all((view.mask == np.eye(3)).all() for view in views)
    assert outcomes[1].reward.tolist() == [0, 1, 2]
    np.testing.assert_array_equal(outcomes[1].episode_metrics["is_success"], [0, np.nan, 2])


class Returning(Showing):
    """`change` rewrites what its steps return."""

    def __init__(self, change):
        super().__init__(length=2)
        self.change = change

    def reset(self, *, seed=None, options=None):
        self.is_odd = self.is_odd if seed is None else seed % 2
        return super().reset(seed=seed)[0], None

    def step(self, action):
        plain = super().step(action)
        return self.change(*plain) if self.is_odd else plain


@pytest.mark.parametrize(
    "change",
    [
        lambda obs, reward, terminated, truncated, info: (obs, reward, np.array([terminated]), [truncated][0], info),
        lambda obs, reward, terminated, truncated, info: (obs, np.array([reward]), 0, np.array([[truncated]]), None),
        lambda obs, reward, terminated, truncated, info: [list(obs), 1, np.float32(0), int(truncated), {}],
        lambda obs, reward, terminated, truncated, info: (obs, reward, [terminated], [truncated], info),
    ],
)
def test_arrays_of_one_and_an_info_of_none_are_read_as_meant(change):
    _, outcomes = play(lambda: Returning(change), steps=2)
    assert [outcome.truncated.tolist() for outcome in outcomes] == [[False] * 3, [True] * 3]
    assert not any(outcome.terminated.any() for outcome in outcomes)
    assert outcomes[0].reward.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda obs, reward, *rest: (obs, np.ones(2), *rest), r"reward of Returning is array\(\[1., 1.\]\), but one"),
        (lambda obs, reward, *rest: (obs, None, *rest), "reward of Returning is None"),
        (lambda obs, reward, *rest: (obs, {"a": 1}, *rest), "reward of Returning is {'a': 1}, but one value"),
        (lambda obs, reward, *rest: (obs, reward, np.zeros(2, bool), False, {}), "each must be one bool"),
        (lambda obs, reward, *rest: (obs, reward, {"a": False}, False, {}), "each must be one bool"),
        (lambda obs, reward, *rest: (obs, reward, False, {}), r"must return \(obs, reward, terminated, truncated"),
        (lambda obs, reward, *rest: (obs, reward, False, False, [1]), "with a dict for info"),
    ],
)
def test_a_step_that_returns_something_else_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        play(lambda: Returning(change))
