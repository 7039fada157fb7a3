"""The description of a network, and the model that it builds for given spaces."""

import copy
import pickle

import flax.linen as nn
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxrl import Network, UsageError, spaces
from jaxrl._base import records
from jaxrl.distributions import Sample
from jaxrl.networks import Model
from jaxrl.networks.spec import SMALLEST_SIDE
from tests.support.parity.harness import choices

KEY = jax.random.key(0)
VECTOR, BOUNDED = spaces.Box((5,)), spaces.Box((2,), low=(0.0, -5.0), high=(1.0, 5.0))


def shapes(model):
    return jax.tree.map(np.shape, jax.eval_shape(model.init, KEY))


def test_fields_that_were_left_out_take_a_recipes_defaults_also_in_a_copy():
    network = Network(memory_size=8, activation="tanh")
    for each in (network, copy.deepcopy(network), pickle.loads(pickle.dumps(network))):
        assert each.with_defaults(hidden=(3,), activation="relu") == Network((3,), "tanh", 8)


def test_a_network_survives_json_and_is_hashable():
    network = Network([8, 4], "ReLU", critic_hidden=[2], action_range=3)
    assert {records.decode(records.encode(network, {}, ""), {})} == {network}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"memory_size": 7}, "memory_size=7 must be even.*try 8"),
        ({"memory_size": -2}, "memory_size=-2"),
        ({"hidden": 64}, r"hidden=64 must list"),
        ({"hidden": (64, 0)}, r"hidden\[1\]=0"),
        ({"activation": "rellu"}, "did you mean 'relu'"),
        ({"encoder": "nature"}, "did you mean 'nature_cnn'"),
        ({"memory": 8}, "did you mean 'memory_size'"),
        ({"shared_critic": True, "critic_hidden": (8,)}, "critic_hidden needs a critic with its own body"),
        ({"inverse_temperature": 0}, "inverse_temperature=0 must be above 0"),
        ({"body": np.tanh}, "must be a flax.linen module"),
    ],
)
def test_a_bad_field_is_refused_by_name(settings, message):
    with pytest.raises(UsageError, match=message):
        Network(**settings)


@pytest.mark.parametrize(("encoder", "side"), SMALLEST_SIDE.items())
def test_an_encoder_takes_its_smallest_image_and_refuses_a_smaller_one(encoder, side):
    def model(height):
        return Model(spaces.Box((height, side + 1, 2)), choices(2), Network((4,), encoder=encoder))

    assert min(shapes(model(side))["actor"]["encoder_0"]["dense"]["kernel"][:2]) == 1
    if side > 1:
        with pytest.raises(UsageError, match=f"too small for encoder='{encoder}', which needs sides of {side}"):
            model(side - 1)


@pytest.mark.parametrize(
    ("side", "encoder"), [(84, "nature_cnn"), (20, "simple"), (10, "small"), (2, "fully_connected")]
)
def test_an_image_gets_the_largest_encoder_that_it_fits(side, encoder):
    assert Network().encoder_for((side, 100, 3)) == encoder


def test_a_squash_needs_bounds():
    with pytest.raises(UsageError, match="squash=True needs bounded actions"):
        Model(VECTOR, VECTOR, Network(squash=True))


@pytest.mark.parametrize(
    ("observed", "network", "shared"),
    [
        (VECTOR, Network(), False),
        (VECTOR, Network(memory_size=4), True),
        (spaces.Box((4, 4, 1)), Network(), True),
        (VECTOR, Network(memory_size=4, critic_hidden=(3,)), False),
        (VECTOR, Network(shared_critic=True), True),
    ],
)
def test_the_critic_shares_the_body_with_memory_or_images_unless_told_otherwise(observed, network, shared):
    assert ("critic" not in shapes(Model(observed, choices(2), network))) == shared


def test_starting_weights_are_orthogonal_with_the_customary_gains():
    params = jax.jit(Model(VECTOR, BOUNDED, Network((4,), initial_log_std=-1)).init)(KEY)
    for layer, gain in [(params["actor"]["dense_0"], 2**0.5), (params["action"]["mean"], 0.01), (params["value"], 1)]:
        assert_allclose(np.linalg.svd(np.asarray(layer["kernel"]))[1], gain, rtol=1e-5)
        assert not np.any(layer["bias"])
    assert_allclose(params["action"]["log_std"], [-1, -1])
    assert not np.allclose(params["actor"]["dense_0"]["kernel"], params["critic"]["dense_0"]["kernel"])


@pytest.mark.parametrize(
    ("network", "expected"),
    [
        (Network(), [[0.5, -0.5], [1, -5]]),
        (Network(action_range=3), [[0.5 + 0.5 / 6, -2.5 / 3], [1, -5]]),
        (Network(squash=True), [[0.5 + 0.5 * np.tanh(0.5), -5 * np.tanh(0.5)], [1, -5]]),
    ],
)
def test_a_sample_becomes_an_action_within_the_bounds_and_back(network, expected):
    model, sample = Model(VECTOR, BOUNDED, network), Sample(np.array([[0.5, -0.5], [30, -30]]), np.zeros((2, 0), int))
    assert_allclose(jax.jit(model.to_action)(sample), expected, rtol=1e-6)
    recovered = jax.jit(model.to_sample)(np.array(expected)).continuous
    assert_allclose(recovered[0], [0.5, -0.5], rtol=1e-5)
    assert np.isfinite(recovered).all()


def test_a_users_module_sees_the_structure_of_the_space_with_one_batch_axis():
    class Joined(nn.Module):
        @nn.compact
        def __call__(self, obs):
            assert obs["image"].shape[1:] == (2, 2, 1)
            return nn.Dense(3)(obs["image"].sum((1, 2)) + obs["vector"])

    space = spaces.Dict(("vector", "image"), (VECTOR, spaces.Box((2, 2, 1))))
    model = Model(space, choices(2), Network(body=Joined(), memory_size=4))
    features = np.zeros((6, 7, 5), np.float32), np.zeros((6, 7, 2, 2, 1), np.float32)
    embedding, memory = jax.eval_shape(lambda: model.embed(model.init(KEY), "actor", features))
    assert (embedding.shape, memory.shape) == ((6, 7, 2), (6, 7, 4))


def test_a_users_module_with_state_is_refused():
    with pytest.raises(UsageError, match="batch_stats"):
        shapes(Model(VECTOR, choices(2), Network(body=nn.BatchNorm(use_running_average=False))))
