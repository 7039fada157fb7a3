"""The `mushroom` target against the real MushroomRL."""

import os
import subprocess
import sys
from unittest import mock

import jax
import numpy as np
import pytest
import torch
from gymnasium import spaces as gym
from mushroom_rl.algorithms.actor_critic import PPO
from mushroom_rl.core import Agent, Core, MDPInfo
from mushroom_rl.environments import InvertedPendulum
from mushroom_rl.policy import BoltzmannTorchPolicy, GaussianTorchPolicy
from mushroom_rl.utils.parameters import ExponentialParameter, LinearParameter
from mushroom_rl.utils.preprocessors import MinMaxPreprocessor, StandardizationPreprocessor
from mushroom_rl.utils.spaces import Box, Discrete
from torch import nn

import export
from export import weights
from jaxrl import Network, UsageError, ppo
from jaxrl.addons import AttractionKL
from tests.support import runs
from tests.support.exports import assert_close, make_policy, observe

TRUSTING = {"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"}
STATES = np.random.default_rng(0).uniform(-1, 1, (9, 3)).astype(np.float32)
pytestmark = pytest.mark.filterwarnings("ignore:Environment variable TORCH_FORCE")


class OwnNetwork(nn.Module):
    """As MushroomRL's users write one: the activation is in the code."""

    def __init__(self, input_shape, output_shape, width=6, **_):
        super().__init__()
        self.first, self.second = nn.Linear(input_shape[0], width), nn.Linear(width, width + 1)
        self.last = nn.Linear(width + 1, output_shape[0], bias=False)

    def forward(self, state):
        return self.last(self.second(self.first(state.float()).tanh()).tanh())


def sequence(*middle):
    return lambda inputs, outputs, **_: nn.Sequential(nn.Linear(inputs[0], 4), *middle, nn.Linear(4, outputs[0]))


def their_agent(policy=None, network=OwnNetwork, critic=OwnNetwork, high=(1.0, 1.0, 8.0)):
    torch.manual_seed(0)
    policy = policy or GaussianTorchPolicy(network, (3,), (1,), std_0=0.5)
    actions = Discrete(4) if isinstance(policy, BoltzmannTorchPolicy) else Box(np.array([-2.0]), np.array([2.0]))
    adam = {"class": torch.optim.Adam, "params": {"lr": 0.01}}
    shapes = {"input_shape": (3,), "output_shape": (1,)}
    critic = {"network": critic, "loss": nn.MSELoss(), "optimizer": adam, "width": 5, **shapes}
    info = MDPInfo(Box(-np.array(high), np.array(high)), actions, 0.9, 50)
    return PPO(info, policy, adam, critic, 2, 8, 0.2, 0.95)


def their_load(path):
    with mock.patch.dict(os.environ, TRUSTING):
        return Agent.load(path)


def through_file(source, tmp_path):
    export.save(source, tmp_path / "ours.msh", target="mushroom", tolerance=1e-5)
    return their_load(tmp_path / "ours.msh")


def imported(saved, tmp_path, **hints):
    saved.save(tmp_path / "theirs.msh")
    return export.load(tmp_path / "theirs.msh", **hints)


def fit(agent, states):
    steps = [
        (s, agent.draw_action(s), float(s[0]), after, False, False)
        for s, after in zip(states, states[::-1], strict=True)
    ]
    agent.fit(steps)


def check_same(agent, policy, obs, seen=None):
    """`seen` is what the agent's preprocessors make of `obs`."""
    seen = obs if seen is None else seen
    theirs, (ours, _) = agent.policy.distribution(seen), policy.distribution(obs)
    if ours.discrete is None:
        assert_close((theirs.mean, theirs.stddev), (ours.gaussian.loc, ours.gaussian.stddev()))
    else:
        assert_close(theirs.probs, ours.discrete.branches[0].probs)
    assert_close(agent._V(seen)[:, 0], policy.value(obs))


@pytest.mark.parametrize("run", [pytest.param(runs.pendulum, marks=pytest.mark.heavy), runs.cartpole])
def test_an_agent_trained_here_goes_on_there_and_survives_a_second_save_and_load(run, tmp_path):
    policy = run().policy
    obs = np.random.default_rng(0).normal(size=(20, *policy.model.observation_space.shape)).astype(np.float32)
    agent = through_file(run(), tmp_path)
    check_same(agent, policy, obs)
    for _ in range(2):
        before = agent.policy.get_weights(), agent._V.get_weights()
        fit(agent, obs)
        after = agent.policy.get_weights(), agent._V.get_weights()
        assert all(np.isfinite(new).all() and (new != old).any() for old, new in zip(before, after, strict=True))
        back = imported(agent, tmp_path)
        agent = their_load(tmp_path / "theirs.msh")
        np.testing.assert_array_equal(agent.policy.get_weights(), after[0])
        check_same(agent, back, obs)
        assert_close(jax.tree.leaves(back.normalizers)[:2], jax.tree.leaves(policy.normalizers)[:2], tolerance=0)
    check_same(through_file(back, tmp_path), back, obs)


@pytest.mark.heavy
@pytest.mark.parametrize("phase", ["policy", "critic"])
def test_each_adam_takes_the_step_there_that_it_would_have_taken_here(phase, tmp_path):
    run, random = runs.pendulum(), np.random.default_rng(0)
    agent, trainee = through_file(run, tmp_path), run.agent.param_groups()[phase]
    params = trainee.select(run.state.params)
    grads = jax.tree.map(lambda x: random.normal(0, 0.01, x.shape).astype(np.float32), params)
    stepped, _, _ = jax.jit(trainee.optimizer.step)(params, grads, run.state.phases[phase].opt_state)

    def in_their_order(tree):
        body, last = (tree["actor"], tree["action"]["mean"]) if phase == "policy" else (tree["critic"], tree["value"])
        arrays = [x for layer in (body["dense_0"], body["dense_1"], last) for x in (layer["kernel"].T, layer["bias"])]
        return arrays + ([tree["action"]["log_std"]] if phase == "policy" else [])

    model = agent._V.model
    optimizer, parameters = (agent._optimizer, agent.policy) if phase == "policy" else (model._optimizer, model.network)
    for parameter, grad in zip(parameters.parameters(), in_their_order(grads), strict=True):
        parameter.grad = torch.tensor(np.ascontiguousarray(grad))
    optimizer.step()
    assert_close(list(parameters.parameters()), in_their_order(stepped), tolerance=1e-6)


@pytest.mark.heavy
def test_a_runs_settings_and_schedules_go_on_where_they_stood(tmp_path):
    agent = through_file(runs.pendulum(), tmp_path)
    assert (agent._n_epochs_policy(), agent._batch_size(), agent._lambda(), agent._iter) == (2, 16, 0.95, 4)
    assert agent._eps_ppo() == pytest.approx(0.3 - 0.2 * 13 / 40)
    assert agent._ent_coeff() == pytest.approx(0.1 / 13**0.5)
    assert agent._critic_fit_params["n_epochs"] == 3
    info = agent.mdp_info
    assert (info.gamma, info.horizon, info.shape, info.action_space.high.tolist()) == (0.9, 200, (3, 1), [2.0])


def test_a_rate_that_ran_down_starts_again_and_a_rescaled_layer_starts_without_moments(tmp_path):
    agent = through_file(runs.cartpole(), tmp_path)
    optimizer = agent._V.model._optimizer
    assert [optimizer.param_groups[0][name] for name in ("lr", "eps")] == [0.01, 1e-5]
    steps = [float(optimizer.state[each].get("step", 0)) for each in agent._V.model.network.parameters()]
    assert steps == [12, 12, 12, 12, 0, 0]
    assert (agent._batch_size(), agent.mdp_info.action_space.n) == (16, 2)


def test_the_run_loop_trains_an_exported_policy_and_leaves_its_statistics_alone(tmp_path):
    agent = through_file(make_policy(gym.Box(-9, 9, (2,)), gym.Box(-5, 5, (1,)), clip=3.0, streams=()), tmp_path)
    network, before = agent.policy._mu.model.network, agent.policy.get_weights()
    statistics = [buffer.clone() for buffer in network.buffers()]
    Core(agent, InvertedPendulum(horizon=10)).learn(n_steps=40, n_steps_per_fit=20, quiet=True)
    assert agent._iter == 3 and (agent.policy.get_weights() != before).any()
    assert statistics and all(map(torch.equal, network.buffers(), statistics))


def test_a_feature_that_never_varied_is_normalised_exactly(tmp_path):
    mean, variance = np.float32([1000.1, 0.3, -7]), np.float32([0, 1, 1e-6])
    policy = make_policy(gym.Box(-np.inf, np.inf, (3,)))
    policy = policy.replace(normalizers=(weights.normalizer(mean, variance, 50, 1e-8, 10.0),))
    check_same(through_file(policy, tmp_path), policy, mean + np.sqrt(variance) * STATES)


@pytest.mark.heavy
def test_mushroom_loads_and_trains_it_twice_round_with_no_code_of_ours(tmp_path):
    export.save(make_policy(gym.Box(-9, 9, (2,)), gym.Box(-5, 5, (1,)), clip=3.0), tmp_path / "a.msh", "mushroom")
    program = """
import sys
sys.modules.update(export=None, jaxrl=None, jax=None)
from mushroom_rl.core import Agent, Core
from mushroom_rl.environments import InvertedPendulum
for _ in range(2):
    agent = Agent.load("a.msh")
    Core(agent, InvertedPendulum()).learn(n_steps=20, n_steps_per_fit=20, quiet=True)
    agent.save("a.msh")
assert Agent.load("a.msh")._iter == 3
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=os.environ | TRUSTING, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.parametrize("action", [gym.Box(-2, 2, (1,)), gym.Discrete(4)], ids=["gaussian", "boltzmann"])
def test_our_module_draws_as_theirs_does_and_is_a_policy_for_their_ppo(action, tmp_path):
    policy = make_policy(gym.Box(-1, 1, (3,)), action, inverse_temperature=1.7)
    ours, theirs = export.to_torch(policy, "mushroom"), through_file(policy, tmp_path).policy
    if isinstance(action, gym.Discrete):
        ours.set_beta(3), theirs.set_beta(3)
    changed = ours.get_weights().astype(np.float64)[::-1].copy()
    ours.set_weights(changed), theirs.set_weights(changed.astype(np.float32))
    results = []
    for each in (ours, theirs):
        torch.manual_seed(1)
        drawn = [each.draw_action(state) for state in STATES]
        results.append((drawn, each(STATES[0], drawn[0]), each.entropy(STATES), each.get_weights(), each.use_cuda))
    assert_close(*results)

    agent = their_agent(theirs)
    agent.policy, agent._optimizer = ours, torch.optim.Adam(ours.parameters())
    fit(agent, STATES)
    assert (ours.get_weights() != changed).any()
    with pytest.raises(UsageError, match="weights has shape"):
        ours.set_weights(changed[1:])


def test_an_agent_trained_there_acts_here_guides_and_starts_a_run(tmp_path):
    agent = their_agent()
    fit(agent, STATES)
    with pytest.raises(UsageError, match="give the hint activation="):
        imported(agent, tmp_path)
    policy = imported(agent, tmp_path, activation="tanh")
    check_same(agent, policy, STATES)
    assert policy.model.network.critic_hidden == (5, 6) and policy.model.action_space.high == (2.0,)
    ours = ppo.mushroom("Pendulum-v1", init_from=policy, addons={"prior": AttractionKL([policy])})
    assert_close(jax.jit(type(ours).first_policy)(ours, jax.random.key(0)).params, policy.params, tolerance=0)
    with pytest.raises(UsageError, match="init_from has"):
        ppo.mushroom("Pendulum-v1", init_from=policy, network=Network(hidden=(3,)))


@pytest.mark.parametrize(
    "beta", [LinearParameter(3.0, 1.0, 10), LinearParameter(1.0, 2.0, 2), ExponentialParameter(4.0)]
)
def test_a_policy_saved_alone_loads_with_its_beta_where_the_schedule_stands(beta, tmp_path):
    theirs = BoltzmannTorchPolicy(sequence(nn.ELU(), nn.Dropout(0.0)), (3,), (4,), beta)
    for state in STATES[:4]:
        theirs.draw_action(state)
    policy = imported(theirs, tmp_path)
    assert not policy.model.streams
    logits = theirs._logits(STATES) * beta.get_value()
    assert_close(policy.distribution(STATES)[0].discrete.branches[0].scores, logits)


@pytest.mark.parametrize(
    ("kind", "high"),
    [(StandardizationPreprocessor, (1, 1, 8)), (MinMaxPreprocessor, (1, 2, 8)), (MinMaxPreprocessor, (1, 2, np.inf))],
)
def test_a_preprocessor_becomes_the_policys_normaliser(kind, high, tmp_path):
    agent = their_agent(high=np.float64(high))
    agent.add_preprocessor(preprocessor := kind(agent.mdp_info, clip_obs=1.2))
    for state in STATES:
        preprocessor(0.5 * state)
    policy = imported(agent, tmp_path, activation="tanh")
    with mock.patch.object(preprocessor._obs_runstand, "update_stats"):
        check_same(agent, policy, STATES, np.float32([preprocessor(state.copy()) for state in STATES]))


@pytest.mark.parametrize("name", ["_core_preprocessors", "_agent_preprocessors"])
def test_the_preprocessors_of_a_later_release_are_not_dropped(name, tmp_path):
    agent = their_agent()
    setattr(agent, name, [StandardizationPreprocessor(agent.mdp_info)])
    agent._add_save_attr(**{name: "mushroom"})
    with pytest.raises(UsageError, match="the preprocessors of MushroomRL 2"):
        imported(agent, tmp_path, activation="tanh")


@pytest.mark.parametrize(
    ("middle", "message"),
    [
        ([nn.Softplus()], "'policy.1' is a Softplus"),
        ([nn.LeakyReLU(0.2)], "negative_slope=0.2"),
        ([nn.GELU("tanh")], "approximate='tanh'"),
        ([], "layers Linear, Linear"),
        ([nn.LayerNorm(4), nn.ReLU()], "layers Linear, LayerNorm, ReLU, Linear"),
        ([nn.ReLU(), nn.Linear(4, 4), nn.Tanh()], "relu and tanh"),
        ([nn.ReLU(), nn.Linear(5, 4), nn.ReLU()], r"'policy.2.weight' has shape \(4, 5\)"),
        ([nn.BatchNorm1d(4), nn.ReLU()], "BatchNorm1d"),
    ],
)
def test_a_network_that_is_not_one_of_ours_is_refused_by_name(middle, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        imported(GaussianTorchPolicy(sequence(*middle), (3,), (1,)), tmp_path)


class Wrapped(nn.Module):
    def __init__(self, inputs, outputs, **_):
        super().__init__()
        self.net = sequence(nn.Tanh())(inputs, outputs).append(nn.Tanh())


def test_a_squash_inside_a_class_of_the_users_own_is_not_mistaken_for_an_activation(tmp_path):
    with pytest.raises(UsageError, match="layers Linear, Tanh, Linear, Tanh"):
        imported(GaussianTorchPolicy(Wrapped, (3,), (1,)), tmp_path, activation="tanh")


def test_a_hint_that_the_file_contradicts_and_features_that_are_code_are_refused(tmp_path):
    agent = their_agent(network=sequence(nn.ReLU()), critic=sequence(nn.ReLU()))
    with pytest.raises(UsageError, match="relu layers, not activation='tanh'"):
        imported(agent, tmp_path, activation="tanh")
    agent.phi = np.tanh
    with pytest.raises(UsageError, match="phi"):
        imported(agent, tmp_path)
    with pytest.raises(UsageError, match="MDPInfo, and only a GaussianTorchPolicy"):
        imported(agent.mdp_info, tmp_path)


@pytest.mark.parametrize(("critic", "reason"), [(sequence(nn.Tanh()), "tanh layers"), (OwnNetwork, "activation=")])
def test_a_critic_that_may_not_fit_the_actor_is_left_out_with_a_warning(critic, reason, tmp_path):
    agent = their_agent(network=sequence(nn.ReLU()), critic=critic)
    with pytest.warns(UserWarning, match=f"without its critic.*{reason}"):
        policy = imported(agent, tmp_path)
    assert not policy.model.streams
    assert_close(policy.act(obs := observe(policy))[0], agent.policy._mu(obs).clip(-2, 2))
