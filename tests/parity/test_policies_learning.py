"""The deterministic and the Gaussian policy of ASAF are a `Policy` with these networks."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl import Network, Policy, spaces
from jaxrl.distributions import SquashedGaussian
from jaxrl.networks import Model
from jaxrl.networks.spec import EPSILONS
from tests.support.parity.cases import each
from tests.support.parity.maddpg_layout import check_tree
from tests.support.parity.policies_cases import squashing_of


def params(case, folder):
    stored, size = case.under(folder), case.config["act_dim"]
    first, second, last = (
        {"kernel": stored[f"network.fc{k}.weight"].T, "bias": stored[f"network.fc{k}.bias"]} for k in (1, 2, 3)
    )
    head = {"mean": {name: array[..., :size] for name, array in last.items()}}
    if case.kind != "deterministic":
        head["log_std"] = {name: array[..., size:] for name, array in last.items()}
    return {"actor": {"dense_0": first, "dense_1": second}, "action": head}


def policy_of(case):
    config, std = case.config, "none" if case.kind == "deterministic" else "state"
    squash = squashing_of(case) == "tanh"
    network = Network((config["hidden"],) * 2, "relu", std=std, squash=squash, epsilons="policies")
    actions = spaces.Box((config["act_dim"],), **({"low": (-1.0,), "high": (1.0,)} if squash else {}))
    return Policy(Model(spaces.Box((config["obs_dim"],)), actions, network, ()), params(case, "policy"), (None,))


def check_loss(case, name, policy, loss):
    value, grads = jax.jit(jax.value_and_grad(lambda params: loss(policy.replace(params=params))))(policy.params)
    case.check(value, f"{name}/value")
    check_tree(case, joined(grads), joined(params(case, f"{name}/grad")), name, gradient=True)


def joined(tree):
    """With the last layer as one array, as it was recorded: the tolerance goes by an array's largest entry."""
    halves = [tree["action"][name] for name in ("mean", "log_std") if name in tree["action"]]
    return tree | {"action": jax.tree.map(lambda *arrays: np.concatenate(arrays, -1), *halves)}


def per_row(case, name):
    """The original drops the batch axis of a single row."""
    return case[name].reshape(-1)


@each("policies", "deterministic")
def test_the_deterministic_policy_acts_and_clones_as_recorded(case):
    policy = policy_of(case)
    case.check(policy.act(case["obs"])[0], "action")
    case.check(policy.act(case["obs"], jax.random.key(0))[0], "action")
    check_loss(case, "mse", policy, lambda policy: jnp.mean((policy.act(case["obs"])[0] - case["target"]) ** 2))


@each("policies", "gaussian")
def test_the_gaussian_policy_samples_and_scores_as_recorded(case):
    policy, obs = policy_of(case), case["obs"]

    def own(policy):
        action, sample, _ = policy.explore(obs, None, None, (case["noise"], jnp.zeros((len(obs), 0))))
        return action, policy.distribution(obs)[0].log_prob(sample)

    def given(policy):
        return policy.distribution(obs)[0].log_prob(policy.model.to_sample(case["given_action"]))

    def reparameterised(policy):
        log_prob = policy.distribution(obs)[0].continuous.log_prob_of_noise(case["noise"])
        return log_prob.mean() + (case["action_weight"] * own(policy)[0]).mean()

    @jax.jit
    def outputs(policy):
        distribution, _ = policy.distribution(obs)
        at_mode = distribution.log_prob(distribution.mode())
        return distribution.gaussian, policy.act(obs)[0], at_mode, *own(policy), given(policy)

    gaussian, mode, mode_log_prob, action, log_prob, given_log_prob = outputs(policy)
    case.check(gaussian.loc, "mean")
    case.check(gaussian.log_std, "log_std")
    case.check(mode, "mode")
    case.check(action, "action")
    case.check(mode_log_prob, per_row(case, "mode_log_prob"))
    case.check(log_prob, per_row(case, "log_prob"))
    case.check(given_log_prob, per_row(case, "given_log_prob"))
    check_loss(case, "reparam", policy, reparameterised)
    check_loss(case, "nll", policy, lambda policy: -given(policy).mean())


@each("policies", "saturation")
def test_the_density_stays_exact_and_finite_where_tanh_saturates(case):
    draws, recorded = case["u"], per_row(case, "density")
    density = SquashedGaussian(draws, 0.0, EPSILONS["policies"]).log_prob_before_squash(draws).sum(-1)
    exact = (2 * np.log(np.cosh(draws.astype(np.float64))) - 0.5 * np.log(2 * np.pi)).sum(-1)
    moderate, saturated = abs(draws).max(-1) <= 3, abs(draws).max(-1) > 9
    case.check(density, exact)
    case.check(density[moderate], recorded[moderate])
    assert moderate.any() and not case.matches(density[saturated], recorded[saturated])

    policy = policy_of(case)
    at_edge = policy.distribution(case["obs"])[0].log_prob(policy.model.to_sample(case["edge_action"]))
    assert np.isfinite(at_edge).all() and not np.isfinite(case["edge_log_prob"]).any()
