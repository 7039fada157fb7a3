"""MuJoCo Playground's envs through the adapter: a real one, and a scripted one whose every step is known."""

import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import ppo
from jaxrl.envs import make

pytestmark = pytest.mark.heavy

SMALL = {"num_envs": 1, "num_minibatches": 1, "num_epochs": 1, "network": jaxrl.Network((), initializer="torch")}


@pytest.fixture(scope="module")
def playground():
    """Imported late, so that collecting the first tier does not wait for it. `Counting` is registered with it."""
    playground = importlib.import_module("mujoco_playground")
    create = importlib.import_module("ml_collections").config_dict.create

    class Counting(playground.MjxEnv):
        """Shows and is paid its step count, and blows up at `fails.at`. Like the real ones it edits its state."""

        xml_path, action_size, mj_model, mjx_model = "", 1, None, None

        def reset(self, rng):
            obs = {"state": jnp.zeros(1), "privileged_state": jnp.zeros(2)}
            return playground.State(None, obs, jnp.zeros(()), jnp.zeros(()), {}, {"rng": rng, "time": jnp.zeros(())})

        def step(self, state, action):
            state.info["time"] += 1
            done = state.info["time"] == self._config.fails.at
            shown = jnp.where(done, jnp.nan, state.info["time"])
            obs = {"state": jnp.full(1, shown), "privileged_state": jnp.full(2, -shown)}
            return state.replace(obs=obs, reward=shown, done=done.astype(float))

    def config():
        return create(ctrl_dt=1.0, sim_dt=1.0, episode_length=3, action_repeat=1, impl="warp", fails=create(at=99))

    playground.dm_control_suite.register_environment("Counting", Counting, config)
    return playground


def rollout_of(env, length):
    agent = ppo.standard(env, rollout_length=length, **SMALL)
    rollout = jaxrl.collect(agent, jaxrl.init(agent, jax.random.key(0)))[1]
    return jax.tree.map(lambda column: np.asarray(column)[:, 0], rollout)


def test_cartpole_keeps_its_final_observation_and_starts_anew_at_the_time_limit():
    rollout = rollout_of(make("playground:CartpoleBalance", episode_length=2), 5)
    assert rollout.truncated.tolist() == [False, True, False, True, False] and not rollout.terminated.any()
    # The cart moves by about its mean speed times 0.01 s in every step, the last of an episode too.
    moved, speed = (rollout.next_obs - rollout.obs)[:, 0], (rollout.next_obs + rollout.obs)[:, 3] / 2
    np.testing.assert_allclose(moved, 0.01 * speed, atol=1e-3)
    assert len({*rollout.obs[::2, 0].tolist()}) == 3 and abs(rollout.obs[2, 0] - rollout.next_obs[1, 0]) > 1e-3
    assert (rollout.reward > 0.75).all()


def test_a_held_action_sums_its_rewards_and_stops_where_the_simulation_blows_up(playground):
    rollout = rollout_of(make("playground:Counting", action_repeat=2, episode_length=4, fails={"at": 3}), 3)
    assert rollout.next_obs["state"].ravel().tolist() == [2, 0, 2] and rollout.reward.tolist() == [3, 0, 3]
    assert rollout.terminated.tolist() == rollout.truncated.tolist() == [False, True, False]


def test_a_run_is_stored_with_its_options_and_hides_the_privileged_state_from_its_actor(playground, tmp_path):
    agent = ppo.standard(make("playground:Counting", **{"fails.at": 2}), rollout_length=3, **SMALL)
    run = jaxrl.train(agent, 3, out=tmp_path / "run", progress=False)
    loaded = jaxrl.load(tmp_path / "run")
    assert loaded.agent.env == agent.env and loaded.policy.model.critic_only == ("privileged_state",)
    jax.tree.map(np.testing.assert_array_equal, loaded.state, run.state)
    assert (run.metrics["episode_length"][-1], run.metrics["episode_return"][-1]) == (2, 1)


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("CartPoleBalance", {}, "did you mean 'CartpoleBalance'"),
        ("CartpoleBalance", {"episode_len": 5}, "did you mean 'episode_length'"),
        ("CartpoleBalance", {"action_repeat": 0}, "action_repeat=0 must be"),
        ("CartpoleBalance", {"impl": "warp"}, "leave impl and vision out"),
        ("CartpoleBalance", {"vision": True}, "leave impl and vision out"),
        ("CartpoleBalance", {"impl": 3}, "cannot take"),
    ],
)
def test_a_wrong_id_or_option_is_named(name, options, words):
    with pytest.raises(jaxrl.UsageError, match=words):
        ppo.standard(make(f"playground:{name}", **options))
