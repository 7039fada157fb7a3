"""MADDPG's and GASIL's updates, targets and acting against the originals' recordings.

The functions under test are the ones that training calls. Their optimiser is `SCRIPTED`, which notes each gradient
and then moves to the recorded weights, so that every step starts where the original's did.
"""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxrl import maddpg
from jaxrl._base.counter import Counter
from jaxrl.core.train_state import TrainState, TrainStates
from jaxrl.experience.transitions import Transitions, encode_action
from jaxrl.maddpg.actors import Output
from jaxrl.maddpg.exploration import NoisyActor
from jaxrl.maddpg.updates import Draws
from jaxrl.networks.batch_norm import track_statistics
from jaxrl.networks.spec import BATCH_NORM_EPSILON
from jaxrl.normalizer import Normalizer
from jaxrl.policies.policy import Policy
from jaxrl.policies.team import Team
from tests.support.parity import maddpg_layout as layout
from tests.support.parity.cases import each

SHAPES = ("signed", "negative", "positive")


def _follow_script(grads, state, params):
    step, script, seen = state
    moves = jax.tree.map(lambda after, now: after[step] - now, script, params)
    return moves, (step + 1, script, jax.tree.map(lambda all_, grad: all_.at[step].set(grad), seen, grads))


SCRIPTED = optax.GradientTransformation(lambda params: (), _follow_script)


def scripted(case, name, params, target=None, head=None, normalizers=()):
    """A learner that follows the recorded steps of the network `name`, or stays as it is if there are none."""
    after = [layout.params(case, f"step{k}/after", head) for k in steps_of(case, name)] or [params]
    script = jax.tree.map(lambda *leaves: np.stack(leaves), *after)
    return TrainState(params, target, (np.int32(0), script, jax.tree.map(np.zeros_like, script)), normalizers)


def steps_of(case, name):
    return [k for k, stepped in enumerate(case.entry["steps"]) if stepped == name]


def flat(tree):
    return np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(tree)])


@jax.jit
def descend(optimizer, params, grads, state):
    return optimizer.step(params, grads, optimizer.init(params) if state is None else state)


def check_steps(case, name, before, after, losses, optimizer, head=None):
    """The losses and gradients of each recorded step of `name`, and where the real `optimizer` goes with them."""
    steps, (count, _, grads) = steps_of(case, name), jax.device_get(after.opt_state)
    assert int(count) == len(steps) == len(losses)
    params, state = before.params, None
    for own, k in enumerate(steps):
        ours = jax.tree.map(lambda all_, own=own: all_[own], grads)
        theirs, recorded = (layout.params(case, f"step{k}/{what}", head) for what in ("grad", "after"))
        case.check(losses[own], f"step{k}/loss")
        layout.check_tree(case, ours, theirs, f"step{k}/grad", gradient=True)
        moved, state, norm = descend(optimizer, flat(params), flat(ours), state)
        case.check(norm, f"step{k}/grad_norm")
        comparable = abs(flat(theirs)) > 1e-5
        case.check(np.asarray(moved)[comparable], flat(recorded)[comparable], label=f"step{k}/after", after_adam=True)
        params = recorded


def statistics(case, folder):
    if f"{folder}/in_fn.running_mean" not in case:
        return (None,)
    mean, variance = case[f"{folder}/in_fn.running_mean"], case[f"{folder}/in_fn.running_var"]
    count = int(case[f"{folder}/in_fn.num_batches_tracked"])
    fresh = Normalizer.create(mean.shape, count, BATCH_NORM_EPSILON, np.inf)
    return (fresh.replace(mean=mean, variance=variance),)


def check_statistics(case, normalizers, folder):
    case.check(normalizers[0].mean, f"{folder}/in_fn.running_mean")
    case.check(normalizers[0].variance, f"{folder}/in_fn.running_var")
    assert int(normalizers[0].count) == case[f"{folder}/in_fn.num_batches_tracked"]


def after_episodes(count):
    return SimpleNamespace(best=[SimpleNamespace(is_empty=False, episodes=Counter.of(count))])


def first_agents_reward(batch):
    """The original pays every agent the first one's reward. We pay each its own, so it is put in for all."""
    return batch._replace(reward=[batch.reward[0]] * len(batch.reward))


def run_update(case):
    config = case.config
    count, index, shared = config["n_agents"], config["agent"], layout.is_shared(case)
    settings = {"critics": config["alg_type"], "gamma": config["gamma"], "shared": shared}
    config.ignore("tau", "dlr", "batch_size_disc", because="neither targets nor the discriminator are stepped")
    if shared:
        config.require(agent=0)  # The original discards any other agent's update.
    else:
        config.require(commonCritic=False, stochastic=False, gasil=False)
    if "orders" in case:
        config.require(permutations=len(case["orders"]))
        settings |= {"permutations": len(case["orders"]), "stepwise": config.get("stochastic", False)}
    elif shared:
        config.require(alg_type="DDPG")
        config.ignore("permutations", "stochastic", because="a DDPG critic takes one step, without orders")
    if config.get("gasil"):
        settings |= {"builder": maddpg.gasil, "reward_weight": config.get("lambda_disc", 0.5), "imitation_weight": 1.0}
        settings |= {"reward_shape": SHAPES[min(config.get("rew_shape", 0), 2)], "independent": False}
        if config.get("dynamic"):
            assert "D3" in case.entry["source"], "config.dynamic needs a source whose weight is repaired"
            # With `dynamic` the original leaves the env's reward unweighted.
            settings |= {"dynamic": True, "reward_weight": 1.0}
    else:
        config.ignore(*layout.GASIL_SETTINGS, because="there is no imitation reward")
    episode = config["episode"] if settings.get("dynamic") else config.get("episode", 1)
    sizes = config["obs_dims"], config["act_dims"], config["discrete"], config["hidden"], config["norm_in"]
    real = layout.build(*sizes, learning_rate=config["lr"], **settings)
    agent, head = real.replace(optimizer=SCRIPTED, max_grad_norm=None), "logits" if config["discrete"] else "mean"

    def stored(folder, init, head=None):
        """Zeros stand in for a network that the recorded agent's update does not use."""
        if case.under(folder):
            return layout.params(case, folder, head)
        return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(init, jax.random.key(0)))

    def actor(k):
        own = f"policy{index if shared else k}"
        params, target = (stored(name, agent.models[k].init, head) for name in (own, f"target_policy{k}"))
        return scripted(case, f"policy{k}", params, target, head, statistics(case, own))

    def critic(k):
        names = ("common_critic", "common_target_critic")
        names = names if config.get("commonCritic") else (f"critic{k}", f"target_critic{k}")
        return scripted(case, names[0], *(stored(name, agent.q_networks()[k].init) for name in names))

    # The shared original keeps a target policy for each agent, so all are given here, and the first actor is trained.
    before = TrainStates(tuple(map(actor, range(count))), tuple(map(critic, range(1 if shared else count))))
    rows = len(case["obs0"])
    gumbel = [np.zeros((rows, sum(model.branches)), np.float32) for model in agent.models]
    if "gumbel" in case:
        gumbel[index : index + len(case["gumbel"])] = case["gumbel"]
    draws = Draws(case["orders"].astype(np.int32) if "orders" in case else None, gumbel)

    @jax.jit
    def update(before, batch, draws):
        if config.get("gasil"):
            judged = before._replace(discriminators=(TrainState(layout.params(case, "discriminator"), None, ()),))
            batch, _ = agent.reshape_rewards(after_episodes(episode), judged, first_agents_reward(batch))
        return agent.minibatch_step()(before, batch, draws)

    return real, before, *jax.device_get(update(before, layout.batch(case), draws))


def averages_orders(case):
    return "orders" in case and len(case["orders"]) > 1 and not case.config.get("stochastic")


def shows_defects(case):
    """The unrepaired shared original differentiates only the last order's loss, and never reads `done`."""
    if case.entry["source"] != "shared original":
        return False
    return averages_orders(case) or any(done.any() for done in layout.by_agent(case, "done"))


@each("maddpg", "update", where=lambda case: not shows_defects(case))
def test_an_update_has_the_recorded_losses_gradients_and_weights(case):
    agent, before, after, metrics = run_update(case)
    index, (critic, *_, actor) = case.config["agent"], case.entry["steps"]
    for ours, theirs in [("q_value", "q"), ("q_target", "td_target"), ("critic_loss", "critic_losses")]:
        case.check(metrics[ours][index].reshape(case[theirs].shape), theirs)
    losses = metrics["critic_loss"][index].reshape(len(steps_of(case, critic)), -1).mean(1)
    check_steps(case, critic, before.critics[index], after.critics[index], losses, agent.critic_optimizer)
    losses = metrics["actor_loss"][index].reshape(-1)
    head = "logits" if case.config["discrete"] else "mean"
    check_steps(case, actor, before.actors[index], after.actors[index], losses, agent.actor_optimizer, head)
    if case.config["norm_in"]:
        check_statistics(case, after.actors[index].normalizers, f"final/{actor}")


@each("maddpg", "update", where=shows_defects)
def test_terminations_stop_the_bootstrap_and_every_order_counts(case):
    _, _, after, metrics = run_update(case)
    values, targets = (metrics[name][0].reshape(case["q"].shape) for name in ("q_value", "q_target"))
    case.check(values, "q")
    in_first_slot = case["orders"][:, 0] if "orders" in case else [0]
    done, reward = (np.stack(layout.by_agent(case, name))[in_first_slot, :, None] for name in ("done", "reward"))
    if done.any():
        case.config.require(gasil=False)  # The recording does not have the reshaped reward by itself.
    case.check(targets, np.where(done, reward, case["td_target"]))
    assert case.matches(targets, "td_target") == (not done.any())
    in_first_step = slice(None if averages_orders(case) else 1)
    bias_gradient = after.critics[0].opt_state[2]["value"]["bias"][0]
    case.check(bias_gradient, 2 * (values - targets)[in_first_step].mean((0, 1)), gradient=True)
    assert not case.matches(bias_gradient, "step0/grad/fc3.bias", gradient=True)


def gasil_for(case, **settings):
    observed, acted = ([array.shape[1] for array in layout.by_agent(case, name)] for name in ("obs", "action"))
    case.config.require(obs_dims=observed, act_dims=acted, gasil=True)
    case.config.ignore(*layout.CRITIC_SETTINGS, "tau", "norm_in", because="only the discriminator is run")
    case.config.ignore("batch_size_disc", because="the original only stores it")
    sizes = observed, acted, case.config.get("discrete", False), case.config["hidden"]
    return layout.build(*sizes, builder=maddpg.gasil, independent=False, **settings)


@each("maddpg", "discriminator")
def test_the_discriminator_takes_the_recorded_step_for_each_order(case):
    case.config.require(permutations=len(case["orders"]))
    case.config.ignore("lambda_disc", "dynamic", because="no reward is computed")
    real = gasil_for(case, discriminator_learning_rate=case.config["dlr"], permutations=len(case["orders"]))
    agent = real.replace(optimizer=SCRIPTED, max_grad_norm=None)
    before = scripted(case, "discriminator", layout.params(case, "discriminator"))
    data = [layout.pairs(case, "expert_")], layout.pairs(case), case["orders"].astype(np.int32)
    (after,), (losses,) = jax.device_get(jax.jit(agent.train_discriminators)([before], *data))
    case.check(losses["expert"], "loss_real")
    case.check(losses["replay"], "loss_fake")
    check_steps(case, "discriminator", before, after, losses["expert"] + losses["replay"], real.discriminator_optimizer)


@each("maddpg", "rewards")
def test_each_reward_shape_is_weighted_as_recorded(case):
    learners = TrainStates((), (), (TrainState(layout.params(case, "discriminator"), None, ()),))
    batch = first_agents_reward(Transitions(*layout.pairs(case), layout.by_agent(case, "reward"), (), ()))
    case.config.ignore("dlr", because="the discriminator is not stepped")
    case.config.ignore("rew_shape", "dynamic", because="every shape is recorded, with each weighting")
    base = gasil_for(case, imitation_weight=1.0)

    def reward(**settings):
        shaped, _ = base.replace(**settings).reshape_rewards(after_episodes(case.config["episode"]), learners, batch)
        return shaped.reward[-1][:, None]

    case.check(base.discriminators[0](learners.discriminators[0].params, *layout.pairs(case))[:, None], "logit")
    for number, shape in enumerate(SHAPES):
        case.check(reward(reward_shape=shape, reward_weight=0.0), f"shape{number}/imitation")
        case.check(reward(reward_shape=shape, reward_weight=case.config["lambda_disc"]), f"shape{number}/static")
        dynamic = reward(reward_shape=shape, reward_weight=1.0, dynamic=True)
        case.check(dynamic, f"shape{number}/dynamic_repaired")
        assert not case.matches(dynamic, f"shape{number}/dynamic_original")


@each("maddpg", "targets")
def test_targets_move_as_recorded(case):
    targets = {name.split("/")[1] for name in case.arrays if name.startswith("after/") and "target_" in name}
    config, agents = case.config, range(case.config["n_agents"])
    critics = ["common_target_critic"] if config.get("commonCritic") else [f"target_critic{k}" for k in agents]
    assert targets == {*critics, *(f"target_policy{k}" for k in agents)}
    layers = "obs_dims", "act_dims", "hidden", "discrete", "norm_in", "alg_type"
    config.ignore(*layers, because="each recorded parameter moves by the same rule")
    config.ignore("gamma", "lr", "stochastic", *layout.GASIL_SETTINGS, because="no gradient step is taken")
    for target in sorted(targets):
        source = target.replace("target_", "")
        source = "policy0" if "policy" in source and layout.is_shared(case) else source
        learner = TrainState(layout.params(case, source), layout.params(case, target), ())
        moved = learner.with_target_moved(case.config["tau"])
        layout.check_tree(case, moved.target, layout.params(case, f"after/{target}"), target)
        if case.under(f"after/{target.replace('target_', '')}"):
            layout.check_tree(case, moved.params, layout.params(case, f"after/{target.replace('target_', '')}"), source)


@each("maddpg", "act")
def test_a_policy_with_batch_norm_trains_acts_and_explores_as_recorded(case):
    discrete, obs = case.config["discrete"], case["obs"]
    (rows, size), hidden = case["eval_output"].shape, len(case["policy/fc1.bias"])
    case.config.require(obs_dims=[obs.shape[1]], act_dims=[size], hidden=hidden, norm_in=True)
    (model,) = layout.build([obs.shape[1]], [size], discrete, hidden, batch_norm=True).models
    policy = Policy(model, layout.params(case, "policy", "logits" if discrete else "mean"), statistics(case, "policy"))
    case.check(Output.in_training(policy, (obs,)).raw(), "train_output")
    check_statistics(case, track_statistics(policy.normalizers, (obs,)), "after_train")
    case.check(Output(model, policy.distribution(obs)[0]).raw(), "eval_output")
    case.check(encode_action(model, policy.act(obs)[0]), "greedy_action")

    explorer, nothing = (
        NoisyActor(
            Team((), model.observation_space, model.action_space), (policy,), case.config.get("noise_scale", 0.1)
        ),
        jnp.zeros((rows, 0)),
    )
    if discrete:
        action, _, _ = explorer.explore(obs, None, None, (nothing, case["gumbel"]))
        case.check(encode_action(model, action), "explore_action")
        return
    memory = explorer.initial_memory(rows)
    for normal, expected in zip(case["normal"], case["explore_action"], strict=True):
        action, _, memory = explorer.explore(obs, None, memory, (np.tile(normal, (rows, 1)), nothing))
        case.check(action, expected)
