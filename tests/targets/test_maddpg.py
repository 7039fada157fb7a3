"""The `maddpg` target. The original is no published package, so its loader is played by stock PyTorch parts."""

import collections

import jax
import numpy as np
import pytest
import torch
from gymnasium import spaces as gym
from torch import nn

import export
import jaxrl
from jaxrl import Network, maddpg
from tests.support import runs
from tests.support.exports import assert_close, make_team, observe

PER_AGENT_KEYWORDS = {"agent_init_params", "alg_types", "gamma", "tau", "lr", "hidden_dim", "discrete_action"}


def load_strictly(source, tmp_path):
    """The file, and each agent's networks and optimisers, built from `init_dict` and filled from `agent_params`."""
    export.save(source, tmp_path / "team.pt", target="maddpg", tolerance=1e-5)
    file = torch.load(tmp_path / "team.pt", weights_only=True)
    width, agents = file["init_dict"]["hidden_dim"], []
    for sizes, stored in zip(file["init_dict"]["agent_init_params"], file["agent_params"], strict=True):
        parts = {}
        for name in ("policy", "critic", "target_policy", "target_critic"):
            inputs, outputs = (
                (sizes["num_in_pol"], sizes["num_out_pol"]) if "policy" in name else (sizes["num_in_critic"], 1)
            )
            layers = {"in_fn": nn.BatchNorm1d(inputs), "fc1": nn.Linear(inputs, width), "first": nn.ReLU()}
            layers |= {"fc2": nn.Linear(width, width), "second": nn.ReLU(), "fc3": nn.Linear(width, outputs)}
            parts[name] = nn.Sequential(collections.OrderedDict(layers)).eval()
        parts |= {f"{name}_optimizer": torch.optim.Adam(parts[name].parameters()) for name in ("policy", "critic")}
        for name, part in parts.items():
            part.load_state_dict(stored[name])
        agents.append(parts)
    return file, agents


def check_next_step(optimizer, learner, theirs, network):
    """Both optimisers make the same step on one gradient."""

    def in_their_order(tree):
        body = tree.get("actor") or tree["body"]
        last = tree.get("value") or next(iter(tree["action"].values()))
        arrays = [x for layer in (body["dense_0"], body["dense_1"], last) for x in (layer["kernel"].T, layer["bias"])]
        return [body[name] for name in ("input_scale", "input_shift") if name in body] + arrays

    random = np.random.default_rng(0)
    grads = jax.tree.map(lambda x: random.normal(0, 1e-3, x.shape).astype(np.float32), learner.params)
    expected = in_their_order(jax.jit(optimizer.step)(learner.params, grads, learner.opt_state)[0])
    parameters = list(network.parameters())[-len(expected) :]
    for parameter, grad in zip(parameters, in_their_order(grads), strict=True):
        parameter.grad = torch.tensor(np.ascontiguousarray(grad))
    theirs.step()
    assert_close(parameters, expected, tolerance=1e-6)


def test_a_run_brings_its_critic_its_targets_and_its_optimisers(tmp_path):
    run = runs.ddpg()
    file, (theirs,) = load_strictly(run, tmp_path)
    assert file["init_dict"].keys() == PER_AGENT_KEYWORDS and file["init_dict"]["tau"] == 0.3
    (actor,), (critic,), *_ = run.state.learners
    obs, action = observe(run.policy), np.linspace(-1, 1, 7, dtype=np.float32)[:, None]
    for prefix, field in [("", "params"), ("target_", "target")]:
        expected = run.policy.replace(params=getattr(actor, field)).act(obs)[0]
        assert_close(2 * theirs[f"{prefix}policy"](torch.tensor(obs)).tanh(), expected)
        assert_close(2 * getattr(export.to_torch(run, "maddpg"), f"{prefix}policies")[0](torch.tensor(obs)), expected)
        value = run.agent.q_networks()[0](getattr(critic, field), [(obs,)], [action])
        assert_close(theirs[f"{prefix}critic"](torch.tensor(np.hstack([obs, action])))[:, 0], value)
    assert not torch.equal(theirs["policy"].fc1.weight, theirs["target_policy"].fc1.weight)
    check_next_step(run.agent.actor_optimizer, actor, theirs["policy_optimizer"], theirs["policy"])
    check_next_step(run.agent.critic_optimizer, critic, theirs["critic_optimizer"], theirs["critic"])


@pytest.mark.heavy
def test_a_shared_gasil_run_gives_every_agent_the_trained_networks_and_keeps_the_discriminator(tmp_path):
    run = runs.gasil()
    file, agents = load_strictly(run, tmp_path)
    (actor,), (critic,), (discriminator,), *_ = run.state.learners
    assert file["init_dict"]["gasil"] and len(agents) == 3
    obs = [observe(run.policy[name], seed=k) for k, name in enumerate(run.policy)]
    actions = [np.eye(5, dtype=np.float32)[(np.arange(7) + k) % 5] for k in range(3)]
    value = run.agent.q_networks()[0](critic.params, [(each,) for each in obs], actions)
    for name, own, theirs in zip(run.policy, obs, agents, strict=True):
        scores = run.policy[name].distribution(own)[0].discrete.branches[0].scores
        assert_close(theirs["policy"](torch.tensor(own)), scores)
        assert_close(theirs["critic"].train()(torch.tensor(np.hstack(obs + actions)))[:, 0], value)
    check_next_step(run.agent.actor_optimizer, actor, theirs["policy_optimizer"], theirs["policy"])
    (stored,) = file["discriminators"]
    assert_close(stored["discriminator"]["fc1.weight"].T, discriminator.params["body"]["dense_0"]["kernel"], 0)
    assert len(stored["optimizer"]["state"]) == 6

    resumed = maddpg.gasil("simple_spread", init_from=export.load(tmp_path / "team.pt"))
    assert_close(resumed.first_policies(jax.random.key(0))[2].params, actor.params, tolerance=0)


@pytest.mark.heavy
def test_each_critic_is_as_wide_as_what_it_sees_and_one_that_does_not_fit_is_new_with_a_warning(tmp_path):
    network = Network(hidden=(8, 8), critic_hidden=(4,))
    agent = maddpg.standard("simple_speaker_listener", critics=["ddpg", "maddpg"], network=network, buffer_size=256)
    with pytest.warns(UserWarning, match=r"cannot store critics with critic_hidden=\(4,\)"):
        file, _ = load_strictly(jaxrl.Run(agent, jaxrl.init(agent, jax.random.key(0))), tmp_path)
    assert file["init_dict"]["alg_types"] == ["DDPG", "MADDPG"]
    assert [sizes["num_in_critic"] for sizes in file["init_dict"]["agent_init_params"]] == [3 + 3, 3 + 3 + 11 + 5]


@pytest.mark.parametrize("clip", [None, np.inf], ids=["identity", "normaliser"])
def test_a_policy_without_batch_norm_gets_one_that_acts_the_same(clip, tmp_path):
    team = make_team(clip=clip)
    _, agents = load_strictly(team, tmp_path)
    for name, theirs in zip(team, agents, strict=True):
        obs = observe(team[name])
        assert_close(theirs["policy"](torch.tensor(obs)).tanh(), team[name].act(obs)[0])


def test_a_file_from_before_batch_norm_counted_or_without_one_loads(tmp_path):
    team = make_team(clip=np.inf, batch_norm=True)
    file, agents = load_strictly(team, tmp_path)
    obs = observe(team["agent_0"])
    for dropped, network in [("in_fn.num", agents[0]["policy"]), ("in_fn.", agents[0]["policy"][1:])]:
        for stored in file["agent_params"]:
            stored["policy"] = {key: x for key, x in stored["policy"].items() if not key.startswith(dropped)}
        torch.save(dict(file), tmp_path / "old.pt", _use_new_zipfile_serialization=False)
        assert_close(export.load(tmp_path / "old.pt")["agent_0"].act(obs)[0], network(torch.tensor(obs)).tanh())


def test_of_tied_logits_only_the_first_is_marked_and_exploring_follows_the_softmax():
    module, obs = export.to_torch(make_team(gym.Discrete(3), sizes=(2,)), "maddpg"), torch.zeros(20_000, 2)
    last = module.policies[0].fc3
    last.weight.data.zero_(), last.bias.data.copy_(torch.tensor([0.2, 0.4, 0.4]).log())
    assert module.step([obs[:1]])[0].tolist() == [[0, 1, 0]]
    torch.manual_seed(0)
    assert_close(module.step([obs], explore=True)[0].mean(0), np.array([0.2, 0.4, 0.4]), tolerance=0.015)


def test_a_wrong_number_of_observations_or_an_unknown_device_is_named():
    module = export.to_torch(make_team(), "maddpg")
    with pytest.raises(ValueError, match="one for each of the 2 agents"):
        module.step([torch.zeros(1, 4)])
    with pytest.raises(jaxrl.UsageError, match="device='tpu'"):
        module.prep_rollouts("tpu")
