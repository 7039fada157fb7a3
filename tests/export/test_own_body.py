"""A policy with a user's own flax body, in the torch target."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from gymnasium import spaces as gym

import export
import jaxrl
from jaxrl import UsageError, ppo
from jaxrl.cli import main
from tests.support.exports import HYBRID, IMAGE, VECTOR, assert_close, make_policy, make_team, observe, reopen, tensors

OBSERVED = gym.Dict(camera=IMAGE, state=VECTOR, tool=gym.Discrete(3))


class Residual(nn.Module):
    width: int = 4

    @nn.compact
    def __call__(self, obs):
        x = nn.Dense(self.width)(obs)
        return x + nn.Dense(self.width, name="in")(nn.gelu(nn.LayerNorm()(x)))


class Fusion(nn.Module):
    @nn.compact
    def __call__(self, obs):
        image = nn.max_pool(nn.relu(nn.Conv(2, (3, 2))(obs["camera"])), (3, 3), (3, 3))
        return Residual()(jnp.concatenate([image.reshape(image.shape[0], -1), obs["state"], obs["tool"]], 1))


@pytest.fixture(scope="module")
def policy():
    return make_policy(OBSERVED, HYBRID, clip=2.0, body=Fusion(), memory_size=6, squash=True, shared_critic=False)


@pytest.mark.parametrize("suffix", [".pt", pytest.param(".pt2", marks=pytest.mark.heavy), ".onnx"])
def test_it_exports_with_its_normaliser_masks_memory_and_bounds(policy, suffix, tmp_path):
    report = export.save(
        policy, tmp_path / f"policy{suffix}", tolerance=1e-5, masked=True if suffix == ".pt2" else None
    )
    act, mask = reopen(policy, report.path), np.tile([False, True, True, True, False], (7, 1))
    ours = theirs = np.zeros((7, 6), np.float32)
    for step in range(2):
        obs = observe(policy, seed=step)
        (action, ours), (expected, theirs) = act(obs, mask, ours), policy.act(obs, mask=mask, memory=theirs)
        assert_close((action, ours), (expected, theirs))


def test_the_bodys_parameters_keep_their_names_and_get_gradients(policy):
    module = export.to_torch(policy)
    action, _ = module(tensors(jax.tree.map(lambda x: x[:6].reshape(2, 3, *x.shape[1:]), observe(policy))), None)
    action["move"].sum().backward()
    own = dict(module.actor.body.named_parameters())
    assert action["move"].shape == (2, 3, 2) and all(x.grad.abs().max() > 0 for x in own.values())
    assert_close(own["Residual_0.in_.kernel"], policy.params["actor"]["custom"]["Residual_0"]["in"]["kernel"], 0)


def test_a_file_loads_once_it_is_given_the_module(tmp_path):
    policy = make_policy(clip=2.0, body=Residual(), batch_norm=True)
    checkpoint, scripted = (export.save(policy, tmp_path / name).path for name in ("policy.pth", "policy.pt"))
    loaded = export.load(checkpoint, body=Residual())
    assert loaded.model == policy.model
    assert_close(loaded.params, policy.params, 0)
    assert_close(export.load(scripted, body=Residual()).params["actor"], policy.params["actor"], 0)
    for body, words in [
        (None, "does not say what your own module Residual computes; give the hint body="),
        (Fusion(), "its body was 'Residual' and is now 'Fusion'"),
        (Residual(5), "its body.width was 4 and is now 5"),
        ("Residual", "body='Residual' is not a flax module"),
    ]:
        with pytest.raises(UsageError, match=words):
            export.load(checkpoint, body=body)
    with pytest.raises(UsageError, match="has no module of yours; leave the hint body out"):
        export.load(export.save(make_policy(), tmp_path / "plain.pth").path, body=Residual())


@pytest.mark.heavy
def test_a_team_and_a_body_without_parameters_export(tmp_path):
    class Squares(nn.Module):
        def __call__(self, obs):
            return obs[:, :, None] * obs[:, None]

    for body in (Residual(), Squares()):
        for name in ("team.pth", "team.onnx"):
            assert export.save(make_team(body=body), tmp_path / name).difference < 1e-5


@pytest.mark.heavy
def test_a_run_with_an_nnx_body_exports_and_the_command_says_how(tmp_path, capsys):
    from flax import nnx

    def body(rngs):
        norm = nnx.BatchNorm(5, use_running_average=True, rngs=rngs)
        norm.mean[...] = jnp.arange(5.0)
        return nnx.Sequential(nnx.Linear(4, 5, rngs=rngs), norm, nnx.tanh)

    agent = ppo.standard("CartPole-v1", network=body, num_envs=4, rollout_length=8, target="torch")
    jaxrl.Run(agent, jaxrl.init(agent, jax.random.key(0))).save(tmp_path / "run")
    run = jaxrl.load(tmp_path / "run", agent=agent)
    module = torch.jit.load(export.save(run, tmp_path / "policy.pt", tolerance=1e-5).path)
    assert_close(
        module.state_dict()["actor.body.layers.0.kernel"], run.policy.params["actor"]["custom"]["layers.0.kernel"], 0
    )
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "other.pt")]) != 0
    assert "agent=" in capsys.readouterr().err


def test_a_body_that_cannot_be_translated_is_refused_with_its_line(tmp_path):
    class Spectral(nn.Module):
        def __call__(self, obs):
            return jnp.abs(jnp.fft.rfft(obs))

    with pytest.raises(UsageError, match=r"primitive 'fft', from .*test_own_body.py:\d+"):
        export.save(make_policy(body=Spectral()), tmp_path / "policy.onnx")
