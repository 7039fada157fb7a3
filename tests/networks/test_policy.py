"""`Policy` as its users call it, and fitting one to an env's spaces."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces as gym
from numpy.testing import assert_allclose, assert_array_equal

from jaxrl import UsageError, spaces
from jaxrl.normalizer import Normalizer
from jaxrl.policies.adapt import fit_to_spaces
from tests.support.parity.harness import choices
from tests.support.policies import constant_policy, random_policy

KEY = jax.random.key(0)
VECTOR, BOUNDED = spaces.Box((3,)), spaces.Box((2,), low=(0.0, -5.0), high=(1.0, 5.0))
ACTIONS = gym.Dict(
    [("turn", gym.Discrete(3, start=-1)), ("push", spaces.to_gymnasium(BOUNDED)), ("keys", gym.MultiBinary(2))]
)
OBS = np.random.default_rng(0).normal(size=(6, 3))
MEMORY = np.random.default_rng(1).normal(size=(6, 4)).astype(np.float32)
MASK = np.tile([0, 0, 1, 1, 1, 1, 0], (6, 1))


@pytest.fixture(scope="module")
def recurrent():
    return random_policy(VECTOR, spaces.from_gymnasium(ACTIONS), streams=("extrinsic",), memory_size=4, std="state")


def test_act_and_value_equal_the_network_written_out():
    normalizer = Normalizer.create((3,), clip=1.0).replace(mean=np.float32([1, 0, -1]), variance=np.float32([4, 1, 9]))
    policy = random_policy(VECTOR, BOUNDED, streams=("extrinsic", "other"))
    policy, params = policy.replace(normalizers=(normalizer,), value_scale=7.0), policy.params

    def output(body, head):
        hidden = np.tanh(np.clip((OBS - [1, 0, -1]) / [2, 1, 3], -1, 1) @ body["kernel"] + body["bias"])
        return hidden @ head["kernel"] + head["bias"]

    action, memory = policy.act(OBS)
    assert memory is None
    assert_allclose(
        action, np.clip(output(params["actor"]["dense_0"], params["action"]["mean"]), [0, -5], [1, 5]), 1e-5
    )
    assert_allclose(policy.value(OBS), 7 * output(params["critic"]["dense_0"], params["value"])[:, 0], rtol=1e-5)


@pytest.mark.parametrize("key", [None, KEY], ids=["deterministic", "sampled"])
def test_actions_are_ones_that_the_env_accepts_and_the_mask_allows(recurrent, key):
    action, _ = recurrent.act(OBS, key, MASK, MEMORY)
    assert list(action) == list(ACTIONS)
    assert all({name: part[row] for name, part in action.items()} in ACTIONS for row in range(6))
    assert (action["turn"] == 1).all()
    assert (action["keys"][:, 1] == 0).all()


def test_a_key_draws_from_the_distribution():
    acted = spaces.Tuple((spaces.Box((1,)), choices(2)))
    policy = constant_policy(VECTOR, acted, {"mean": [3], "log_std": [np.log(2)], "logits": np.log([0.2, 0.8])})
    (number, choice), _ = policy.act(np.zeros((10_000, 3)), KEY)
    assert_allclose([number.mean(), number.std(), 5 * choice.mean()], [3, 2, 4], atol=0.08)
    assert abs(np.corrcoef(number[:, 0], choice[:, 0])[0, 1]) < 0.04


def test_a_deterministic_head_ignores_the_key():
    policy = random_policy(VECTOR, BOUNDED, std="none", squash=True)
    assert_array_equal(policy.act(OBS, KEY)[0], policy.act(OBS)[0])


def test_a_row_of_zero_memory_starts_an_episode(recurrent):
    cleared = MEMORY * (np.arange(6) != 2)[:, None]
    fresh, kept, mixed = (np.asarray(recurrent.act(OBS, None, MASK, each)[1]) for each in (None, MEMORY, cleared))
    assert_allclose(mixed[2], fresh[2], atol=1e-6)
    assert_array_equal(np.delete(mixed, 2, 0), np.delete(kept, 2, 0))
    assert not np.allclose(fresh, kept, atol=1e-2)
    assert_allclose(recurrent.value_and_memory(OBS, MEMORY)[1], kept, atol=1e-6)


def test_a_policy_works_under_jit_and_vmap(recurrent):
    def act(policy, *arrays):
        return policy.act(arrays[0], None, *arrays[1:])

    both = jax.tree.map(lambda leaf: np.stack([0 * leaf, leaf]), recurrent)
    by_policy = jax.jit(jax.vmap(act, (0, None, None, None)))(both, OBS, MASK, MEMORY)
    by_row = jax.jit(jax.vmap(act, (None, 0, 0, 0)))(recurrent, OBS, MASK, MEMORY)
    for result in (jax.tree.map(lambda leaf: np.asarray(leaf)[1], by_policy), by_row):
        jax.tree.map(lambda *pair: assert_allclose(*pair, atol=1e-5), result, act(recurrent, OBS, MASK, MEMORY))


def test_acting_multiplies_in_full_precision_unless_the_caller_has_chosen():
    policy = random_policy(VECTOR, BOUNDED, streams=("extrinsic",))

    def precisions():
        text = jax.jit(lambda obs: (policy.act(obs)[0], policy.value(obs))).lower(jnp.zeros((1, 3))).as_text()
        return {"HIGHEST" in line for line in text.splitlines() if "dot_general" in line}

    assert precisions() == {True}
    with jax.default_matmul_precision("tensorfloat32"):
        assert precisions() == {False}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"obs": OBS[:, :2]}, r"obs has shape \(6, 2\)"),
        ({"mask": MASK[:, :3]}, r"mask has shape \(6, 3\), but \(6, 7\) is needed"),
        ({"memory": MEMORY[None]}, r"memory has shape \(1, 6, 4\), but \(6, 4\) is needed"),
        ({"key": 3}, r"pass jax.random.key\(3\)"),
    ],
)
def test_a_wrong_argument_is_refused_by_name(recurrent, arguments, message):
    with pytest.raises(UsageError, match=message):
        recurrent.act(**{"obs": OBS} | arguments)


def test_what_a_policy_does_not_have_is_refused():
    policy = random_policy(VECTOR, BOUNDED)
    with pytest.raises(UsageError, match="no discrete actions"):
        policy.act(OBS, mask=MASK)
    with pytest.raises(UsageError, match="A memory was given"):
        policy.act(OBS, memory=MEMORY)
    with pytest.raises(UsageError, match="no state-value critic"):
        policy.value(OBS)


UNIT = spaces.Box((2,), low=(-1.0,), high=(1.0,))
PIXELS, SHADES, LEVELS = (
    spaces.Box((2, 2, 1), dtype, (0,), (high,)) for dtype, high in [("uint8", 255), ("float32", 1), ("float32", 255)]
)


def test_a_policy_in_unit_actions_takes_the_envs_bounds():
    policy = random_policy(VECTOR, UNIT, squash=True)
    fitted = fit_to_spaces(policy, VECTOR, BOUNDED, "it")
    assert_allclose(fitted.act(OBS)[0], [0.5, 0] + [0.5, 5] * policy.act(OBS)[0], atol=1e-6)


def test_a_policy_on_an_unbounded_vector_reads_choices_as_one_hot():
    policy = random_policy(VECTOR, BOUNDED)
    fitted = fit_to_spaces(policy, spaces.Discrete((3,), (5,)), BOUNDED, "it")
    assert_array_equal(fitted.act(np.array([5, 6, 7]))[0], policy.act(np.eye(3))[0])


def test_pixels_stand_in_for_shades_between_zero_and_one():
    policy, pixels = random_policy(SHADES, BOUNDED), np.uint8([0, 51, 102, 255]).reshape(1, 2, 2, 1)
    assert_allclose(fit_to_spaces(policy, PIXELS, BOUNDED, "it").act(pixels)[0], policy.act(pixels / 255)[0], 1e-6)


@pytest.mark.parametrize(
    ("kind", "own", "wanted"),
    [
        ("observation", VECTOR, spaces.Box((4,))),
        ("observation", LEVELS, PIXELS),
        ("observation", PIXELS, LEVELS),
        ("observation", spaces.Discrete((3,), (0,)), spaces.Discrete((3,), (1,))),
        ("observation", spaces.Dict(("a", "b"), (VECTOR,) * 2), spaces.Dict(("b", "a"), (VECTOR,) * 2)),
        ("action", choices(2, 3), choices(3, 2)),
        ("action", UNIT, choices(2)),
        ("action", BOUNDED, UNIT),
        ("action", UNIT, BOUNDED),  # Its outputs are in the env's units, and would not be stretched.
    ],
)
def test_spaces_that_would_change_the_meaning_of_a_policy_are_refused(kind, own, wanted):
    own, wanted = (((space, UNIT) if kind == "observation" else (VECTOR, space)) for space in (own, wanted))
    with pytest.raises(UsageError, match=f"The {kind} space of the prior is .* does not match"):
        fit_to_spaces(random_policy(*own), *wanted, "the prior")
