"""The `policies` target against the recorded state_dicts and the outputs of the original's methods."""

from unittest import mock

import numpy as np
import torch

import export
from tests.support.parity.cases import each
from tests.support.parity.policies_cases import squashing_of
from tests.support.parity.torch_side import saved, tensor


def imported(case, tmp_path):
    squashing = squashing_of(case)
    hints = {"action_squashing": squashing} if squashing else {"deterministic": True}
    policy = export.load(saved(case.under("policy"), tmp_path), **hints)
    model = policy.model
    case.config.require(obs_dim=model.observation_space.size, act_dim=model.continuous_size)
    assert model.network.hidden == (case.config["hidden"],) * 2
    return policy


def column(case, name):
    """The original drops the batch axis of a single row."""
    return case[name].reshape(-1, 1)


def check_loss(case, name, module, loss):
    case.check(loss, f"{name}/value")
    named = dict(module.named_parameters())
    for key, grad in zip(named, torch.autograd.grad(loss, list(named.values())), strict=True):
        case.check(grad, f"{name}/grad/{key}", gradient=True)


@each("policies", "deterministic", "gaussian", "saturation")
def test_import_and_export_give_back_the_state_dict(case, tmp_path):
    export.save(imported(case, tmp_path), tmp_path / "ours.pt", target="policies")
    ours, recorded = torch.load(tmp_path / "ours.pt", weights_only=True), case.under("policy")
    assert list(ours) == list(recorded)
    assert all(np.array_equal(ours[key], recorded[key]) for key in recorded)


@each("policies", "deterministic")
def test_the_deterministic_policy(case, tmp_path):
    policy, obs = imported(case, tmp_path), tensor(case["obs"])
    module = export.to_torch(policy, "policies")
    for action in (policy.act(case["obs"])[0], module(obs), module.act({"obs_vec": obs}, sample=True)):
        case.check(action, "action")
    check_loss(case, "mse", module, torch.mean((module(obs) - tensor(case["target"])) ** 2))


@each("policies", "gaussian")
def test_the_gaussian_policy(case, tmp_path):
    policy, obs = imported(case, tmp_path), tensor(case["obs"])
    module = export.to_torch(policy, "policies")
    assert module.action_squashing == case.config["action_squashing"]
    case.check(policy.act(case["obs"])[0], "mode")
    case.check(module(obs), "logits")
    mean, log_std = type(module).get_mean_logstd_from_logits(module(obs))
    case.check(mean, "mean")
    case.check(log_std, "log_std")
    case.check(module.act(obs, sample=False, return_log_pi=False), "mode")
    mode, mode_log_prob = module.act(obs, sample=False, return_log_pi=True)
    case.check(mode, "mode")
    case.check(mode_log_prob, column(case, "mode_log_prob"))

    with mock.patch("torch.randn_like", return_value=tensor(case["noise"])):
        action, log_prob = module.act(obs, sample=True, return_log_pi=True)
        case.check(module.get_action(module(obs), sample=True), "action")
    case.check(action, "action")
    case.check(log_prob, column(case, "log_prob"))
    check_loss(case, "reparam", module, log_prob.mean() + (tensor(case["action_weight"]) * action).mean())

    given = module.get_log_prob_from_obs_action_pairs(tensor(case["given_action"]), obs)
    case.check(given, column(case, "given_log_prob"))
    check_loss(case, "nll", module, -given.mean())


@each("policies", "saturation")
def test_the_density_stays_exact_and_finite_where_tanh_saturates(case, tmp_path):
    module, draws = export.to_torch(imported(case, tmp_path), "policies"), tensor(case["u"])
    density = module.log_prob_density(draws, draws, torch.zeros_like(draws)).numpy()
    exact = 2 * np.log(np.cosh(case["u"].astype(np.float64))) - 0.5 * np.log(2 * np.pi)
    case.check(density, exact.sum(-1, keepdims=True))
    moderate = abs(case["u"]).max(-1) <= 3
    case.check(density[moderate], column(case, "density")[moderate])
    assert not case.matches(density, column(case, "density"))
    assert module.get_log_prob_from_obs_action_pairs(tensor(case["edge_action"]), tensor(case["obs"])).isfinite().all()
