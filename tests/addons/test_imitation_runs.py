"""Cloning's loss, and whole runs with GAIL, RND and cloning."""

import gymnasium.spaces as kinds
import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxrl
from jaxrl import ppo, sac, spaces
from jaxrl.addons import GAIL, RND, BehaviorCloning, Demonstrations
from jaxrl.addons.cloning import Draws
from jaxrl.core.stepping import state_shapes
from jaxrl.envs.jax.tasks import CueRecall
from tests.support.command import TINY, succeed
from tests.support.demos import write_cartpole
from tests.support.policies import constant_policy, random_policy
from tests.training.test_accelerator import as_gpu, waits

OBSERVED, KEY = spaces.Box((1,)), jax.random.key(0)


def cloning_loss(policy, demonstrations, draws, coefficient=1.0):
    term = BehaviorCloning(demonstrations, coefficient).set_up(policy.model, "cloning")
    rows = jaxrl.Rollout(*[None] * 6, valid=np.ones(draws.row.shape, bool))
    return float(jax.jit(lambda: term.loss(policy, rows, None, draws)[0])())


@pytest.mark.parametrize(
    ("network", "output"),
    [({}, 25.0), ({"action_range": 3.0}, 1.5), ({"squash": True}, np.arctanh(0.5))],
    ids=["in the env's units", "as ML-Agents' PPO", "as SAC"],
)
def test_cloning_compares_the_action_that_the_env_gets(network, output):
    """The sample means 25 in [10, 30]. That is a half of the half-width from the expert's 20, and all of it from 15."""
    acted = spaces.from_gymnasium(kinds.Tuple([kinds.Box(10, 30, (1,)), kinds.MultiDiscrete([2, 4])]))
    head = {"mean": [output - 1], "log_std": [np.log(2)], "logits": np.log([1, 3, 1, 1, 1, 1])}
    expert = Demonstrations(np.zeros((2, 1)), ([[20], [15]], [[0, 2], [1, 3]]))
    draws = Draws(np.array([[0, 1]]), np.full((1, 2, 1), 0.5, np.float32))
    cross_entropy = -np.log([1 / 4, 3 / 4, 1 / 4, 1 / 4]).mean()
    found = cloning_loss(constant_policy(OBSERVED, acted, head, **network), expert, draws, coefficient=2.0)
    assert found == pytest.approx(2 * ((0.5**2 + 1) / 2 + cross_entropy), rel=1e-5)


def test_an_output_past_a_bound_is_right_only_where_the_expert_is_at_that_bound():
    policy = constant_policy(OBSERVED, spaces.Box((1,), low=(-1,), high=(1,)), {"mean": [3], "log_std": [0]})
    draws = Draws(np.array([[0, 1, 2]]), np.zeros((1, 3, 1), np.float32))
    assert cloning_loss(policy, Demonstrations(np.zeros((3, 1)), [1, 0, -1]), draws) == pytest.approx((9 + 16) / 3)


@pytest.mark.heavy
def test_memory_follows_the_experts_episodes():
    policy = random_policy(OBSERVED, spaces.Box((1,)), memory_size=4)
    obs, memory, actions = np.float32([[1], [3], [-3], [2], [-1]]), None, []
    for t in range(5):
        action, memory = policy.act(obs[t : t + 1], memory=None if t == 2 else memory)
        actions.append(action[0])
    draws = Draws(np.arange(2, 10)[:, None] % 5, np.zeros((8, 1, 1), np.float32))
    assert cloning_loss(policy, Demonstrations(obs, actions, [0, 1, 0, 0, 0]), draws) < 1e-10
    assert cloning_loss(policy, Demonstrations(obs, actions, [0, 0, 1, 0, 0]), draws) > 1e-5


def cue_expert():
    """For `CueRecall(delay=1)`, whose episodes have two steps."""
    obs = [[1, 0], [0, 1], [-1, 0], [0, 1]]
    return Demonstrations(obs, {"door": [0, 2, 0, 1], "dial": [0, 1, 0, -1]}, [0, 1, 0, 1])


@pytest.mark.heavy
def test_cloning_teaches_a_policy_to_remember():
    env, addons = CueRecall(delay=1), {"bc": BehaviorCloning(cue_expert())}
    sizes = {"num_envs": 8, "rollout_length": 4, "num_minibatches": 1, "learning_rate": 0.02}
    agent = ppo.standard(env, reward_strength=0, addons=addons, network=jaxrl.Network((8,), memory_size=8), **sizes)
    runs = jaxrl.sweep(agent, 2000, [0], progress=False, **{"bc.coefficient": [0.0, 1.0]})
    idle, cloned = (jaxrl.evaluate(run.policy, env, 200).mean() for run in runs)
    assert idle < 0.7 and cloned > 0.95


class Aim(jaxrl.Env):
    """One step, in which the expert plays 20 + 5·obs. The env's own reward asks for the opposite."""

    observation_space, action_space = kinds.Box(-1, 1, (1,)), kinds.Box(10, 30, (1,))

    def reset(self, key):
        obs = jax.random.uniform(key, (1,), minval=-1)
        return obs, obs

    def step(self, key, obs, action):
        return obs, obs, -abs(action - 20 + 5 * obs)[0], True, False


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("build", "settings"),
    [
        (ppo.standard, {"num_envs": 16, "rollout_length": 1, "num_minibatches": 1, "entropy_coefficient": 0.0}),
        (sac.standard, {"num_envs": 4, "rollout_length": 4, "batch_size": 32, "buffer_size": 2048, "update_period": 4}),
    ],
    ids=["ppo", "sac"],
)
def test_either_addon_alone_teaches_the_experts_rule_against_the_envs_reward(build, settings):
    obs = np.linspace(-1, 1, 64, dtype=np.float32)[:, None]
    expert = Demonstrations(obs, 20 + 5 * obs, np.ones(64))
    gail = GAIL(expert, feature_size=16, learning_rate=3e-3, gradient_penalty=0.1)
    # PPO standardises advantages, so a bonus that is the only reward would have full weight at any strength.
    rnd = RND(0.01 * (build is sac.standard), feature_size=2, learning_rate=0.01)
    addons = {"gail": gail, "bc": BehaviorCloning(expert), "rnd": rnd}
    agent = build(Aim(), reward_strength=0, addons=addons, network=jaxrl.Network((16,)), learning_rate=3e-3, **settings)
    lists = {"gail.strength": [0.0, 1.0], "bc.coefficient": [0.0, 1.0]}
    runs = jaxrl.sweep(agent, 6000, [0], progress=False, **lists)
    neither, *taught = (abs(run.policy.act(obs)[0] - expert.action).mean() for run in runs)
    assert neither > 1.5 and max(taught) < 1, (neither, taught)
    assert runs[0].metrics["rnd/loss"][-1] < runs[0].metrics["rnd/loss"].max() / 10


@pytest.mark.heavy
def test_the_command_resumes_exactly_when_the_demonstrations_are_gone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = write_cartpole(tmp_path / "expert.demo")
    (tmp_path / "a.yaml").write_text(
        "reward_strength: 0\naddons:\n  rnd: {type: rnd, feature_size: 2}\n"
        "  gail: {type: gail, feature_size: 2, demonstrations: {path: expert.demo, action_taken: before}}"
    )
    flags = ["CartPole-v1", *TINY, "--config", "a.yaml", "--log-every", 32]
    flags += ["--set", "addons.bc.type=behavior_cloning", "--set", "addons.bc.demonstrations=expert.demo"]
    succeed("train", *flags, "--steps", 96, "--out", "whole")
    succeed("train", *flags, "--steps", 32, "--out", "parts")
    succeed("train", *flags, "--steps", 64, "--out", "parts", "--resume")
    other = jaxrl.load("parts").agent
    other = other.replace(
        addons=other.addons | {"bc": BehaviorCloning(Demonstrations.load(path, action_taken="after"))}
    )
    with pytest.raises(jaxrl.UsageError, match="addons.bc.demonstrations.* has other values"):
        jaxrl.load("parts", agent=other.completed())
    path.unlink()
    succeed("train", "--steps", 96, "--out", "parts", "--resume")
    jax.tree.map(assert_array_equal, jaxrl.load("parts").state, jaxrl.load("whole").state)
    assert all(jaxrl.load("parts").metrics[name].all() for name in ("bc/error", "gail/reward", "rnd/reward"))


@pytest.mark.heavy
def test_the_host_of_a_gpu_never_waits_for_an_addon():
    addons = {"gail": GAIL(cue_expert(), use_vail=True), "bc": BehaviorCloning(cue_expert()), "rnd": RND()}
    with as_gpu():
        agent = ppo.standard(CueRecall(delay=1), addons=addons)
        assert waits(jax.make_jaxpr(jaxrl.step)(agent, state_shapes(agent)).jaxpr) == 0
