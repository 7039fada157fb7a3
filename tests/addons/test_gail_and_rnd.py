"""GAIL and RND beside the reward providers of the real ML-Agents, on the same weights, steps and random numbers."""

import copy
import functools
from unittest import mock

import gymnasium.spaces as kinds
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import jaxrl
from export import weights
from export.targets.mlagents import keys
from jaxrl import spaces
from jaxrl.addons import GAIL, RND, Demonstrations
from jaxrl.core.optimizer import adam_moments
from tests.support.originals import import_mlagents

ROWS, WIDTH, KEY = 6, 5, jax.random.key(0)
SHARES, NOISE = np.linspace(0.1, 0.9, ROWS, dtype=np.float32), np.random.default_rng(0).normal(size=(ROWS, 128))
VECTOR, MIXED = [(3,)], [(3,), (6, 5, 2), (2,)]
ACTIONS = kinds.Tuple([kinds.Box(-1, 1, (2,)), kinds.MultiDiscrete([2, 3])])


def model_of(shapes):
    observed = kinds.Tuple([kinds.Box(-np.inf, np.inf, shape) for shape in shapes])
    return jaxrl.Model(observed, ACTIONS, jaxrl.Network(action_range=3.0))


def steps(shapes, seed):
    """A minibatch [1, ROWS]. Its raw sample is absent, so only the env's action can be read."""
    generator = np.random.default_rng(seed)
    obs = tuple(np.float32(generator.uniform(seed / 4, 2, (1, ROWS, *shape))) for shape in shapes)
    action = np.float32(generator.uniform(-1, 1, (1, ROWS, 2))), np.int32(generator.integers([2, 3], size=(1, ROWS, 2)))
    ends = generator.integers(3, size=(1, ROWS))
    return jaxrl.Rollout(obs, action, None, None, ends == 1, ends == 2, valid=np.ones((1, ROWS), bool))


def demonstrations_of(rollout):
    return Demonstrations(*jax.tree.map(lambda leaf: np.asarray(leaf[0]), (rollout.obs, rollout.action, rollout.ended)))


def buffer_of(rollout):
    from mlagents.trainers.buffer import AgentBuffer, BufferKey
    from mlagents.trainers.trajectory import ObsUtil

    buffer, (continuous, discrete) = AgentBuffer(), rollout.action
    columns = {BufferKey.CONTINUOUS_ACTION: continuous, BufferKey.DISCRETE_ACTION: discrete}
    columns |= {ObsUtil.get_name_at(k): np.moveaxis(part, -1, 2) for k, part in enumerate(rollout.obs)}
    for name, column in (columns | {BufferKey.DONE: np.asarray(rollout.ended)}).items():
        buffer[name].extend(column[0])
    return buffer


def provider(kind, shapes, normalize, expert=None, **options):
    import_mlagents()
    from mlagents.trainers import settings
    from mlagents.trainers.torch_entities.components import reward_providers as providers
    from mlagents_envs import base_env as base

    def sensor(shape):
        properties = [1, 2, 2][: len(shape)]
        axes = tuple(map(base.DimensionProperty, properties))
        return base.ObservationSpec((shape[-1], *shape[:-1]), axes, base.ObservationType.DEFAULT, "")

    spec = base.BehaviorSpec([sensor(shape) for shape in shapes], base.ActionSpec(2, (2, 3)))
    network = settings.NetworkSettings(normalize, WIDTH, 2, settings.EncoderType.MATCH3)
    own = getattr(settings, f"{kind}Settings")(network_settings=network, **options)
    drawn = mock.Mock(sample_mini_batch=lambda *_: buffer_of(expert))
    with mock.patch.object(providers.gail_reward_provider, "demo_to_buffer", return_value=(None, drawn)):
        return getattr(providers, f"{kind}RewardProvider")(spec, own)


def load(module, state):
    report = module.load_state_dict({key: torch.tensor(np.array(x)) for key, x in state.items()}, strict=False)
    assert not report.unexpected_keys and set(report.missing_keys) <= {"_beta"}


def perturbed(signal, model):
    """The first state, without biases of zero."""
    state, generator = jax.jit(signal.init, static_argnums=(1, 2))(KEY, model, 1), np.random.default_rng(1)
    moved = jax.tree.map(lambda x: np.float32(np.array(x) + generator.normal(0, 0.05, x.shape)), state.params)
    return state.replace(params=moved)


def assert_same_step(module, layout, state):
    """After Adam's first step, its first moment is a tenth of the gradient."""
    _, moment, _ = adam_moments(state.opt_state, state.params)
    gradients, after = layout(jax.device_get(moment)), layout(jax.device_get(state.params))
    for name, parameter in module.named_parameters():
        if parameter.requires_grad:
            assert_allclose(10 * gradients[name], parameter.grad, rtol=1e-3, atol=2e-5, err_msg=name)
            is_clear = abs(parameter.grad.numpy()) > 1e-5  # Adam's step has the gradient's sign.
            assert_allclose(after[name][is_clear], parameter.detach().numpy()[is_clear], atol=2e-6, err_msg=name)


@pytest.mark.parametrize(("shapes", "normalize"), [(VECTOR, True), pytest.param(MIXED, False, marks=pytest.mark.heavy)])
def test_rnd_pays_and_learns_as_the_original(shapes, normalize):
    model, theirs = model_of(shapes), provider("RND", shapes, normalize)
    ours = RND(feature_size=WIDTH, encoder="match3", normalize_observations=normalize)
    state = perturbed(ours, model)
    reward, update = (jax.jit(method, static_argnums=1) for method in (ours.reward, ours.update))
    assert (ours.ignore_done, ours.learning_rate) == (theirs.ignore_done, theirs.optimizer.defaults["lr"])

    layout = functools.partial(keys.body, "_encoder", model, statistics=keys.statistics_of(state.normalizers))
    load(theirs._training_network, layout(state.params))
    load(theirs._random_network, layout(jax.device_get(state.target)))
    for seed in range(3):
        minibatch = steps(shapes, seed)
        # The original's statistics also move when it pays, so a copy does that.
        paid = copy.deepcopy(theirs).evaluate(buffer_of(minibatch))
        assert_allclose(reward(state, model, minibatch)[0], paid, rtol=1e-4)
        state, metrics = update(state, model, minibatch)
        assert_allclose(metrics["loss"], theirs.update(buffer_of(minibatch))["Losses/RND Loss"], rtol=1e-4)
        if not seed:
            assert_same_step(theirs._training_network, layout, state)


@pytest.fixture
def same_draws(monkeypatch):
    """Call it to give both sides the same shares, the same noise and the expert's steps in order."""

    def by_row(shape):
        return np.broadcast_to(SHARES.reshape(-1, *[1] * (len(shape) - 1)), shape).copy()

    def start():
        monkeypatch.setattr(jax.random, "uniform", lambda _, shape: by_row(shape[1:])[None])
        monkeypatch.setattr(jax.random, "normal", lambda _, shape, dtype: np.broadcast_to(NOISE, shape).astype(dtype))
        monkeypatch.setattr(jax.random, "randint", lambda *_: jnp.arange(ROWS)[None])
        monkeypatch.setattr(torch, "rand", lambda shape: torch.tensor(by_row(shape)))
        monkeypatch.setattr(torch, "randn_like", lambda like: torch.tensor(NOISE, dtype=like.dtype))

    return start


def mend(monkeypatch, theirs, normalizers):
    """The rows of docs/differences.md: fixed statistics, and a penalty on all inputs as the layers get them."""
    gradient = torch.autograd.grad
    units = [1.0 if each is None else torch.tensor(np.array(each.std)) for each in (*normalizers, None)]

    def of_all_inputs(*arguments, **options):
        pairs = zip(gradient(*arguments, **options), units, strict=True)
        return [torch.cat([(part * unit).flatten(1) for part, unit in pairs], 1)]

    monkeypatch.setattr(torch.autograd, "grad", of_all_inputs)
    monkeypatch.setattr(theirs._discriminator_network.encoder, "update_normalization", lambda _: None)


@pytest.mark.parametrize(
    ("shapes", "use_vail", "is_mended"),
    [
        (VECTOR, True, False),
        pytest.param(VECTOR, False, False, marks=pytest.mark.heavy),
        pytest.param(MIXED, False, True, marks=pytest.mark.heavy),
    ],
)
def test_gail_pays_and_learns_as_the_original(monkeypatch, same_draws, shapes, use_vail, is_mended):
    model, expert, options = model_of(shapes), steps(shapes, 1), {"use_actions": is_mended, "use_vail": use_vail}
    theirs = provider("GAIL", shapes, is_mended, expert, demo_path="", **options)
    sizes = {"feature_size": WIDTH, "encoder": "match3", "normalize_observations": is_mended}
    ours = GAIL(demonstrations_of(expert), **sizes, **options).set_up(model, "gail")
    state = perturbed(ours, model)
    reward, update = (jax.jit(method, static_argnums=1) for method in (ours.reward, ours.update))
    assert (ours.ignore_done, ours.learning_rate) == (theirs.ignore_done, theirs.optimizer.defaults["lr"])

    def layout(params):
        found = keys.body("encoder", model, params["encoder"], keys.statistics_of(state.normalizers))
        found |= weights.dense("_estimator.0", params["logit"])
        return found | (weights.dense("_z_mu_layer", params["mean"]) | {"_z_sigma": params["std"]} if use_vail else {})

    load(theirs._discriminator_network, layout(state.params))
    same_draws()
    if is_mended:
        mend(monkeypatch, theirs, state.normalizers)
    for seed in (0, 2, 3):
        minibatch = steps(shapes, seed)
        assert_allclose(reward(state, model, minibatch)[0], theirs.evaluate(buffer_of(minibatch)), rtol=1e-4)
        (state, metrics), logged = update(state, model, minibatch), theirs.update(buffer_of(minibatch))
        logged = {name.partition("/GAIL ")[2].lower().replace(" ", "_"): value for name, value in logged.items()}
        logged["gradient_penalty"] = logged.pop("grad_mag_loss") / ours.gradient_penalty
        logged |= {"kl": logged.pop("kl_loss")} if use_vail else {}
        assert jax.tree.map(float, metrics) == pytest.approx(logged, rel=1e-4)
        if not seed:
            assert_same_step(theirs._discriminator_network, layout, state)


def test_a_step_has_one_logit_as_the_experts_as_the_policys_and_for_a_reward():
    model = jaxrl.Model(kinds.Box(0, 2000, (1,)), kinds.Box(10, 30, (1,)), jaxrl.Network(action_range=3.0))
    obs, action, never = np.float32([[1000], [1001], [1005]]), np.float32([[12]] * 3), np.zeros((1, 1), bool)
    gail = GAIL(Demonstrations(obs, action), feature_size=WIDTH).set_up(model, "gail")
    state = perturbed(gail, model)
    assert_allclose(state.normalizers[0](obs)[:, 0], (obs[:, 0] - 1002) / np.std(obs), rtol=1e-4)

    @jax.jit
    def estimates(obs):
        step = jaxrl.Rollout(obs[None], action[None, :1], None, None, never, never, valid=~never)
        only = jax.tree.map(lambda leaf: leaf[:1] if np.ndim(leaf) else leaf, gail)
        vars(only.demonstrations).update(obs=obs)
        metrics = only.update(state, model, step)[1]
        paid = 1 - jnp.exp(-gail.reward(state, model, step)[0, 0])
        return jnp.stack([metrics["expert_estimate"], metrics["policy_estimate"], paid])

    first, second = estimates(obs[:1]), estimates(obs[2:])
    assert np.ptp(first) < 1e-6 and np.ptp(second) < 1e-6 and abs(first[0] - second[0]) > 1e-4


@pytest.mark.heavy
def test_rows_that_are_not_valid_reach_neither_signal():
    model, minibatch = model_of(VECTOR), steps(VECTOR, 0).replace(valid=np.arange(ROWS)[None] < 4)
    spoilt = minibatch.replace(obs=spaces.join(model.observation_space, [minibatch.obs[0].copy()]))
    spoilt.obs[0][:, 4:] = 1e6
    for signal in (RND(feature_size=WIDTH), GAIL(demonstrations_of(steps(VECTOR, 1)), feature_size=WIDTH)):
        signal = signal.set_up(model, "signal")
        update = functools.partial(jax.jit(signal.update, static_argnums=1), perturbed(signal, model), model)
        jax.tree.map(np.testing.assert_array_equal, update(minibatch), update(spoilt))
