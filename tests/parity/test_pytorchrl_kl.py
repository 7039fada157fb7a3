"""`AttractionKL` and `RepulsionKL` against PyTorchRL's, from the weights to the gradients."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxrl
from jaxrl import spaces
from jaxrl.addons import AttractionKL, RepulsionKL
from jaxrl.networks import Model
from tests.support.parity.cases import each
from tests.support.parity.harness import check_tree, choices, dense
from tests.support.parity.pytorchrl_cases import HEADS, activation_of, check_network

TERMS = {
    "attraction": (AttractionKL, {}),
    "repulsion": (RepulsionKL, {"weighted": False}),
    "repulsion_weighted": (RepulsionKL, {}),
}


def params_of(arrays):
    layers = {name.removesuffix(".weight") for name in arrays if "feature_extractor" in name and "weight" in name}
    layers = sorted(layers, key=lambda name: int(name.rpartition(".")[2]))
    heads = {"linear": "logits", "mean": "mean", "action_output": "mean", "log_std": "log_std"}
    head = {
        ours: dense(arrays, f"policy_net.dist.{theirs}")
        for theirs, ours in heads.items()
        if f"policy_net.dist.{theirs}.weight" in arrays
    }
    if "policy_net.dist.log_std" in arrays:
        head["log_std"] = arrays["policy_net.dist.log_std"][0]
    return {"actor": {f"dense_{k}": dense(arrays, name) for k, name in enumerate(layers)}, "action": head}


def policy_of(case, name):
    params, head = params_of(case.under(name)), case.config.one_of("head", HEADS)
    size = len(params["action"]["logits" if head == "categorical" else "mean"]["bias"])
    actions = choices(size) if head == "categorical" else spaces.Box((size,), low=(-1.0,), high=(1.0,))
    hidden = [len(layer["bias"]) for layer in params["actor"].values()]
    network = jaxrl.Network(hidden, activation_of(case), **HEADS[head])
    model = Model(spaces.Box(case["obs"].shape[1:]), actions, network, ())
    check_network(case, model)
    return jaxrl.Policy(model, params, (None,))


def behaviors_of(case):
    return [policy_of(case, f"behavior{k}") for k in range(len(case.config["behavior_weights"]))]


@jax.jit
def values_and_gradients(terms, policy, obs):
    no = jnp.zeros(obs.shape[:2], bool)
    rollout = jaxrl.Rollout(obs, None, 0.0 * no, obs, no, no, valid=~no)

    def loss(params, term):
        learner = policy.replace(params=params)
        _, prepared = term.prepare(term.init(None, policy.model, obs.shape[1]), policy.model, rollout)
        return term.loss(learner, rollout, learner.distribution(obs)[0], prepared)

    return {name: jax.value_and_grad(loss)(policy.params, term) for name, term in terms.items()}


@each("pytorchrl", "addon")
def test_values_and_gradients(case):
    config, policy, terms = case.config, policy_of(case, "actor"), {}
    arguments = behaviors_of(case), config["behavior_weights"], config.get("loss_term_weight", 1.0)
    recorded = {name.removesuffix("/value") for name in case.arrays if name.endswith("/value")}
    for name in sorted(name for name in recorded if not name.endswith("_stored_action")):
        kind, options = TERMS[name.removesuffix("_joint")]
        term = kind(*arguments, joint=name.endswith("_joint"), **options | config.renamed(epsilon="eps"))
        terms[name] = term.set_up(policy.model, name)
    assert terms.keys() >= TERMS.keys()

    for name, (value, grads) in values_and_gradients(terms, policy, case["obs"][None]).items():
        case.check(value, f"{name}/value")
        check_tree(case, grads, params_of(case.under(f"{name}/grad")), gradient=True)
        if f"{name}_stored_action/value" in case:
            # The original scores the batch's stored action, which leaves the actor without a gradient.
            assert not case.matches(value, f"{name}_stored_action/value")


@each("pytorchrl", "addon", where=lambda case: case.config["head"] != "deterministic")
def test_the_exact_kl_of_each_row(case):
    case.config.ignore("eps", "loss_term_weight", because="the exact KL is neither clipped nor weighted")

    @jax.jit
    def rows(policy, behaviors, obs):
        own, *priors = (each.distribution(obs)[0] for each in (policy, *behaviors))
        if own.discrete is None:
            return [prior.gaussian.kl_columns(own.gaussian) for prior in priors]
        return [prior.kl_divergence(own) for prior in priors]

    case.check(np.stack(rows(policy_of(case, "actor"), behaviors_of(case), case["obs"])), "kl")
