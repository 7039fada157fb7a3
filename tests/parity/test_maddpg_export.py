"""The `maddpg` target against the original's save files and the outputs of its agents."""

from unittest import mock

import jax
import numpy as np
import torch

import export
from tests.support.parity import maddpg_layout as layout
from tests.support.parity.cases import each
from tests.support.parity.torch_side import tensor


def one_agent(case, tmp_path):
    """The recorded policy, by way of a save file."""
    state = {key: tensor(array) for key, array in case.under("policy").items()}
    (hidden, observed), outputs = state["fc1.weight"].shape, len(state["fc3.bias"])
    case.config.require(obs_dims=[observed], act_dims=[outputs], hidden=hidden, norm_in=True)
    settings = {"hidden_dim": hidden, "discrete_action": case.config["discrete"]}
    settings["agent_init_params"] = [{"num_in_pol": observed, "num_out_pol": outputs}]
    torch.save({"init_dict": settings, "agent_params": [{"policy": state}]}, tmp_path / "one.pt")
    return export.to_torch(export.load(tmp_path / "one.pt"), "maddpg")


def imported(case):
    """The recorded save file's policies, once they are known to have the case's networks."""
    config, team = case.config, export.load(case.path("checkpoint"))
    models = [team[name].model for name in team]
    config.require(n_agents=len(models), obs_dims=[model.observation_space.size for model in models])
    config.require(act_dims=[model.continuous_size or sum(model.branches) for model in models])
    for model in models:
        config.require(discrete=bool(model.branches), norm_in=model.network.batch_norm)
        assert model.network.hidden == (config["hidden"],) * 2
    training = *layout.CRITIC_SETTINGS, *layout.GASIL_SETTINGS, "tau", "permutations"
    config.ignore(*training, because="the policies are compared as they are, however they were trained")
    return team


@each("maddpg", "act")
def test_acting_with_and_without_exploring(case, tmp_path):
    team, obs = one_agent(case, tmp_path), tensor(case["obs"])
    if "noise_scale" in case.config:
        team.scale_noise(case.config["noise_scale"])
    case.check(team.policies[0](obs), "eval_output")
    case.check(team.step([obs])[0], "greedy_action")
    if case.config["discrete"]:
        with mock.patch("export.layers.gumbel", return_value=tensor(case["gumbel"])):
            case.check(team.step([obs], explore=True)[0], "explore_action")
        return
    for _ in range(2):
        with mock.patch("torch.randn_like", side_effect=list(tensor(case["normal"]))):
            case.check(torch.stack([team.agents[0].step(obs, explore=True) for _ in case["normal"]]), "explore_action")
        team.reset_noise()


@each("maddpg", "act")
def test_prep_training_normalises_by_the_batch_and_tracks_it(case, tmp_path):
    case.config.ignore("noise_scale", because="nothing explores")
    team = one_agent(case, tmp_path)
    team.prep_training("cpu")
    case.check(team.policies[0](tensor(case["obs"])), "train_output")
    team.prep_rollouts("cpu")
    team.step([tensor(case["obs"])])
    for key, expected in case.under("after_train").items():
        case.check(team.policies[0].state_dict()[key], expected, label=key)


@each("maddpg", "checkpoint")
def test_a_save_file_acts_as_recorded_with_each_agents_own_statistics(case):
    policy, count = imported(case), case.config["n_agents"]
    team, obs = export.to_torch(policy, "maddpg"), [case[f"obs{k}"] for k in range(count)]
    assert team.nagents == len(policy) == count
    in_jax, in_torch = policy.act(dict(zip(policy, obs, strict=True)))[0], team.step(list(map(tensor, obs)))
    for k, name in enumerate(policy):
        expected = case[f"action{k}"]
        case.check(in_jax[name], expected.argmax(-1) if case.config["discrete"] else expected)
        case.check(in_torch[k], expected)
        case.check(team.policies[k](tensor(obs[k])), f"output{k}")


@each("maddpg", "checkpoint")
def test_our_save_file_has_the_layout_and_the_policies_of_the_recorded_one(case, tmp_path):
    case.config.require(norm_in=True)  # The original's loader insists on a batch norm, so we always write one.
    export.save(imported(case), tmp_path / "ours.pt", target="maddpg")
    ours, theirs = (torch.load(path, weights_only=True) for path in (tmp_path / "ours.pt", case.path("checkpoint")))
    assert list(ours) == list(theirs) and ours["init_dict"].keys() <= theirs["init_dict"].keys()
    for name in ("hidden_dim", "discrete_action"):
        assert ours["init_dict"][name] == theirs["init_dict"][name]
    # Policies alone are written with new critics that see every agent, which are wider than DDPG's.
    same_critics = case.config.one_of("alg_type", ("MADDPG", "DDPG"), "MADDPG") == "MADDPG"
    joint = {} if same_critics else {"num_in_critic": sum(case.config["obs_dims"]) + sum(case.config["act_dims"])}
    assert ours["init_dict"]["agent_init_params"] == [own | joint for own in theirs["init_dict"]["agent_init_params"]]
    for k, (own, recorded) in enumerate(zip(ours["agent_params"], theirs["agent_params"], strict=True)):
        assert list(own) == list(recorded)
        for name in ("policy", "critic", "target_policy", "target_critic"):
            assert list(own[name]) == list(recorded[name])
            if same_critics or "policy" in name:
                layouts = ([(x.shape, x.dtype) for x in file[name].values()] for file in (own, recorded))
                assert next(layouts) == next(layouts)
        for name in ("policy_optimizer", "critic_optimizer"):
            assert own[name]["param_groups"][0]["params"] == recorded[name]["param_groups"][0]["params"]
        jax.tree.map(np.testing.assert_array_equal, own["policy"], case.under(f"policy{k}"))
