"""The `pytorchrl` target against the recorded state_dicts and the outputs of the original's methods."""

import re

import numpy as np
import torch

import export
from tests.support.parity.cases import each
from tests.support.parity.pytorchrl_cases import activation_of, check_network
from tests.support.parity.torch_side import saved, tensor

ALGORITHMS = {
    "PPO": ("OnPolicyActor", ("categorical", "gaussian")),
    "A2C": ("OnPolicyActor", ("categorical", "gaussian")),
    "SAC": ("OffPolicyActor", ("squashed",)),
    "DDPG": ("OffPolicyActor", ("deterministic",)),
    "TD3": ("OffPolicyActor", ("deterministic",)),
}
"""The class and the heads that each algorithm's actor has."""


def imported(case, tmp_path):
    config, state = case.config, case.under("actor")
    policy = export.load(saved(state, tmp_path), activation=activation_of(case))
    check_network(case, policy.model)
    actor, heads = ALGORITHMS[config.one_of("algorithm", ALGORITHMS)]
    config.require(actor=actor)
    config.one_of("head", heads)
    if actor == "OnPolicyActor":
        config.require(shared_policy_value_network=policy.model.shared_critic)
    else:
        critics = {key.partition(".")[0] for key in state if key.startswith("q")}
        assert len(critics) == config.get("num_critics", 2), "config.num_critics"
    return policy


def common(case, named):
    """Without the entries of a Q critic that only one side has: an exported actor has two, whatever was imported."""
    count = min(case.config.get("num_critics", 2), 2) if case.config["actor"] == "OffPolicyActor" else 0
    numbers = {name: re.match(r"(?:rhs_)?q(\d+)", name) for name in named}
    return {name: named[name] for name, number in numbers.items() if not (count and number) or int(number[1]) <= count}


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
    ours, recorded = common(case, ours), common(case, recorded)
    assert [(key, x.shape) for key, x in ours.items()] == [(key, x.shape) for key, x in recorded.items()]
    # A policy has no Q critics, so those are new.
    assert all(np.array_equal(ours[key], recorded[key]) for key in recorded if not key.startswith("q"))


@each("pytorchrl", "actor")
def test_the_methods(case, tmp_path):
    actor, given = export.to_torch(imported(case, tmp_path), "pytorchrl"), tensor(case["action"])
    state, recorded = actor.state_dict(), common(case, case.under("actor"))
    assert common(case, state).keys() == recorded.keys()
    actor.load_state_dict(state | {key: tensor(array) for key, array in recorded.items()})
    assert type(actor).__name__ == case.config["actor"]
    obs, rhs, done = actor.actor_initial_states(tensor(case["obs"]))
    case.check(done, "done")
    assert common(case, rhs).keys() == common(case, case.under("rhs")).keys()
    for name, hidden in common(case, rhs).items():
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
    assert values.pop("rhs") is rhs and common(case, values).keys() == common(case, case.under("critic")).keys()
    for name, value in common(case, values).items():
        case.check(value, f"critic/{name}")
