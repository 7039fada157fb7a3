"""`ppo.mushroom` against MushroomRL: advantages, policies, the actor's loss, whole fits and schedules."""

import jax
import numpy as np

import jaxrl
from jaxrl import ppo, schedules, spaces
from jaxrl.advantages import gae
from jaxrl.ppo.batch import Batch
from tests.support.parity.cases import each
from tests.support.parity.harness import StandIn, check_tree, choices, dense, watched
from tests.support.parity.mushroom_cases import coefficient, is_gaussian, network_settings


def build(case, **settings):
    config = case.config
    actions = spaces.Box((config["act_dim"],)) if is_gaussian(case) else choices(config["act_dim"])
    settings |= config.renamed(clip_range="eps_ppo", entropy_coefficient="ent_coeff")
    return ppo.mushroom(
        StandIn(spaces.Box((config["obs_dim"],)), actions),
        num_envs=1,
        rollout_length=len(case["state"]),
        network=jaxrl.Network(**network_settings(case)),
        **{name: coefficient(value) for name, value in settings.items()},
    )


def hidden_layers(arrays):
    return {"dense_0": dense(arrays, "_h1"), "dense_1": dense(arrays, "_h2")}


def actor_params(arrays):
    output = dense(arrays, "_h3")
    head = {"mean": output, "log_std": arrays["_log_sigma"]} if "_log_sigma" in arrays else {"logits": output}
    return {"actor": hidden_layers(arrays), "action": head}


def all_params(actor, critic):
    return actor_params(actor) | {"critic": hidden_layers(critic), "value": dense(critic, "_h3")}


def has_an_unended_absorbing_step(case):
    return bool(((case["absorbing"] != 0) & (case["last"] == 0))[:-1].any())


def estimate(case, terminated):
    values = case["v"][:, 0], case["v_next"][:, 0]
    advantages, targets = gae(
        case["reward"], *values, terminated, case["last"], *map(case.config.get, ["gamma", "lam"])
    )
    return advantages[:, None], targets[:, None]


@each("mushroom", "gae")
def test_advantages_and_targets(case):
    advantages, targets = estimate(case, case["absorbing"] != 0)
    if has_an_unended_absorbing_step(case):
        # The original bootstraps through such a step. We stop there, and agree once its flag is cleared.
        assert not case.matches(advantages, "advantage")
        stopped = case["absorbing"] != 0
        case.check(targets[stopped, 0], case["reward"][stopped])
        stopped[:-1] &= case["last"][:-1] != 0
        advantages, targets = estimate(case, stopped)
    case.check(advantages, "advantage")
    case.check(targets, "v_target")


@each("mushroom", "policy")
def test_policy_distribution(case):
    policy = jaxrl.Policy(build(case).model, actor_params(case.under("policy")), (None,))
    distribution, _ = jax.jit(jaxrl.Policy.distribution)(policy, case["state"])
    log_prob = distribution.log_prob(policy.model.to_sample(case["action"]))
    case.check(log_prob[:, None], "log_prob")
    case.check(np.exp(log_prob[0]), "density_first")
    case.check(distribution.entropy().mean(), "entropy")
    if is_gaussian(case):
        case.check(distribution.continuous.mean(), "mean")
        case.check(np.diag(distribution.continuous.stddev()[0]), "scale_tril")
    else:
        case.check(distribution.discrete.branches[0].probs, "probs")


@each("mushroom", "loss")
def test_actor_loss_and_gradient(case):
    agent, no = build(case), np.zeros((1, len(case["state"])), bool)
    obs, action = case["state"][None], case["action"][None]

    objective = agent.objective(jaxrl.init(agent, jax.random.key(0)))

    def loss(params):
        steps = jaxrl.Rollout(obs, action, 0.0 * no, obs, no, no, agent.model.to_sample(action), valid=~no)
        batch = Batch(steps, case["old_log_prob"][None], None, None, case["advantage"].T)
        return objective.actor_loss(params, batch)[0]

    value, grads = jax.jit(jax.value_and_grad(loss))(actor_params(case.under("policy")))
    case.check(value, "loss")
    check_tree(case, grads, actor_params(case.under("grad")), gradient=True)


@each("mushroom", "fit")
def test_a_whole_fit_is_one_update(case):
    config = case.config
    agent = build(
        case,
        gamma=config["gamma"],
        gae_lambda=config["lam"],
        num_epochs=config["n_epochs_policy"],
        batch_size=config["batch_size"],
        learning_rate=config["actor_lr"],
        critic_learning_rate=config["critic_lr"],
        critic_batch_size=config.get("critic_batch_size") or None,
        **config.renamed(critic_epochs="critic_epochs", critic_validation_split="critic_validation_split"),
        **config.renamed(critic_tolerance="critic_epsilon", critic_patience="critic_patience"),
    )
    orders = {"policy": case["actor_order"]} | ({"critic": case["critic_order"]} if "critic_order" in case else {})
    agent, seen = watched(agent, orders)
    state = jaxrl.init(agent, jax.random.key(0)).replace(params=all_params(case.under("policy"), case.under("critic")))
    fields = "state", "action", "reward", "next_state", "absorbing", "last"
    state, metrics = jaxrl.update(agent, state, jaxrl.Rollout(*(case[name][:, None] for name in fields)))
    jax.effects_barrier()

    batch = seen["batch"]
    case.check(batch.returns[:, 0], "v_target")
    case.check((batch.returns - batch.old_values)[:, 0], "advantage")
    case.check(batch.advantages, "advantage_normalized")
    case.check(batch.old_log_prob[:, 0], "old_log_prob")
    for phase, name in [("critic", "critic_losses"), ("policy", "actor_losses")]:
        case.check(seen[phase]["loss"][seen[phase]["visited"] > 0], name)
    check_tree(case, state.params, all_params(case.under("policy_after"), case.under("critic_after")), after_adam=True)
    for ours, theirs in [("value_loss", "value_mse"), ("entropy", "entropy"), ("kl", "kl")]:
        case.check(metrics[ours], f"log/{theirs}")
    # The original's mean return counts the unfinished last episode. Ours waits for it to end.
    ends = np.flatnonzero(case["last"])
    finished = metrics["episode_return"] * metrics["episodes"]
    total = finished + state.episodes.running[0, 1]
    case.check(total / (len(ends) + (not case["last"][-1])), "log/mean_return")
    case.check(finished, case["reward"][: ends[-1] + 1].sum())


@each("mushroom", "schedule")
def test_schedules_are_read_from_one(case):
    for name in ("linear", "exponential"):
        case.check(schedules.value_at(coefficient(case.config[name]), 1 + np.arange(len(case[name]))), name)
