"""Runs cross to and from the real ML-Agents trainers, which load and save them with their own `TorchModelSaver`."""

import copy
import dataclasses
import functools
import logging
import pickle
import subprocess
import sys
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import optax
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import export
import jaxrl
from jaxrl import Network, ppo, sac, spaces
from jaxrl._base import UsageError
from jaxrl.addons import GAIL, ICM, RND
from jaxrl.core.stepping import state_shapes
from jaxrl.distributions import Sample
from jaxrl.experience.demonstrations import Demonstrations
from jaxrl.normalizer import Normalizer
from jaxrl.policies import update_normalizers
from jaxrl.unity import takeover
from tests.support import mlagents_releases
from tests.support.originals import import_mlagents
from tests.support.parity.harness import StandIn, choices

ROWS, RATE, STRENGTH = 6, 0.01, 2.0
SIGNAL_WIDTH = 5
OWN = bytes(range(256))
WEIGHTS = {"extrinsic": 1.0, "curiosity": -0.3, "gail": 0.02, "rnd": 4.0}
"""In the loss of the Adam steps. They differ, so that moments under another stream's name would show."""
heavy = functools.partial(pytest.param, marks=pytest.mark.heavy)


@dataclasses.dataclass(frozen=True)
class Setup:
    """A game and a trainer file. Images are channels first, and `signals` are in the file's order."""

    shapes: tuple = ((3,), (2,))
    continuous: int = 2
    branches: tuple = ()
    trainer: str = "ppo"
    width: int = 8
    depth: int = 2
    normalize: bool = True
    encoder: str = "simple"
    memory: int = 0
    shared: bool = False
    signals: tuple = ("extrinsic",)
    vail: bool = True


PLAIN = Setup()
SIGNALS = Setup(branches=(2, 3), signals=("rnd", "extrinsic", "gail", "curiosity"))
SHARED = Setup(((2,), (2, 20, 24)), 1, (3,), memory=6, shared=True, signals=("gail", "curiosity"), vail=False)
RESNET = Setup(((1, 15, 17),), 0, (3, 2), normalize=False, encoder="resnet", memory=4)
SAC = Setup(((3,), (2, 5, 6)), 2, (3,), "sac", encoder="match3", memory=4)


def joined(parts):
    return parts[0] if len(parts) == 1 else spaces.Tuple(tuple(parts))


def draw(setup, seed):
    """Observations, next observations, raw continuous outputs, choices, ends and a memory, each [ROWS, ...]."""
    random = np.random.default_rng(seed)
    obs, next_obs = ([np.float32(random.uniform(0, 1 + (len(x) == 1), (ROWS, *x))) for x in setup.shapes] for _ in "ab")
    chosen = np.int32(random.random((ROWS, len(setup.branches))) * setup.branches)
    outputs, memory = (np.float32(random.uniform(-2, 2, (ROWS, size))) for size in (setup.continuous, setup.memory))
    return obs, next_obs, outputs, chosen, np.arange(ROWS) % 3 == 0, memory if setup.memory else None


class Ours:
    """An agent of the `setup`, and a state whose weights are random."""

    def __init__(self, setup, seed=0):
        self.setup, self.agent = setup, agent_of(setup)
        random, shapes = np.random.default_rng(seed), shapes_of(setup)

        def first(path, leaf):
            if isinstance(leaf, Normalizer):
                return Normalizer.create(leaf.mean.shape, 1, leaf.epsilon, leaf.clip)
            is_weight = any(name in jax.tree_util.keystr(path) for name in (".params", ".target", ".beta"))
            return (is_weight * random.normal(0, 0.2, leaf.shape)).astype(leaf.dtype)

        self.state = jax.tree.map_with_path(first, shapes, is_leaf=lambda node: isinstance(node, Normalizer))

    @property
    def policy(self):
        return self.agent.policy(self.state)

    def take_over(self, path, whole=True):
        self.state, steps = takeover.taken_over(self.agent, self.state, path, whole=whole)
        return steps

    def write(self, folder, steps=77):
        takeover.write_checkpoint(self.agent, self.state, steps, folder / "checkpoint.pt", OWN, self.setup.signals)
        return folder / "checkpoint.pt"

    def outputs(self, seed):
        return our_outputs(self.setup, self.policy, draw(self.setup, seed))

    def step(self, seed):
        self.state = our_step(self.setup, self.state, draw(self.setup, seed))

    def observe(self, seed):
        """Move all statistics, and mark curiosity as trained."""
        space = self.agent.model.observation_space
        obs = spaces.join(space, draw(self.setup, seed)[0])
        moved = jax.jit(lambda normalizers: update_normalizers(normalizers, space, obs, None))
        if self.setup.trainer == "sac":
            actor = self.state.learners.actors[0].replace(normalizers=moved(self.policy.normalizers))
            self.state = self.state.replace(learners=self.state.learners._replace(actors=(actor,)))
            return
        addons = {
            name: own.replace(updated=np.True_)
            if name == "curiosity"
            else own.replace(normalizers=moved(own.normalizers))
            for name, own in self.state.addons.items()
        }
        self.state = self.state.replace(normalizers=moved(self.state.normalizers), addons=addons)

    def rewards(self, seed):
        return our_rewards(self.setup, self.state.addons, draw(self.setup, seed))


@functools.cache
def agent_of(setup):
    observed = joined([spaces.Box(x) if len(x) == 1 else spaces.Box(x, layout="chw") for x in setup.shapes])
    numbers = [spaces.Box((setup.continuous,), low=(-1.0,), high=(1.0,))] if setup.continuous else []
    env = StandIn(observed, joined(numbers + ([choices(*setup.branches)] if setup.branches else [])))
    network = {"hidden": (setup.width,) * setup.depth, "encoder": setup.encoder, "memory_size": setup.memory}
    network["image_layout"] = "chw" if any(len(x) == 3 for x in setup.shapes) else None
    common = {"normalize_observations": setup.normalize, "num_envs": 1, "rollout_length": 4, "batch_size": 4}
    if setup.trainer == "sac":
        network |= {"activation": "swish", "initializer": "mlagents", "epsilons": "mlagents"}
        return sac.standard(env, target="mlagents", network=Network(**network), buffer_size=1000, **common)
    obs, _, outputs, chosen, _, _ = draw(setup, 9)
    action = spaces.join(env.acted, [part for part in (outputs / 3, chosen) if part.size])
    expert, body = (
        Demonstrations(spaces.join(observed, obs), action),
        {"feature_size": SIGNAL_WIDTH, "encoder": "simple"},
    )
    addons = {
        "curiosity": ICM(0.001, clip_observations=True, **body),
        "gail": GAIL(expert, use_vail=setup.vail, **body),
        "rnd": RND(**body),
    }
    return ppo.mlagents(
        env,
        network=Network(shared_critic=setup.shared, **network),
        learning_rate=RATE,
        reward_strength=STRENGTH * ("extrinsic" in setup.signals),
        addons={name: addons[name] for name in setup.signals if name in addons},
        **common,
    ).with_horizon(1000)


@functools.cache
def shapes_of(setup):
    return state_shapes(agent_of(setup))


@functools.partial(jax.jit, static_argnums=0)
def our_outputs(setup, policy, drawn):
    model, memory = policy.model, drawn[-1]
    features = policy.features(spaces.join(model.observation_space, drawn[0]))
    embedding, after = model.embed(policy.params, "actor", features, memory)
    distribution, found = model.distribution(policy.params, embedding), {"memory": after} if setup.memory else {}
    if setup.continuous:
        gaussian = distribution.gaussian
        found |= {"mean": gaussian.loc, "std": jnp.broadcast_to(jnp.exp(gaussian.log_std), gaussian.loc.shape)}
    if setup.branches:
        found["probabilities"] = jnp.concatenate([jax.nn.softmax(x.scores) for x in distribution[1].branches], 1)
    if model.streams:
        values = model.values(policy.params, model.embed(policy.params, "critic", features, memory)[0])
        found |= {name: values[:, model.streams.index(name)] for name in setup.signals}
    return found


def loss_of(outputs):
    return sum(WEIGHTS.get(name, 1.0) * ((value - 0.7) ** 2).mean() for name, value in outputs.items())


@functools.partial(jax.jit, static_argnums=0)
def our_step(setup, state, drawn):
    agent, phase = agent_of(setup), state.phases["policy"]
    policy, optimizer = agent.policy(state), agent.param_groups()["policy"].optimizer
    grads = jax.grad(lambda params: loss_of(our_outputs(setup, policy.replace(params=params), drawn)))(state.params)
    params, opt_state, _ = optimizer.step(state.params, grads, phase.opt_state)
    return state.replace(params=params, phases={"policy": phase.replace(opt_state=opt_state)})


@functools.partial(jax.jit, static_argnums=0)
def our_rewards(setup, states, drawn):
    agent, (obs, next_obs, outputs, chosen, ended, _) = agent_of(setup), jax.tree.map(lambda x: x[None], drawn)
    model, sample = agent.model, Sample(outputs, chosen)
    obs, next_obs = (spaces.join(model.observation_space, parts) for parts in (obs, next_obs))
    steps = jaxrl.Rollout(
        obs, model.to_action(sample), None, next_obs, ended, ended & False, sample, valid=ended | True
    )
    return {name: signal.reward(states[name], model, steps)[0] for name, signal in agent.reward_signals.items()}


class Theirs:
    """The real trainer of the `setup`, which keeps its files in `folder`. `complaints` are its saver's warnings."""

    def __init__(self, setup, folder, resume=False, init_path=None):
        import_mlagents()
        from mlagents.trainers import settings
        from mlagents.trainers.behavior_id_utils import BehaviorIdentifiers
        from mlagents.trainers.model_saver import torch_model_saver
        from mlagents.trainers.ppo import optimizer_torch as of_ppo
        from mlagents.trainers.ppo.trainer import PPOTrainer
        from mlagents.trainers.sac import optimizer_torch as of_sac
        from mlagents.trainers.sac.trainer import SACTrainer
        from mlagents.trainers.torch_entities.components.reward_providers import gail_reward_provider
        from mlagents_envs import base_env as base

        def sensor(shape):
            axes = tuple(map(base.DimensionProperty, [1, 2, 2][: len(shape)]))
            return base.ObservationSpec(shape, axes, base.ObservationType.DEFAULT, "")

        self.setup, self.folder = setup, folder
        body = {"network_settings": settings.NetworkSettings(True, SIGNAL_WIDTH)}
        signals = {
            "extrinsic": settings.RewardSignalSettings(strength=STRENGTH),
            "curiosity": settings.CuriositySettings(strength=0.001, **body),
            "gail": settings.GAILSettings(demo_path="", use_actions=True, use_vail=setup.vail, **body),
            "rnd": settings.RNDSettings(**body),
        }
        memory = settings.NetworkSettings.MemorySettings(1, setup.memory) if setup.memory else None
        encoder, is_ppo = settings.EncoderType(setup.encoder), setup.trainer == "ppo"
        options = settings.TrainerSettings(
            trainer_type=setup.trainer,
            hyperparameters=of_ppo.PPOSettings(learning_rate=RATE, shared_critic=setup.shared)
            if is_ppo
            else of_sac.SACSettings(),
            network_settings=settings.NetworkSettings(setup.normalize, setup.width, setup.depth, encoder, memory),
            reward_signals={settings.RewardSignalType(name): signals[name] for name in setup.signals},
            init_path=init_path and str(init_path),
        )
        spec = base.BehaviorSpec(list(map(sensor, setup.shapes)), base.ActionSpec(setup.continuous, setup.branches))
        name, expert = BehaviorIdentifiers.from_name_behavior_id("Agent"), mock.Mock()
        expert.sample_mini_batch.return_value = self.buffer(9)
        torch.manual_seed(0)
        self.trainer = (PPOTrainer if is_ppo else SACTrainer)("Agent", 1, options, True, resume, 0, str(folder))
        with (
            mock.patch.object(gail_reward_provider, "demo_to_buffer", return_value=(None, expert)),
            mock.patch.object(torch_model_saver, "logger", mock.Mock(logging.Logger)) as logger,
        ):
            self.trainer.add_policy(name, self.trainer.create_policy(name, spec))
        self.complaints = [call.args[0] for call in logger.warning.call_args_list]
        self.actor, self.optimizer = self.trainer.policy.actor, self.trainer.optimizer

    def buffer(self, seed):
        from mlagents.trainers.buffer import AgentBuffer, BufferKey
        from mlagents.trainers.trajectory import ObsUtil

        buffer, (obs, next_obs, outputs, chosen, ended, _) = AgentBuffer(), draw(self.setup, seed)
        columns = {BufferKey.CONTINUOUS_ACTION: outputs, BufferKey.DISCRETE_ACTION: chosen, BufferKey.DONE: ended}
        columns |= {ObsUtil.get_name_at(k): part for k, part in enumerate(obs)} | {BufferKey.MASKS: np.ones(ROWS)}
        for name, column in (columns | {ObsUtil.get_name_at_next(k): x for k, x in enumerate(next_obs)}).items():
            buffer[name].extend(column)
        return buffer

    def tensors(self, seed):
        obs, *_, memory = draw(self.setup, seed)
        obs, memory = list(map(torch.tensor, obs)), None if memory is None else torch.tensor(memory)[None]
        encoding, after = self.actor.network_body(obs, memories=memory)
        heads = self.actor.action_model._get_dists(encoding, torch.ones(ROWS, sum(self.setup.branches)))
        found = {} if memory is None else {"memory": after[0]}
        if self.setup.continuous:
            found |= {"mean": heads.continuous.mean, "std": heads.continuous.std}
        if self.setup.branches:
            found["probabilities"] = torch.cat([branch.probs for branch in heads.discrete], 1)
        return found | (self.optimizer.critic.critic_pass(obs, memory)[0] if self.setup.trainer == "ppo" else {})

    def outputs(self, seed):
        return {name: tensor.detach().numpy() for name, tensor in self.tensors(seed).items()}

    def step(self, seed):
        adam = self.optimizer.optimizer if self.setup.trainer == "ppo" else self.optimizer.policy_optimizer
        adam.zero_grad()
        loss_of(self.tensors(seed)).backward()
        adam.step()

    def trained(self):
        """After three updates of everything, and with a checkpoint at step 123."""
        for seed in range(3):
            for network in {self.actor, self.optimizer.critic}:
                network.update_normalization(self.buffer(seed))
            self.step(seed)
            for provider in self.optimizer.reward_signals.values():
                provider.update(self.buffer(seed))
        self.trainer.policy.set_step(123)
        with mock.patch.object(self.trainer.model_saver, "export"):
            self.trainer.model_saver.save_checkpoint("Agent", 123)
        self.path = self.folder / "checkpoint.pt"
        return self

    def rewards(self, seed):
        """From copies, since RND's statistics move when it pays. Curiosity pays nothing just after loading."""
        providers = {name: copy.copy(x) for name, x in self.optimizer.reward_signals.items() if name != "extrinsic"}
        for name, provider in providers.items():
            provider._has_updated_once = True
            providers[name] = copy.deepcopy(provider) if name == "rnd" else provider
        return {name: provider.evaluate(self.buffer(seed)) for name, provider in providers.items()}


def assert_same(ours, theirs, names=None):
    assert names or ours.keys() == theirs.keys()
    for name in names or ours:
        assert np.abs(theirs[name]).min() > 0
        assert_allclose(ours[name], theirs[name], rtol=2e-4, atol=2e-5, err_msg=name)


def assert_go_on_alike(ours, theirs):
    assert_same(ours.outputs(5), theirs.outputs(5))
    assert_same(ours.rewards(5), theirs.rewards(5))
    for side in (ours, theirs):
        side.step(6)
    assert_same(ours.outputs(7), theirs.outputs(7))


@pytest.fixture(autouse=True)
def _no_unexpected_gaps():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Not all of the run")
        warnings.filterwarnings("ignore", ".* has no effect")
        yield


@pytest.mark.parametrize("setup", [PLAIN, heavy(SIGNALS), heavy(SHARED), heavy(RESNET)])
def test_we_resume_their_ppo(setup, tmp_path):
    theirs, ours = Theirs(setup, tmp_path).trained(), Ours(setup)
    assert ours.take_over(theirs.path) == int(ours.state.steps) == 123
    assert takeover.own_part(theirs.path) is None
    assert_go_on_alike(ours, theirs)


@pytest.mark.parametrize("setup", [PLAIN, heavy(SIGNALS), heavy(SHARED), heavy(RESNET)])
def test_they_resume_our_ppo(setup, tmp_path):
    ours = Ours(setup)
    ours.observe(0)
    for seed in range(3):
        ours.step(seed)
    path = ours.write(tmp_path, steps=2**33)
    theirs = Theirs(setup, tmp_path, resume=True)
    assert (theirs.complaints, theirs.trainer.get_step) == ([], 2**33)
    assert takeover.own_part(path) == OWN
    loaded = export.load(path)
    assert_array_equal(*(x.params["actor"]["dense_0"]["kernel"] for x in (loaded, ours.policy)))
    assert_go_on_alike(ours, theirs)


def test_initializing_takes_all_but_the_step_as_theirs_does(tmp_path):
    path, ours = Theirs(PLAIN, tmp_path).trained().path, Ours(PLAIN)
    theirs = Theirs(PLAIN, tmp_path / "next", init_path=path)
    assert (ours.take_over(path, whole=False), int(ours.state.steps), theirs.trainer.get_step) == (123, 0, 0)
    assert_go_on_alike(ours, theirs)


@pytest.mark.heavy
def test_new_reward_signals_start_anew_and_are_named(tmp_path):
    path, ours = (
        Theirs(dataclasses.replace(SIGNALS, signals=("extrinsic", "rnd")), tmp_path).trained().path,
        Ours(SIGNALS),
    )
    theirs, before = Theirs(SIGNALS, tmp_path / "next", init_path=path), ours.rewards(5)
    with pytest.warns(UserWarning) as caught:
        ours.take_over(path, whole=False)
    assert str(caught[0].message) == (
        f"Not all of the run comes from {path}. The critic's value head for curiosity and gail starts anew. So Adam "
        "starts anew. The curiosity module starts anew, since the checkpoint has none. The gail module starts anew, "
        "since the checkpoint has none."
    )
    assert any("Optimizer:value_optimizer" in complaint for complaint in theirs.complaints)
    assert_same(ours.outputs(5), theirs.outputs(5), ["mean", "probabilities", "extrinsic", "rnd"])
    assert_same(ours.rewards(5), theirs.rewards(5), ["rnd"])
    assert_same(ours.rewards(5), before, ["gail"])
    assert not ours.rewards(5)["curiosity"].any() and not ours.state.phases["policy"].opt_state[0].count


@pytest.mark.heavy
def test_a_module_of_other_shapes_gives_the_layers_that_fit(tmp_path):
    theirs, ours = Theirs(dataclasses.replace(SIGNALS, vail=False), tmp_path).trained(), Ours(SIGNALS)
    with pytest.warns(UserWarning, match="gail module starts anew in Module:GAIL._z_sigma, .* other shapes.$"):
        ours.take_over(theirs.path)
    stored = torch.load(theirs.path)["Module:GAIL"]["encoder._body_endoder.seq_layers.2.weight"]
    assert_array_equal(ours.state.addons["gail"].params["encoder"]["dense_1"]["kernel"], stored.T)


def test_a_file_with_only_an_actor_gives_that(tmp_path):
    theirs, ours = Theirs(PLAIN, tmp_path).trained(), Ours(PLAIN)
    torch.save({"Policy": theirs.actor.state_dict()}, theirs.path)
    with pytest.warns(UserWarning, match="critic starts anew, since the checkpoint has none.* no global step"):
        assert ours.take_over(theirs.path) == 0
    assert_same(ours.outputs(5), theirs.outputs(5), ["mean", "std"])


@pytest.mark.heavy
@pytest.mark.parametrize("shared", [False, True])
def test_the_actor_crosses_between_a_shared_and_a_separate_critic(shared, tmp_path):
    theirs = Theirs(dataclasses.replace(PLAIN, shared=not shared), tmp_path).trained()
    ours = Ours(dataclasses.replace(PLAIN, shared=shared))
    with pytest.warns(UserWarning, match="value head for extrinsic starts anew" if shared else "Adam starts anew"):
        ours.take_over(theirs.path)
    assert_same(ours.outputs(5), theirs.outputs(5), ["mean", "std"] + ["extrinsic"] * (not shared))


@pytest.mark.heavy
def test_sacs_actor_crosses_both_ways(tmp_path):
    theirs, ours = Theirs(SAC, tmp_path).trained(), Ours(SAC)
    with pytest.warns(UserWarning, match="SAC takes only the actor"):
        assert ours.take_over(theirs.path) == 123
    assert_same(ours.outputs(5), theirs.outputs(5))

    ours = Ours(SAC, seed=1)
    ours.observe(0)
    path = ours.write(tmp_path)
    theirs = Theirs(SAC, tmp_path, resume=True)
    assert theirs.trainer.get_step == 77 and all("module Optimizer:" in complaint for complaint in theirs.complaints)
    assert_same(ours.outputs(5), theirs.outputs(5))
    assert export.load(path).model.network.squash


@pytest.mark.heavy
@pytest.mark.parametrize("release", mlagents_releases.RELEASES)
def test_the_runs_of_every_release_are_taken_over_with_their_adam(release, tmp_path):
    folder, setup = mlagents_releases.unpack(release, tmp_path) / "hybrid" / "Agent", Setup(((6,), (3,)), 2, (3, 2))
    ours, expected = Ours(dataclasses.replace(setup, width=4, memory=4)), np.load(folder / "expected.npz")
    has_own_statistics = release in ("0.25.1", "0.26.0", "0.27.0")
    with warnings.catch_warnings(record=True, action="always") as caught:
        ours.take_over(folder / "checkpoint.pt")
    gaps = [str(each.message).partition(".pt. ")[2] for each in caught]
    assert gaps == ["The critic had observation statistics of its own, and now uses the actor's."] * has_own_statistics
    found = our_outputs(ours.setup, ours.policy, ([expected["obs_0"], expected["obs_1"]], expected["memory"]))
    names = ["mean", "std", "probabilities"] + ["value"] * (not has_own_statistics)
    assert_same(found | {"value": found["extrinsic"]}, expected, names)
    stored = torch.load(folder / "checkpoint.pt")["Optimizer:value_optimizer"]["state"].values()
    moments = np.concatenate([state["exp_avg"].ravel() for state in stored])
    assert_array_equal(np.sort(ours.state.phases["policy"].opt_state[0].mu), np.sort(moments))


@pytest.mark.parametrize(
    ("change", "theirs", "ours"),
    [
        ({"width": 4}, "hidden_units: 4", "hidden_units: 8"),
        ({"depth": 1, "memory": 4}, "num_layers: 1 and memory_size: 4", "num_layers: 2 and no memory"),
        ({"normalize": False}, "normalize: false", "normalize: true"),
        ({"shapes": ((4,), (2,))}, "6 numbers in its vector observations", "5 numbers"),
        ({"shapes": ((3,), (2,), (1, 20, 20))}, "visual observations with vis_encode_type: simple", "no visual"),
        ({"branches": (3,)}, "the discrete branches [3]", "no discrete actions"),
        ({"trainer": "sac"}, "2 continuous actions of SAC", "2 continuous actions of PPO"),
    ],
)
def test_an_actor_that_does_not_fit_is_refused_with_the_cause(change, theirs, ours, tmp_path):
    path = Theirs(dataclasses.replace(PLAIN, **change), tmp_path).trained().path
    with pytest.raises(UsageError) as caught:
        Ours(PLAIN).take_over(path)
    assert f"{path}: its actor has {theirs}, but the game and the trainer file give {ours}" in str(caught.value)


@pytest.mark.parametrize(
    ("setup", "shapes"), [(PLAIN, ((2,), (3,))), heavy(SHARED, ((2,), (2, 28, 28))), heavy(SHARED, ((2, 20, 24), (2,)))]
)
def test_sensors_of_other_sizes_or_in_another_order_are_refused(setup, shapes, tmp_path):
    path = Theirs(dataclasses.replace(setup, shapes=shapes), tmp_path).trained().path
    with pytest.raises(UsageError, match="observations have other sizes or another order than the game's"):
        Ours(setup).take_over(path)


class Bonus(jaxrl.addons.RewardSignal):
    """It pays nothing, and keeps a key and the least of no numbers."""

    def init(self, key, model, num_envs):
        return key, jnp.float32(jnp.inf)


@pytest.mark.heavy
def test_a_users_optimiser_and_reward_signal_are_left_out(tmp_path):
    ours, plain = Ours(PLAIN), agent_of(PLAIN)
    options = {"normalize_observations": True, "reward_strength": STRENGTH, "num_envs": 1}
    ours.agent = ppo.mlagents(plain.env, network=plain.network, optimizer=optax.sgd, addons={"a": Bonus()}, **options)
    ours.state = jaxrl.init(ours.agent, jax.random.key(0))
    path, expected = ours.write(tmp_path), ours.outputs(5)
    theirs = Theirs(PLAIN, tmp_path, resume=True)
    assert theirs.complaints == [] and not theirs.optimizer.optimizer.state
    assert_same(expected, theirs.outputs(5))
    with pytest.warns(UserWarning, match="value head for a starts anew"):
        ours.take_over(path)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_bad_files_are_refused_and_none_of_their_code_runs(tmp_path):
    ours, path = Ours(PLAIN), tmp_path / "checkpoint.pt"

    def refusal():
        with pytest.raises(UsageError, match="Cannot load .*checkpoint.pt") as caught:
            ours.take_over(path)
        return str(caught.value)

    assert "No such file" in refusal()
    contents = torch.load(ours.write(tmp_path))
    path.write_bytes(path.read_bytes()[:-100])
    assert "truncated" in refusal()
    path.write_bytes(pickle.dumps(Touch(tmp_path / "touched")))
    assert "not a checkpoint" in refusal()
    torch.save(contents | {"more": Touch(tmp_path / "touched")}, path)
    assert "never runs code" in refusal() and not (tmp_path / "touched").exists()
    contents["Optimizer:critic"]["value_heads.value_heads.extrinsic.bias"][0] = np.nan
    torch.save(contents, path)
    assert "holds a NaN" in refusal()


def test_a_run_with_a_nan_leaves_the_last_files_as_they_were(tmp_path):
    ours = Ours(PLAIN)
    before = ours.write(tmp_path).read_bytes()
    ours.state.params["actor"]["dense_0"]["bias"][0] = np.nan
    for write in (ours.write, lambda folder: takeover.write_onnx(ours.policy, folder / "Agent.onnx")):
        with pytest.raises(UsageError, match="NaN"):
            write(tmp_path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]


def test_an_agent_in_other_units_is_refused(tmp_path):
    ours = Ours(PLAIN)
    path = ours.write(tmp_path)
    ours.agent = ours.agent.replace(network=dataclasses.replace(ours.agent.network, action_range=1.0))
    with pytest.raises(UsageError, match="action_range=1.0; build it with target='mlagents'"):
        ours.take_over(path)


@pytest.mark.parametrize(
    "setup",
    [
        PLAIN,
        *map(heavy, [SHARED, RESNET, SAC]),
        heavy(Setup(((1, 36, 40), (3, 36, 36)), 0, (4,), "sac", normalize=False, encoder="nature_cnn")),
        heavy(Setup(((2, 3, 4), (5,)), trainer="sac", encoder="fully_connected")),
    ],
)
def test_the_onnx_file_acts_as_their_actor_with_our_weights(setup, tmp_path):
    ours, (obs, *_, memory) = Ours(setup), draw(setup, 5)
    ours.observe(0)
    ours.write(tmp_path)
    takeover.write_onnx(ours.policy, tmp_path / "Agent.onnx")
    masks = np.float32(
        np.concatenate([np.ones((ROWS, 0)), *(1 - np.eye(n)[np.arange(ROWS) % n] for n in setup.branches)], 1)
    )
    feeds = {f"obs_{index}": part for index, part in enumerate(obs)} | (
        {"action_masks": masks} if setup.branches else {}
    )
    feeds |= {"recurrent_in": memory[:, None]} if setup.memory else {}
    session = onnxruntime.InferenceSession(tmp_path / "Agent.onnx")
    names = [output.name for output in session.get_outputs()]

    theirs = Theirs(setup, tmp_path, resume=True)
    assert names == theirs.trainer.model_saver.exporter.output_names
    memory = None if memory is None else torch.tensor(memory)[None]
    expected = dict(zip(names, theirs.actor(list(map(torch.tensor, obs)), torch.tensor(masks), memory), strict=True))
    if setup.trainer == "sac":  # ML-Agents leaves this output unsquashed, and so outside the bounds.
        expected = {name: x.tanh() if name == "deterministic_continuous_actions" else x for name, x in expected.items()}
    for name, found in zip(names, session.run(None, feeds), strict=True):
        if name not in ("continuous_actions", "discrete_actions"):
            assert_allclose(found, expected[name].detach().reshape(found.shape), rtol=2e-4, atol=2e-5, err_msg=name)


@pytest.mark.heavy
def test_a_real_run_goes_on_from_its_own_checkpoint_without_torch_or_a_further_compile(tmp_path):
    program = """
import sys, jax, numpy, jaxrl
from jaxrl.unity import takeover

network = jaxrl.Network((8,))
agent = jaxrl.ppo.mlagents("Pendulum-v1", num_envs=2, rollout_length=8, batch_size=8, network=network,
                           normalize_observations=True).with_horizon(1000)
step, fresh = jax.jit(jaxrl.step), jaxrl.init(agent, jax.random.key(0))
trained, _ = step(agent, fresh)
takeover.write_checkpoint(agent, trained, 16, "checkpoint.pt")
takeover.write_onnx(agent.policy(trained), "Agent.onnx")
taken, _ = takeover.taken_over(agent, fresh, "checkpoint.pt", whole=True)
taken = taken.replace(key=trained.key, collector=trained.collector)
for pair in zip(*(jax.tree.leaves(step(agent, state)[0].params) for state in (taken, trained))):
    numpy.testing.assert_allclose(*pair, atol=1e-6)
assert step._cache_size() == 1 and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
