"""The env checker names each usual mistake, and nothing in a sound env."""

import itertools
import re

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.envs import check

FIXED_KEY = jax.random.key(1)


class Walk(jaxrl.Env):
    """Moves by 1 or 2 until it reaches 6."""

    observation_space = gymnasium.spaces.Box(0, 7, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, key):
        return jnp.zeros(1), jnp.zeros(1)

    def step(self, key, x, action):
        x = x + 1 + action
        return x, x, -1.0, x[0] >= 6, False


def findings(steps=8, **attributes):
    return check(type("Faulty", (Walk,), attributes), steps)


def assert_found(found, *patterns):
    assert len(found) == len(patterns), found
    for pattern in patterns:
        assert any(re.search(pattern, line) for line in found), (pattern, found)


def test_a_sound_env_with_masks_and_a_key_in_its_state_has_no_findings():
    def reset(self, key):
        return key, jnp.zeros(1)

    def step(self, _, key, action):
        key, draw_key = jax.random.split(key)
        return key, jax.random.uniform(draw_key, (1,)), jnp.where(action == 0, jnp.nan, 0.0), False, False

    assert not findings(reset=reset, step=step, action_mask=lambda self, state: jnp.arange(2), max_episode_steps=99)


def test_an_env_that_cannot_be_traced_gives_that_one_finding():
    assert_found(findings(reset=lambda self, key: (jnp.zeros(1), jnp.zeros(2))), r"shape \(2,\), but \(1,\)")
    assert_found(
        findings(
            reset=lambda self, key: (jnp.zeros(1, int), jnp.zeros(1)),
            step=lambda self, key, x, action: (x + 0.5, x, 0, False, False),
        ),
        "int32.* after reset but float32",
    )


def test_wrong_values_are_named_with_their_part_and_their_step():
    def step(self, key, x, action):
        return x + 1, {"z": x + 1, "a": jnp.sqrt(1 - x)}, action + 1 / (x[0] - 3), False, False

    found = findings(
        observation_space=gymnasium.spaces.Dict([("z", Walk.observation_space), ("a", Walk.observation_space)]),
        reset=lambda self, key: (jnp.zeros(1), {"z": jnp.zeros(1), "a": jnp.zeros(1)}),
        step=step,
        action_mask=lambda self, x: jnp.full(2, x[0] != 4),
    )
    assert_found(
        found,
        r"^obs\['z'\] leaves Box\(0.0, 7.0.*\(8, first at step 8\)",
        r"^obs\['a'\] is not finite \(nan, first at step 3\)",
        r"reward is not finite \(inf, first at step 4\)",
        r"mask allows too few choices \(0, first at step 5\)",
        "No episode ended in 8 steps",
    )


def test_silent_casts_an_ignored_action_and_a_time_limit_that_terminates_are_found():
    def step(self, key, x, action):
        return (x + 1).astype(jnp.int32), x + 0.5, 0.0, x == 49, False

    found = findings(50, observation_space=gymnasium.spaces.Discrete(49), reset=lambda self, key: (0.0, 0), step=step)
    assert_found(
        found,
        "state is float32 after reset but int32 after step",
        "obs holds floats, which are cut to its space's int64",
        r"obs leaves Discrete\(49\) \(49, first at step 50\)",
        "step ignores its action",
        "terminated after exactly 50 steps",
    )


def test_a_fixed_key_is_found_also_beneath_jit():
    draw = jax.jit(lambda key: jax.random.uniform(jax.random.key(0), (1,)))

    def step(self, key, x, action):
        return x, jax.random.uniform(FIXED_KEY, (1,), maxval=1.0 + action), 0.0, True, False

    found = findings(reset=lambda self, key: (draw(key), draw(key)), step=step)
    assert_found(found, "reset draws random numbers but ignores its key", "step draws random numbers but ignores")


def test_numpy_randomness_and_python_counters_are_found():
    rng, calls = np.random.default_rng(0), itertools.count()
    found = findings(
        reset=lambda self, key: (jnp.zeros(1), jnp.float32(rng.uniform(size=1))),
        step=lambda self, key, x, action: (x, x, action + next(calls), True, False),
    )
    assert_found(found, "reset differs from one trace to the next", "step differs from one trace to the next")


def test_a_host_env_is_referred_to_gymnasiums_checker():
    with pytest.raises(jaxrl.UsageError, match="env_checker"):
        check("gymnasium:CartPole-v1")


@pytest.mark.heavy
@pytest.mark.parametrize("env", ["Pendulum-v1", "CueRecall", "simple_speaker_listener"])
def test_built_in_envs_have_no_findings(env):
    assert check(env, 300) == []
