"""What the next algorithm, env or setting relies on: plain policies, declared settings and rows that are skipped."""

import dataclasses
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import Network, UsageError, ppo, spaces
from jaxrl._base import records, settings
from jaxrl.addons import ICM, AttractionKL
from jaxrl.core import builders, targets
from jaxrl.envs.host.host_env import HostEnv
from jaxrl.envs.host.sessions import View
from jaxrl.envs.jax.batched import Outcome
from jaxrl.policies import numpy_actor
from jaxrl.ppo.standard_recipe import StandardPPO
from jaxrl.schedules import Linear
from jaxrl.training import checkpoint as checkpoints
from tests.support.agents import TINY, assert_close, assert_identical, cartpole, step
from tests.support.command import refusal, succeed

KEY = jax.random.key(0)


@pytest.mark.parametrize("batch", [1, 64, 512])
def test_a_policy_traces_to_plain_operations_at_any_batch_size_also_after_training(batch):
    agent = ppo.standard("CartPole-v1", num_envs=batch, rollout_length=8)
    state = jax.eval_shape(jaxrl.init, agent, KEY)
    assert "tanh" not in re.findall(r"= (\w+)", str(step.trace(agent, state).jaxpr))
    traced = jax.make_jaxpr(lambda state: agent.policy(state).act(jnp.zeros((batch, 4))))(state)
    primitives = re.findall(r"= (\w+)", str(traced))
    assert (primitives.count("dot_general"), primitives.count("tanh")) == (3, 2)
    assert not {"optimization_barrier", "custom_jvp_call"} & set(primitives)


def test_a_policy_traces_to_a_real_convolution():
    model = jaxrl.Model(spaces.Box((8, 8, 1)), spaces.Discrete((2,), (0,)), Network())
    policy = jaxrl.Policy(model, jax.eval_shape(model.init, KEY), (None,))
    assert "conv_general_dilated" in str(jax.make_jaxpr(jaxrl.Policy.act)(policy, jnp.zeros((2, 8, 8, 1))))


def test_neither_the_numpy_actor_nor_export_takes_a_network_with_a_field_that_it_does_not_list(monkeypatch):
    model = jaxrl.Model(spaces.Box((3,)), spaces.Discrete((2,), (0,)), Network(inverse_temperature=2.0))
    policy = jaxrl.Policy(model, model.init(KEY), (None,))
    noise = policy.draw_noise(KEY, (1, 1))
    assert numpy_actor.explorer(policy, noise) is not None
    listed = numpy_actor._SUPPORTED_FIELDS[Network].replace("inverse_temperature", "")
    monkeypatch.setitem(numpy_actor._SUPPORTED_FIELDS, Network, listed)
    assert numpy_actor.explorer(policy, noise) is None
    targets.check("torch", policy)
    monkeypatch.setattr(targets, "_EXPORTED_FIELDS", listed)
    with pytest.raises(UsageError, match="No target can hold a network with inverse_temperature"):
        targets.check("torch", policy)


def test_one_declaration_gives_the_builders_keyword_its_check_its_help_and_the_commands_limit(monkeypatch, tmp_path):
    class Patient(StandardPPO):
        """Waits."""

        algorithm = "patient"
        patience: int = settings.count(3, "how long it waits.", limit=9)

    monkeypatch.setattr(builders, "ALGORITHMS", dict(builders.ALGORITHMS))
    build = builders.builder(Patient, "patient")
    assert inspect.signature(build).parameters["patience"].default == 3
    assert "patience: how long it waits." in build.__doc__
    with pytest.raises(UsageError, match="patience=0 must be a whole number of at least 1"):
        build("CartPole-v1", patience=0)
    command = "train", "CartPole-v1", "--algo", "patient", "--steps", 1, "--set", "rollout_length=4", "--out", tmp_path
    assert "patience=10 is past the limit of 9" in refusal(*command, "--set", "patience=10")
    succeed(*command, "--set", "patience=5")
    assert jaxrl.load(tmp_path).agent.patience == 5


@pytest.mark.heavy
def test_a_run_that_was_stored_before_a_setting_existed_resumes_with_its_default_and_only_with_that(tmp_path):
    agent = cartpole(learning_rate=Linear(1e-2, horizon=64), addons={"curiosity": ICM(feature_size=4)})
    jaxrl.train(agent, 32, out=tmp_path, progress=False)
    stored = checkpoints.read(file := tmp_path / "checkpoint.safetensors")
    old = stored.description["settings"]
    del old["gae_lambda"], old["network"]["inverse_temperature"], old["addons"]["curiosity"]["gamma"]
    del old["env"]["max_episode_steps"], old["learning_rate"]["end"]
    checkpoints.write(file, stored)
    for change, words in [
        ({"gae_lambda": 0.5}, "gae_lambda was 0.95 and is now 0.5"),
        ({"network": dataclasses.replace(TINY, inverse_temperature=2)}, "network.inverse_temperature was 1.0 and is"),
        ({"addons": {"curiosity": ICM(feature_size=4, gamma=0.5)}}, "addons.curiosity.gamma was 0.99 and is now 0.5"),
    ]:
        with pytest.raises(UsageError, match=words):
            jaxrl.load(tmp_path, agent.replace(**change))
    assert_identical(jaxrl.load(tmp_path, agent).state, jaxrl.load(tmp_path).state)
    succeed("train", "--resume", "--out", tmp_path, "--steps", 64)
    assert_identical(jaxrl.load(tmp_path).state, jaxrl.train(agent, 64, progress=False).state)


class Frozen(StandardPPO):
    """It learns with a `share` of its learning rate."""

    share: float = 0.0

    def with_schedules_at(self, state, steps):
        agent = super().with_schedules_at(state, steps)
        return agent.replace(learning_rate=agent.learning_rate * self.share)


@pytest.mark.heavy
def test_a_subclass_of_an_agent_is_the_users_own_code(tmp_path):
    plain = cartpole()
    own, options = Frozen(**records.fields(plain)), {"out": tmp_path / "own", "resume": True, "progress": False}
    jaxrl.train(own, 32, **options)
    assert "agent is your own code" in refusal("train", "--resume", "--out", tmp_path / "own", "--steps", 64)
    assert "agent is your own code" in refusal("train", "--config", tmp_path / "own" / "settings.json")
    with pytest.raises(UsageError, match="'Frozen' is your own code"):
        _ = jaxrl.load(tmp_path / "own").agent
    for other in (plain, own.replace(share=0.5)):
        with pytest.raises(UsageError, match="agent was 'Frozen' and is now None|agent.share was 0.0 and is now 0.5"):
            jaxrl.train(other, 64, **options)
    assert_identical(jaxrl.train(own, 64, **options).state.params, jaxrl.init(plain, KEY).params)
    jaxrl.Run(plain, jaxrl.init(plain, KEY)).save(tmp_path / "plain")
    with pytest.raises(UsageError, match="agent was None and is now 'Frozen'"):
        jaxrl.load(tmp_path / "plain", own)


@pytest.mark.heavy
def test_a_sweep_keeps_a_subclass_of_an_agent():
    runs = jaxrl.sweep(Frozen(**records.fields(cartpole())), 32, gamma=[0.5, 0.9], progress=False)
    assert type(runs[1].agent) is Frozen
    assert_close(runs[1].state.params, jaxrl.init(cartpole(), KEY).params)


class Staggered:
    """Agent 0 decides at every tick, 1 at every other, and 2 joins at tick 4. An episode is five decisions long."""

    def reset(self, seed):
        self.tick, self.decisions = 0, np.zeros(3)
        return View(self._observe(), None)

    def step(self, action):
        valid = np.array([True, self.tick % 2 == 0, self.tick >= 4])
        self.tick, self.decisions = self.tick + 1, self.decisions + valid
        ended, filler = valid & (self.decisions == 5), np.where(valid, 0, np.nan)
        outcome = Outcome(np.float32(1 + filler), np.float32(self._observe() + filler[:, None]), ended, ~valid & valid)
        self.decisions[ended] = 0
        return View(self._observe(), None), outcome, valid

    def close(self):
        pass

    def _observe(self):
        return np.float32(np.repeat(self.decisions[:, None], 4, 1))


@pytest.mark.heavy
def test_an_agent_that_joins_late_or_skips_ticks_has_the_same_episodes_memories_and_values(monkeypatch):
    network = Network(hidden=(8,), memory_size=4, shared_critic=False)
    settings = {"num_envs": 3, "rollout_length": 6, "num_minibatches": 1, "network": network, "learning_rate": 0.0}
    teacher = ppo.standard("CartPole-v1", **settings)
    prior = {"prior": AttractionKL([teacher.policy(jaxrl.init(teacher, KEY))])}
    agent = ppo.standard("gymnasium:CartPole-v1", **settings, addons=prior, normalize_rewards=True, gamma=0.5)
    monkeypatch.setattr(HostEnv, "open", lambda *_: Staggered())
    state, seen = jaxrl.init(agent, KEY), {}
    state = state.replace(params=jax.tree.map(lambda x: 3 * x, state.params))
    for _ in range(3):
        state, rollout = jaxrl.collect(agent, state)
        state, metrics = jaxrl.update(agent, state, rollout)
        assert metrics["approx_kl"] < 1e-7 and not state.fault.found
        assert (metrics["episode_return"], metrics["episode_length"]) == (5, 5)
        # Whatever an agent carries depends only on how many decisions its episode has had.
        carried = state.collector.memory, state.critic_memory, state.addons["prior"], state.reward_scaler.discounted
        for column, decisions in enumerate(agent.env.running(3).session.decisions):
            own = jax.tree.map(lambda array, k=column: np.asarray(array[k]), carried)
            assert_close(own, seen.setdefault(decisions, own))
            assert own[-1] == pytest.approx(2 - 2 * 0.5**decisions)
    assert len(seen) < 9 and int(state.steps) == 18 + 9 + 14
    assert jaxrl.evaluate(agent.policy(state), agent.env, episodes=3).tolist() == [5, 5, 5]
