"""A policy for several agents, and each of its actors in PyTorch."""

import jax
import numpy as np
import pytest
import torch

import export
import jaxrl
from jaxrl import MultiAgentPolicy, Network, UsageError, maddpg
from tests.support.teams import NAMES, Clock, on_clock, policy_of

CHOOSERS = policy_of(on_clock(env=Clock(discrete=True)))
OBS = {name: np.random.default_rng(k).normal(0, 5, (40, 1)).astype(np.float32) for k, name in enumerate(NAMES)}


def test_a_team_acts_as_its_members_do_also_under_jit():
    actions, memory = jax.jit(MultiAgentPolicy.act)(CHOOSERS, OBS)
    assert list(CHOOSERS) == list(NAMES) and memory is None
    for name in NAMES:
        np.testing.assert_array_equal(actions[name], CHOOSERS[name].act(OBS[name])[0])


def test_a_team_is_made_from_lists_too_and_needs_one_name_for_each_policy():
    again = MultiAgentPolicy(list(NAMES), list(CHOOSERS.policies))
    assert jax.tree.structure(again) == jax.tree.structure(CHOOSERS)
    for names in (["a", "b"], ["a", "b", "a"]):
        with pytest.raises(UsageError, match="There are 3 policies for the agents"):
            MultiAgentPolicy(names, CHOOSERS.policies)


def test_equal_agents_draw_different_actions():
    twins = MultiAgentPolicy(("a", "b"), (jax.tree.map(np.zeros_like, CHOOSERS["a"]),) * 2)
    actions, _ = twins.act(dict.fromkeys("ab", OBS["a"]), jax.random.key(0))
    assert (actions["a"] != actions["b"]).any()


def test_a_joined_mask_is_in_the_order_of_the_agents():
    actions, _ = CHOOSERS.act(OBS, mask=np.tile(np.eye(3).ravel(), (40, 1)))
    assert [set(actions[name]) for name in NAMES] == [{0}, {1}, {2}]


def test_a_wrong_name_or_observation_is_refused():
    with pytest.raises(KeyError, match="no agent 'd'"):
        CHOOSERS["d"]
    with pytest.raises(UsageError, match=r"pass a dict with keys \['c', 'a', 'b'\]"):
        CHOOSERS.act(OBS["a"])
    with pytest.raises(UsageError, match="mask must be a dict with keys among"):
        CHOOSERS.act(OBS, mask={"d": None})


@pytest.mark.heavy
@pytest.mark.parametrize("continuous", [False, True])
def test_each_actor_exports_alone(continuous, tmp_path):
    env = jaxrl.envs.make("simple_speaker_listener", continuous_actions=continuous)
    team = policy_of(maddpg.standard(env, network=Network(hidden=(8,), batch_norm=continuous)))
    for name in team:
        policy = team[name].replace(normalizers=jax.tree.map(abs, team[name].normalizers))
        export.save(policy, tmp_path / f"{name}.pt", target="torch")
        obs = np.random.default_rng(0).normal(size=(20, *env.observation_space[name].shape)).astype(np.float32)
        with torch.no_grad():
            action = torch.jit.load(tmp_path / f"{name}.pt")(torch.tensor(obs)).numpy()
        np.testing.assert_allclose(action, policy.act(obs)[0], atol=1e-5)
        assert all(map(env.action_space[name].contains, action))
