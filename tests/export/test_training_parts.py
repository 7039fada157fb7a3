"""Export knows an algorithm only by the training parts that its agent hands over."""

from unittest import mock

import jax
import numpy as np
import optax
import pytest
import torch

import export
import jaxrl
from jaxrl import ppo
from jaxrl.core.optimizer import Optimizer
from jaxrl.core.training_parts import Trained, TrainingParts
from tests.support.exports import UNIT, make_policy


def run_of(policy, parts):
    """A run whose agent is of no algorithm's class, and has nothing but `training_parts`."""
    agent = mock.Mock(["training_parts"], training_parts=lambda state: parts)
    return mock.Mock(jaxrl.Run, policy=policy, agent=agent, state=None)


def trained(params, learning_rate=0.125, target=None):
    """After 7 steps of Adam, with the moments in one flat vector, as training keeps them."""
    flat = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(params)])
    return Trained(params, Optimizer(learning_rate), optax.ScaleByAdamState(np.int32(7), 2 * flat, flat**2), target)


@pytest.mark.parametrize("target", ["mlagents", "mushroom"])
def test_the_parameters_of_an_addon_are_passed_over(tmp_path, target):
    action_range = 3.0 if target == "mlagents" else None
    policy = make_policy(activation="swish", action_range=action_range)
    settings = vars(ppo.standard("Pendulum-v1"))

    def written(*groups):
        run = run_of(policy, TrainingParts(settings, policy_groups=tuple(map(trained, groups))))
        return export.save(run, tmp_path / "file", target, "checkpoint").path.read_bytes()

    with_addon = policy.params | {"addons": {"mine": {"kernel": np.ones((3, 2), np.float32)}}}
    assert written(with_addon) == written(policy.params) != written()


def test_any_off_policy_agent_brings_its_critic_its_targets_and_its_optimisers(tmp_path):
    network = {"activation": "relu", "std": "none", "squash": True, "streams": ()}
    policy, target_policy = (make_policy(action=UNIT, seed=seed, **network) for seed in (0, 1))
    random = np.random.default_rng(0)

    def layer(*shape):
        return {"kernel": random.random(shape, np.float32), "bias": random.random(shape[1], np.float32)}

    q, target_q = ({"body": {"dense_0": layer(7, 6), "dense_1": layer(6, 6)}, "value": layer(6, 1)} for _ in range(2))
    parts = TrainingParts(
        {"network": policy.model.network, "gamma": 0.5},
        actors=(trained(policy.params),),
        q_networks=(trained(q, 0.25, target_q),),
        target_policies=(target_policy,),
    )
    file = torch.load(export.save(run_of(policy, parts), tmp_path / "team.pt", "maddpg").path)
    (agent,) = file["agent_params"]
    assert (file["init_dict"]["gamma"], file["init_dict"]["lr"]) == (0.5, 0.125)
    for name, body in [
        ("critic", q["body"]),
        ("target_critic", target_q["body"]),
        ("target_policy", target_policy.params["actor"]),
    ]:
        np.testing.assert_array_equal(agent[name]["fc1.weight"], body["dense_0"]["kernel"].T)
    adam = agent["critic_optimizer"]
    assert adam["param_groups"][0]["lr"] == 0.25
    np.testing.assert_array_equal(adam["state"][2]["exp_avg"], 2 * q["body"]["dense_0"]["kernel"].T)
