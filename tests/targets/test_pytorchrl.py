"""The `pytorchrl` target against the real PyTorchRL."""

import copy
import types

import gym
import jax
import numpy as np
import pytest
import pytorchrl as prl
import torch
from gymnasium import spaces
from pytorchrl.agent.actors import OffPolicyActor, OnPolicyActor
from pytorchrl.agent.actors.feature_extractors import MLP
from pytorchrl.agent.actors.memory_networks import GruNet
from pytorchrl.agent.algorithms import PPO, SAC, TD3
from pytorchrl.agent.algorithms.policy_loss_addons import AttractionKL, RepulsionKL
from torch import nn

import export
from jaxrl import UsageError, addons, maddpg, ppo
from tests.support import runs
from tests.support.exports import LOPSIDED, VECTOR, assert_close, make_policy

CPU = torch.device("cpu")
OBS = torch.tensor(np.random.default_rng(0).normal(size=(12, 5)), dtype=torch.float32)
HEADS = {
    "categorical": ("PPO", {"action": spaces.Discrete(3), "shared_critic": True}),
    "gaussian": ("PPO", {}),
    "squashed": ("SAC", {"std": "state", "squash": True}),
    "deterministic": ("TD3", {"std": "none", "squash": True}),
}


def their_actor(algorithm, observed, actions, hidden=(6, 6), path=None, actor=None, **mlp):
    """The actor that the original's factory makes, and loads from `path`."""
    observed = gym.spaces.Box(-np.inf, np.inf, observed.shape)
    is_box = isinstance(actions, spaces.Box)
    actions = gym.spaces.Box(actions.low, actions.high) if is_box else gym.spaces.Discrete(int(actions.n))
    if hidden:
        mlp |= {"hidden_sizes": list(hidden[:-1]), "output_size": hidden[-1]}
    if algorithm == "PPO":
        kind, options = OnPolicyActor, {"feature_extractor_network": MLP if hidden else None}
        options |= {"feature_extractor_kwargs": mlp}
    else:
        kind, options = OffPolicyActor, {"noise": "Gauss", "common_feature_extractor_kwargs": mlp}
    factory = kind.create_factory(observed, actions, algorithm, restart_model=path, **options, **actor or {})
    return factory(CPU)


def through_file(source, tmp_path, algorithm):
    path = str(tmp_path / "ours.pt")
    export.save(source, path, target="pytorchrl", tolerance=1e-5)
    module, model = export.to_torch(source, "pytorchrl"), getattr(source, "policy", source).model
    options = {"shared_policy_value_network": model.shared_critic} if algorithm == "PPO" else {}
    actor = their_actor(algorithm, module.input_space, module.action_space, model.network.hidden, path, options)
    # The original only prints a line if a checkpoint does not fit.
    assert_close(dict(actor.state_dict()), dict(module.state_dict()), tolerance=0)
    return actor, module


def check_same(actor, policy, obs):
    states = actor.actor_initial_states(obs)
    action = policy.act(obs.numpy())[0]
    assert_close(actor.get_action(*states, deterministic=True)[1], action.reshape(len(obs), -1))
    if hasattr(actor, "get_value"):
        assert_close(actor.get_value(*states)["value_net1"][:, 0], policy.value(obs.numpy()))


def batch_for(actor, obs):
    obs, rhs, done = actor.actor_initial_states(obs)
    with torch.no_grad():
        _, action, log_prob, *_ = actor.get_action(obs, rhs, done)
    signal = obs[:, :1]
    batch = {prl.OBS: obs, prl.RHS: rhs, prl.DONE: done, prl.ACT: action, prl.LOGP: log_prob, prl.REW: signal}
    batch |= {prl.VAL: done, prl.RET: signal, prl.ADV: signal}
    return batch | {prl.OBS2: obs.flip(0), prl.RHS2: rhs, prl.DONE2: done}


def take_step(algorithm, actor, obs, **settings):
    """One step of the original's own algorithm, which must move every network."""
    before = copy.deepcopy(actor.state_dict())
    learner = {"PPO": PPO, "SAC": SAC, "TD3": TD3}[algorithm](CPU, None, actor, **settings)
    for _ in range(2):  # TD3 steps its policy on every other call.
        learner.apply_gradients(learner.compute_gradients(batch_for(actor, obs))[0])
    moved = {key.split(".")[0] for key, value in actor.state_dict().items() if not torch.equal(value, before[key])}
    assert moved == ({"policy_net", "value_net1"} if algorithm == "PPO" else {"policy_net", "q1", "q2"})
    assert all(value.isfinite().all() for value in actor.state_dict().values())


def perturbed(actor):
    generator = torch.Generator().manual_seed(0)
    for parameter in actor.parameters():
        parameter.data = 0.4 * torch.randn(parameter.shape, generator=generator)
    return actor.eval()


def imported(actor, tmp_path, **hints):
    torch.save(actor.state_dict(), tmp_path / "theirs.pt")
    return export.load(tmp_path / "theirs.pt", **hints)


@pytest.mark.heavy
def test_a_policy_trained_here_acts_and_values_the_same_there_and_goes_on_training(tmp_path):
    run = runs.cartpole()
    actor, _ = through_file(run, tmp_path, "PPO")
    check_same(actor, run.policy, obs := 0.1 * OBS[:, :4])
    take_step("PPO", actor, obs)
    check_same(actor, imported(actor, tmp_path, activation="relu"), obs)


@pytest.mark.heavy
def test_a_ddpg_run_brings_its_critic_which_there_takes_actions_in_the_envs_units(tmp_path):
    run, obs, action = runs.ddpg(), OBS[:, :3].clone(), 2 * OBS[:, 3:4].tanh()
    actor, _ = through_file(run, tmp_path, "TD3")
    check_same(actor, run.policy, obs)
    expected = run.agent.q_networks()[0](run.state.learners.critics[0].params, [(obs.numpy(),)], [action.numpy() / 2])
    scores = actor.get_q_scores(*actor.actor_initial_states(obs), action)
    assert_close([scores["q1"][:, 0], scores["q2"][:, 0]], [expected, expected])
    take_step("TD3", actor, obs)


@pytest.mark.parametrize("head", HEADS)
def test_each_head_loads_there_draws_as_ours_does_and_both_take_a_step_of_their_algorithm(head, tmp_path):
    algorithm, settings = HEADS[head]
    policy = make_policy(activation="relu", action_range=1.0, clip=np.inf, value_scale=3.0, **settings)
    actor, module = through_file(policy, tmp_path, algorithm)
    check_same(actor, policy, OBS)
    take_step(algorithm, copy.deepcopy(module), OBS)
    if head == "deterministic":
        module.policy_net.dist.noise = actor.policy_net.dist.noise
    results = []
    for each in (module, actor):
        torch.manual_seed(0)
        states = each.actor_initial_states(OBS)
        *drawn, dist = each.get_action(*states)
        scores = each.evaluate_actions(*states, drawn[0])[:2]
        facts = each.is_recurrent, each.recurrent_hidden_state_size, [x.requires_grad for x in drawn[:2]]
        results.append((states, drawn, scores, dist if head == "deterministic" else dist.entropy(), facts))
    assert_close(*results)
    take_step(algorithm, actor, OBS)


@pytest.mark.parametrize(("kind", "ours"), [(AttractionKL, addons.AttractionKL), (RepulsionKL, addons.RepulsionKL)])
def test_an_export_is_a_behaviour_in_the_originals_kl_addons(kind, ours, tmp_path):
    run, obs = runs.cartpole(), 0.1 * OBS[:, :4]
    loaded, module = through_file(run, tmp_path, "PPO")
    learner = perturbed(their_actor("PPO", module.input_space, module.action_space))
    batch = batch_for(learner, obs)
    own = learner.evaluate_actions(obs, batch[prl.RHS], batch[prl.DONE], batch[prl.ACT])[2]
    prior = np.asarray(run.policy.distribution(obs.numpy())[0].discrete.branches[0].probs)
    kl = (prior * (np.log(prior) - own.logits.numpy(force=True))).sum(-1).mean()
    assert kl > 1e-3
    for behavior in (loaded, module):
        addon = kind([behavior.to], [1.0], loss_term_weight=2.0)
        addon.setup(learner, CPU)
        assert_close(addon.compute_loss_term(batch, own, {})[0], 2 * kl * (1 if kind is AttractionKL else -1))
    take_step("PPO", learner, obs, policy_loss_addons=[kind([module.to], [1.0])])
    assert all(parameter.grad is None for parameter in module.parameters())
    ppo.standard("CartPole-v1", addons={"prior": ours([imported(learner, tmp_path, activation="relu")])})


def test_a_shared_critic_values_the_observations_it_is_given():
    policy = make_policy(shared_critic=True)
    module = export.to_torch(policy, "pytorchrl")
    module.get_action(*module.actor_initial_states(-OBS))
    assert_close(module.get_value(*module.actor_initial_states(OBS))["value_net1"][:, 0], policy.value(OBS.numpy()))


SEPARATE = {"actor": {"shared_policy_value_network": False}}


@pytest.mark.parametrize(
    ("algorithm", "actions", "settings", "hints"),
    [
        ("PPO", LOPSIDED, {"hidden": ()}, {}),
        (
            "PPO",
            LOPSIDED,
            {"hidden": (7, 5, 4), "layer_norm": True, "dropout": 0.1, **SEPARATE},
            {"activation": "relu"},
        ),
        ("PPO", spaces.Discrete(4), {"dropout": 0.5, "activation": nn.Tanh}, {"activation": "tanh"}),
        ("PPO", LOPSIDED, {"final_activation": False, **SEPARATE}, {"activation": "relu", "final_activation": False}),
        ("SAC", LOPSIDED, {"hidden": (7, 5), "layer_norm": True}, {"activation": "relu"}),
        ("SAC", spaces.Discrete(4), {"hidden": (5,)}, {"activation": "relu"}),
        ("MPO", LOPSIDED, {"activation": nn.LeakyReLU}, {"activation": "leaky_relu"}),
        ("DDPG", LOPSIDED, {"actor": {"num_critics": 1}}, {"activation": "relu"}),
    ],
)
def test_a_checkpoint_of_the_original_acts_the_same_here(algorithm, actions, settings, hints, tmp_path):
    actor = perturbed(their_actor(algorithm, VECTOR, actions, **settings))
    check_same(actor, imported(actor, tmp_path, **hints), OBS)


def test_an_import_starts_a_run_here(tmp_path):
    observed, actions = spaces.Box(-8, 8, (3,)), spaces.Box(-2, 2, (1,))
    on_policy, off_policy = (
        imported(perturbed(their_actor(name, observed, actions)), tmp_path, activation="relu")
        for name in ("PPO", "TD3")
    )
    agent = ppo.standard("Pendulum-v1", init_from=on_policy)
    started = jax.jit(type(agent).first_policy)(agent, jax.random.key(0))
    assert_close(started.params, on_policy.params, tolerance=0)
    (started,) = maddpg.standard("Pendulum-v1", init_from=off_policy).first_policies(jax.random.key(0))
    assert_close(started.params, off_policy.params, tolerance=0)


def test_the_policy_alone_loads_beside_critics_of_another_kind(tmp_path):
    policy, path = make_policy(activation="relu"), str(tmp_path / "ours.pt")
    export.save(policy, path, target="pytorchrl")
    actor = their_actor("PPO", VECTOR, LOPSIDED, path={"policy_net": path})
    check_same(
        types.SimpleNamespace(get_action=actor.get_action, actor_initial_states=actor.actor_initial_states), policy, OBS
    )


def test_the_activation_is_asked_for_and_memory_is_refused(tmp_path):
    with pytest.raises(UsageError, match="give the hint activation="):
        imported(their_actor("PPO", VECTOR, LOPSIDED), tmp_path)
    with pytest.raises(UsageError, match="memory_net"):
        imported(their_actor("PPO", VECTOR, LOPSIDED, actor={"recurrent_net": GruNet}), tmp_path, activation="relu")
