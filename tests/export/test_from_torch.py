"""`export.from_torch`, on actors that are written as CleanRL's are."""

import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces as gym
from torch import nn
from torch.distributions import Categorical, Normal
from torch.nn import functional as F

import export
from jaxrl import UsageError, ppo
from tests.support.exports import LOPSIDED, VECTOR, assert_close

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

OBS = 2 * np.random.default_rng(0).standard_normal((7, 5), np.float32)
CHOICES = gym.Discrete(3)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def mlp(*sizes, activation=nn.Tanh):
    layers = [x for k in range(1, len(sizes)) for x in (nn.Linear(sizes[k - 1], sizes[k]), activation())]
    return nn.Sequential(*layers[:-1])


def own(**members):
    """A module with these methods, submodules, parameters and buffers."""
    methods = {name: x for name, x in members.items() if not isinstance(x, nn.Module | torch.Tensor)}
    module = type("Agent", (nn.Module,), methods)()
    for name in [name for name in members if name not in methods]:
        is_buffer = type(members[name]) is torch.Tensor
        module.register_buffer(name, members[name]) if is_buffer else setattr(module, name, members[name])
    return module


def test_continuous_ppo_brings_its_mean_its_noise_and_its_critic():
    def get_action_and_value(self, x, action=None):
        mean = self.actor_mean(x)
        normal = Normal(mean, torch.exp(self.spread.expand_as(mean)))
        action = normal.sample() if action is None else action
        return action, normal.log_prob(action).sum(1), normal.entropy().sum(1), self.critic(x)

    spread = nn.Parameter(torch.tensor([[-0.5, 0.25]]))
    agent = own(
        critic=mlp(5, 4, 1), actor_mean=mlp(5, 6, 6, 2), spread=spread, get_action_and_value=get_action_and_value
    )
    before, generator = copy.deepcopy(agent.state_dict()), torch.get_rng_state()
    policy = export.from_torch(agent, VECTOR, LOPSIDED)
    assert agent.training and torch.equal(generator, torch.get_rng_state())
    assert_close(dict(agent.state_dict()), dict(before), 0)
    assert_close(policy.act(OBS)[0], np.clip(agent.actor_mean(torch.tensor(OBS)).detach().numpy(), [0, -5], [1, 5]))
    assert_close(policy.value(OBS), agent.critic(torch.tensor(OBS))[:, 0])
    assert_close(policy.params["action"]["log_std"], spread[0])
    assert (policy.model.network.hidden, policy.model.network.critic_hidden) == ((6, 6), (4,))


def test_discrete_ppo_exports_and_starts_a_run(tmp_path):
    agent = own(
        critic=mlp(4, 6, 1),
        actor=mlp(4, 6, 2),
        get_value=lambda self, x: self.critic(x),
        get_action_and_value=lambda self, x: (Categorical(logits=self.actor(x)).sample(), self.critic(x)),
    )
    model = ppo.standard("CartPole-v1").model
    policy = export.from_torch(agent, model.observation_space, model.action_space)
    module = export.to_torch(policy)
    assert_close(module.heads(torch.tensor(OBS[:, :4]))[2], agent.actor(torch.tensor(OBS[:, :4])))
    assert ppo.standard("CartPole-v1", init_from=policy).model.network.hidden == (6,)


def stretched(self, x):
    return torch.tanh(x) * torch.tensor([0.5, 5.0]) + torch.tensor([0.5, 0.0])


def test_td3_is_squashed_over_the_bounds():
    actor = own(
        fc1=nn.Linear(5, 6),
        fc_mu=nn.Linear(6, 2),
        stretched=stretched,
        forward=lambda self, x: self.stretched(self.fc_mu(F.relu(self.fc1(x), inplace=True))),
    )
    policy = export.from_torch(actor, VECTOR, LOPSIDED)
    assert_close(policy.act(OBS)[0], actor(torch.tensor(OBS)))
    assert (policy.model.network.squash, policy.model.network.std, policy.model.streams) == (True, "none", ())
    with pytest.raises(UsageError, match=r"actions, which run from \[0.0, -5.0\] to \[1.0, 5.0\], are neither"):
        export.from_torch(actor, VECTOR, gym.Box(-1, 1, (2,)))


@pytest.mark.parametrize("clip", [20, 100, 5000])
def test_wide_bounds_do_not_hide_a_clip_within_them(clip):
    actor = own(net=mlp(5, 6, 2), forward=lambda self, x: self.net(x).clamp(-clip, clip))
    with pytest.raises(UsageError, match=rf"actions, which run from \[-{clip}.0, -{clip}.0\]"):
        export.from_torch(actor, VECTOR, gym.Box(-1e9, 1e9, (2,)))


@pytest.mark.parametrize(("low", "high"), [(100, 200), (100, 101), (-100, 100)])
def test_actions_clipped_to_bounds_far_from_zero_are_not_taken_for_constants(low, high):
    layer = nn.Linear(1, 1)
    layer.load_state_dict({"weight": torch.tensor([[10.0]]), "bias": torch.zeros(1)})
    actor = own(layer=layer, forward=lambda self, x: self.layer(x).clamp(low, high))
    policy = export.from_torch(actor, gym.Box(-np.inf, np.inf, (1,)), gym.Box(low, high, (1,)))
    assert_close(policy.act(np.float32([[0], [10.05], [15]]))[0], np.clip([[0], [100.5], [150]], low, high))


def sac(log_std):
    def get_action(self, x):
        mean, log_std = self(x)
        return self.stretched(Normal(mean, log_std.exp()).rsample()), None, self.stretched(mean)

    def forward(self, x):
        x = F.relu(self.fc1(x))
        return self.fc_mean(x), log_std(self.fc_logstd(x))

    layers = {"fc1": nn.Linear(5, 6), "fc_mean": nn.Linear(6, 2), "fc_logstd": nn.Linear(6, 2)}
    return own(**layers, forward=forward, get_action=get_action, stretched=stretched)


@pytest.mark.parametrize(
    ("kind", "log_std"), [("tanh", lambda x: -5 + 3.5 * (torch.tanh(x) + 1)), ("state", lambda x: x.clamp(-20, 2))]
)
def test_sac_brings_its_state_dependent_noise(kind, log_std):
    actor = sac(log_std)
    policy = export.from_torch(actor, VECTOR, LOPSIDED)
    assert policy.model.network.std == kind
    assert_close(export.to_torch(policy).heads(torch.tensor(OBS))[:2], actor(torch.tensor(OBS)))


def test_noise_that_no_network_has_gets_a_warning_or_is_refused():
    with pytest.warns(UserWarning, match=r"clips log σ to \[-20.0, 2.0\], and the module does not") as caught:
        export.from_torch(sac(lambda x: x.clamp(-5, 2)), VECTOR, LOPSIDED)
    assert caught[0].filename == __file__
    with pytest.raises(UsageError, match="its σ is not of a kind that a Network has"):
        export.from_torch(sac(torch.sin), VECTOR, LOPSIDED)


def gaussian(draw):
    return own(
        net=mlp(5, 6, 2), spread=nn.Parameter(torch.tensor([0.5, 2.0])), forward=lambda s, x: draw(s.net(x), s.spread)
    )


@pytest.mark.parametrize(
    ("draw", "std"),
    [
        (lambda x, std: 3 * Normal(x, std).sample(), [1.5, 6]),
        (lambda x, std: 3 * x + std * torch.randn_like(x), [0.5, 2]),
    ],
)
def test_noise_is_scaled_only_if_it_comes_before_the_scaling(draw, std):
    policy = export.from_torch(gaussian(draw), VECTOR, gym.Box(-50, 50, (2,)))
    assert_close(policy.params["action"]["log_std"], np.log(std))


def test_noise_after_the_tanh_gets_a_warning():
    with pytest.warns(UserWarning, match="adds its noise before any tanh or clip, and the module does") as caught:
        export.from_torch(gaussian(lambda x, std: Normal(x.tanh(), std)), VECTOR, gym.Box(-1, 1, (2,)))
    assert caught[0].filename == __file__


@pytest.mark.heavy
@pytest.mark.parametrize(("shape", "unit"), [((4, 36, 44), 255.0), ((36, 44, 4), 1.0)])
def test_atari_ppo_has_a_shared_encoder(shape, unit):
    def get_action_and_value(self, x):
        hidden = self.network((x if shape[0] == 4 else x.permute(0, 3, 1, 2)) / unit)
        return Categorical(logits=self.actor(hidden)), self.critic(hidden)

    convolutions = [nn.Conv2d(4, 32, 8, stride=4), nn.Conv2d(32, 64, 4, stride=2), nn.Conv2d(64, 64, 3, stride=1)]
    layers = [x for layer in convolutions for x in (layer, nn.ReLU())]
    network = nn.Sequential(*layers, nn.Flatten(), nn.Linear(128, 8), nn.ReLU())
    agent = own(
        network=network, actor=nn.Linear(8, 3), critic=nn.Linear(8, 1), get_action_and_value=get_action_and_value
    )
    policy = export.from_torch(agent, gym.Box(0, 255, shape, np.uint8), CHOICES)
    obs = np.random.default_rng(0).integers(0, 256, (3, *shape), np.uint8)
    distribution, value = agent.get_action_and_value(torch.tensor(obs).float())
    assert policy.model.shared_critic
    assert_close(export.to_torch(policy).heads(torch.tensor(obs))[2].softmax(-1), distribution.probs)
    assert_close(policy.value(obs), value[:, 0])


def test_statistics_become_a_normaliser_with_its_clip():
    mean, std = torch.tensor([1000.0, -3, 0, 0.5, 7]), torch.tensor([0.05, 2, 1, 300, 1])
    space = gym.Dict(a=gym.Box(-np.inf, np.inf, (2,)), b=gym.Box(-np.inf, np.inf, (3, 1, 1)))

    def forward(self, x):
        return self.net(((torch.cat([x["a"], x["b"].flatten(1)], 1) - self.mean) / self.std).clamp(-5, 5))

    actor = own(
        net=mlp(5, 6, 2, activation=nn.ELU), mean=mean, std=std, log_std=nn.Parameter(-torch.ones(2)), forward=forward
    )
    policy, raw = export.from_torch(actor, space, gym.Box(-np.inf, np.inf, (2,))), mean + std * 2 * torch.tensor(OBS)
    obs = {"a": raw[:, :2], "b": raw[:, 2:, None, None]}
    assert_close(policy.act({key: x.numpy() for key, x in obs.items()})[0], actor(obs))
    assert [(each.clip, len(each.mean)) for each in policy.normalizers] == [(5, 2), (5, 3)]
    assert_close(policy.params["action"]["log_std"], -np.ones(2))


def test_norms_dropout_and_scaled_outputs_are_as_in_evaluation():
    layers = [
        nn.BatchNorm1d(5),
        nn.Linear(5, 6, bias=False),
        nn.BatchNorm1d(6),
        nn.LayerNorm(6),
        nn.SiLU(),
        nn.Dropout(),
    ]
    net = nn.Sequential(*layers, nn.utils.parametrizations.weight_norm(nn.Linear(6, 4)), nn.SiLU(), nn.Linear(4, 2))
    actor = own(net=net, forward=lambda self, x: (3 * self.net(x) + 0.25).clamp(-5, 5))
    actor(torch.tensor(OBS) + 1)
    policy = export.from_torch(actor, VECTOR, gym.Box(-5, 5, (2,)))
    assert_close(policy.act(OBS)[0], actor.eval()(torch.tensor(OBS)))


@pytest.mark.parametrize(
    ("space", "finish"),
    [
        (gym.Discrete(5), lambda x: x),
        (gym.Discrete(5), lambda x: x.softmax(-1)),
        (gym.Discrete(5, start=2), lambda x: x.argmax(-1) + 2),
        (
            gym.MultiDiscrete([2, 3]),
            lambda x: torch.stack([Categorical(logits=y).sample() for y in x.split([2, 3], 1)]).T,
        ),
    ],
    ids=["Q-values", "probabilities", "greedy", "branches"],
)
def test_choices_may_come_in_any_usual_form(space, finish):
    actor = own(net=mlp(5, 6, 5).double(), forward=lambda self, x: finish(self.net(x)))
    policy = export.from_torch(actor, VECTOR, space)
    assert_close(export.to_torch(policy).heads(torch.tensor(OBS))[2], actor.net(torch.tensor(OBS).double()))


def test_a_value_after_the_logits_is_a_shared_critic():
    trunk = nn.Sequential(nn.Linear(5, 6), nn.GELU())
    actor = own(
        trunk=trunk, pi=nn.Linear(6, 3), v=nn.Linear(6, 1), forward=lambda s, x: (s.pi(s.trunk(x)), s.v(s.trunk(x)))
    )
    policy = export.from_torch(actor, VECTOR, CHOICES)
    assert policy.model.shared_critic
    assert_close(policy.value(OBS), actor(torch.tensor(OBS))[1][:, 0])


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"spare": nn.Linear(2, 2)}, "leaves out Agent's spare.weight, spare.bias: neither its action nor its value"),
        (
            {"critic": mlp(5, 4, 1, activation=nn.ReLU)},
            "critic.0.weight, .* it has activation='relu', and the actor 'tanh'",
        ),
        ({"critic": mlp(7, 4, 1)}, "critic.2.bias: its critic does not fit, since it fails on a batch"),
        ({"critic": mlp(5, 4, 1).append(nn.Hardtanh(-100, 100))}, "its value is not the one output of"),
    ],
)
def test_weights_that_are_left_out_are_named(other, words):
    with pytest.warns(UserWarning, match=words) as caught:
        policy = export.from_torch(own(actor=mlp(5, 6, 3), **other), VECTOR, CHOICES)
    assert (policy.model.streams, caught[0].filename) == ((), __file__)


def around(forward):
    return own(a=nn.Linear(5, 5), b=nn.Linear(5, 5), head=nn.Linear(5, 3), forward=forward)


@pytest.mark.parametrize(
    ("module", "words"),
    [
        (mlp(5, 6, 3).state_dict(), "module is a OrderedDict; pass a torch.nn.Module"),
        (own(net=mlp(5, 6, 3)), "it has none of get_action_and_value"),
        (mlp(4, 6, 3), "it fails on a batch of Box.*cannot be multiplied"),
        (mlp(5, 6, 4), r"the layer '2' gives 4 numbers, and Discrete\(3\) needs 3"),
        (mlp(5, 6, 3, activation=nn.ReLU6), "between the layer '0' and the layer '2' is none of the activations"),
        (mlp(5, 6, 3, activation=lambda: nn.LeakyReLU(0.02)), "none of the activations"),
        (mlp(5, 6, 3, activation=nn.PReLU), "none of the activations"),
        (mlp(5, 6, 3, activation=lambda: nn.LayerNorm(6)), "layer norm in every hidden layer but the last"),
        (nn.Sequential(nn.LayerNorm(5), nn.Linear(5, 3)), "'0' does not directly follow a linear layer"),
        (nn.Sequential(nn.LazyLinear(3)), "0.weight holds a NaN or no values"),
        (own(memory=nn.LSTM(5, 3)), "memory is a LSTM"),
        (
            around(lambda s, x: s.head(s.b(s.a(x).relu()).tanh())),
            "relu after the layer 'a' and tanh after the layer 'b'",
        ),
        (around(lambda s, x: s.head(x + s.a(x).relu())), "'head' takes the observation and the layer 'a'"),
        (around(lambda s, x: s.head(x.flip(1))), "more to the observation than standardise"),
        (around(lambda s, x: s.head(x.clamp(min=-50))), "more to the observation than standardise"),
        (around(lambda s, x: s.head(x[:, :, None].expand(-1, 5, 5))), "takes \\[5, 5\\] numbers"),
        (around(lambda s, x: s.head(x).argmin(1)), "more after the layer 'head' than take its outputs as logits"),
        (around(lambda s, x: Categorical(logits=2 * s.head(x))), "than take its outputs as logits"),
        (around(lambda s, x: s.head(torch.tensor(x.tolist()))), "does not come from an nn.Linear|nothing from the"),
        (around(lambda s, x: {"logits": s.head(x)}), "it returns a dict"),
    ],
)
def test_what_no_network_can_express_is_refused(module, words):
    with pytest.raises(UsageError, match=words):
        export.from_torch(module, VECTOR, CHOICES)


def test_the_policy_is_verified_against_the_module():
    """Only on a small batch does it change its layer's result, which no probe shows."""
    module = around(lambda s, x: s.head(s.a(x).tanh() * (1 if len(x) > 32 else 2)))
    with pytest.raises(UsageError, match="the closest Network differs from it in the logits, by"):
        export.from_torch(module, VECTOR, CHOICES)
