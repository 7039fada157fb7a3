"""Hybrid actions, a mask, memory, an image and a normaliser in one agent, on a JAX env and on the host."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrl
from jaxrl import ppo
from jaxrl.addons import ICM
from jaxrl.ppo.batch import Batch
from tests.support.addon_envs import HostPictureRecall, PictureRecall

pytestmark = pytest.mark.heavy

KEY = jax.random.key(0)
NETWORK = jaxrl.Network((16,), memory_size=16, encoder="small")
SETTINGS = {
    "num_envs": 8,
    "rollout_length": 8,
    "num_minibatches": 2,
    "network": NETWORK,
    "normalize_observations": True,
}
ENVS = {"jax": PictureRecall(), "host": HostPictureRecall}

each_env = pytest.mark.parametrize("where", ["jax", pytest.param("host", marks=pytest.mark.heavy)])


def build(where, learning_rate):
    """Episodes of 3 steps in rollouts of 8 and sequences of 4, so that each kind of boundary cuts the others."""
    return ppo.standard(ENVS[where], sequence_length=4, learning_rate=learning_rate, **SETTINGS)


@functools.cache
def trained(where):
    """A run, and the lowest reward on the way."""
    agent = build(where, 0.01)
    state, lowest = jaxrl.init(agent, KEY), 0.0
    for _ in range(100):
        state, rollout = jaxrl.collect(agent, state)
        state, _ = jaxrl.update(agent, state, rollout)
        lowest = min(lowest, np.asarray(rollout.reward).min())
    return jaxrl.Run(agent, state), lowest


@each_env
def test_the_cue_is_recalled_and_the_mask_is_never_violated(where):
    run, lowest = trained(where)
    assert lowest == 0
    assert jaxrl.evaluate(run.policy, HostPictureRecall, episodes=10).min() > 0.9


@each_env
def test_replayed_log_probabilities_equal_the_stored_ones_across_episode_ends(where):
    """With trained weights, whose choices do depend on the memory, and statistics that are still moving."""
    run, _ = trained(where)
    agent, state = run.agent.replace(learning_rate=0.0), run.state

    @jax.jit
    def stored_and_replayed(policy, rollout):
        stored = policy.distribution(rollout.obs, rollout.mask, rollout.memory)[0]
        embedding = (
            agent.objective(state)
            ._replace(policy=policy)
            .embed(policy.params, "actor", Batch(rollout, None, None, None, None))
        )
        replayed = policy.model.distribution(policy.params, embedding, rollout.mask)
        return stored.log_prob(rollout.sample), replayed.log_prob(rollout.sample)

    for _ in range(3):
        state, rollout = jaxrl.collect(agent, state)
        ended, memory = np.asarray(rollout.ended), np.asarray(rollout.memory)
        assert ended[:-1].any()
        assert (memory[1:].any(-1) == ~ended[:-1]).all()
        assert_allclose(*stored_and_replayed(agent.policy(state), rollout), atol=1e-5)
        state, metrics = jaxrl.update(agent, state, rollout)
        assert abs(metrics["approx_kl"]) < 1e-7
        assert metrics["clip_fraction"] == 0


def test_the_torch_export_solves_the_task_too(tmp_path):
    import torch

    import export

    export.save(trained("host")[0].policy, tmp_path / "policy.pt", target="torch")
    module, env = torch.jit.load(tmp_path / "policy.pt"), HostPictureRecall()
    for seed in range(6):
        (obs, info), memory, total = env.reset(seed=seed), module.initial_memory(1), 0.0
        for _ in range(3):
            tensors = {name: torch.tensor(part)[None] for name, part in obs.items()}
            action, memory = module(tensors, memory, torch.tensor(info["action_mask"])[None])
            obs, reward, _, _, info = env.step({name: part[0].detach().numpy() for name, part in action.items()})
            total += reward
        assert total > 0.9


@pytest.mark.parametrize("recipe", [ppo.mushroom, ppo.mlagents])
def test_the_other_recipes_learn_it_too_with_curiosity(recipe):
    curiosity = ICM(0.01, feature_size=2, num_layers=1)
    agent = recipe(PictureRecall(), learning_rate=0.01, addons={"curiosity": curiosity}, **SETTINGS)
    state = jaxrl.init(agent, KEY)
    for _ in range(150):
        state, metrics = jaxrl.step(agent, state)
    assert metrics["episode_return"] > 0.85
