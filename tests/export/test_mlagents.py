"""The target mlagents against the real package: its loader, its networks and its trainer."""

import logging
from unittest import mock

import jax
import numpy as np
import pytest
import torch
from gymnasium import spaces as gym

import export
import jaxrl
from export.targets.mlagents import keys
from jaxrl import ppo, spaces
from jaxrl._base.counter import Counter
from jaxrl.addons import ICM, AttractionKL
from jaxrl.core import optimizer
from jaxrl.core.faults import Fault
from jaxrl.distributions import Sample
from jaxrl.envs.jax.tasks import CueRecall
from tests.support.exports import VECTOR, assert_close, make_policy, observe, open_onnx, tensors
from tests.support.originals import import_mlagents
from tests.support.parity.harness import StandIn

import_mlagents()

from mlagents.trainers import settings as theirs  # noqa: E402
from mlagents.trainers.behavior_id_utils import BehaviorIdentifiers  # noqa: E402
from mlagents.trainers.buffer import BufferKey  # noqa: E402
from mlagents.trainers.ppo.trainer import PPOTrainer  # noqa: E402
from mlagents.trainers.torch_entities.networks import SharedActorCritic, SimpleActor  # noqa: E402
from mlagents.trainers.trajectory import AgentExperience, Trajectory  # noqa: E402
from mlagents_envs import base_env  # noqa: E402

TINY = {"num_envs": 2, "rollout_length": 4, "num_epochs": 1, "num_minibatches": 1}
SETTINGS = {
    "trainer_type": "ppo",
    "max_steps": 2**32,
    "hyperparameters": {"batch_size": 8, "buffer_size": 8, "num_epoch": 1},
    "network_settings": {
        "hidden_units": 6,
        "num_layers": 2,
        "normalize": True,
        "memory": {"memory_size": 8, "sequence_length": 4},
    },
    "reward_signals": {
        "extrinsic": {"strength": 2.0},
        "curiosity": {"strength": 0.1, "network_settings": {"hidden_units": 4, "normalize": True}},
    },
}


def behavior_spec(policy):
    unspecified, kind = base_env.DimensionProperty.UNSPECIFIED, base_env.ObservationType.DEFAULT
    shapes = keys.observation_shapes(policy.model)
    observed = [base_env.ObservationSpec(shape, (unspecified,) * len(shape), kind, "") for shape in shapes]
    return base_env.BehaviorSpec(observed, base_env.ActionSpec(policy.model.continuous_size, policy.model.branches))


@pytest.fixture
def resume(tmp_path, caplog):
    """The real trainer, resumed from our checkpoint by its own loader, which only ever warns."""

    def trainer_for(run, settings=SETTINGS):
        export.save(run, tmp_path / "checkpoint.pt", "mlagents", tolerance=1e-5)
        structured = theirs.TrainerSettings.structure(settings, theirs.TrainerSettings)
        trainer = PPOTrainer("agent", 1, structured, True, True, 0, str(tmp_path))
        name = BehaviorIdentifiers.from_name_behavior_id("agent")
        with caplog.at_level(logging.WARNING):
            trainer.add_policy(name, trainer.create_policy(name, behavior_spec(run.policy)))
        assert caplog.messages == []
        return trainer

    return trainer_for


@pytest.fixture(scope="module")
def run():
    """Hybrid actions, masks, memory, a normaliser and curiosity, after three updates."""
    agent = ppo.mlagents(
        CueRecall(delay=2),
        network=jaxrl.Network(hidden=(6, 6), memory_size=8),
        normalize_observations=True,
        learning_rate=0.05,
        reward_strength=2.0,
        addons={"novelty": ICM(0.1, feature_size=4, clip_observations=True)},
        **TINY,
    ).with_horizon(1000)
    state, step = jaxrl.init(agent, jax.random.key(0)), jax.jit(jaxrl.step)
    for _ in range(3):
        state, _ = step(agent, state)
    return jaxrl.Run(agent, state.replace(steps=Counter.of(2**31 - 1)))


def given(policy, batch=100):
    """Observations, masks that allow something, and memories."""
    random = np.random.default_rng(0)
    mask = np.float32(random.random((batch, 3)).argsort(1) > 0)
    return observe(policy, batch), mask, np.float32(random.normal(size=(batch, policy.model.network.memory_size)))


def decision_steps(obs, mask):
    rows = np.arange(len(obs))
    return base_env.DecisionSteps([obs], np.zeros(len(obs)), rows, [mask == 0], 0 * rows, np.zeros(len(obs)))


def check_acts_as(trainer, policy, strength):
    obs, mask, memory = given(policy)
    action, after = policy.act(obs, mask=mask, memory=memory)
    outputs = trainer.policy.actor(*tensors(([obs], mask, memory[None])))
    assert_close([outputs[4], outputs[7][:, 0], outputs[8][0]], [*jax.tree.leaves(action), after])
    values, _ = trainer.optimizer.critic.critic_pass(*tensors(([obs], memory[None])))
    assert_close(values["extrinsic"] / strength, policy.value(obs, memory))


def train_once(trainer, policy):
    obs, mask, _ = given(policy, 13)
    drawn = trainer.policy.evaluate(decision_steps(obs, mask), list(range(13)))

    def experience(row):
        action, log_probs = (type(x)(x.continuous[row], x.discrete[row]) for x in (drawn["action"], drawn["log_probs"]))
        return AgentExperience(
            [obs[row]], 1.0, False, action, log_probs, [mask[row] == 0], np.zeros(1), False, np.zeros(8), [], 0.0
        )

    trainer._process_trajectory(Trajectory(list(map(experience, range(12))), [obs[12]], [], "0", "agent"))
    buffer = trainer.update_buffer.make_mini_batch(0, 12)
    assert trainer._update_policy()
    return buffer


def test_a_run_resumes_in_mlagents_trains_there_and_comes_back(run, resume, tmp_path):
    trainer = resume(run)
    check_acts_as(trainer, run.policy, 2.0)
    assert trainer.policy.get_current_step() == 2**31 - 1
    adam, actor, critic = trainer.optimizer.optimizer, trainer.policy.actor, trainer.optimizer.critic
    _, *moments = optimizer.adam_moments(run.state.phases["policy"].opt_state, run.state.params)
    for name, moment in zip(("exp_avg", "exp_avg_sq"), moments, strict=True):
        in_actor = adam.state[actor.network_body.lstm.lstm.weight_ih_l0][name]
        in_critic = adam.state[critic.value_heads.value_heads["curiosity"].weight][name]
        np.testing.assert_array_equal(in_actor.T, moment["actor"]["lstm"]["kernel_ih"])
        np.testing.assert_array_equal(in_critic.T, moment["value"]["kernel"][:, 1:])

    before = actor.action_model._continuous_distribution.mu.weight.clone()
    train_once(trainer, run.policy)
    learned = [each for each in adam.param_groups[0]["params"] if each.requires_grad]
    assert {int(adam.state[each]["step"]) for each in learned} == {4}
    assert not torch.equal(actor.action_model._continuous_distribution.mu.weight, before)
    with mock.patch.object(trainer.model_saver, "export"):  # Its ONNX export needs an older PyTorch.
        trainer.model_saver.save_checkpoint("agent", 0)
    check_acts_as(trainer, export.load(tmp_path / "checkpoint.pt", reward_strength=2.0), 2.0)


def test_unity_onnx_the_checkpoint_and_jax_agree(run, resume, tmp_path):
    (obs, mask, memory), actor = given(run.policy), resume(run).policy.actor
    act, session = open_onnx(export.save(run, tmp_path / "model.onnx", "mlagents", tolerance=1e-5).path)
    names = [port.name for port in session.get_outputs()]
    ours = dict(zip(names, act(obs_0=obs, action_masks=mask, recurrent_in=memory[:, None]), strict=True))
    ours["recurrent_out"] = ours["recurrent_out"].swapaxes(0, 1)
    for name, expected in zip(names, actor(*tensors(([obs], mask, memory[None]))), strict=True):
        if name not in ("continuous_actions", "discrete_actions"):
            assert_close(ours[name], expected)
    assert_close(ours["deterministic_continuous_actions"], run.policy.act(obs, mask=mask, memory=memory)[0]["dial"])


def test_unity_onnx_samples_from_the_policy_and_never_a_forbidden_choice(tmp_path):
    policy = make_policy(
        action=gym.Tuple([gym.Box(-1, 1, (2,)), gym.Discrete(3)]), activation="swish", action_range=3.0
    )
    policy.params["action"]["log_std"][:] = [-1, -2]
    policy.params["action"]["logits"]["bias"][1] = 1e9
    obs, mask, draws = observe(policy, batch=1), np.float32([[1, 0, 1]]), 20_000
    gaussian, discrete = jax.jit(lambda: policy.distribution(obs, mask)[0])()
    act, _ = open_onnx(export.save(policy, tmp_path / "model.onnx", "mlagents").path)
    _, _, numbers, _, _, choices, _, _ = act(obs_0=obs.repeat(draws, 0), action_masks=mask.repeat(draws, 0))
    scores = (3 * numbers - np.asarray(gaussian.loc)) / np.exp([-1, -2])
    # Six standard errors, as the graph's draws take no seed.
    np.testing.assert_allclose([scores.mean(0), scores.std(0) - 1], 0, atol=6 / draws**0.5)
    np.testing.assert_allclose(np.bincount(choices[:, 0]) / draws, discrete.branches[0].probs[0], atol=3 / draws**0.5)
    assert 1 not in choices
    assert set(act(obs_0=obs.repeat(999, 0), action_masks=np.zeros((999, 3), np.float32))[5][:, 0]) == {0, 1, 2}


def test_evaluate_gives_what_the_real_policy_gives(run, resume):
    real, module = resume(run).policy, export.to_torch(run, "mlagents")
    steps, agents = decision_steps(*given(run.policy, 3)[:2]), ["a", "b", "c"]
    for step in range(3):
        results = []
        for policy in (module, real):
            torch.manual_seed(step)
            result = policy.evaluate(steps, agents)
            policy.save_memories(agents, result["memory_out"])
            policy.remove_memories(agents[step : step + 1])
            results.append(
                {k: x if isinstance(x, np.ndarray) else (x.continuous, x.discrete) for k, x in result.items()}
            )
        assert_close(*results)
        assert jax.tree.map(np.result_type, results[0]) == jax.tree.map(np.result_type, results[1])


def test_a_run_in_other_units_keeps_its_curiosity_and_the_moments_that_still_fit(run, resume):
    network = jaxrl.Network((6, 6), "swish", memory_size=8, action_range=None)
    addons = {"novelty": run.agent.addons["novelty"]}
    agent = ppo.standard(run.agent.env, network=network, normalize_observations=True, addons=addons, **TINY)
    shapes = jax.eval_shape(jaxrl.init, agent, jax.random.key(0))
    state = run.state.replace(
        params={part: run.state.params[part] for part in shapes.params},
        phases=jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), shapes.phases),
    )
    other = jaxrl.Run(agent, state)
    trainer = resume(other, SETTINGS | {"hyperparameters": SETTINGS["hyperparameters"] | {"shared_critic": True}})
    check_acts_as(trainer, other.policy, 1.0)
    adam, actor = trainer.optimizer.optimizer, trainer.policy.actor
    assert actor.action_model._continuous_distribution.mu.weight not in adam.state
    assert actor.action_model._discrete_distribution.branches[0].weight in adam.state

    network = trainer.optimizer.reward_signals["curiosity"]._network
    with mock.patch.object(trainer.optimizer.reward_signals["curiosity"], "update", return_value={}):
        buffer = train_once(trainer, other.policy)
    obs, choices = given(other.policy, 13)[0], np.int32(buffer[BufferKey.DISCRETE_ACTION])
    sample = Sample(np.float32(buffer[BufferKey.CONTINUOUS_ACTION]) / 3, choices)
    rows = mock.Mock(obs=obs[:12], next_obs=obs[1:], sample=sample)
    ours = jax.jit(lambda: addons["novelty"].predict(state.addons["novelty"].params, agent.model, rows))()
    assert_close(network.compute_reward(buffer), ours.forward_error)
    assert_close(network.predict_action(buffer).continuous / 3, ours.continuous)


def made_up_run(agent):
    """A run whose every count, weight and moment is 1, without compiling anything."""
    shapes = jax.eval_shape(jaxrl.init, agent, jax.random.key(0))
    state = jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), shapes)
    return jaxrl.Run(agent, state.replace(fault=Fault.none()))


def test_the_two_adams_of_a_mushroom_run_become_one(resume):
    network = jaxrl.Network((6, 6), "swish")
    other = made_up_run(ppo.mushroom("CartPole-v1", network=network, target="mlagents"))
    adam = resume(other, {"trainer_type": "ppo", "network_settings": {"hidden_units": 6}}).optimizer.optimizer
    assert all((each in adam.state) == each.requires_grad for each in adam.param_groups[0]["params"])


def test_a_curiosity_that_mlagents_lacks_is_left_out_with_a_warning(tmp_path):
    env = StandIn(*map(spaces.from_gymnasium, (gym.Box(0, 1, (5, 5, 1)), gym.Discrete(2))))
    network = jaxrl.Network((2,), encoder="fully_connected")
    other = made_up_run(ppo.mlagents(env, network=network, addons={"curiosity": ICM(encoder="small")}, **TINY))
    with pytest.warns(UserWarning, match="no curiosity with the image encoder small"):
        assert "Module:Curiosity" not in torch.load(export.save(other, tmp_path / "checkpoint.pt", "mlagents").path)


@pytest.mark.parametrize(
    ("encoder", "side", "ours"),
    [
        ("simple", 20, {"shared_critic": True}),
        ("nature_cnn", 36, {"std": "state", "memory_size": 4}),
        ("match3", 5, {"squash": True}),
        ("resnet", 15, {}),
        ("fully_connected", 2, {"std": "state"}),
    ],
)
def test_the_module_has_the_real_actors_keys_and_draws(encoder, side, ours):
    observed = gym.Tuple([gym.Discrete(3), gym.Box(0, 1, (side, side + 9, 2)), VECTOR])
    actions = gym.Tuple([gym.Box(-1, 1, (2,)), gym.MultiDiscrete([3, 2])])
    ours = {"activation": "swish", "action_range": 3.0, "shared_critic": False, "encoder": encoder} | ours
    policy = make_policy(observed, actions, clip=5.0, **ours)
    module, network, spec = export.to_torch(policy, "mlagents"), policy.model.network, behavior_spec(policy)
    memory = theirs.NetworkSettings.MemorySettings(2, 4) if network.memory_size else None
    settings = theirs.NetworkSettings(True, 6, 2, theirs.EncoderType(encoder), memory)
    kind, streams = (SharedActorCritic, [["extrinsic"]]) if network.shared_critic else (SimpleActor, [])
    real = kind(spec.observation_specs, settings, spec.action_spec, *streams, network.std == "state", network.squash)
    real.load_state_dict(module.state_dict())
    assert list(module.state_dict()) == list(real.state_dict())
    assert list(dict(module.named_parameters())) == list(dict(real.named_parameters()))

    torch.manual_seed(0)
    obs, masks = [torch.rand(4, *each.shape) for each in spec.observation_specs], torch.rand(4, 5).round()
    results = []
    for actor in (module, real):
        torch.manual_seed(1)
        memories = torch.rand(1, 2, 4) if memory else None
        action, stats, after = actor.get_action_and_stats(obs, masks, memories, 2 if memory else 1)
        outputs = list(actor.action_model.get_action_out(torch.rand(4, 2 if memory else 6), masks))
        if network.squash and actor is real:
            outputs[3] = outputs[3].tanh()
        results.append([tuple(action), stats["log_probs"].flatten(), stats["entropy"], after, outputs])
    assert_close(*results)


def test_torchscript_has_the_modules_keys_methods_and_draws(run, tmp_path):
    module = export.to_torch(run, "mlagents")
    scripted = torch.jit.load(export.save(run, tmp_path / "actor.pt", "mlagents", "torchscript").path)
    assert_close(dict(scripted.state_dict()), dict(module.state_dict()), tolerance=0)
    obs, mask, memory = tensors(given(run.policy))
    results = []
    for actor in (module, scripted):
        torch.manual_seed(0)
        results.append([actor([obs], mask, memory[None]), actor.get_action_out(memory[:, :4], mask), actor([obs])])
    assert_close(*results)
    with pytest.raises(torch.jit.Error, match=r"rows of shapes \[\[2\], \[2\]\], but \[\[2\]\] are needed"):
        scripted([obs, obs])


def test_an_imported_policy_exports_to_another_target(run, tmp_path):
    path = export.save(run, tmp_path / "checkpoint.pt", "mlagents").path
    torch.save(dict(torch.load(path)), path)  # Without our description.
    imported, (obs, mask, memory) = export.load(path), given(run.policy)
    actions, _ = export.to_torch(imported)(*tensors((obs, memory, mask)))
    assert_close(actions, tuple(run.policy.act(obs, mask=mask, memory=memory)[0].values()))


@pytest.mark.heavy
def test_an_imported_policy_starts_a_run_and_serves_as_its_kl_behaviour(run, tmp_path):
    path = export.save(run, tmp_path / "checkpoint.pt", "mlagents").path
    torch.save(dict(torch.load(path)), path)
    imported = export.load(path)
    agent = ppo.standard(run.agent.env, init_from=imported, addons={"prior": AttractionKL([imported])}, **TINY)
    step, state = jax.jit(jaxrl.step), jaxrl.init(agent, jax.random.key(0))
    assert_close(state.params["actor"], run.policy.params["actor"], tolerance=0)
    state, first = step(agent.replace(learning_rate=0.05), state)
    _, second = step(agent.replace(learning_rate=0.05), state)
    assert abs(first["prior/loss"]) < 1e-6 < second["prior/loss"]
