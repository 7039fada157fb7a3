"""Fitting an imported policy to an env's spaces."""

import pytest
from gymnasium import spaces as gym

from jaxrl import UsageError, spaces
from jaxrl.policies.adapt import fit_to_spaces
from tests.support.exports import UNIT, make_policy


@pytest.mark.parametrize("kind", ["observation", "action"])
@pytest.mark.parametrize("around", [lambda part: gym.Tuple([part]), lambda part: gym.Dict(arm=part)])
def test_keys_in_another_order_are_refused_at_any_depth(kind, around):
    def both_spaces(*keys):
        nested = around(gym.Dict([(key, UNIT) for key in keys]))
        return [nested, UNIT] if kind == "observation" else [UNIT, nested]

    policy = make_policy(*both_spaces("left", "right"))
    same, swapped = (map(spaces.from_gymnasium, both_spaces(*keys)) for keys in [("left", "right"), ("right", "left")])
    assert fit_to_spaces(policy, *same, "the prior").model == policy.model
    with pytest.raises(UsageError, match=f"The {kind} space of the prior is .* does not match"):
        fit_to_spaces(policy, *swapped, "the prior")
