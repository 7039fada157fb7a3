"""A team whose agents are stacked trains as it does when each agent is computed by itself."""

import jax
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl import MultiAgentPolicy, Network, maddpg
from jaxrl.addons import AttractionKL
from jaxrl.backend import stacking
from tests.support.teams import policy_of

SIZES = {"num_envs": 2, "rollout_length": 4, "update_period": 4, "buffer_size": 16, "batch_size": 8}
PLAIN = SIZES | {"optimizer": optax.sgd(0.1)}  # Adam would turn the rounding of a zero gradient into a whole step.


def mixed_team():
    """Two kinds of agent, and two kinds of critic that alternate."""
    env = jaxrl.envs.make("simple_tag", num_adversaries=4, num_good=2, continuous_actions=True)
    critics = ["maddpg", "ddpg", "maddpg", "ddpg", "maddpg", "maddpg"]
    return maddpg.standard(env, critics=critics, network=Network(hidden=(8,), batch_norm=True), **PLAIN)


def permuted_team_with_a_term_for_some():
    settings = PLAIN | {"network": Network(hidden=(8,)), "permutations": 2}
    blank, random = policy_of(maddpg.standard("simple_spread", **settings))["agent_0"], np.random.default_rng(0)
    weights = [jax.tree.map(lambda x: random.normal(size=x.shape).astype(np.float32), blank.params) for _ in range(2)]
    behavior = MultiAgentPolicy(("agent_0", "agent_2"), tuple(blank.replace(params=own) for own in weights))
    return maddpg.standard("simple_spread", addons={"kl": AttractionKL([behavior])}, **settings)


@pytest.mark.heavy
@pytest.mark.parametrize("build", [mixed_team, permuted_team_with_a_term_for_some])
def test_stacking_changes_neither_the_first_weights_nor_the_update(build, monkeypatch):
    def trained(most_unstacked):
        monkeypatch.setattr(stacking, "MOST_UNSTACKED_ON_A_CPU", most_unstacked)
        jax.clear_caches()
        first = jaxrl.init(agent, jax.random.key(0))
        step = jax.jit(jaxrl.step, compiler_options={"xla_backend_optimization_level": 0})
        return first.learners, step(agent, first)

    agent = build()
    (first, after), (expected_first, expected) = trained(1), trained(6)
    jax.clear_caches()
    assert int(after[0].rounds) == 2
    jax.tree.map(np.testing.assert_array_equal, first, expected_first)
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, rtol=1e-4, atol=1e-5), after, expected)


@pytest.mark.parametrize("widths", [[2] * 5, [2, 1, 3, 2, 2], [0] * 5])
def test_a_joined_array_is_split_in_order(widths):
    joined = np.arange(3 * sum(widths)).reshape(3, sum(widths))
    parts = jax.jit(lambda x: stacking.split(x, widths))(joined)
    assert [part.tolist() for part in parts] == [part.tolist() for part in np.split(joined, np.cumsum(widths)[:-1], 1)]
