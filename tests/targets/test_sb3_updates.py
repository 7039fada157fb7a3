"""`jaxrl.update` of SAC, TD3 and DDPG beside the real Stable-Baselines3, on the same weights, batches and noise.

Both get the env's raw transitions, so each scales the actions and treats the time limits in its own way. The update
reports the minibatches and the noise that it drew, and Stable-Baselines3 is then made to draw the same.
"""

from unittest import mock

import jax
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from stable_baselines3 import DDPG, SAC, TD3
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecNormalize

import export
import jaxrl
from jaxrl import sac, td3
from jaxrl.sac.step import SoftStep
from jaxrl.td3.step import DelayedStep
from tests.support.sb3 import Noise, vec_env

OBSERVED, ACTED = Box(-3, 3, (4,)), Box(np.float32([-1, 2, -30]), np.float32([3, 2.5, 0]))
TRANSITIONS, CRITIC_STEPS = 24, 4
SHARED = {"learning_rate": 0.01, "gamma": 0.9, "tau": 0.2, "batch_size": 16, "buffer_size": 32}
DDPG_SETTINGS = {"num_critics": 1, "policy_delay": 1, "target_noise": 0.0}
CASES = {
    "sac": (SAC, {"ent_coef": "auto_0.3"}, sac.standard, {}),
    "td3": (TD3, {"target_policy_noise": 0.4}, td3.standard, {"target_noise": 0.4}),
    "ddpg": (DDPG, {}, td3.standard, DDPG_SETTINGS),
    "sac, normalised": (SAC, {"ent_coef": 0.3}, sac.standard, {"temperature": 0.3, "normalize_rewards": True}),
}


def transitions():
    """[T, 1, ...], with terminations and time limits. No two rewards are equal, so a reward names its row."""
    random, shape = np.random.default_rng(0), (TRANSITIONS, 1)
    obs, next_obs = random.uniform(-3, 3, (2, *shape, 4)).astype(np.float32)
    action = random.uniform(ACTED.low, ACTED.high, (*shape, 3)).astype(np.float32)
    end = np.arange(TRANSITIONS).reshape(shape) % 4
    return jaxrl.Rollout(obs, action, random.normal(size=shape).astype(np.float32), next_obs, end == 1, end == 3)


def their_agent(algorithm, settings, rollout, is_normalized):
    """With the `rollout` in its buffer, and with target networks that differ from the others."""
    env = VecNormalize(vec_env(OBSERVED, ACTED), clip_obs=1.0) if is_normalized else vec_env(OBSERVED, ACTED)
    options = {"net_arch": {"pi": [8, 6], "qf": [7, 5]}}
    agent = algorithm("MlpPolicy", env, seed=0, policy_kwargs=options, **SHARED, **settings)
    agent.set_logger(Logger(None, []))
    with torch.no_grad():
        for weight in agent.policy.parameters():
            weight += 0.1 * torch.randn_like(weight)
    for row in (jax.tree.map(lambda array, t=t: array[t], rollout) for t in range(TRANSITIONS)):
        ended, infos = row.terminated | row.truncated, [{"TimeLimit.truncated": row.truncated[0]}]
        agent.replay_buffer.add(row.obs, row.next_obs, agent.policy.scale_action(row.action), row.reward, ended, infos)
    if is_normalized:  # So settled that the rollout does not move them.
        env.obs_rms.update_from_moments(np.arange(4) / 4, np.full(4, 3.0), 1e12)
        env.ret_rms.update_from_moments(0.0, 4.0, 1e12)
    return agent


def our_update(agent, rollout):
    """The run after one update, its metrics, and the rewards and the noise of each step of the critics."""
    drawn, (owner, name) = [], (SoftStep, "__call__") if agent.algorithm == "sac" else (DelayedStep, "of_critics")
    original = getattr(owner, name)

    def reporting(step, learners, batch, *noise):
        jax.debug.callback(lambda *arrays: drawn.append(arrays), batch.steps.reward, *noise, ordered=True)
        return original(step, learners, batch, *noise)

    with mock.patch.object(owner, name, reporting):
        state, metrics = jaxrl.update(agent, jaxrl.init(agent, jax.random.key(0)), rollout)
    jax.effects_barrier()
    return jaxrl.Run(agent, state), metrics, [[np.array(array[0]) for array in step] for step in drawn]


def train_on(agent, rollout, drawn):
    """Its own `train`, with the rows and the standard normal noise of `drawn`."""
    buffer, noise = agent.replay_buffer, (torch.as_tensor(array) for _, *arrays in drawn for array in arrays)
    rows = ((rewards[:, None] == rollout.reward.T).argmax(1) for rewards, *_ in drawn)
    with (
        mock.patch.object(buffer, "sample", lambda _, env: buffer._get_samples(next(rows), env)),
        mock.patch("torch.distributions.normal._standard_normal", lambda *_, **__: next(noise)),
        mock.patch.object(torch.Tensor, "normal_", lambda _, mean, std: mean + std * next(noise)),
    ):
        agent.train(len(drawn), SHARED["batch_size"])
    assert next(noise, None) is None


@pytest.mark.parametrize(
    "case", [pytest.param(x, marks=[pytest.mark.heavy] * (x not in ("sac", "td3"))) for x in CASES]
)
def test_an_update_equals_that_of_the_real_package(case, tmp_path):
    (algorithm, their_settings, builder, settings), rollout = CASES[case], transitions()
    is_normalized = "normalize_rewards" in settings
    theirs, normalizer = their_agent(algorithm, their_settings, rollout, is_normalized), False
    theirs.save(tmp_path / "before.zip")
    if is_normalized:
        theirs.env.save(normalizer := tmp_path / "before.pkl")
    before = jax.tree.map(torch.clone, dict(theirs.policy.state_dict()))
    policy = export.load(tmp_path / "before.zip", normalizer=normalizer)
    rhythm = {"rollout_length": TRANSITIONS, "update_period": TRANSITIONS // CRITIC_STEPS, "learning_starts": 0}
    agent = builder(lambda: Noise(OBSERVED, ACTED), init_from=policy, **rhythm, **SHARED, **settings)

    run, metrics, drawn = our_update(agent, rollout)
    assert len(drawn) == CRITIC_STEPS
    train_on(theirs, rollout, drawn)

    ours = algorithm.load(export.save(run, tmp_path / "after.zip", "sb3").path)
    after = theirs.policy.state_dict()
    assert all((after[key] - before[key]).abs().max() > 1e-3 for key in after)
    torch.testing.assert_close(ours.policy.state_dict(), after, rtol=0, atol=1e-5)
    if case == "sac":
        assert ours.log_ent_coef.item() == pytest.approx(theirs.log_ent_coef.item(), abs=1e-6)
        assert abs(theirs.log_ent_coef.item() - np.log(0.3)) > 0.01

    if algorithm is SAC:  # It adds 1e-6 inside ln(1 − a²) and we do not, which the finer comparisons would show.
        theirs = their_agent(algorithm, their_settings, rollout, is_normalized)
        theirs.actor.action_dist.epsilon = 0.0
        train_on(theirs, rollout, drawn)
    # Adam's steps hardly depend on the size of the gradients, and its moments do.
    our_parts, their_parts = ours.get_parameters(), theirs.get_parameters()
    for name in set(their_parts) - {"policy"}:
        for index, expected in their_parts[name]["state"].items():
            for key, moment in expected.items():
                tolerance = 1e-4 * moment.abs().max().item()
                torch.testing.assert_close(our_parts[name]["state"][index][key], moment, rtol=0, atol=tolerance)
    assert ours._n_updates == theirs._n_updates
    logged = theirs.logger.name_to_value
    assert metrics["actor_loss"] == pytest.approx(logged["train/actor_loss"], rel=1e-5)
    if case != "td3":  # Ours is the mean over those steps after which the actor takes one.
        assert metrics["critic_loss"] == pytest.approx(logged["train/critic_loss"], rel=1e-5)
