"""Checkpoints that the real Brax writes, against its own inference."""

import functools
import json
import pickle
import re
import shutil
import warnings

import gymnasium
import jax
import numpy as np
import pytest
from flax import linen
from gymnasium import spaces as gym

import export
from export.formats import archive
from jaxrl import UsageError, ppo
from tests.support.exports import assert_close, reopen

pytestmark = pytest.mark.heavy
SPLIT = {"state": (3,), "privileged_state": (5,), "unused": (2,)}


class Agent:
    """Brax's networks with drawn weights and statistics, in a checkpoint `folder` and in a `pickle`."""

    def __init__(self, path, size=3, algorithm="ppo", normalize=True, **settings):
        from brax.io import model
        from brax.training import checkpoint
        from brax.training.acme import running_statistics
        from brax.training.agents.ppo import networks as ppo_networks
        from brax.training.agents.sac import networks as sac_networks

        random = np.random.default_rng(0)
        if algorithm == "ppo":
            sizes = {"policy_hidden_layer_sizes": (6, 4), "value_hidden_layer_sizes": (8,)}
            module, factory = ppo_networks, functools.partial(ppo_networks.make_ppo_networks, **sizes, **settings)
        else:
            module = sac_networks
            factory = functools.partial(sac_networks.make_sac_networks, hidden_layer_sizes=(6,), **settings)
        config = checkpoint.network_config(size, 2, normalize, factory)
        self.networks, self.module = checkpoint.get_network(config, factory), module

        def observe(shape):  # The first number never changes.
            return (1 + random.normal(size=(7, *shape)) * np.arange(shape[0])).astype(np.float32)

        self.obs = observe((size,)) if isinstance(size, int) else {key: observe(shape) for key, shape in size.items()}
        blank = running_statistics.init_state(jax.tree.map(lambda x: x[0], self.obs))
        trained = [self.networks.policy_network, *([self.networks.value_network] if algorithm == "ppo" else [])]
        shapes = [jax.eval_shape(network.init, jax.random.key(0)) for network in trained]
        weights = jax.tree.map(lambda x: jax.device_put(random.uniform(-0.6, 0.9, x.shape).astype(x.dtype)), shapes)
        with jax.numpy_rank_promotion("allow"):
            self.params = jax.jit(running_statistics.update)(blank, self.obs), *weights
        checkpoint.save(path, 1000, self.params, config, f"{algorithm}_network_config.json")
        self.folder, self.pickle = path / "000000001000", path / "params"
        model.save_params(str(self.pickle), self.params)

    def assert_is(self, policy):
        def theirs(params, obs):
            output = self.networks.policy_network.apply(*params[:2], obs)
            std = self.networks.parametric_action_distribution.create_dist(output).scale
            action = self.module.make_inference_fn(self.networks)(params[:2], True)(obs, jax.random.key(0))[0]
            values = [self.networks.value_network.apply(params[0], value, obs) for value in params[2:]]
            return action, std, [value[0] if isinstance(value, tuple) else value for value in values]

        def ours(policy, obs):
            std = policy.distribution(obs)[0].gaussian.stddev()
            return policy.act(obs)[0], std, [policy.value(obs) for _ in policy.model.streams]

        with jax.numpy_rank_promotion("allow"):
            action, std, values = jax.jit(theirs)(self.params, self.obs)
        assert_close(jax.jit(ours)(policy, self.obs), (action, np.maximum(std, 1e-6), values))
        return action


@pytest.fixture(scope="module")
def playground(tmp_path_factory):
    return Agent(tmp_path_factory.mktemp("checkpoints"), SPLIT, value_obs_key="privileged_state")


def quietly(path, **hints):
    with warnings.catch_warnings(action="error", category=UserWarning):
        return export.load(path, **hints)


def test_a_playground_agent_ships_and_starts_a_run(playground, tmp_path):
    policy = quietly(playground.folder)
    action = playground.assert_is(policy)
    assert int(policy.normalizers[0].count) == 7
    exported = reopen(policy.actor_only(), export.save(policy, tmp_path / "policy.onnx").path)
    assert_close(exported({"state": playground.obs["state"]})[0], action)

    class Robot(gymnasium.Env):
        observation_space = gym.Dict({key: gym.Box(-np.inf, np.inf, shape) for key, shape in SPLIT.items()})
        action_space = gym.Box(-1, 1, (2,))

        def reset(self, *, seed=None, options=None):
            return self.observation_space.sample(), {}

    playground.assert_is(jax.jit(ppo.standard(Robot, init_from=policy).first_policy)(jax.random.key(0)))


def test_a_folder_of_steps_gives_the_latest(playground, tmp_path):
    shutil.copytree(playground.folder, tmp_path / "1000")
    (tmp_path / "999").mkdir()
    (tmp_path / "999" / "_METADATA").touch()
    assert_close(quietly(tmp_path, source="brax"), quietly(playground.folder), 0)


def test_a_folder_from_a_gpu_loads_without_one(playground, tmp_path):
    sharding = shutil.copytree(playground.folder, tmp_path / "copy") / "_sharding"
    assert "cpu:0" in sharding.read_text().lower()
    sharding.write_text(re.sub(r"\w*(?i:cpu):0", "cuda:3", sharding.read_text()))
    assert_close(quietly(sharding.parent), quietly(playground.folder), 0)


def test_a_pickle_says_what_it_assumes(playground):
    with pytest.warns(UserWarning, match="activation='swish', normalize_observations=True is assumed"):
        assert_close(export.load(playground.pickle), quietly(playground.folder), 0)
    assert quietly(playground.pickle, activation="silu", normalize_observations=False).normalizers == (None,) * 3


@pytest.mark.parametrize(
    ("settings", "hints"),
    [
        ({"normalize": False, "activation": linen.gelu, "use_distributional_critic": True}, {"activation": "gelu"}),
        ({"distribution_type": "normal", "noise_std_type": "log"}, {}),
        ({"distribution_type": "normal", "state_dependent_std": True}, {}),
        (
            {"size": {"a": (3,), "b": (3,)}, "policy_obs_key": "b", "value_obs_key": "a"},
            {"observation_keys": ["b", "a"]},
        ),
        ({"algorithm": "sac"}, {"activation": "relu"}),
    ],
)
@pytest.mark.filterwarnings("ignore:The file does not")
def test_each_kind_of_network_acts_draws_and_values_as_in_brax(settings, hints, tmp_path):
    agent = Agent(tmp_path, **settings)
    agent.assert_is(policy := quietly(agent.folder))
    assert_close(export.load(agent.pickle, normalize_observations=settings.get("normalize"), **hints), policy, 0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"algorithm": "sac", "policy_network_layer_norm": True}, "LayerNorm_0.*export.Function"),
        ({"distribution_type": "normal", "mean_clip_scale": 2.0}, "mean_clip_scale=2.0"),
    ],
)
def test_a_network_that_no_policy_holds_is_refused(settings, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        export.load(Agent(tmp_path, **settings).folder)


@pytest.mark.parametrize(
    ("hints", "message"),
    [
        ({"activation": "relu"}, "it says that activation='silu', not 'relu'"),
        ({"observation_keys": ["state", "state"]}, "it says that observation_keys="),
        ({"action_clip": 1}, "takes no hint action_clip"),
        ({"source": "torch"}, "it is a brax checkpoint"),
    ],
)
def test_a_hint_at_odds_with_the_folder_is_refused(hints, message, playground):
    with pytest.raises(UsageError, match=message):
        export.load(playground.folder, **hints)


def test_a_folder_that_is_damaged_or_too_large_is_refused(playground, tmp_path, monkeypatch):
    folder = shutil.copytree(playground.folder, tmp_path / "copy")
    config = folder / "ppo_network_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"network_factory_kwargs": {"activation": "glu"}}))
    with pytest.raises(UsageError, match="Unknown activation 'glu'"):
        export.load(folder)
    shutil.rmtree(folder / "d")
    with pytest.raises(UsageError, match="it is damaged"):
        export.load(folder)
    monkeypatch.setattr(archive, "MAX_BYTES", 1200)
    with pytest.raises(UsageError, match="declares arrays of up to .* the limit is 1,200"):
        export.load(playground.folder)


def test_a_pickle_runs_no_code_and_its_numbers_are_checked(playground, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "marker"), "w")

    normalizer, policy, value = playground.params
    for params, message in [
        ((normalizer, Trap(), value), "'io.open', and loading never runs code"),
        ((normalizer, jax.tree.map(lambda x: np.asarray(x) * np.nan, policy)), "holds a NaN"),
        ((normalizer, policy, value, value), "it holds '3/params"),
    ]:
        (tmp_path / "params").write_bytes(pickle.dumps(params))
        with pytest.raises(UsageError, match=message):
            export.load(tmp_path / "params")
    assert not (tmp_path / "marker").exists()
