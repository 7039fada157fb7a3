"""The fields of `Network` that hold the policies of Stable-Baselines3, rsl_rl and Brax."""

import jax
import numpy as np
import pytest
import torch
from gymnasium import spaces as gym

import export
import jaxrl
from export import weights
from jaxrl import Network, UsageError, ppo
from jaxrl.networks import spec
from tests.support.exports import UNIT, VECTOR, assert_close, make_policy, observe, open_onnx, reopen, tensors

SPLIT = gym.Dict(a=gym.Box(-1, 1, (3,)), b=gym.Box(-1, 1, (2,)), c=gym.Box(-1, 1, (4,)))
PICTURED = gym.Dict(image=gym.Box(0, 255, (6, 5, 2), np.uint8), vector=VECTOR)
GRU = {"memory_cell": "gru", "memory_size": 6}
NETWORKS = [
    GRU | {"memory_layers": 2, "memory_first": True, "activation": "mish", "std": "softplus"},
    {"memory_size": 12, "memory_layers": 3, "critic_memory_size": 6, "activation": "selu", "std": "tanh"},
    GRU | {"obs": PICTURED, "hidden": (), "encoder_size": 7, "encoder_activation": "relu"},
    GRU | {"obs": SPLIT, "actor_only": ["a"], "critic_memory_size": 0, "activation": "gelu_tanh", "std": "linear"},
]


def load(module, state):
    module.load_state_dict(tensors(weights.unprefixed(state, "x")))
    return module


@pytest.mark.parametrize(("cell", "size"), [("gru", 8), ("lstm", 16)])
def test_stacked_memory_before_the_mlp_equals_pytorchs_and_forgets_after_an_episode(cell, size):
    policy = make_policy(hidden=(3,), memory_cell=cell, memory_size=size, memory_layers=2, memory_first=True)
    body = policy.params["actor"]
    rnn = load(getattr(torch.nn, cell.upper())(5, 4, 2), weights.recurrent("x", body))
    mlp = load(torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Tanh()), weights.mlp("x", body))
    obs = np.random.default_rng(0).normal(size=(20, 2, 5)).astype(np.float32)
    ended = np.zeros((20, 2), bool)
    ended[7] = True
    expected = torch.cat([mlp(rnn(torch.tensor(episode))[0]) for episode in (obs[:8], obs[8:])])
    embed = jax.jit(lambda: policy.model.embed(policy.params, "actor", (obs,), None, ended))
    assert_close(embed()[0], expected)


@pytest.mark.parametrize(
    ("std", "formula"),
    [
        ("softplus", lambda x: np.log1p(np.exp(x)) + 0.001),
        ("tanh", lambda x: np.exp(-5 + 3.5 * (np.tanh(x) + 1))),
        ("linear", lambda x: np.maximum(x, 1e-6)),
    ],
)
def test_each_layer_for_sigma_follows_its_formula(std, formula):
    policy, obs = make_policy(hidden=(), std=std), np.linspace(-9, 9, 40, dtype=np.float32).reshape(8, 5)
    layer = policy.params["action"]["log_std"]
    log_std = jax.jit(lambda: policy.distribution(obs)[0].gaussian.log_std)()
    assert_close(log_std, np.log(formula(obs.astype(np.float64) @ layer["kernel"] + layer["bias"])))


def test_the_critic_does_not_see_the_actors_own_keys():
    policy = make_policy(SPLIT, actor_only=["a"], critic_only=["c"], hidden=())
    obs, head = observe(policy), policy.params["value"]
    assert_close(policy.value(obs), (np.concatenate([obs["b"], obs["c"]], 1) @ head["kernel"] + head["bias"])[:, 0])


@pytest.mark.parametrize("network", [NETWORKS[0], *(pytest.param(x, marks=pytest.mark.heavy) for x in NETWORKS[1:])])
def test_every_format_acts_as_jax_does(network, tmp_path):
    policy = make_policy(clip=5.0, **network)
    obs, memory = observe(policy), np.random.default_rng(0).normal(size=(7, network["memory_size"])).astype(np.float32)
    for suffix in (".pt", ".pt2", ".onnx", ".pth"):
        act = reopen(policy, export.save(policy, tmp_path / f"policy{suffix}", tolerance=1e-5).path)
        assert_close(act(obs, None, memory), policy.act(obs, memory=memory))
    assert_close(export.load(tmp_path / "policy.pth"), policy, tolerance=0)


@pytest.mark.parametrize("activation", spec.ACTIVATIONS)
def test_unitys_file_takes_any_activation_and_any_widths(activation, tmp_path):
    policy = make_policy(VECTOR, UNIT, hidden=(6, 4), activation=activation, action_range=3.0, streams=())
    run, session = open_onnx(export.save(policy, tmp_path / "policy.onnx", "mlagents", tolerance=1e-5).path)
    obs = observe(policy)
    outputs = dict(zip((output.name for output in session.get_outputs()), run(obs_0=obs), strict=True))
    assert_close(outputs["deterministic_continuous_actions"], export.to_torch(policy)(tensors(obs)))
    with pytest.raises(UsageError, match=r"hidden=\(6, 4\).* Its \.onnx file can hold it"):
        export.save(policy, tmp_path / "policy.pt", "mlagents")


@pytest.mark.parametrize(
    "field", [{"memory_cell": "gru"}, {"memory_layers": 2}, {"memory_first": True}, {"critic_memory_size": 2}]
)
def test_other_targets_refuse_what_they_cannot_hold(field, tmp_path):
    policy = make_policy(activation="swish", memory_size=4, **field)
    with pytest.raises(UsageError, match=f"cannot hold {next(iter(field))}="):
        export.save(policy, tmp_path / "policy.onnx", "mlagents")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"memory_size": 6, "memory_layers": 2}, "memory_size=6 must be a multiple of 4.*try 8"),
        ({"memory_size": 4, "critic_memory_size": 3}, "critic_memory_size=3 must be even"),
        ({"critic_memory_size": 2}, "needs an actor with memory"),
        ({"actor_only": ["a"], "shared_critic": True}, "actor_only needs a critic with its own body"),
        ({"actor_only": ["d"]}, "actor_only names 'd'"),
        ({"actor_only": ["a", "b", "c"]}, "leaves the critic nothing"),
    ],
)
def test_fields_that_do_not_fit_are_refused(fields, message):
    with pytest.raises(UsageError, match=message):
        jaxrl.Model(SPLIT, UNIT, Network(**fields))


@pytest.mark.heavy
def test_ppo_trains_every_weight_from_the_policy_that_acted():
    network = Network((4,), "elu", std="linear", critic_memory_size=2, memory_first=True, **GRU)
    agent = ppo.standard("Pendulum-v1", network=network, num_envs=2, rollout_length=8, num_epochs=1, num_minibatches=1)
    before = jaxrl.init(agent, jax.random.key(0))
    after, metrics = jax.jit(jaxrl.step)(agent, before)
    assert metrics["approx_kl"] == pytest.approx(0, abs=1e-6)
    assert all(jax.tree.leaves(jax.tree.map(lambda old, new: (old != new).any(), before.params, after.params)))
