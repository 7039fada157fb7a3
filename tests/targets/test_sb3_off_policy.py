"""SAC, TD3 and DDPG of the real Stable-Baselines3 as policies with their critics, and ours in the real package."""

import io
import zipfile

import jax
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from sb3_contrib import TQC
from stable_baselines3 import DDPG, PPO, SAC, TD3
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn

import export
import jaxrl
from export.targets.sb3 import off_policy
from jaxrl import Network, UsageError, sac, td3
from jaxrl._base import records
from jaxrl.core import Optimizer, Trained, TrainingParts
from jaxrl.schedules import Linear
from tests.export.test_training_parts import run_of
from tests.support.q_functions import q_values, target_actor, with_q_function
from tests.support.sb3 import Noise, as_tensors, assert_same_behaviour, observations, saved_agent
from tests.targets.test_sb3 import BOUNDED, FRAME, MIXED, RAM, SAMPLES, TILE, VECTOR, assert_learns

heavy = pytest.mark.heavy
pytestmark = pytest.mark.filterwarnings("error::UserWarning:export", "error::UserWarning:jaxrl")

AGENTS = {
    "sac": (SAC, VECTOR, {"normalize": {"clip_obs": 1.2}, "n_critics": 3, "net_arch": {"pi": [5], "qf": [4, 3]}}),
    "td3": (TD3, TILE, {"net_arch": {"pi": [5, 4], "qf": []}}),
    "ddpg": (DDPG, RAM, {"activation_fn": nn.Tanh}),
    "dict": (SAC, MIXED, {"policy": "MultiInputPolicy", "normalize": {"norm_obs_keys": ["v"]}}),
    "shared raw cnn": (
        TD3,
        FRAME,
        {"policy": "CnnPolicy", "share_features_extractor": True, "normalize_images": False},
    ),
}


def in_the_real_package(report, algorithm, observed, acted=BOUNDED, envs=1, **settings):
    env = algorithm._wrap_env(DummyVecEnv([lambda: Noise(observed, acted)] * envs))  # With any VecTransposeImage.
    for file in report.companions:
        env = VecNormalize.load(file, env)
    return algorithm.load(report.path, env, **{"buffer_size": 16, "learning_starts": 2, "batch_size": 4} | settings)


def assert_same_target_actor(policy, agent, observed):
    obs, normalizer = observations(observed)[0], agent.get_vec_normalize_env()
    expected, _ = agent.actor_target.predict(obs if normalizer is None else normalizer.normalize_obs(obs))
    np.testing.assert_allclose(target_actor(policy).act(obs)[0], expected, atol=5e-5)


@pytest.mark.parametrize("case", [pytest.param(x, marks=[heavy] * (x not in ("sac", "td3"))) for x in AGENTS])
def test_an_agent_crosses_both_ways_with_its_critics(case, tmp_path):
    algorithm, observed, options = AGENTS[case]
    original, hints = saved_agent(tmp_path, algorithm, observed, BOUNDED, **options)
    if algorithm is SAC:
        original.log_ent_coef.data.fill_(-1.25)
        original.save(tmp_path / "model.zip")
    policy = export.load(tmp_path / "model.zip", image_layout="hwc", **hints or {"normalizer": False})
    report = export.save(policy, tmp_path / "back.zip", target="sb3")
    assert report.companions == ((tmp_path / "back_vecnormalize.pkl",) if hints else ())
    returned = in_the_real_package(report, algorithm, observed)
    assert policy.q_function is not None
    for agent in (original, returned):
        assert_same_behaviour(policy, agent, observed)
        if algorithm is SAC:
            assert policy.q_function.log_temperature.tolist() == agent.log_ent_coef.tolist() == [-1.25]
        else:
            assert_same_target_actor(policy, agent, observed)
    if case != "shared raw cnn":  # It comes back in an equivalent form.
        torch.testing.assert_close(returned.policy.state_dict(), original.policy.state_dict())
    module = export.to_torch(policy, "sb3")
    assert list(module.state_dict()) == list(returned.policy.state_dict())  # Adam counts by this order.
    assert_learns(returned)


@heavy
@pytest.mark.parametrize("case", ["sac", "td3"])
def test_the_module_has_the_methods_of_the_real_policy_and_torchscript_only_its_actor(case, tmp_path):
    algorithm, observed, options = AGENTS[case]
    agent, hints = saved_agent(tmp_path, algorithm, observed, BOUNDED, **options)
    policy = export.load(tmp_path / "model.zip", image_layout="hwc", **hints or {"normalizer": False})
    module, real, raw = export.to_torch(policy, "sb3"), agent.policy, observations(observed)[0]
    seen = agent.get_vec_normalize_env().normalize_obs(raw) if hints else raw
    for rows in (slice(None), 0):
        torch.testing.assert_close(*(x.predict(o[rows], deterministic=True) for x, o in [(module, raw), (real, seen)]))
    obs, their_obs = as_tensors(raw), real.obs_to_tensor(seen)[0]
    scripted = torch.jit.load(export.save(policy, tmp_path / "policy.pt", "sb3", "torchscript").path)
    assert list(dict(scripted.named_parameters())) == [f"actor.{key}" for key in real.actor.state_dict()]
    action = real(their_obs, deterministic=True)
    torch.testing.assert_close(scripted(obs, True), action)
    torch.testing.assert_close(module.critic.q1_forward(obs, action), real.critic.q1_forward(their_obs, action))
    if algorithm is SAC:
        draws = []
        for each, given in [(module, obs), (real, their_obs)]:
            torch.manual_seed(0)
            draws.append((each(given), *each.actor.action_log_prob(given)))
        torch.testing.assert_close(draws[0][:2], draws[1][:2])
        # The original adds 1e-6 inside a logarithm, which shows near a bound.
        inside = draws[0][1].abs().amax(1) < 0.99
        assert inside.any() and torch.allclose(draws[0][2][inside], draws[1][2][inside], atol=2e-4)


@heavy
def test_of_tqc_the_actor_is_read_and_a_zip_of_it_gets_new_critics(tmp_path):
    agent, _ = saved_agent(tmp_path, TQC, VECTOR, BOUNDED)
    with pytest.warns(UserWarning, match="Only the actor is read.* critic, critic_target"):
        policy = export.load(tmp_path / "model.zip", normalizer=False)
    assert_same_behaviour(policy, agent, VECTOR)
    with pytest.warns(UserWarning, match="no Q-networks that SAC can hold"):
        returned = in_the_real_package(export.save(policy, tmp_path / "back.zip", "sb3"), SAC, VECTOR)
    assert_same_behaviour(policy, returned, VECTOR)
    torch.testing.assert_close(returned.critic.state_dict(), returned.critic_target.state_dict())
    assert not torch.equal(returned.critic.qf0[0].weight, returned.critic.qf1[0].weight)
    assert_learns(returned)


def rewritten(source, path, entry, change, name=None):
    """The zip `source` at `path`, after `change` to the tensors in its `entry`, which gets any new `name`."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(path, "w") as new:
        for other in set(old.namelist()) - {entry}:
            new.writestr(other, old.read(other))
        change(state := torch.load(io.BytesIO(old.read(entry))))
        torch.save(state, file := io.BytesIO())
        new.writestr(name or entry, file.getvalue())
    return path


@pytest.fixture(scope="module")
def fixed(tmp_path_factory):
    """The zip of a SAC agent whose temperature is 0.25 for good."""
    path = tmp_path_factory.mktemp("sb3") / "model.zip"
    SAC("MlpPolicy", Noise(VECTOR, BOUNDED), buffer_size=4, ent_coef=0.25, policy_kwargs={"net_arch": [5]}).save(path)
    return path


def test_a_fixed_temperature_is_read_also_under_the_older_name(fixed, tmp_path):
    older = rewritten(fixed, tmp_path / "older.zip", "pytorch_variables.pth", len, "tensors.pth")
    for path in (fixed, older):
        np.testing.assert_allclose(np.exp(export.load(path).q_function.log_temperature), [0.25], rtol=1e-6)


@pytest.mark.parametrize(
    ("entry", "change", "words"),
    [
        ("policy.pth", lambda state: state.pop("critic_target.qf1.2.bias"), "'critic_target.qf1.2.bias' is missing"),
        ("policy.pth", lambda state: state.update({"critic.qf3.0.bias": torch.ones(5)}), "belongs to no layer"),
        ("policy.pth", lambda state: state["critic.qf1.0.bias"].fill_(np.inf), "'critic.qf1.0.bias' holds a NaN"),
        (
            "pytorch_variables.pth",
            lambda state: state["ent_coef_tensor"].fill_(-1),
            "-1.0, which is not a valid temp",
        ),
    ],
)
def test_no_weight_of_a_critic_is_dropped_or_made_up(entry, change, words, fixed, tmp_path):
    with pytest.raises(UsageError, match=words):
        export.load(rewritten(fixed, tmp_path / "model.zip", entry, change))


@heavy
@pytest.mark.parametrize("name", ["sac_version_1.zip", "sac_version_1.pth"])
def test_a_stored_file_of_format_version_1_still_gives_the_same_critics(name):
    """The outputs are those of the real package, when the files were written."""
    policy, recorded = export.load(SAMPLES / name), np.load(SAMPLES / "sac_version_1.npz")
    np.testing.assert_allclose(policy.act(recorded["obs"])[0], recorded["action"], atol=1e-5)
    np.testing.assert_allclose(q_values(policy, recorded["obs"]), recorded["q_values"], rtol=1e-4, atol=1e-5)
    np.testing.assert_array_equal(policy.q_function.log_temperature, recorded["log_ent_coef"])


def parts_of(builder, **settings):
    """Those of a run that has taken 500 steps, without its moments."""
    agent, untrained = builder(lambda: Noise(VECTOR, BOUNDED), **settings), Trained({}, Optimizer(0.01), ())
    return TrainingParts(records.fields(agent), steps=500, actors=(untrained,), q_ensemble=untrained)


@heavy
def test_a_fixed_scale_of_the_rewards_and_an_unclipped_normaliser_go_into_the_critics(tmp_path):
    policy = with_q_function(VECTOR, BOUNDED, std="free", clip=np.inf, value_scale=0.25, q_streams=("extrinsic", "rnd"))
    with pytest.warns(UserWarning, match="outputs for 'rnd' are left out"):
        report = export.save(run_of(policy, parts_of(sac.standard, reward_strength=4.0)), tmp_path / "a.zip", "sb3")
    assert not report.companions
    assert_same_behaviour(policy, agent := in_the_real_package(report, SAC, VECTOR), VECTOR)
    assert agent.log_ent_coef.exp().item() == pytest.approx(np.exp(-1.5) / 4)


@heavy
def test_a_run_brings_its_settings(tmp_path):
    policy = with_q_function(VECTOR, BOUNDED, clip=10.0)
    settings = {
        "num_envs": 2,
        "update_period": 8,
        "target_period": 3,
        "gamma": 0.9,
        "tau": Linear(0.3, 0.1, horizon=1000),
    }
    parts = parts_of(sac.standard, temperature=0.2, reward_strength=2.0, **settings)
    report = export.save(run_of(policy.replace(value_scale=0.5), parts), tmp_path / "sac.zip", "sb3")
    agent = in_the_real_package(report, SAC, VECTOR, envs=2)
    assert (agent.gamma, agent.env.gamma, agent.learning_rate, agent.num_timesteps) == (0.9, 0.9, 0.01, 500)
    assert (agent.tau, agent.ent_coef_tensor.item(), agent.log_ent_coef) == (
        pytest.approx(0.2),
        pytest.approx(0.1),
        None,
    )
    assert agent.target_update_interval == 3 and agent.learn(48)._n_updates == 48 // 8

    policy = with_q_function(VECTOR, BOUNDED, std="none", size=1)
    parts = parts_of(td3.standard, num_critics=1, policy_delay=1, target_noise=0.0, noise_scale=0.3)
    agent = in_the_real_package(export.save(run_of(policy, parts), tmp_path / "ddpg.zip", "sb3"), TD3, VECTOR, envs=2)
    assert (agent.policy_delay, agent.target_noise_clip, agent.action_noise._sigma.tolist()) == (1, 0.0, [0.3, 0.3])
    assert agent.learn(10)._n_updates == 10 - 2  # One for each transition after the warm-up.


def test_a_setting_that_it_lacks_is_named():
    parts = parts_of(td3.standard, max_grad_norm=1.0, target_period=2)
    with pytest.warns(UserWarning, match="has no max_grad_norm or target_period"):
        off_policy._settings(parts, "td3")


@heavy
def test_a_run_starts_with_the_values_and_the_temperature_of_the_zip_in_its_own_units(tmp_path):
    original, hints = saved_agent(tmp_path, SAC, VECTOR, BOUNDED, **AGENTS["sac"][2])
    policy, obs = export.load(tmp_path / "model.zip", **hints), observations(VECTOR)[0]
    agent = sac.standard(lambda: Noise(VECTOR, BOUNDED), init_from=policy, buffer_size=1000, reward_strength=2.0)
    first = agent.policy(jaxrl.init(agent, jax.random.key(0)))
    assert q_values(first, obs).shape == (2, 3, len(obs))
    assert_same_behaviour(first, original, VECTOR)
    in_env_units = original.env.unnormalize_reward(original.log_ent_coef.exp().item())
    np.testing.assert_allclose(np.exp(first.q_function.log_temperature) / 2, [in_env_units], rtol=1e-5)
    with pytest.warns(UserWarning, match="init_from has 3 critics, and num_critics=2"):
        sac.standard(lambda: Noise(VECTOR, BOUNDED), init_from=policy, buffer_size=1000, num_critics=2)


@heavy
def test_discrete_sac_is_written_as_ppo_with_a_warning(tmp_path):
    policy = with_q_function(VECTOR, Discrete(3), squash=False, value_scale=3.0)
    with pytest.warns(UserWarning, match="no discrete actions.* Q-networks and the temperature are left out"):
        report = export.save(policy, tmp_path / "a.zip", "sb3")
    assert not report.companions
    assert_same_behaviour(policy.actor_only(), PPO.load(report.path), VECTOR)


@pytest.mark.parametrize(
    ("builder", "acted", "network", "words"),
    [
        (sac.standard, BOUNDED, {"memory_size": 4}, "cannot hold memory_size=4;"),
        (td3.standard, BOUNDED, {"layer_norm": True}, "cannot hold layer_norm=True"),
        (sac.standard, BOUNDED, {"std": "tanh"}, "cannot hold std='tanh'"),
        (sac.standard, Dict(a=Box(-1, 1, (1,)), b=Discrete(2)), {}, "cannot hold hybrid actions"),
    ],
)
def test_the_builder_refuses_what_it_cannot_hold(builder, acted, network, words):
    with pytest.raises(UsageError, match=words):
        builder(lambda: Noise(VECTOR, acted), target="sb3", network=Network(**network))


def test_the_builder_picks_a_network_that_it_holds():
    network = td3.standard(lambda: Noise(FRAME, BOUNDED), target="sb3", buffer_size=1000).network
    assert (network.encoder, network.encoder_activation, network.std) == ("nature_cnn", "relu", "none")
