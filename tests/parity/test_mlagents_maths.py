"""Losses, the normaliser, distributions and schedules against ML-Agents'."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxrl
from jaxrl import losses, schedules
from jaxrl.distributions import Categorical, unsquash
from jaxrl.networks.heads import ActionHead
from jaxrl.networks.spec import EPSILONS
from jaxrl.normalizer import Normalizer
from jaxrl.ppo.mlagents_recipe import FLOORS, MLAgentsPPO
from tests.support.parity.cases import each
from tests.support.parity.harness import check_tree, dense

RECIPE = MLAgentsPPO.recipe


@each("mlagents", "masked_mean")
def test_masked_mean(case):
    shapes = case.config["shapes"]
    for tag in shapes:
        shapes.require(**{tag: case[f"in/{tag}/tensor"].shape})
        value, grad = jax.jit(jax.value_and_grad(losses.masked_mean))(case[f"in/{tag}/tensor"], case[f"in/{tag}/masks"])
        case.check(value, f"out/{tag}")
        case.check(grad, f"grad/{tag}", gradient=True)


@each("mlagents", "policy_loss", "legacy_policy_loss")
def test_policy_loss(case):
    case.config.require(shape=case["in/log_probs"].shape)
    inputs = [case[f"in/{name}"] for name in ("log_probs", "old_log_probs", "advantages")]
    loss = jax.jit(jax.value_and_grad(losses.clipped_policy_loss))
    value, grad = loss(*inputs, case.config["epsilon"], case["in/loss_masks"])
    case.check(value, "out/loss")
    case.check(grad, "grad/log_probs", gradient=True)


@each("mlagents", "value_loss", "legacy_value_loss")
def test_value_loss(case):
    def by_stream(prefix):
        return np.stack([case[f"{prefix}/{stream}"] for stream in case.config["streams"]], -1)

    case.config.require(batch=len(case["in/loss_masks"]))
    case.config.ignore("on_clip_boundary", because="it tells how the inputs were chosen")
    inputs = [by_stream(f"in/{name}") for name in ("values", "old_values", "returns")]
    loss = jax.jit(jax.value_and_grad(losses.clipped_value_loss))
    value, grad = loss(*inputs, case.config["epsilon"], case["in/loss_masks"])
    case.check(value, "out/loss")
    case.check(grad, by_stream("grad/values"), gradient=True)


@each("mlagents", "normalizer")
def test_normalizer(case):
    normalizer = Normalizer.create((case.config["size"],), **RECIPE.normalizer)
    case.config.require(batches=[len(rows) for rows in case.under("in/update").values()])
    for index in range(len(case.config["batches"]) + 1):
        if index:
            normalizer = jax.jit(Normalizer.update)(normalizer, case[f"in/update/{index}"])
        assert int(normalizer.count) == case[f"out/{index}/normalization_steps"]
        case.check(normalizer.mean, f"out/{index}/running_mean")
        case.check(normalizer.variance * int(normalizer.count), f"out/{index}/running_variance")
        case.check(normalizer(case["in/probe"]), f"out/{index}/probe")


def gaussian_params(case, prefix):
    """A parameter that received no gradient is absent from the recording."""
    arrays = {name: np.zeros_like(array) for name, array in case.under("w").items()} | case.under(prefix)
    log_std = dense(arrays, "log_sigma") if case.config["conditional_sigma"] else arrays["log_sigma"][0]
    return {"mean": dense(arrays, "mu"), "log_std": log_std}


@each("mlagents", "gaussian")
def test_gaussian_head(case):
    config, params = case.config, gaussian_params(case, "w")
    config.require(batch=len(case["in/encoding"]), hidden_size=case["in/encoding"].shape[1])
    config.ignore("extreme_sigma", because="it tells how the weights were chosen")
    network = jaxrl.Network(std="state" if config["conditional_sigma"] else "free", squash=config["tanh_squash"])
    head = ActionHead(network.with_defaults(**RECIPE.network), config["num_outputs"], ())

    def outputs(params):
        distribution = head.apply({"params": params}, case["in/encoding"])
        return {
            "sample": distribution.continuous.from_noise(case["in/noise"]),
            "mean": distribution.gaussian.mean(),
            "std": distribution.gaussian.stddev(),
            "log_prob": distribution.continuous.log_prob_columns(case["in/actions"]),
            "entropy": distribution.entropy(average_continuous=True)[:, None],
            "deterministic": distribution.continuous.mode(),
        }

    results, grads = with_gradients(outputs, params)
    if config["tanh_squash"]:
        # The original's deterministic action is the raw mean, which can be out of bounds.
        case.check(results.pop("deterministic"), np.tanh(case["out/deterministic"]))
    for name, value in results.items():
        case.check(value, f"out/{name}")
    for name, grad in grads.items():
        check_tree(case, grad, gaussian_params(case, f"grad_{name}"), gradient=True)


def with_gradients(outputs, params):
    """`outputs(params)`, and the gradients of the sums of its log_prob and its entropy."""

    def both(params):
        names = "log_prob", "entropy"
        return outputs(params), {name: jax.grad(lambda p, name=name: outputs(p)[name].sum())(params) for name in names}

    return jax.jit(both)(params)


@each("mlagents", "gaussian", where=lambda case: "in/inverse_tanh" in case)
def test_the_inverse_of_tanh_agrees_inside_and_is_finite_and_odd_at_the_ends(case):
    head = "batch", "hidden_size", "num_outputs", "conditional_sigma", "tanh_squash", "extreme_sigma"
    case.config.ignore(*head, because="the inverse is a function of its argument alone")
    values = case["in/inverse_tanh"]
    inside = abs(values) < 0.9995
    case.check(unsquash(values)[inside], case["out/inverse_tanh"][inside])
    assert np.isfinite(unsquash(values)).all()
    np.testing.assert_array_equal(unsquash(-values), -unsquash(values))


@each("mlagents", "categorical")
def test_categorical(case):
    case.config.require(shape=case["in/logits"].shape)

    def outputs(logits):
        distribution = Categorical(logits, epsilons=EPSILONS[RECIPE.network["epsilons"]])
        return {
            "probs": distribution.probs,
            "log_prob": distribution.log_prob(case["in/actions"]),
            "all_log_prob": distribution.log_probs,
            "entropy": distribution.entropy()[:, None],
            "deterministic": distribution.mode()[:, None],
        }

    results, grads = with_gradients(outputs, case["in/logits"])
    for name, value in results.items():
        case.check(value, f"out/{name}")
    for name, grad in grads.items():
        case.check(grad, f"grad_{name}/logits", gradient=True)


@each("mlagents", "multi_categorical")
def test_masked_branches(case):
    case.config.require(batch=len(case["in/encoding"]), hidden_size=case["in/encoding"].shape[1])
    sizes = tuple(case.config["discrete_branches"])
    head = ActionHead(jaxrl.Network(**RECIPE.network), 0, sizes)

    def params(prefix):
        layers = [dense(case.under(prefix), f"branches.{k}") for k in range(len(sizes))]
        return {"logits": jax.tree.map(lambda *parts: np.concatenate(parts, -1), *layers)}

    def outputs(params):
        distribution = head.apply({"params": params}, case["in/encoding"], case["in/action_masks"])
        branches = distribution.discrete.branches
        return {
            "log_prob": distribution.discrete.log_prob_columns(case["in/actions"]),
            "entropy": jnp.stack([branch.entropy() for branch in branches], -1),
            "probs": jnp.concatenate([branch.probs for branch in branches], -1),
            "all_log_prob": jnp.concatenate([branch.log_probs for branch in branches], -1),
            "deterministic": distribution.mode().discrete,
        }

    results, grads = with_gradients(outputs, params("w"))
    for name, value in results.items():
        case.check(value, f"out/{name}")
    for name, grad in grads.items():
        check_tree(case, grad, params(f"grad_{name}"), gradient=True)


@each("mlagents", "schedule")
def test_linear_schedules(case):
    ours = {"learning_rate": "learning_rate", "epsilon": "clip_range", "beta": "entropy_coefficient"}
    given = case.config["start_and_floor"]
    for name in sorted(ours.keys() & given):
        start, floor = given[name]
        assert FLOORS[ours[name]] == floor
        schedule = schedules.fill_horizons(schedules.Linear(start, floor), case.config["max_steps"])
        # In units of the start, or the absolute tolerance would swallow a learning rate.
        case.check(schedules.value_at(schedule, case["in/steps"]) / start, case[f"out/{name}"] / start)
