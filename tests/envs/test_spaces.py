"""Every space as a record, as features and as an action."""

import functools
import json

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Sequence, Text, Tuple
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import jaxrl
from jaxrl import ppo, spaces
from jaxrl._base import records
from jaxrl.distributions import Sample
from jaxrl.spaces import encoding
from tests.support.envs import EVERYTHING, SPACES, Echo, first_of


def rows(space, batch):
    """The entries of a batch, in the dtypes of the Gymnasium `space`."""
    batch = spaces.map_leaves(lambda leaf, array: np.asarray(array, leaf.dtype), spaces.from_gymnasium(space), batch)
    return [jax.tree.map(lambda array, k=k: array[k, ...], batch) for k in range(len(jax.tree.leaves(batch)[0]))]


@pytest.mark.parametrize("name", SPACES)
def test_a_space_survives_json(name):
    record = spaces.from_gymnasium(SPACES[name])
    restored = records.decode(json.loads(json.dumps(records.encode(record, {}, ""), allow_nan=False)), {})
    assert restored == record and hash(restored) == hash(record)
    assert spaces.to_gymnasium(restored) == SPACES[name]


@pytest.mark.parametrize(
    "name", ["vector", "matrix64", "whole", "flags", "choice", "choices", "bit_grid", "named", "ordered"]
)
def test_features_are_what_gymnasium_flattens(name):
    space = SPACES[name]
    obs = first_of(space)
    features = jax.jit(encoding.encode_observation, static_argnums=0)(spaces.from_gymnasium(space), obs)
    np.testing.assert_allclose(np.concatenate(features), gymnasium.spaces.flatten(space, obs), rtol=1e-6)


def test_only_bytes_over_their_whole_range_are_divided_by_255():
    obs = np.full((1, 2, 2, 1), 51, np.uint8)
    for high, expected in [(255, 0.2), (100, 51.0)]:
        (features,) = encoding.encode_observation(spaces.from_gymnasium(Box(0, high, (2, 2, 1), np.uint8)), obs)
        np.testing.assert_allclose(features, np.full((1, 2, 2, 1), expected), rtol=1e-6)


WIDE = {
    "int32": Box(-(2**31), 2**31 - 1, (1,), np.int32),
    "uint32": Box(0, 2**32 - 1, (1,), np.uint32),
    "int64": Box(-(2**62), 2**62, (1,), np.int64),
    "odd": Box(-(2**24) - 1, 2**24 + 1, (1,), np.int32),
    "largest": Box(-np.finfo(np.float32).max, np.finfo(np.float32).max, (1,)),
    "beyond": Box(-1e300, 1e300, (1,), np.float64),
}


@pytest.mark.parametrize("action_range", [None, 1.0, 3.0])
def test_any_output_becomes_a_finite_action_of_the_space(action_range):
    space = Dict([*SPACES.items(), *WIDE.items()])
    record, outputs = spaces.from_gymnasium(space), np.float32([-1e30, -7, -1, 0, 0.49, 1, 3, 1e30])
    last = np.array(spaces.branches(record)) - 1
    sample = Sample(np.outer(outputs, np.ones(spaces.continuous_size(record), np.float32)), np.outer(outputs > 0, last))
    for action in rows(space, jax.jit(lambda sample: encoding.decode_action(record, sample, action_range))(sample)):
        for name, part in action.items():
            assert space[name].contains(part), (name, part)
            assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(part)), (name, part)


def test_an_action_range_is_stretched_over_the_bounds_and_back():
    record = spaces.from_gymnasium(Tuple([SPACES["vector"], SPACES["choice"]]))
    sample = Sample(jnp.float32([[-3, 1.5]]), jnp.int32([[2]]))
    continuous, choice = action = encoding.decode_action(record, sample, 3.0)
    np.testing.assert_allclose(continuous, [[0, 2.5]], atol=1e-6)
    assert choice.tolist() == [1]
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, atol=1e-6), encoding.encode_action(record, action, 3.0), sample
    )


@pytest.mark.parametrize(
    ("space", "words"),
    [
        (Text(5), "Text"),
        (Sequence(Discrete(2)), "Sequence"),
        (Dict({"fine": Discrete(2), "mission": Text(5)}), r"\['mission'\] is Text"),
        (Dict({}), "non-empty"),
        (Box(0, 1, (0,)), "non-empty"),
        (Discrete(2, start=2**40), "32 bits"),
        (None, "None"),
    ],
)
def test_an_unsupported_space_is_refused_by_name(space, words):
    with pytest.raises(jaxrl.UsageError, match=words):
        spaces.from_gymnasium(space)


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ({"a": np.zeros((1, 1))}, r"keys \['z', 'a'\]"),
        (np.zeros((1, 2)), "pass a dict"),
        ({"z": np.zeros(1), "a": np.zeros((1, 2))}, r"has shape \(1, 2\)"),
        ({"z": np.zeros(2), "a": np.zeros((1, 1))}, "different batch shapes"),
    ],
)
def test_an_observation_of_another_form_is_refused(value, words):
    with pytest.raises(jaxrl.UsageError, match=words):
        encoding.batch_shape(spaces.from_gymnasium(SPACES["named"]), value)


class JaxEcho(jaxrl.Env):
    observation_space = action_space = EVERYTHING
    max_episode_steps = 3

    def reset(self, key):
        return (), first_of(EVERYTHING)

    def step(self, key, state, action):
        return (), action, 0.0, False, False


def vector_env(space):
    return SyncVectorEnv([lambda: Echo(space)] * 2, autoreset_mode=AutoresetMode.SAME_STEP)


@pytest.mark.parametrize(
    "make",
    [JaxEcho, lambda: functools.partial(Echo, EVERYTHING), lambda: vector_env(EVERYTHING)],
    ids=["jax", "host", "vector"],
)
def test_every_space_is_collected_as_observation_and_as_action(make):
    network = jaxrl.Network(hidden=(4,), initial_log_std=2.0, initializer="torch", encoder="fully_connected")
    agent = ppo.standard(make(), num_envs=2, rollout_length=4, network=network)
    _, rollout = jaxrl.collect(agent, jaxrl.init(agent, jax.random.key(0)))
    obs, action, next_obs = (
        jax.tree.map(np.asarray, column) for column in (rollout.obs, rollout.action, rollout.next_obs)
    )
    for row in rows(EVERYTHING, jax.tree.map(lambda leaf: leaf.reshape(8, *leaf.shape[2:]), action)):
        assert EVERYTHING.contains(row)
    jax.tree.map(np.testing.assert_array_equal, next_obs, action)  # Also at step 2, where the episode ends.
    jax.tree.map(lambda seen, given: np.testing.assert_array_equal(seen[1:3], given[:2]), obs, action)
    jax.tree.map(lambda seen, first: np.testing.assert_allclose(seen[3, 0], first, 1e-6), obs, first_of(EVERYTHING))


@pytest.mark.parametrize("name", SPACES)
@pytest.mark.parametrize("vectorized", [False, True])
@pytest.mark.filterwarnings("ignore:.*Casting input x")  # A vector env hands a Box of no axes on as a scalar.
def test_a_host_env_gets_each_space_in_the_form_that_it_accepts(name, vectorized):
    space = SPACES[name]
    env = jaxrl.envs.make(vector_env(space) if vectorized else functools.partial(Echo, space))
    session, record = env.open(2), env.spec.action_space
    action = spaces.map_leaves(lambda leaf, x: np.array([x, x], encoding.device_dtype(leaf)), record, first_of(space))
    session.reset(0)
    for _ in range(4):
        jax.tree.map(np.testing.assert_array_equal, session.step(action)[1].next_obs, action)
