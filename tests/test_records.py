"""Descriptions as JSON, the base of users' parts, the checks on arguments, and the 64-bit counter."""

import dataclasses
import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import jaxrl
from jaxrl._base import checks, records
from jaxrl._base.parts import Part
from jaxrl.addons import ICM
from jaxrl.schedules import Linear


def through_json(value):
    arrays = {}
    return records.decode(json.loads(json.dumps(records.encode(value, arrays, "x"), allow_nan=False)), arrays)


@pytest.mark.parametrize(
    "value",
    [
        Linear(3e-4),
        jaxrl.Network(hidden=(3,), memory_size=2),
        {"curiosity": ICM(strength=0.02)},
        {"type": "linear", "start": (1, None, "é", True, -math.inf, 2**70)},
    ],
)
def test_a_description_survives_json(value):
    assert through_json(value) == value


def test_arrays_keep_their_values_whatever_their_names():
    value = {"a/b": np.float32([1]), "a": {"b": np.float32([2])}, "": (np.int32([[3]]),)}
    jax.tree.map(np.testing.assert_array_equal, through_json(value), value)


def test_a_float32_is_stored_by_its_shortest_digits():
    assert records.encode(jnp.float32(0.99), {}, "") == 0.99


def test_a_users_own_object_is_stored_by_name_and_never_rebuilt():
    stored = records.encode(Coil(2.0), {}, "")
    assert stored["fields"]["stiffness"] == 2.0
    with pytest.raises(records.CustomPartError, match="'Coil' is your own code"):
        records.decode(stored, {})


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ({"type": "os.system"}, "Unknown type 'os.system'"),
        ({"type": ["linear"]}, "Unknown type"),
        ({"type": None}, "Unknown type"),
        ({"type": "linear"}, "linear needs the setting 'start'"),
        ({"type": "linear", "start": 1, "ends": 0}, "did you mean 'end'"),
        ({"type": "array", "path": "missing"}, "stored array is incomplete"),
        ({"type": "dict"}, "stored dict is incomplete"),
        ({"type": "float", "value": "much"}, "stored float is incomplete"),
    ],
)
def test_a_damaged_description_is_refused(data, words):
    with pytest.raises(jaxrl.UsageError, match=words):
        records.decode(data, {})


class Coil(Part):
    stiffness: float = 1.0
    turns: int = 3
    limit: int | None = None
    label: "str | None" = None
    shape: tuple = struct.field(pytree_node=False, default=(2,))

    def __post_init__(self):
        checks.number("stiffness", self.stiffness)


def test_sizes_and_names_are_static_and_coefficients_are_leaves():
    coil = Coil(limit=7, label="left")
    assert jax.tree.leaves(coil) == [1.0]
    assert jax.tree.structure(coil.replace(stiffness=5.0)) == jax.tree.structure(coil)
    assert jax.tree.structure(coil.replace(turns=4)) != jax.tree.structure(coil)


def test_a_part_is_checked_when_made_or_replaced_but_not_when_jax_rebuilds_it():
    with pytest.raises(jaxrl.UsageError, match="stiffness=-1"):
        Coil().replace(stiffness=-1)
    assert jax.tree.map(lambda leaf: -leaf, Coil()).stiffness == -1


def test_a_part_is_frozen_and_suggests_a_misspelt_field():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Coil().turns = 4
    with pytest.raises(TypeError, match="did you mean 'turns'"):
        Coil(turn=4)


def test_a_plain_attribute_in_a_subclass_is_a_new_default():
    class Stiff(Coil):
        stiffness = 9.0

    assert jax.tree.leaves(Stiff()) == [9.0] and Stiff(stiffness=2.0).stiffness == 2.0


def test_a_field_of_a_static_kind_stays_static_with_a_new_default():
    class Tall(Coil):
        shape = (5,)

    assert jax.tree.leaves(Tall()) == [1.0] and Tall().shape == (5,)


@pytest.mark.parametrize("value", [0, -1, 1.5, True, "3", None, math.inf, math.nan, np.ones(2)])
def test_what_is_no_count_is_refused(value):
    with pytest.raises(jaxrl.UsageError, match="size="):
        checks.count("size", value)


@pytest.mark.parametrize("value", [-0.1, 1.1, True, "0.5", None, math.nan, 10**400])
def test_what_is_no_fraction_is_refused(value):
    with pytest.raises(jaxrl.UsageError, match="gamma="):
        checks.number("gamma", value, high=1)


def test_a_checked_value_comes_back_in_its_canonical_type():
    found = checks.count("n", 5e5), checks.number("x", np.int64(2)), checks.choice("kind", "ReLU", ["relu"])
    assert [(value, type(value)) for value in found] == [(500_000, int), (2.0, float), ("relu", str)]
