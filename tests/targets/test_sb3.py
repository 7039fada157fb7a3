"""Files of the real Stable-Baselines3 and sb3-contrib as policies, and our files in the real packages."""

import io
import pickle
import zipfile
from pathlib import Path

import gym
import gymnasium
import jax
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from sb3_contrib import MaskablePPO, RecurrentPPO
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3 import A2C, PPO, SAC
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn

import export
import jaxrl
from export.formats import pickles
from export.targets.sb3 import gym_spaces, writing
from jaxrl import Network, ppo
from jaxrl._base import records
from jaxrl.core import TrainingParts
from jaxrl.core.optimizer import adam_moments
from jaxrl.normalizer import Normalizer
from jaxrl.policies.adapt import fit_to_spaces
from jaxrl.schedules import Linear
from tests.support.policies import random_policy
from tests.support.sb3 import Noise, as_tensors, assert_same_behaviour, observations, saved_agent, vec_env

VECTOR = Box(np.float32([-1, 0, -30]), np.float32([1, 9, 5]))
BOUNDED = Box(np.float32([-2, 0]), np.float32([2, 0.7]))
RAM, TILE, FRAME = (Box(0, 255, shape, np.uint8) for shape in [(4,), (4, 3, 2), (36, 44, 3)])
# The keys are not in alphabetical order, and one has the name of an entry that our actors do not see by default.
MIXED = Dict([("v", VECTOR), ("camera", FRAME), ("kind", Discrete(3)), ("privileged_state", Box(-1, 1, (2, 2, 2)))])
LSTM = {"policy": "MlpLstmPolicy", "lstm_hidden_size": 4}
SAMPLES = Path(__file__).parents[1] / "export" / "samples"
heavy = pytest.mark.heavy

ON_POLICY = {
    "ppo": (PPO, VECTOR, BOUNDED, {"normalize": {"clip_obs": 1.2}, "net_arch": {"pi": [5, 4], "vf": [3]}}),
    "a2c": (A2C, MultiDiscrete([3, 2]), MultiDiscrete([3, 4]), {"activation_fn": nn.ELU}),
    "bytes and bits": (PPO, RAM, MultiBinary(3), {"net_arch": []}),
    "maskable": (MaskablePPO, RAM, MultiBinary(3), {"normalize": {"epsilon": 0.5, "norm_reward": False}}),
    "recurrent": (RecurrentPPO, RAM, BOUNDED, LSTM | {"n_lstm_layers": 2}),
    "flat image": (PPO, TILE, Discrete(4), {}),
    "dict": (PPO, MIXED, Discrete(4), {"policy": "MultiInputPolicy", "normalize": {"norm_obs_keys": ["v"]}}),
    "cnn": (PPO, FRAME, BOUNDED, {"policy": "CnnPolicy", "net_arch": []}),
    "two cnns": (A2C, FRAME, Discrete(4), {"policy": "CnnPolicy", "share_features_extractor": False}),
    "raw pixels": (PPO, FRAME, Discrete(4), {"policy": "CnnPolicy", "normalize_images": False}),
    "floats": (PPO, Box(0, 1, (2, 36, 36)), Discrete(4), {"policy": "CnnPolicy", "normalize_images": False}),
    "shared lstm": (RecurrentPPO, VECTOR, Discrete(4), LSTM | {"shared_lstm": True, "enable_critic_lstm": False}),
    "cnn and lstm": (RecurrentPPO, FRAME, Discrete(4), LSTM | {"policy": "CnnLstmPolicy", "net_arch": []}),
    "rewards alone": (PPO, Discrete(5), Discrete(4), {"normalize": {"norm_obs": False}}),
}
RARER = ["cnn", "two cnns", "raw pixels", "floats", "shared lstm", "cnn and lstm", "rewards alone"]


def in_the_real_package(report, algorithm, observed, acted):
    env = vec_env(observed, acted)
    for file in report.companions:
        env = VecNormalize.load(file, env)
    return algorithm.load(report.path, env, n_steps=8, batch_size=8, n_epochs=1)


def assert_learns(agent):
    before = [weight.clone() for weight in agent.policy.parameters()]
    agent.learn(8)
    after = list(agent.policy.parameters())
    assert all(weight.isfinite().all() for weight in after)
    assert not all(map(torch.equal, before, after))


@pytest.mark.parametrize("case", [pytest.param(name, marks=[heavy] * (name in RARER)) for name in ON_POLICY])
def test_an_on_policy_agent_crosses_both_ways(case, tmp_path):
    algorithm, observed, acted, options = ON_POLICY[case]
    agent, hints = saved_agent(tmp_path, algorithm, observed, acted, **options)
    policy, masked = export.load(tmp_path / "model.zip", image_layout="hwc", **hints), algorithm is MaskablePPO
    assert_same_behaviour(policy, agent, observed, masked)

    report = export.save(policy, tmp_path / "back.zip", target="sb3")
    assert report.companions == ((tmp_path / "back_vecnormalize.pkl",) if hints else ())
    returned = in_the_real_package(report, algorithm, observed, acted)
    assert_same_behaviour(policy, returned, observed, masked)
    if case not in ("raw pixels", "shared lstm"):  # These come back in an equivalent form.
        torch.testing.assert_close(returned.policy.state_dict(), agent.policy.state_dict())
    assert_learns(returned)


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        (SAC, {"clip_mean": 0.5}),
        pytest.param(PPO, {"squash_output": True, "full_std": False}, marks=heavy),
        pytest.param(A2C, {"use_expln": True, "log_std_init": 1.0}, marks=heavy),
    ],
)
def test_gsde_keeps_its_actions_and_the_size_of_its_noise(algorithm, options, tmp_path):
    agent, _ = saved_agent(tmp_path, algorithm, VECTOR, BOUNDED, use_sde=True, **options)
    with pytest.warns(UserWarning, match="explores with gSDE"):
        policy = export.load(tmp_path / "model.zip", normalizer=False)
    assert_same_behaviour(policy, agent, VECTOR)
    agent.predict(np.random.default_rng(0).uniform(VECTOR.low, VECTOR.high, (4096, 3)), deterministic=True)
    variance = getattr(agent, "actor", agent.policy).action_dist.distribution.variance.mean(0)
    np.testing.assert_allclose(np.exp(policy.params["action"]["log_std"]), variance.sqrt(), rtol=0.1)


@heavy
def test_a_critic_without_an_lstm_is_read(tmp_path):
    agent, _ = saved_agent(tmp_path, RecurrentPPO, VECTOR, Discrete(3), **LSTM, enable_critic_lstm=False)
    assert_same_behaviour(export.load(tmp_path / "model.zip"), agent, VECTOR)


def test_an_image_is_taken_as_the_zip_has_it_and_fits_its_env(tmp_path):
    saved_agent(tmp_path, PPO, MIXED, Discrete(4), policy="MultiInputPolicy")
    policy = export.load(tmp_path / "model.zip")
    assert policy.model.observation_space["camera"].shape == (3, 36, 44)
    fitted = fit_to_spaces(policy, jaxrl.spaces.from_gymnasium(MIXED), policy.model.action_space, "it")
    assert fitted.model == export.load(tmp_path / "model.zip", image_layout="hwc").model


def test_layers_that_both_mlps_shared_before_release_1_8(tmp_path):
    """The agent's first layers are made equal, and its file is then given the keys of that time."""
    agent, _ = saved_agent(tmp_path, PPO, VECTOR, BOUNDED, net_arch={"pi": [5, 4], "vf": [5]})
    extractor = agent.policy.mlp_extractor
    extractor.value_net[0].load_state_dict(extractor.policy_net[0].state_dict())
    state = {
        key.replace("policy_net.0", "shared_net.0").replace("policy_net.2", "policy_net.0"): tensor
        for key, tensor in agent.policy.state_dict().items()
        if "value_net.0" not in key
    }
    with zipfile.ZipFile(tmp_path / "model.zip") as new, zipfile.ZipFile(tmp_path / "old.zip", "w") as old:
        old.writestr("data", new.read("data"))
        torch.save(state, file := io.BytesIO(), _use_new_zipfile_serialization=False)
        old.writestr("policy.pth", file.getvalue())
    assert_same_behaviour(export.load(tmp_path / "old.zip"), agent, VECTOR)


@pytest.mark.parametrize("case", ["ppo", "maskable", "recurrent", pytest.param("dict", marks=heavy)])
def test_the_module_has_the_state_dict_and_the_methods_of_the_real_policy(case, tmp_path):
    algorithm, observed, acted, options = ON_POLICY[case]
    agent, hints = saved_agent(tmp_path, algorithm, observed, acted, **options)
    policy = export.load(tmp_path / "model.zip", image_layout="hwc", **hints)
    module, real, raw = export.to_torch(policy, "sb3"), agent.policy, observations(observed)[0]
    torch.testing.assert_close(module.state_dict(), real.state_dict())
    assert [key for key, _ in module.named_parameters()] == [key for key, _ in real.named_parameters()]

    seen = agent.get_vec_normalize_env().normalize_obs(raw) if hints else raw
    for index in (slice(None), 0):
        ours, theirs = (jax.tree.map(lambda x, index=index: x[index], obs) for obs in (raw, seen))
        torch.testing.assert_close(module.predict(ours, deterministic=True), real.predict(theirs, deterministic=True))
    more = ()
    if algorithm is RecurrentPPO:  # Two sequences of three steps, one of which starts an episode midway.
        states = RNNStates(*((torch.randn(2, 2, 4), torch.randn(2, 2, 4)) for _ in "av"))
        more = states, torch.tensor([0.0, 1, 0, 0, 0, 0])
    obs, their_obs = as_tensors(raw), real.obs_to_tensor(seen)[0]
    scripted = export.save(policy, tmp_path / "policy.pt", "sb3", "torchscript").path
    for ours in (module, torch.jit.load(scripted)):
        actions, *rest = ours(obs, *more, True)
        expected, *expected_rest = real(their_obs, *more, deterministic=True)
        torch.testing.assert_close((actions, *rest), (expected.to(actions.dtype), *expected_rest), atol=1e-4, rtol=1e-4)
        sampled = ours(obs, *more)[0]
        assert not torch.equal(sampled, actions)
        scores = ours.evaluate_actions(obs, sampled, *more)
        torch.testing.assert_close(scores, real.evaluate_actions(their_obs, sampled, *more), atol=1e-4, rtol=1e-4)


def test_what_the_real_policy_lacks_is_folded_into_its_weights(tmp_path):
    """A range of actions, a shared body, a second stream, and normalisers that clip differently or not at all."""
    observed = Dict({"a": VECTOR, "b": VECTOR, "c": VECTOR})
    network = {"action_range": 1.0, "shared_critic": True, "memory_size": 6, "memory_first": True}
    policy = random_policy(observed, BOUNDED, streams=("extrinsic", "curiosity"), **network)
    seen = np.random.default_rng(0).uniform(VECTOR.low, VECTOR.high, (9, 3))
    settings = [{"clip": 1.0}, {"clip": 0.5, "epsilon": 0.1}, {"clip": np.inf}]
    policy = policy.replace(normalizers=tuple(Normalizer.create((3,), **each).update(seen) for each in settings))
    agent = in_the_real_package(export.save(policy, tmp_path / "a.zip", "sb3"), RecurrentPPO, observed, BOUNDED)
    assert_same_behaviour(policy, agent, observed)
    assert agent.env.norm_obs_keys == ["a", "b"]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """An agent of the real package on Pendulum, its policy, and one update of a run that starts from that."""
    folder, env = tmp_path_factory.mktemp("sb3"), gymnasium.make("Pendulum-v1")
    original = PPO(
        "MlpPolicy",
        VecNormalize(DummyVecEnv([lambda: env])),
        n_steps=512,
        batch_size=512,
        n_epochs=1,
        seed=0,
        policy_kwargs={"net_arch": [8]},
    )
    original.learn(512).save(folder / "model.zip")
    original.env.save(folder / "vecnormalize.pkl")
    policy = export.load(folder / "model.zip", normalizer=folder / "vecnormalize.pkl")
    sizes = {"num_envs": 2, "rollout_length": 8, "num_minibatches": 2, "num_epochs": 3}
    coefficients = {"gamma": 0.9, "learning_rate": 1e-3, "clip_range": 0.3, "target_kl": 0.6}
    agent = ppo.standard("Pendulum-v1", init_from=policy, normalize_rewards=True, **sizes, **coefficients)
    return original, policy, jaxrl.train(agent, steps=16, progress=False)


def test_a_run_starts_with_the_critic_and_the_scale_of_the_rewards(tuned):
    original, policy, run = tuned
    first, obs = run.agent.policy(jaxrl.init(run.agent, jax.random.key(0))), observations(VECTOR)[0]
    np.testing.assert_allclose(first.value(obs), policy.value(obs), rtol=1e-5)
    np.testing.assert_allclose(first.params["value"]["kernel"].T, original.policy.value_net.weight.detach(), rtol=1e-5)
    # By themselves, the first eight steps of two episodes would give a small part of this scale.
    assert float(run.policy.value_scale) == pytest.approx(np.sqrt(original.env.ret_rms.var), rel=0.1)


def test_a_run_brings_its_settings_and_its_adam(tuned, tmp_path):
    run, env = tuned[2], DummyVecEnv([lambda: gymnasium.make("Pendulum-v1")] * 2)
    report = export.save(run, tmp_path / "tuned.zip", target="sb3")
    assert "tuned_vecnormalize.pkl" in str(report)
    agent = PPO.load(report.path, VecNormalize.load(*report.companions, env))
    assert_same_behaviour(run.policy, agent, env.observation_space)
    assert (agent.n_steps, agent.batch_size, agent.n_epochs, agent.num_timesteps) == (8, 8, 3, 16)
    assert (agent.gamma, agent.env.gamma, agent.learning_rate, agent.clip_range(1)) == (0.9, 0.9, 1e-3, 0.3)
    assert agent.target_kl == pytest.approx(0.4)
    (group,) = run.agent.training_parts(run.state).policy_groups
    count, first, _ = adam_moments(group.opt_state, group.params)
    state = agent.policy.optimizer.state
    assert [int(each["step"]) for each in state.values()] == [count] * len(
        list(agent.policy.parameters())
    ) and count == 6
    np.testing.assert_array_equal(state[agent.policy.log_std]["exp_avg"], first["action"]["log_std"])
    layer = agent.policy.mlp_extractor.value_net[0]
    np.testing.assert_array_equal(state[layer.weight]["exp_avg"].T, first["critic"]["dense_0"]["kernel"])
    assert_learns(agent)
    # What the real package then saves is read as any file of its own.
    agent.save(tmp_path / "again.zip")
    agent.env.save(tmp_path / "again.pkl")
    assert_same_behaviour(
        export.load(tmp_path / "again.zip", normalizer=tmp_path / "again.pkl"), agent, env.observation_space
    )


def test_a_schedule_is_written_as_it_stands_on_its_own_clock():
    """MushroomRL's count updates and gradient steps."""
    schedules = {"num_epochs": Linear(8, 2, horizon=6), "clip_range": Linear(0.4, 0.2, horizon=100)}
    given = records.fields(ppo.mushroom("CartPole-v1", **schedules))
    parts = TrainingParts(given, steps=9000, updates=3, gradient_steps=25, own_clocks=schedules, policy_groups=(None,))
    written = writing._settings(parts)
    assert (written["n_epochs"], written["clip_range"]) == (5, pytest.approx(0.35))


def test_the_spaces_of_the_older_gym_are_read():
    parts = [
        ("b", "Box", (-1, 2, (2, 3))),
        ("d", "Discrete", (3,)),
        ("a", "MultiDiscrete", ([2, 4],)),
        ("c", "MultiBinary", (2,)),
    ]
    old, new = (
        kinds.Dict([(key, getattr(kinds, name)(*arguments)) for key, name, arguments in parts])
        for kinds in (gym.spaces, gymnasium.spaces)
    )
    old.sample()  # It then holds a random generator.
    assert gym_spaces.read(pickles.loads(pickle.dumps(old)), "space") == jaxrl.spaces.from_gymnasium(new)


def test_a_stored_zip_of_format_version_1_still_acts_the_same():
    """The outputs are those of the real package, when the file was written."""
    policy, recorded = export.load(SAMPLES / "sb3_version_1.zip"), np.load(SAMPLES / "sb3_version_1.npz")
    np.testing.assert_allclose(policy.act(recorded["obs"])[0], recorded["action"], atol=1e-5)
    np.testing.assert_allclose(policy.value(recorded["obs"]), recorded["value"], rtol=1e-4)


def test_the_builder_picks_a_network_that_the_target_holds():
    agent = ppo.standard(
        lambda: Noise(MIXED, Discrete(3)),
        target="sb3",
        num_envs=4,
        network=Network(memory_size=8, critic_only=(), image_layout={"privileged_state": "flat"}, action_mask=False),
    )
    assert (agent.network.encoder, agent.network.encoder_activation, agent.network.memory_first) == (
        "nature_cnn",
        "relu",
        True,
    )
