"""What every exported module promises, in Python and in TorchScript."""

import copy
import json
import pickle

import jax
import numpy as np
import pytest
import torch
from gymnasium import spaces as gym

import export
from export.formats import torchscript
from jaxrl.core import targets
from tests.support.exports import LOPSIDED, UNIT, assert_close, make_policy, make_team, observe
from tests.support.samples import SUFFIXES, entries, sample

each_target = pytest.mark.parametrize("target", SUFFIXES)
OBS = torch.tensor(np.random.default_rng(0).normal(size=(7, 5)), dtype=torch.float32)


def inputs(target, policy):
    obs = [torch.tensor(observe(member)) for member in targets.members(policy)]
    return obs if target == "maddpg" else obs[0]


def both(policy, target):
    """The module, and the same after a way through a TorchScript file."""
    module = export.to_torch(policy, target)
    return module, torchscript.reload(torchscript.write(module, "{}"))


def seeded(call, modules):
    for module in modules:
        torch.manual_seed(0)
        yield call(module)


@each_target
def test_statistics_and_outputs_stay_fixed_in_training_mode(target):
    obs = inputs(target, sample(target))
    for module in both(sample(target), target):
        before = copy.deepcopy(module.state_dict()), module(obs)
        module.train()
        for _ in range(50):
            module(jax.tree.map(torch.zeros_like, obs))
        assert_close((module.state_dict(), module(obs)), before, tolerance=0)


@each_target
def test_a_module_is_differentiable_copies_moves_and_shares_no_memory(target):
    policy = jax.tree.map(jax.numpy.asarray, sample(target))
    kept, state = jax.tree.map(np.array, policy), torch.get_rng_state()
    module, obs = export.to_torch(policy, target), inputs(target, policy)
    assert torch.equal(state, torch.get_rng_state())
    assert_close(pickle.loads(pickle.dumps(module))(obs), module(obs), tolerance=0)
    sum(output.sum() for output in jax.tree.leaves(module(obs))).backward()
    assert next(x for x in module.parameters() if x.ndim == 2).grad.any()
    for tensor in module.state_dict().values():
        tensor.zero_()
    assert_close(policy, kept, tolerance=0)
    outputs = module.to("meta")(jax.tree.map(lambda x: x.to("meta"), obs))
    assert all(output.is_meta for output in jax.tree.leaves(outputs))


@each_target
def test_a_torchscript_file_describes_its_forward(target, tmp_path):
    path, obs = tmp_path / "script.pt", inputs(target, sample(target))
    export.save(sample(target), path, target, "torchscript")
    said = json.loads(next(data for name, data in entries(path).items() if name.endswith("jaxrl.json")))
    for side, tensors in [("inputs", obs), ("outputs", torchscript.reload(path.read_bytes())(obs))]:
        found = [("float32", ["batch", tensor.shape[1]]) for tensor in jax.tree.leaves(tensors)]
        assert [(port["dtype"], port["shape"]) for port in said[side]] == found


@pytest.mark.parametrize("action", [LOPSIDED, gym.Discrete(3)], ids=["gaussian", "boltzmann"])
def test_mushrooms_tensor_methods_are_scripted(action):
    def call(module):
        drawn = module.draw_action_t(OBS)
        return drawn, module.log_prob_t(OBS, drawn), module.entropy_t(OBS), module.value_t(OBS)

    assert_close(*seeded(call, both(make_policy(action=action, clip=3.0), "mushroom")))


@pytest.mark.parametrize(
    "settings", [{}, {"action": gym.Discrete(3)}, {"squash": True}, {"squash": True, "std": "none"}]
)
def test_pytorchrls_methods_are_scripted(settings):
    def call(module):
        states = module.actor_initial_states(OBS)
        drawn = module.get_action(*states)[:5]
        scores = module.get_q_scores(*states, drawn[0]) if "squash" in settings else module.get_value(*states)
        return drawn, module.evaluate_actions(*states, drawn[0])[:2], {k: x for k, x in scores.items() if k != "rhs"}

    assert_close(*seeded(call, both(make_policy(**settings), "pytorchrl")))


def test_the_gaussian_policys_methods_are_scripted_and_take_any_leading_axes():
    def call(module):
        action, log_prob = module.act(OBS, True, True)
        assert_close(module.get_log_prob_from_obs_action_pairs(action, OBS), log_prob, tolerance=1e-4)
        single, stacked = (module.act(obs, False, True) for obs in (OBS[0], OBS[None]))
        assert_close(single, tuple(part[0, 0] for part in stacked))
        return action, log_prob, single, module.get_mean_logstd_from_logits(module(OBS))

    assert_close(*seeded(call, both(sample("policies"), "policies")))


def test_a_policys_own_optimiser_trains_it():
    module = export.to_torch(make_policy(activation="relu", std="none"), "policies")
    losses = []
    for _ in range(3):
        module.optim.zero_grad()
        losses.append(module.act(OBS).square().mean())
        losses[-1].backward()
        module.optim.step()
    assert losses[0] > losses[1] > losses[2] and module.device.type == "cpu" and module.act_space == LOPSIDED


@pytest.mark.parametrize("action", [UNIT, gym.Discrete(3)], ids=["continuous", "discrete"])
def test_exploring_teams_are_scripted(action):
    def call(module):
        obs = [OBS[:, :4], OBS[:, :3]]
        module.scale_noise(2.0)
        drawn = [module.step(obs, explore=True) for _ in range(3)]
        module.reset_noise()
        return drawn, module.step(obs, True), module.nagents

    assert_close(*seeded(call, both(make_team(action), "maddpg")))


def test_a_deployed_actor_gives_only_the_action_and_in_bounds():
    policy = make_policy(std="state", squash=True)
    for module in both(policy, "pytorchrl"):
        action = module(30 * OBS).numpy(force=True)
        assert_close(action, policy.act(30 * OBS.numpy())[0])
        assert action.shape == (7, 2) and all(map(LOPSIDED.contains, action))
