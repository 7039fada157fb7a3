import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxrl._base import keys
from jaxrl.backend import packing, sharding
from jaxrl.backend.cpu import affine
from jaxrl.backend.cpu import rational_tanh as tanh
from jaxrl.core.optimizer import Optimizer
from tests.support.agents import assert_close, assert_identical

RANDOM = np.random.default_rng(0)


def test_packing_keeps_every_bit():
    rows = {
        "floats": np.float32([[[np.nan, -0.0], [1e-42, np.inf]]] * 3),
        "whole": np.int32([[-1, 2**31 - 1]] * 3),
        "flags": np.array([[True, False]] * 3),
        "bytes": np.uint8([[7, 255]] * 3),
        "wide": np.float32(RANDOM.normal(size=(3, 2, 17))),
        "empty": np.zeros((3, 2, 0), np.int32),
    }
    packed = jax.jit(lambda rows: jax.lax.map(packing.pack, rows))(rows)
    assert packed.words.shape == (3, 2, 4)
    assert_identical(packed.unpack(), rows)
    assert np.asarray(packed.unpack()["floats"]).tobytes() == rows["floats"].tobytes()


def test_counted_keys_carry_into_the_high_word():
    stored, fresh = keys.advance(jnp.array([5, 2**32 - 2], jnp.uint32), 3)
    assert jax.random.key_data(fresh).tolist() == [[5, 2**32 - 2], [5, 2**32 - 1], [6, 0]]
    assert stored.tolist() == [6, 1]


def test_draws_from_consecutive_keys_are_uniform_and_uncorrelated():
    count = 2**16
    draws = np.asarray(jax.vmap(jax.random.uniform)(keys.advance(jnp.array([0, 0], jnp.uint32), count)[1]))
    pairs = np.histogram2d(draws[::2], draws[1::2], 16, [[0, 1]] * 2)[0]
    chi_squared = ((pairs - pairs.mean()) ** 2 / pairs.mean()).sum()
    assert abs(chi_squared - 255) < 4 * np.sqrt(2 * 255)


def test_a_seed_past_32_bits_is_a_seed_of_its_own():
    assert keys.from_seed(7) == jax.random.key(7) != keys.from_seed(2**32 + 7)


def test_adam_on_a_flat_vector_is_optaxs_clipping_and_adam():
    params = expected = {"a": np.float32(RANDOM.normal(size=(3, 2))), "b": np.float32(RANDOM.normal(size=4))}
    ours, theirs = Optimizer(0.1, 2.0, 1e-5), optax.chain(optax.clip_by_global_norm(2.0), optax.adam(0.1, eps=1e-5))
    state, their_state = ours.init(params), theirs.init(params)
    for scale in (10.0, 0.01, 3.0):
        grads = jax.tree.map(lambda x, scale=scale: np.float32(scale * RANDOM.normal(size=x.shape)), params)
        params, state, _ = jax.jit(ours.step)(params, grads, state)
        updates, their_state = jax.jit(theirs.update)(grads, their_state)
        expected = optax.apply_updates(expected, updates)
    assert_close(params, expected)


@pytest.mark.parametrize("length", [100, 1536, 1031])
def test_work_in_blocks_equals_work_at_once(length):
    rows = np.float32(RANDOM.normal(size=(length, 3)))
    assert_close(sharding.sum_over_rows(lambda w, x: (w * x).sum(0), 2.0, rows), 2 * rows.sum(0))
    assert_close(sharding.map_steps(lambda w, x: w * x[..., None], 2.0, rows), 2 * rows[..., None])


@pytest.mark.parametrize(
    ("batch", "width", "sign"), [(4, 3, "reduce_sum"), (64, 3, "optimization_barrier"), (256, 8, "custom_jvp")]
)
def test_each_form_of_a_layer_has_the_values_and_both_kinds_of_derivative_of_a_plain_one(batch, width, sign):
    arrays = tuple(np.float32(RANDOM.normal(size=shape)) for shape in [(batch, 32), (32, width), (width,)])
    assert sign in str(jax.make_jaxpr(affine)(*arrays))

    def results(layer):
        gradient = jax.grad(lambda *arrays: jnp.sin(layer(*arrays)).sum(), (0, 1, 2))(*arrays)
        return gradient, jax.jvp(layer, arrays, arrays)

    assert_close(jax.jit(lambda: results(affine))(), jax.jit(lambda: results(lambda x, w, b: x @ w + b[None]))())


def test_tanh_and_its_slope_are_those_of_float64_to_rounding():
    positive = np.concatenate([np.geomspace(1e-30, 1e30, 10_000), np.linspace(0, 10, 1_000_000), [np.inf]])
    values = np.float32([*positive, *-positive])
    exact, (found, slope) = np.tanh(np.float64(values)), jax.jit(jax.vmap(jax.value_and_grad(tanh)))(values)
    np.testing.assert_allclose(found, exact, rtol=4e-7)
    np.testing.assert_allclose(slope, 1 - exact**2, atol=1e-6)
    assert abs(found).max() <= 1
    assert np.isnan(tanh(jnp.float32(np.nan)))
