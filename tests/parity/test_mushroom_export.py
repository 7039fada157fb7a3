"""The `mushroom` target against the original's saved agents and the outputs of its policies."""

import numpy as np
import pytest

import export
from jaxrl import Network, Policy, UsageError, spaces
from jaxrl.networks import Model
from tests.support.parity.cases import each
from tests.support.parity.harness import dense
from tests.support.parity.mushroom_cases import FIT_SETTINGS, is_gaussian, network_settings
from tests.support.parity.torch_side import tensor


def recorded_policy(case):
    config, arrays = case.config, case.under("policy")
    (first, second, last), size = (dense(arrays, f"_h{k}") for k in (1, 2, 3)), config["act_dim"]
    gaussian = is_gaussian(case)
    head = {"mean": last, "log_std": arrays["_log_sigma"]} if gaussian else {"logits": last}
    network = Network(activation="relu", **network_settings(case))
    actions = spaces.Box((size,)) if gaussian else spaces.Discrete((size,), (0,))
    model = Model(spaces.Box((config["obs_dim"],)), actions, network, ())
    return Policy(model, {"actor": {"dense_0": first, "dense_1": second}, "action": head}, (None,))


@each("mushroom", "policy")
def test_the_policys_methods(case):
    module, state, action = export.to_torch(recorded_policy(case), "mushroom"), case["state"], case["action"]
    case.check(module.log_prob_t(tensor(state), tensor(action)), "log_prob")
    case.check(module.distribution(state).log_prob(tensor(action))[:, None], "log_prob")
    case.check(module.entropy(state), "entropy")
    case.check(module(state[0], action[0]), "density_first")
    np.testing.assert_array_equal(module.get_weights(), case["flat_weights"], strict=True)
    if "probs" in case:
        case.check(module.distribution(state).probs, "probs")
    else:
        mean, chol = module.get_mean_and_chol(tensor(state))
        case.check(mean, "mean")
        case.check(chol, "scale_tril")
    drawn = module.draw_action(state[0])
    assert (drawn.shape, drawn.dtype) == (action[0].shape, np.int64 if "probs" in case else np.float32)
    assert module.draw_action_t(tensor(state)).shape == action.shape


@each("mushroom", "checkpoint")
def test_a_saved_agent_acts_and_values_as_recorded(case, tmp_path):
    case.config.ignore(*FIT_SETTINGS, because="the weights are compared as they are, however they were trained")
    with pytest.raises(UsageError, match="activation="):
        export.load(case.path("checkpoint"))
    imported, state = export.load(case.path("checkpoint"), activation="relu"), case["state"]
    export.save(imported, tmp_path / "ours.msh", target="mushroom")
    for policy in (imported, export.load(tmp_path / "ours.msh")):
        model, expected = policy.model, network_settings(case)
        assert {name: getattr(model.network, name) for name in expected} == expected
        assert bool(model.continuous_size) == is_gaussian(case)
        case.config.require(obs_dim=model.observation_space.size, act_dim=model.continuous_size or sum(model.branches))
        distribution, _ = policy.distribution(state)
        case.check(policy.value(state)[:, None], "value")
        if "probs" in case:
            case.check(distribution.discrete.branches[0].probs, "probs")
            case.check(policy.act(state)[0], "greedy")
        else:
            case.check(distribution.gaussian.loc, "mean")
            case.check(distribution.gaussian.stddev(), "std")
            case.check(policy.act(state)[0], np.clip(case["mean"], *policy.model.action_space.bounds()))
        for folder, body in [("policy", "actor"), ("critic", "critic")]:
            for k in (0, 1):
                recorded = case[f"{folder}/_h{k + 1}.weight"].T
                np.testing.assert_array_equal(policy.params[body][f"dense_{k}"]["kernel"], recorded)
