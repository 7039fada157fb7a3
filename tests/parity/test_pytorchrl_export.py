"""The `pytorchrl` target against the recorded state_dicts and the outputs of the original's methods."""

import numpy as np
import torch

import export
from tests.support.parity.cases import each
from tests.support.parity.torch_side import saved, tensor


def imported(case, tmp_path):
    return export.load(saved(case.under("actor"), tmp_path), activation="relu")


def check_or_none(case, actual, name):
    if name in case:
        case.check(actual, name)
    else:
        assert actual is None


def check_distribution(case, dist):
    recorded = case.under("dist")
    assert recorded
    for name, expected in recorded.items():
        case.check(dist if name == "action" else getattr(dist, name), expected, label=f"dist/{name}")


@each("pytorchrl", "actor")
def test_the_imported_policy_acts_and_values_as_recorded(case, tmp_path):
    policy, expected = imported(case, tmp_path), case["get_action/clipped_action"]
    case.check(policy.act(case["obs"])[0].reshape(len(expected), -1), expected)
    if "critic/value_net1" in case:
        case.check(policy.value(case["obs"])[:, None], "critic/value_net1")


@each("pytorchrl", "actor")
def test_the_exported_state_dict_has_the_recorded_keys_and_weights(case, tmp_path):
    export.save(imported(case, tmp_path), tmp_path / "ours.pt", target="pytorchrl")
    ours, recorded = torch.load(tmp_path / "ours.pt", weights_only=True), case.under("actor")
    assert [(key, x.shape) for key, x in ours.items()] == [(key, x.shape) for key, x in recorded.items()]
    # A policy has no Q critics, so those are new.
    assert all(np.array_equal(ours[key], recorded[key]) for key in recorded if not key.startswith("q"))


@each("pytorchrl", "actor")
def test_the_methods(case, tmp_path):
    actor, given = export.to_torch(imported(case, tmp_path), "pytorchrl"), tensor(case["action"])
    actor.load_state_dict({key: tensor(array) for key, array in case.under("actor").items()})
    assert type(actor).__name__ == case.config["actor"]
    obs, rhs, done = actor.actor_initial_states(tensor(case["obs"]))
    case.check(done, "done")
    assert rhs.keys() == case.under("rhs").keys()
    for name, hidden in rhs.items():
        case.check(hidden, f"rhs/{name}")

    action, clipped, log_prob, passed, entropy, dist = actor.get_action(obs, rhs, done, deterministic=True)
    assert passed is rhs and action.numpy(force=True).dtype == case["get_action/action"].dtype
    for name, actual in [("action", action), ("clipped_action", clipped), ("logp", log_prob), ("entropy", entropy)]:
        check_or_none(case, actual, f"get_action/{name}")
    check_distribution(case, dist)

    log_prob, entropy, dist = actor.evaluate_actions(obs, rhs, done, given)
    check_or_none(case, log_prob, "evaluate_actions/logp")
    check_or_none(case, entropy, "evaluate_actions/entropy")
    check_distribution(case, dist)

    on_policy = "critic/value_net1" in case
    values = actor.get_value(obs, rhs, done) if on_policy else actor.get_q_scores(obs, rhs, done, given)
    assert values.pop("rhs") is rhs and values.keys() == case.under("critic").keys()
    for name, value in values.items():
        case.check(value, f"critic/{name}")
