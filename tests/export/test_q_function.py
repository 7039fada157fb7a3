"""A policy of SAC or TD3 carries its Q-networks. A file has them in the right units, or no trace of them."""

import flax.linen as nn
import jax
import numpy as np
import pytest
import torch

import export
from export import folding
from jaxrl import UsageError
from tests.support.exports import HYBRID, IMAGE, LOPSIDED, UNIT, VECTOR, assert_close, observe, tensors
from tests.support.q_functions import q_values, target_actor, unit_actions, with_q_function

heavy = pytest.mark.heavy


class Own(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return nn.tanh(nn.Dense(4)(obs))


def with_broken_critics(policy):
    return policy.replace(q_function=jax.tree.map(lambda array: np.nan * array, policy.q_function))


@pytest.mark.parametrize(
    ("name", "target", "network"),
    [
        ("policy.onnx", "torch", {}),
        ("policy.onnx", "sb3", {}),
        ("policy.pt", "policies", {}),
        pytest.param("policy.onnx", "torch", {"body": Own()}, marks=heavy),
        pytest.param("policy.onnx", "mlagents", {"activation": "swish"}, marks=heavy),
        pytest.param("policy.pt", "mlagents", {"activation": "swish"}, marks=heavy),
    ],
)
def test_a_file_without_room_for_critics_is_that_of_the_actor_alone(name, target, network, tmp_path):
    policy = with_broken_critics(with_q_function(VECTOR, UNIT, clip=np.inf, **network))
    both = policy, policy.replace(q_function=None)
    assert len({export.save(each, tmp_path / name, target).path.read_bytes() for each in both}) == 1


@heavy
@pytest.mark.parametrize("name", ["policy.pt", "policy.pt2"])
def test_a_program_of_the_torch_target_has_only_the_weights_of_the_actor(name, tmp_path):
    policy = with_broken_critics(with_q_function())
    path = export.save(policy, tmp_path / name).path
    module = torch.jit.load(path) if name == "policy.pt" else torch.export.load(path).module()
    assert sum(x.numel() for x in module.parameters()) == sum(x.size for x in jax.tree.leaves(policy.params))


@pytest.mark.parametrize(
    ("spaces", "settings"),
    [
        ((), {"std": "none", "size": 3, "critic_hidden": (3, 2), "layer_norm": True, "clip": 5.0, "value_scale": 2.0}),
        pytest.param((IMAGE, HYBRID), {"memory_size": 4, "q_streams": ("extrinsic", "curiosity")}, marks=heavy),
        pytest.param((), {"body": Own()}, marks=heavy),
    ],
)
def test_the_checkpoint_of_the_torch_target_gives_them_back(spaces, settings, tmp_path):
    policy, hints = with_q_function(*spaces, **settings), {"body": settings.get("body")}
    loaded = export.load(export.save(policy, tmp_path / "policy.pth").path, **hints)
    assert_close(loaded.q_function, policy.q_function, tolerance=0)
    assert loaded.value_scale == policy.value_scale
    with pytest.raises(UsageError, match="q_function.* holds a NaN"):
        export.save(with_broken_critics(policy), tmp_path / "policy.pth")


@pytest.mark.parametrize("size", [2, pytest.param(1, marks=heavy)])
def test_pytorchrl_gets_the_critics_on_raw_observations_and_the_envs_actions(size, tmp_path):
    policy = with_q_function(clip=np.inf, value_scale=3.0, size=size)
    module, obs = export.to_torch(policy, "pytorchrl"), observe(policy)
    action = LOPSIDED.low + (unit_actions(len(obs), 2) + 1) / 2 * (LOPSIDED.high - LOPSIDED.low)
    scores = module.get_q_scores(*module.actor_initial_states(tensors(obs)), tensors(action))
    assert_close([scores["q1"][:, 0], scores["q2"][:, 0]], list(np.array(q_values(policy, obs))[0, [0, -1]]))
    torch.testing.assert_close(
        torch.load(export.save(policy, tmp_path / "a.pt", "pytorchrl").path), module.state_dict()
    )


def test_critics_that_do_not_fit_are_warned_of():
    with pytest.warns(UserWarning, match=r"cannot store critics with critic_hidden=\(3,\)"):
        export.to_torch(with_q_function(critic_hidden=(3,)), "pytorchrl")


@heavy
def test_maddpg_gets_the_first_critic_and_both_target_networks(tmp_path):
    policy = with_q_function(VECTOR, UNIT, std="none", clip=np.inf, value_scale=3.0)
    with pytest.warns(UserWarning, match="can store only 1 of the 2 critics"):
        (agent,) = torch.load(export.save(policy, tmp_path / "a.pt", "maddpg").path)["agent_params"]

    def outputs(state, values):
        norm = (state[f"in_fn.{name}"] for name in ("running_mean", "running_var", "weight", "bias"))
        values = torch.nn.functional.batch_norm(tensors(values), *norm)
        for k in (1, 2, 3):
            values = (values.relu() if k > 1 else values) @ state[f"fc{k}.weight"].T + state[f"fc{k}.bias"]
        return values

    obs = observe(policy)
    inputs = np.concatenate([obs, unit_actions(len(obs), 2)], 1)
    values = [outputs(agent[name], inputs)[:, 0] for name in ("critic", "target_critic")]
    assert_close(values, list(q_values(policy, obs)[:, 0]))
    assert_close(outputs(agent["target_policy"], obs).tanh(), target_actor(policy).act(obs)[0])


@heavy
def test_verification_finds_critics_that_have_gone_stale(tmp_path, monkeypatch):
    monkeypatch.setattr(folding, "_q_with_first_layers", lambda policy, _: policy.q_function)
    with pytest.raises(UsageError, match="q_values differs from JAX's"):
        export.save(with_q_function(clip=np.inf), tmp_path / "a.zip", "sb3")
