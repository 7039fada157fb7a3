"""The traced program stays about as long when there are more action branches or more agents."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnasium import spaces
from jax.extend.core import jaxprs_in_params

import jaxrl
from jaxrl.addons import ICM, AttractionKL
from jaxrl.core import stepping


class Switches(jaxrl.Env):
    """It observes its last action, and forbids every third choice."""

    sizes: tuple[int, ...] = struct.field(pytree_node=False, default=(3,))

    @property
    def action_space(self):
        return spaces.MultiDiscrete(self.sizes)

    observation_space = action_space

    def reset(self, key):
        return (), jnp.zeros(len(self.sizes), jnp.int32)

    def step(self, key, state, action):
        return (), action, action.mean(), False, False

    def action_mask(self, state):
        return np.arange(sum(self.sizes)) % 3 > 0


def operations(jaxpr):
    """The names of all operations, once for each call of the function that they are in."""
    inner = [name for eqn in jaxpr.eqns for own in jaxprs_in_params(eqn.params) for name in operations(own)]
    return [eqn.primitive.name for eqn in jaxpr.eqns] + inner


def in_a_step(agent):
    return operations(jax.make_jaxpr(jaxrl.step)(agent, stepping.state_shapes(agent)).jaxpr)


@pytest.mark.parametrize("sizes", [(3,) * 12, (2, 3, 4, 5, 6, 30) * 2])
def test_ten_times_the_branches_add_almost_nothing_to_a_step(sizes):
    def length(sizes):
        shapes = jax.eval_shape(jaxrl.ppo.standard(Switches(sizes)).first_policy, jax.random.key(0))
        behavior = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
        addons = {"curiosity": ICM(), "kl": AttractionKL([behavior])}
        return len(in_a_step(jaxrl.ppo.standard(Switches(sizes), addons=addons)))

    assert length(sizes * 10) < 1.02 * length(sizes)


@pytest.mark.parametrize(("name", "kinds"), [("simple_spread", ["agents"]), ("simple_tag", ["good", "adversaries"])])
def test_more_agents_add_no_matrix_product_to_a_step_and_no_draw_to_the_first_state(name, kinds):
    def counts(each):
        env = jaxrl.envs.make(name, **{f"num_{kind}": each for kind in kinds})
        agent = jaxrl.maddpg.standard(env, buffer_size=256)
        at_first = operations(jax.make_jaxpr(jaxrl.init)(agent, jax.random.key(0)).jaxpr)
        return in_a_step(agent).count("dot_general"), at_first.count("random_bits")

    few, many = counts(5), counts(10)
    assert all(0 < more <= fewer for fewer, more in zip(few, many, strict=True))
