"""rsl_rl's files both ways, against the real runners."""

import contextlib
import copy
import io
import math
import warnings
import zipfile

import gymnasium
import jax
import numpy as np
import pytest
import torch
from gymnasium import spaces as gym
from torch import nn

import export
import jaxrl
from jaxrl import Network, UsageError, ppo
from tests.support import rsl_rl
from tests.support.exports import LOPSIDED, VECTOR, assert_close, make_policy, observe, reopen
from tests.support.rsl_rl import Runner

NEWEST = "6.1.0"
TARGETS = {"2.2.4": "rsl_rl-2", "2.3.3": "rsl_rl-2", "3.1.2": "rsl_rl-3", "4.0.1": "rsl_rl-4", NEWEST: "rsl_rl"}
KEYS = ["policy", "critic"]
FREE = gym.Box(-np.inf, np.inf, (2,))
pytestmark = pytest.mark.filterwarnings("ignore:::rsl_rl")


@pytest.fixture
def runner(tmp_path):
    """Makes real runners, all of one release."""
    with contextlib.ExitStack() as stack:
        kinds = {}

        def make(version=NEWEST, **settings):
            if version not in kinds:
                kinds[version] = stack.enter_context(rsl_rl.release(version))
            return Runner(kinds[version], version, tmp_path / "logs", **settings)

        yield make


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A file of the newest release whose critic has its own observations, with an episode."""
    with rsl_rl.release(NEWEST) as kind:
        theirs = Runner(kind, NEWEST, None, privileged=True).learn()
        return theirs.save(tmp_path_factory.mktemp("rsl_rl") / "model_0.pt"), theirs.episode()


def assert_same_episode(policy, episode, values=True):
    memory = critic_memory = None
    for groups, action, value in episode:
        obs = groups if hasattr(policy.model.observation_space, "keys") else groups["policy"]
        ours, memory = policy.act(obs, memory=memory)
        assert_close(ours, action)
        if values:
            ours, critic_memory = policy.value_and_memory(obs, critic_memory)
            assert_close(ours, value)


def changed(path, change):
    contents = torch.load(path, weights_only=True)
    change(contents)
    torch.save(contents, path.with_name("changed.pt"))
    return path.with_name("changed.pt")


GRU = {"rnn": "gru", "privileged": True, "activation": "lrelu"}
LSTM = {"rnn": "lstm", "normalize": False, "activation": "tanh"}
RECURRENT = [*((version, GRU) for version in TARGETS), ("2.2.4", LSTM), (NEWEST, LSTM)]


@pytest.mark.parametrize(
    ("version", "settings"),
    [*((version, {}) for version in TARGETS), *(pytest.param(*case, marks=pytest.mark.heavy) for case in RECURRENT)],
)
def test_an_agent_acts_the_same_here_and_goes_back_to_learn_on(version, settings, runner, tmp_path):
    theirs = runner(version, **settings).learn()
    hints = {"activation": settings.get("activation", "elu"), "observation_keys": settings.get("privileged") and KEYS}
    policy = export.load(theirs.save(tmp_path / "model_0.pt"), **hints)
    assert_same_episode(policy, theirs.episode())
    (std,) = (x.detach() for name, x in theirs.model.named_parameters() if "std" in name)
    assert_close(np.exp(policy.params["action"]["log_std"]), std)

    fresh = runner(version, **settings)
    fresh.runner.load(export.save(policy, tmp_path / "ours.pt", TARGETS[version], tolerance=1e-5).path)
    assert_same_episode(policy, fresh.episode())
    before = copy.deepcopy(fresh.model.state_dict())
    for name, array in fresh.learn().model.named_parameters():
        assert 0 < (array - before[name]).abs().max() < 0.02, name
    assert_close(
        export.load(tmp_path / "ours.pt", source="rsl_rl", observation_keys=hints["observation_keys"]).params,
        policy.params,
        1e-6,
    )


@pytest.mark.heavy
@pytest.mark.parametrize("version", TARGETS)
def test_a_runs_adam_goes_on_in_the_order_of_each_release(version, runner, trained, tmp_path):
    theirs = runner(version, rnn="gru")
    theirs.runner.load(export.save(trained, tmp_path / "model.pt", TARGETS[version]).path)
    assert theirs.runner.current_learning_iteration == 1
    assert_same_episode(trained.policy, theirs.episode())
    optimizer = theirs.runner.alg.optimizer
    std, *others = (x for x in optimizer.param_groups[0]["params"] if x not in optimizer.state)
    assert std.shape == (2,) and not others  # Its moments were those of log σ.
    assert all(state["exp_avg"].shape == x.shape for x, state in optimizer.state.items())
    theirs.learn()


class Reach(gymnasium.Env):
    observation_space, action_space = VECTOR, FREE

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(np.zeros(2))[0], {}

    def step(self, action):
        return self.np_random.normal(3, 2, 5).astype(np.float32), -float(np.square(action).sum()), False, False, {}


@pytest.fixture(scope="module")
def trained():
    network = Network((6, 4), critic_hidden=(8,), memory_cell="gru", memory_size=6, memory_layers=2)
    sizes = {"num_envs": 2, "rollout_length": 8, "num_minibatches": 1, "num_epochs": 1}
    agent = ppo.standard(Reach, network=network, target="rsl_rl", normalize_observations=True, **sizes)
    return jaxrl.train(agent, 16, progress=False)


@pytest.mark.heavy
def test_an_imported_agent_starts_a_run_with_its_critic(saved):
    class Privileged(Reach):
        observation_space = gym.Dict({"policy": VECTOR, "critic": gym.Box(-np.inf, np.inf, (7,))})
        action_space = gym.Box(-100, 100, (2,))

        def step(self, action):
            return self.observation_space.sample(), 0.0, False, False, {}

    policy = export.load(saved[0], activation="elu", observation_keys=KEYS)
    agent = ppo.standard(Privileged, init_from=policy)
    assert_same_episode(jax.jit(agent.first_policy)(jax.random.key(0)), saved[1])


def test_what_is_assumed_or_left_out_is_said(saved):
    others = {"rnd_state_dict": {}, "rnd_optimizer_state_dict": {}, "obs_rms": {"mean": torch.ones(5)}}
    path = changed(saved[0], lambda contents: contents.update(others, infos={"return": torch.ones(())}))
    with pytest.warns(UserWarning) as caught:
        policy = export.load(path)
    room, activation, critic = (str(warning.message) for warning in caught)
    assert "cannot hold the file's rnd_state_dict, obs_rms, which" in room
    assert "activation='elu'" in activation and "action_clip" in activation
    assert "critic takes 7 numbers and the actor 5" in critic and "observation_keys" in critic
    assert_same_episode(policy, saved[1], values=False)


@pytest.mark.parametrize(("target", "name"), [("torch", "a.onnx"), ("torch", "a.pt"), ("rsl_rl", "torchscript")])
def test_the_action_clip_is_in_the_export(target, name, saved, tmp_path):
    policy = export.load(saved[0], activation="elu", observation_keys=KEYS, action_clip=0.05)
    obs, action, _ = saved[1][0]
    assert np.abs(action).max() > 0.05
    path = export.save(policy, tmp_path / name, target, None if target == "torch" else name).path
    if target == "torch":
        exported = reopen(policy.actor_only(), path)({"policy": obs["policy"]})[0]
    else:
        exported = torch.jit.load(path)(torch.tensor(obs["policy"]))
    assert_close(exported, action.clip(-0.05, 0.05))


def test_a_critic_with_other_statistics_than_the_actors_keeps_its_values(runner, tmp_path):
    theirs = runner(activation="selu").learn()
    with torch.inference_mode():
        theirs.runner.alg.critic.obs_normalizer.update(torch.randn(50, 5))
    assert_same_episode(export.load(theirs.save(tmp_path / "model.pt"), activation="selu"), theirs.episode())


def distribution(name, **options):
    return {"distribution_cfg": {"class_name": f"{name}Distribution", **options}}


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("version", "settings", "kind"),
    [
        ("3.1.2", {"noise_std_type": "log"}, None),
        ("4.0.1", {"state_dependent_std": True, "noise_std_type": "log"}, "log"),
        (NEWEST, distribution("Gaussian", std_type="log"), None),
        (NEWEST, distribution("HeteroscedasticGaussian") | {"rnn": "gru"}, "scalar"),
        (NEWEST, distribution("SquashedGaussian", action_range=([0, -5], [1, 5])), None),
    ],
)
def test_each_gaussian_head_keeps_its_actions_and_its_noise(version, settings, kind, runner, tmp_path):
    theirs = runner(version, **settings).learn()
    episode, path = theirs.episode(), theirs.save(tmp_path / "model.pt")
    policy = export.load(path, activation="elu", noise_std_type=kind)
    assert_same_episode(policy, episode)
    log_std = jax.jit(lambda obs: policy.distribution(obs)[0].gaussian.log_std)(episode[0][0]["policy"])
    assert_close(np.exp(log_std), theirs.first_std(episode[0][0]))
    if version >= "4":
        theirs.runner.export_policy_to_jit(tmp_path)
        assert_same_episode(export.load(tmp_path / "policy.pt", noise_std_type=kind), episode, values=False)


def test_a_beta_is_never_taken_for_a_gaussian(runner, tmp_path):
    theirs = runner(**distribution("Beta"))
    with pytest.raises(UsageError, match="a Beta, which is not read.*noise_std_type='scalar'"):
        export.load(theirs.save(tmp_path / "model.pt"), activation="elu")
    theirs.runner.export_policy_to_jit(tmp_path)
    with pytest.raises(UsageError, match="it is TorchScript"):
        export.load(tmp_path / "policy.pt")


@pytest.mark.parametrize(
    "settings",
    [
        {"activation": "lrelu", "rnn": "lstm"},
        *(
            pytest.param({"activation": name, "normalize": name < "m"}, marks=pytest.mark.heavy)
            for name in ("selu", "crelu", "softplus", "gelu", "swish", "mish", "identity")
        ),
    ],
)
def test_the_deployed_file_says_its_activation_and_acts_the_same(settings, runner, tmp_path):
    theirs = runner(**settings).learn()
    theirs.runner.export_policy_to_jit(tmp_path)
    with warnings.catch_warnings(action="error"):
        policy = export.load(tmp_path / "policy.pt")
    assert_same_episode(policy, theirs.episode(), values=False)
    with pytest.raises(UsageError, match="it says that activation=.*not 'tanh'"):
        export.load(tmp_path / "policy.pt", activation="tanh")


def mlp(inputs=5, activation=nn.ELU):
    return nn.Sequential(nn.Linear(inputs, 4), activation(), nn.Linear(4, 2))


class Remembering(nn.Module):
    """With the attributes of legged_gym's exporter, where the layers are not in the order that they run."""

    def __init__(self, keeps=True):
        super().__init__()
        self.actor, self.memory, self.keeps = mlp(3), nn.LSTM(5, 3), keeps
        self.register_buffer("hidden_state", torch.zeros(1, 1, 3))
        self.register_buffer("cell_state", torch.zeros(1, 1, 3))

    def forward(self, x):
        y, state = self.memory(x.unsqueeze(0), (self.hidden_state, self.cell_state))
        self.hidden_state[:] = state[0]
        if self.keeps:
            self.cell_state[:] = state[1]
        return self.actor(y.squeeze(0))


class Scaling(nn.Module):
    def __init__(self, scales=True):
        super().__init__()
        self.actor, self.critic, self.scales = mlp(), mlp(), scales

    def forward(self, x):
        return 0.25 * self.actor(x) if self.scales else self.actor(x)


class InPlace(Scaling):
    def forward(self, x):
        x.mul_(2)
        return self.actor(x)


def hooked():
    def double(module, inputs: tuple[torch.Tensor], output: torch.Tensor):
        return 2 * output

    module = mlp()
    module.register_forward_hook(double)
    return module


def scripted(module, tmp_path):
    torch.jit.script(module).save(tmp_path / "policy.pt")
    return tmp_path / "policy.pt"


def test_the_files_of_other_exporters_are_read_by_what_their_forward_does(tmp_path):
    obs, plain, recurrent = torch.randn(3, 1, 5), mlp(), Remembering()
    policy, memory = export.load(scripted(recurrent, tmp_path)), None
    for row in obs:
        action, memory = policy.act(row.numpy(), memory=memory)
        assert_close(action, recurrent(row))
    for module in (torch.jit.script(plain), torch.jit.trace(plain, obs[0])):
        module.save(tmp_path / "policy_1.pt")
        policy = export.load(tmp_path / "policy_1.pt", initial_std=0.5)
        assert_close(policy.act(obs[0].numpy())[0], plain(obs[0]))
        assert_close(policy.params["action"]["log_std"], np.log([0.5, 0.5]))
    with pytest.warns(UserWarning, match=r"does not use critic\.0\.weight, critic\.2\.weight"):
        export.load(scripted(Scaling(False), tmp_path))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Scaling, "computes linear, elu, linear, mul"),
        (InPlace, "mul_"),
        (hooked, "has hooks"),
        (lambda: Remembering(keeps=False), "does not store its next memory"),
        (lambda: mlp(activation=lambda: nn.ELU(0.5)), r"elu with the arguments \(0.5,\)"),
        (lambda: mlp(activation=nn.Softsign), "computes linear, softsign, linear"),
        (lambda: mlp().append(nn.Tanh()), "computes linear, elu, linear, tanh"),
        (lambda: mlp().extend([nn.ReLU(), nn.Linear(2, 2)]), "different activations, elu and relu"),
    ],
)
def test_a_deployed_file_that_does_anything_else_is_refused(make, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        export.load(scripted(make(), tmp_path))


@pytest.mark.parametrize(
    ("body", "message"),
    [("open(MARKER, 'w')", "open"), ("(self).forward(input, )", "nested too deeply"), ("input" + " " * 2**20, "bytes")],
    ids=["call", "recursion", "size"],
)
def test_the_source_in_a_deployed_file_is_never_run_and_has_limits(body, message, tmp_path):
    marker, data = tmp_path / "marker", io.BytesIO()
    with zipfile.ZipFile(scripted(mlp(), tmp_path)) as old, zipfile.ZipFile(data, "w") as new:
        for name in old.namelist():
            source = body.replace("MARKER", repr(str(marker))).encode()
            new.writestr(name, old.read(name).replace(b"torch.linear(input, weight, bias)", source))
    (tmp_path / "policy.pt").write_bytes(data.getvalue())
    with pytest.raises(UsageError, match=message):
        export.load(tmp_path / "policy.pt")
    assert not marker.exists()


def test_our_deployed_file_keeps_the_memory_of_one_robot_until_it_is_reset(tmp_path):
    policy = make_policy(clip=math.inf, memory_size=4, memory_first=True, action_range=3.0)
    module = torch.jit.load(export.save(policy, tmp_path / "policy.pt", "rsl_rl", "torchscript").path)
    for _ in range(2):
        memory = None
        for row in observe(policy, 3)[:, None]:
            action, memory = policy.act(row, memory=memory)
            assert_close(module(torch.tensor(row)), action)
        module.reset()


def test_a_critic_that_sees_every_key_and_a_tiny_deviation_are_written_exactly(runner, tmp_path):
    observed = gym.Dict([("policy", VECTOR), ("critic", gym.Box(-np.inf, np.inf, (7,)))])
    network = {"hidden": (6, 4), "critic_hidden": (8,), "activation": "elu", "critic_only": ["critic"]}
    policy = make_policy(observed, FREE, clip=math.inf, value_scale=2.5, **network)
    own = policy.normalizers[0]
    own = own.replace(mean=np.float32([3, *own.mean[1:]]), variance=np.float32([1e-7, *own.variance[1:]]))
    policy, theirs = (
        policy.replace(normalizers=(own, policy.normalizers[1])),
        runner(privileged=True, critic_groups=KEYS),
    )
    theirs.runner.load(export.save(policy, tmp_path / "model.pt", "rsl_rl").path)
    assert_same_episode(policy, theirs.episode())
    assert theirs.model.obs_normalizer.std.min() >= 0


@pytest.mark.parametrize(
    ("change", "hints", "message"),
    [
        (lambda x: x["actor_state_dict"].pop("mlp.2.bias"), {}, "'actor.mlp.2.bias' is missing"),
        (lambda x: x["actor_state_dict"].update({"cnns.a.0.weight": torch.ones(2)}), {}, "cnns.a.0.weight.*from_torch"),
        (lambda x: x["critic_state_dict"].update({"mlp.1.weight": torch.ones(2)}), {}, "'critic.mlp.1.weight' belongs"),
        (lambda x: x["actor_state_dict"]["obs_normalizer._std"].fill_(math.nan), {}, "normaliser of its actor holds"),
        (lambda x: x["actor_state_dict"].update({"distribution.std_param": torch.ones(3)}), {}, "σ must be 2 finite"),
        (len, {"activation": "snake"}, "Unknown activation 'snake'"),
        (len, {"action_clip": -1}, "action_clip=-1"),
        (len, {"observation_keys": "policy"}, "must name the actor's key and the critic's"),
        (len, {"observation_keys": ["a", "a"]}, "give each its own key"),
        (len, {"initial_std": 0.5}, "has a σ of its own"),
    ],
)
def test_a_wrong_file_or_hint_is_named(change, hints, message, saved):
    with pytest.raises(UsageError, match=message):
        export.load(changed(saved[0], change), **{"activation": "elu", "observation_keys": KEYS} | hints)


@pytest.mark.parametrize(
    ("target", "fields", "message"),
    [
        ("rsl_rl", {"memory_size": 4}, "memory_first=False"),
        ("rsl_rl", {"clip": 5.0}, "clips at ±5"),
        ("rsl_rl", {"action": LOPSIDED, "squash": True}, "squash=True"),
        ("rsl_rl", {"action": gym.Discrete(2)}, "discrete actions"),
        ("rsl_rl", {"critic_hidden": ()}, r"critic_hidden=\(\)"),
        ("rsl_rl-3", {"memory_size": 4, "memory_first": True, "critic_memory_size": 0}, "critic_memory_size=0"),
        ("rsl_rl-2", {"activation": "swish"}, "activation='swish'"),
    ],
)
def test_what_a_release_cannot_hold_is_refused(target, fields, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        export.save(make_policy(**fields), tmp_path / "model.pt", target)
