"""Other libraries' checkpoints as the SOURCE of a command, with their hints."""

import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from stable_baselines3 import PPO, TD3
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import export
from tests.support import rsl_rl
from tests.support.command import refusal, succeed
from tests.targets.test_brax import Agent as BraxAgent

NORMALIZER = ["--set", "normalizer=vecnormalize.pkl"]


def cartpole():
    return DummyVecEnv([lambda: gymnasium.make("CartPole-v1")])


@pytest.fixture
def agent():
    agent = PPO("MlpPolicy", VecNormalize(cartpole()), n_steps=64, seed=0, policy_kwargs={"net_arch": [4]}).learn(64)
    agent.save("model.zip")
    agent.env.save("vecnormalize.pkl")
    return agent


def returns_in_sb3(agent, episodes=3):
    env, returns = gymnasium.make("CartPole-v1"), np.zeros(episodes)
    for seed in range(episodes):
        obs, ends = env.reset(seed=seed)[0], [False]
        while not any(ends):
            obs, reward, *ends, _ = env.step(agent.predict(agent.env.normalize_obs(obs), deterministic=True)[0])
            returns[seed] += reward
    return returns.tolist()


def our_returns(*source):
    return json.loads(succeed("eval", *source, "--env", "gymnasium:CartPole-v1", "--episodes", 3, "--json").out)[
        "returns"
    ]


def test_a_zip_of_stable_baselines3_is_scored_and_exported(agent):
    assert "normalizer=" in refusal("export", "model.zip", "policy.pt")
    assert our_returns("model.zip", *NORMALIZER) == returns_in_sb3(agent)
    succeed("export", "model.zip", "policy.pt", *NORMALIZER)
    assert our_returns("policy.pt") == returns_in_sb3(agent)
    succeed("export", "model.zip", "raw.zip", "--set", "normalizer=false")
    assert Path("raw.zip").exists() and not Path("raw_vecnormalize.pkl").exists()


@pytest.mark.heavy
def test_a_run_starts_from_a_zip_resumes_and_goes_back(agent):
    settings = ["init_from.path=model.zip", "init_from.normalizer=vecnormalize.pkl", "normalize_rewards=true"]
    settings += ["num_envs=2", "rollout_length=8", "num_minibatches=1", "num_epochs=1"]
    flags = [part for setting in settings for part in ("--set", setting)]
    succeed("train", "CartPole-v1", "--no-preset", "--steps", 16, "--out", "run", *flags)
    assert (
        "tuned_vecnormalize.pkl"
        in succeed("train", "--out", "run", "--resume", "--steps", 32, "--export", "tuned.zip").out
    )
    tuned = PPO.load("tuned.zip", VecNormalize.load("tuned_vecnormalize.pkl", cartpole()))
    assert tuned.num_timesteps == 32 and returns_in_sb3(tuned) == our_returns("run")


@pytest.mark.heavy
def test_td3_starts_from_a_zip_resumes_and_goes_back_with_its_critics():
    TD3("MlpPolicy", "Pendulum-v1", buffer_size=8, policy_kwargs={"net_arch": [4], "n_critics": 3}).save("model.zip")
    settings = ["init_from=model.zip", "rollout_length=8", "batch_size=4", "learning_starts=4", "buffer_size=32"]
    flags = [part for setting in settings for part in ("--set", setting)]
    succeed("train", "Pendulum-v1", "--algo", "td3", "--no-preset", "--steps", 16, "--out", "run", *flags)
    succeed("train", "--out", "run", "--resume", "--steps", 32, "--export", "tuned.zip")
    tuned, env, total = TD3.load("tuned.zip"), gymnasium.make("Pendulum-v1"), 0.0
    assert (tuned.num_timesteps, tuned._n_updates, tuned.critic.n_critics) == (32, 32, 3)
    obs = env.reset(seed=0)[0]
    for _ in range(200):
        obs, reward, *_ = env.step(tuned.predict(obs)[0])
        total += reward
    succeed("export", "tuned.zip", "policy.pt")
    for source in ("run", "tuned.zip", "policy.pt"):
        scores = json.loads(succeed("eval", source, "--env", "gymnasium:Pendulum-v1", "--episodes", 1, "--json").out)
        assert scores["returns"] == pytest.approx([total], rel=1e-4)


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore:::rsl_rl")
def test_a_file_of_rsl_rl_takes_its_hints():
    with rsl_rl.release("6.1.0") as kind:
        theirs = rsl_rl.Runner(kind, "6.1.0", None, activation="tanh", privileged=True).learn()
        theirs.save("model_0.pt")
        obs, action, _ = theirs.episode()[0]
    hints = ["activation=tanh", "action_clip=0.1", "observation_keys=[policy,critic]"]
    succeed("export", "model_0.pt", "policy.pt", *(part for hint in hints for part in ("--set", hint)))
    exported = torch.jit.load("policy.pt")({"policy": torch.tensor(obs["policy"])})
    assert np.abs(action).max() > 0.1
    np.testing.assert_allclose(exported.detach(), action.clip(-0.1, 0.1), atol=1e-5)


@pytest.mark.heavy
def test_a_folder_and_a_pickle_of_brax_are_scored_alike(tmp_path):
    theirs, flags = (
        BraxAgent(tmp_path / "checkpoints", size=8),
        ["--env", "Swimmer-v5", "--episodes", 1, "--max-steps", 9, "--json"],
    )
    hints = ["--set", "activation=swish", "--set", "normalize_observations=true"]
    assert succeed("eval", "checkpoints", *flags).out == succeed("eval", theirs.pickle, *flags, *hints).out
    succeed("export", theirs.folder, "policy.pth")
    theirs.assert_is(export.load("policy.pth"))
    assert "--best picks from a run folder" in refusal("eval", "checkpoints", "--best")


def test_a_folder_that_holds_neither_a_run_nor_a_checkpoint_is_refused():
    Path("empty").mkdir()
    assert "There is no run in empty" in refusal("eval", "empty")
