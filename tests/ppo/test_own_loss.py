"""`policy_loss=` and `advantage_estimator=`. Two devices are in tests/support/two_devices.py."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl import UsageError, advantages, losses, ppo
from jaxrl.addons import RewardSignal
from tests.support.agents import (
    TINY,
    assert_close,
    assert_identical,
    cartpole,
    drifting,
    one_step_advantages,
    step,
    worst_half_loss,
)
from tests.support.command import refusal

pytestmark = pytest.mark.heavy

KEY = jax.random.key(0)
SIZES = {"num_envs": 2, "rollout_length": 8, "num_epochs": 1, "num_minibatches": 1}


def plain_clipped_loss(log_prob, old_log_prob, advantages, clip_range, mask):
    """As a paper writes it, with no thought for shapes."""
    assert log_prob.shape == old_log_prob.shape == advantages.shape == mask.shape
    ratio = jnp.exp(log_prob - old_log_prob)
    surrogate = jnp.minimum(ratio * advantages, jnp.clip(ratio, 1 - clip_range, 1 + clip_range) * advantages)
    return -(surrogate * mask).sum() / mask.sum(), {"size": mask.size}


@pytest.mark.parametrize(
    ("build", "memory_size", "size"),
    [(ppo.standard, 0, 16), (ppo.standard, 4, 18), (ppo.mlagents, 0, 32), (ppo.mushroom, 0, 16)],
    ids=["standard", "padded sequences", "a ratio for each column", "mushroom"],
)
def test_the_clipped_loss_written_plainly_learns_what_the_default_does(build, memory_size, size):
    settings = SIZES | {"num_epochs": 3, "sequence_length": 3, "optimizer": optax.sgd, "learning_rate": 0.3}
    settings["network"] = jaxrl.Network(hidden=(8,), memory_size=memory_size)
    default, own = (build("CueRecall", **settings | more) for more in ({}, {"policy_loss": plain_clipped_loss}))
    state, rollout = jaxrl.collect(default, jaxrl.init(default, KEY))
    (expected, _), (found, metrics) = (jaxrl.update(agent, state, rollout) for agent in (default, own))
    assert_close(found.params, expected.params)
    assert metrics["policy_loss/size"] == size
    assert metrics["approx_kl"] > 1e-6


def test_a_loss_that_is_no_mean_sees_a_minibatch_that_a_cpu_would_cut_into_blocks():
    settings = SIZES | {"rollout_length": 1024, "normalize_advantages": False, "normalize_observations": False}
    agent = drifting(**settings, policy_loss=worst_half_loss, advantage_estimator=one_step_advantages, gamma=0.0)
    state, rollout = jaxrl.collect(agent, jaxrl.init(agent, KEY))
    errors = np.ravel(rollout.reward) - np.asarray(agent.policy(state).value(rollout.obs.reshape(-1, 2)))
    assert jaxrl.update(agent, state, rollout)[1]["policy_loss"] == pytest.approx(-np.sort(errors)[:1024].mean(), 1e-4)


def test_the_estimator_serves_the_envs_reward_and_an_add_ons_stream_keeps_ours():
    class Bonus(RewardSignal):
        def reward(self, state, model, rollout):
            return jnp.ones_like(rollout.reward)

    def constants(rewards, *_):
        return 0 * rewards + 4, 0 * rewards + 7

    default, own = (
        drifting(addons={"bonus": Bonus()}, advantage_estimator=estimator) for estimator in (advantages.gae, constants)
    )
    state, rollout = jaxrl.collect(default, jaxrl.init(default, KEY))
    rollout = rollout.replace(log_prob=jnp.zeros((8, 2, 1)))
    ours, theirs = (jax.jit(type(own).estimate)(agent, state, rollout)[1] for agent in (default, own))
    np.testing.assert_array_equal(theirs.returns[..., 0], 7)
    assert_close(theirs.returns[..., 1], ours.returns[..., 1])
    assert_close(theirs.advantages, (4 + (ours.returns - ours.old_values)[..., 1]) / 2)


def test_an_estimator_gets_the_true_next_values_and_flags_that_exclude_each_other():
    def echo(rewards, values, next_values, terminated, truncated, gamma, gae_lambda):
        return 1.0 * terminated + 2.0 * truncated, next_values

    env = jaxrl.envs.make("CartPole-v1", max_episode_steps=14)
    agent = cartpole(env, rollout_length=128, advantage_estimator=echo, normalize_rewards=False)
    state, rollout = jaxrl.collect(agent, jaxrl.init(agent, KEY))
    batch = jax.jit(type(agent).estimate)(agent, state, rollout.replace(log_prob=jnp.zeros((128, 2, 1))))[1]
    np.testing.assert_array_equal(batch.advantages, np.where(rollout.terminated, 1, 2 * rollout.truncated))
    assert set(np.unique(batch.advantages)) == {0, 1, 2}
    assert_close(batch.returns.ravel(), agent.policy(state).value(rollout.next_obs.reshape(-1, 4)))


def test_a_member_of_a_sweep_with_both_and_memory_is_the_run_trained_alone():
    network = jaxrl.Network(hidden=(8,), memory_size=4)
    agent = cartpole(network=network, policy_loss=worst_half_loss, advantage_estimator=one_step_advantages)
    runs = jaxrl.sweep(agent, 64, [0, 1], gamma=[0.5, 0.9], progress=False)
    assert_close(runs[3].state, jaxrl.train(agent.replace(gamma=0.9), 64, seed=1, progress=False).state)


def scaled_loss(*arrays, scale):
    return scale * losses.clipped_policy_loss(*arrays)


def test_a_run_with_its_own_loss_resumes_only_with_that_loss(tmp_path):
    def agent(scale):
        return cartpole(learning_rate=1e-2, policy_loss=functools.partial(scaled_loss, scale=scale))

    own, options = agent(2.0), {"out": tmp_path, "resume": True, "progress": False}
    jaxrl.train(own, 32, **options)
    assert "policy_loss is your own code" in refusal("train", "--resume", "--out", tmp_path)
    with pytest.raises(UsageError, match="policy_loss was 'partial' and is now None"):
        jaxrl.train(cartpole(learning_rate=1e-2), 64, **options)
    with pytest.raises(UsageError, match="policy_loss.scale was 2.0 and is now 3.0"):
        jaxrl.train(agent(3.0), 64, **options)
    assert_identical(jaxrl.train(own, 64, **options).state, jaxrl.train(own, 64, progress=False).state)
    assert jaxrl.load(tmp_path).policy.act(np.zeros((1, 4)))[0].shape == (1,)


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ({"policy_loss": "clipped"}, "policy_loss must be a function that takes 5 positional arguments"),
        ({"policy_loss": lambda ratio, advantages: 0.0}, r"too many .* with \(log_prob, old_log_prob, advantages, "),
        ({"policy_loss": lambda new, *_: new}, r"What policy_loss returns has shape \(16,\), but \(\) is needed"),
        ({"policy_loss": lambda *_: None}, "What policy_loss returns is a NoneType"),
        ({"advantage_estimator": lambda rewards, values: 0.0}, "takes 7 positional arguments"),
        ({"advantage_estimator": lambda rewards, *_: rewards[:2]}, r"return \(advantages, returns\)"),
        ({"advantage_estimator": lambda rewards, *_: (rewards, rewards.T)}, r"second array .* has shape \(2, 8\)"),
    ],
)
def test_a_function_of_the_wrong_form_is_refused_before_anything_compiles(setting, words):
    with pytest.raises(UsageError, match=words):
        agent = ppo.standard("CartPole-v1", **SIZES, network=TINY, **setting)
        step.eval_shape(agent, jax.eval_shape(jaxrl.init, agent, KEY))
