"""Curiosity and whole updates of `ppo.mlagents` against ML-Agents'."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxrl
from export.targets.mlagents import keys
from jaxrl import ppo, schedules
from jaxrl._base.counter import Counter
from jaxrl.advantages import standardize
from jaxrl.experience import rollout
from jaxrl.networks import Model
from jaxrl.networks.body import Body
from jaxrl.policies.policy import update_normalizers
from jaxrl.ppo.mlagents_recipe import FLOORS
from tests.support.parity import mlagents_cases as recorded
from tests.support.parity.cases import each
from tests.support.parity.harness import StandIn, watched

KEY = jax.random.key(0)


@each("mlagents", "icm")
def test_curiosity(case):
    icm, model = (
        recorded.curiosity_of(case.config["curiosity"]),
        Model(*recorded.spaces_of(case.config), jaxrl.Network()),
    )
    obs, next_obs = (recorded.observations(case, f"in/{name}") for name in ("obs", "next_obs"))
    valid = case["in/loss_masks"] == 1
    steps = jaxrl.Rollout(obs, None, None, next_obs, None, None, recorded.sample_of(case, "in"), valid=valid)
    shapes = jax.eval_shape(lambda: icm.init(KEY, model, 1))
    state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    state = state.replace(params=keys.read_curiosity(model, shapes.params, case.under("w")))

    @jax.jit
    def run(state):
        params, inner = state.params, icm.dynamics(model).model
        prediction = icm.predict(params, model, steps)
        grads, losses = jax.grad(icm.loss, has_aux=True)(params, model, steps)
        forward_grads = jax.grad(lambda params: icm.loss(params, model, steps)[1]["forward_loss"])(params)
        updated, reported = jax.lax.scan(
            lambda state, _: icm.update(state, model, steps), state, length=len(case["out/update_losses"])
        )
        encoder = Body(inner.network, inner.observation_space).bind({"params": params["encoder"]})
        outputs = losses | {
            "state": encoder(obs)[0],
            "next_state": encoder(next_obs)[0],
            "predicted_next_state": prediction.next_embedding,
            "predicted_continuous": prediction.continuous,
            "predicted_discrete": prediction.probabilities,
            "reward": prediction.forward_error,
            "evaluate_before_update": icm.reward(state, model, steps),
            "update_losses": jnp.stack([reported["forward_loss"], reported["inverse_loss"]], -1),
            "evaluate_after_updates": icm.reward(updated, model, steps),
        }
        return outputs, {"grad": grads, "grad_forward": forward_grads}

    outputs, grads = jax.device_get(run(state))
    for name in case.under("out"):
        case.check(outputs[name], f"out/{name}", after_adam=name in ("update_losses", "evaluate_after_updates"))
    for prefix, tree in grads.items():
        recorded.check_gradients(case, keys.curiosity_state(model, tree), prefix)


def build(case, **changes):
    """The agent of the case's trainer, for one env whose rollout is the whole buffer."""
    config, trainer = case.config, case.config["trainer"]
    given, signals = trainer["hyperparameters"], trainer["reward_signals"]
    names = {"learning_rate": "learning_rate", "epsilon": "clip_range", "beta": "entropy_coefficient"}
    settings = {
        ours: schedules.Linear(given[theirs], FLOORS[ours]) for theirs, ours in names.items() if theirs in given
    }
    agent = ppo.mlagents(
        StandIn(*recorded.spaces_of(config)),
        num_envs=1,
        rollout_length=len(case["out/buffer/advantages"]),
        num_epochs=given["num_epoch"],
        batch_size=given["batch_size"],
        gamma=signals["extrinsic"]["gamma"],
        reward_strength=signals["extrinsic"]["strength"],
        sequence_length=recorded.sequence_length(config),
        normalize_observations=config["network_settings"]["normalize"],
        network=recorded.network_of(config),
        addons={name: recorded.curiosity_of(signal) for name, signal in signals.items() if name != "extrinsic"},
        **settings | ({"gae_lambda": given["lambd"]} if "lambd" in given else {}) | changes,
    )
    return agent.with_horizon(trainer["max_steps"])


def first_state(case, agent):
    policy = keys.read_policy(agent.model, case.under("w/Policy"), case.under("w/Optimizer:critic"))
    state = jaxrl.init(agent, KEY)
    addons = {
        name: own.replace(
            params=keys.read_curiosity(agent.model, own.params, case.under("w/Module:Curiosity")), updated=np.True_
        )
        for name, own in state.addons.items()
    }
    steps = Counter.of(case.config["start_step"])
    return state.replace(params=policy.params, normalizers=policy.normalizers, addons=addons, steps=steps)


def trajectories(case, model):
    """Each recorded trajectory as a rollout [T, 1]."""
    for index, (length, ending) in enumerate(case.config["trajectories"]):
        obs, sample = recorded.observations(case, f"in/{index}/obs"), recorded.sample_of(case, f"in/{index}")
        is_last = np.arange(length) == length - 1
        rows = jaxrl.Rollout(
            obs=tuple(part[:-1] for part in obs),
            action=jax.jit(model.to_action)(sample),
            reward=case[f"in/{index}/rewards"],
            next_obs=tuple(part[1:] for part in obs),
            terminated=is_last & (ending == "terminal"),
            truncated=is_last & (ending == "interrupted"),
            sample=sample,
            mask=recorded.mask_of(case, f"in/{index}"),
            memory=case.arrays.get(f"in/{index}/memories"),
            log_prob=case[f"in/{index}/log_probs"],
        )
        yield jax.tree.map(lambda array: np.asarray(array)[:, None], rows)


def check_result(case, agent, state, by_step, metrics):
    """The losses of each gradient step, the curiosity's mean losses, and every weight and statistic afterwards."""
    case.check(by_step["policy_loss"].ravel(), "out/signed_policy_loss", after_adam=True)
    case.check(by_step["value_loss"].ravel(), "out/stats/Losses/Value Loss", after_adam=True)
    model, state = agent.model, jax.device_get(state)
    arguments = model, state.params, keys.statistics_of(state.normalizers)
    modules = {
        "Policy": keys.constants(model) | keys.actor_state(*arguments),
        "Optimizer:critic": keys.critic_state(*arguments),
    }
    for name in state.addons:
        for loss in ("Forward", "Inverse"):
            expected = case[f"out/stats/Losses/Curiosity {loss} Loss"].mean()
            case.check(metrics[f"{name}/{loss.lower()}_loss"], expected, label=loss, after_adam=True)
    ours = {f"{module}/{name}": array for module, arrays in modules.items() for name, array in arrays.items()}
    assert ours.keys() == case.under("w_after").keys()
    for name, array in ours.items():
        case.check(array, f"w_after/{name}", after_adam=True)


@each("mlagents", "ppo")
def test_ragged_trajectories_through_the_parts_of_an_update(case):
    agent, length = build(case), recorded.sequence_length(case.config)

    @jax.jit
    def take_in(agent, state, steps):
        steps = rollout.checked(steps, agent.env_spec, 1)
        moved = update_normalizers(state.normalizers, agent.env_spec.observation_space, steps.obs, steps.valid)
        state = state.replace(normalizers=moved, steps=state.steps.add(steps.valid.sum()))
        state, batch, _ = agent.replace(normalize_advantages=False).estimate(state, steps)
        return state, batch.in_sequences(length)

    @jax.jit
    def learn(agent, state, batch):
        agent = agent.at(state, state.steps.as_float())
        # The original counts its padding into the mean and the deviation. Training leaves it out.
        batch = batch.replace(advantages=standardize(batch.advantages, None, agent.recipe.advantage_epsilon))
        (phase,) = agent.phases(state, agent.policy(state), batch, agent.rollout_length, KEY).values()
        grads, _ = jax.grad(phase.loss, has_aux=True)(state.params, batch, 1.0)
        state, by_step = agent.optimize(state, "policy", phase, batch)
        coefficients = {
            "Learning Rate": agent.learning_rate,
            "Epsilon": agent.clip_range,
            "Beta": agent.entropy_coefficient,
        }
        return *agent.update_signals(state, batch, phase), by_step, grads, batch.advantages, coefficients

    state, pieces = first_state(case, agent), []
    for steps in trajectories(case, agent.model):
        state, piece = take_in(agent, state, steps)
        pieces.append(piece)
    batch = jax.tree.map(lambda *arrays: np.concatenate(arrays, 1), *pieces)
    buffer = jax.tree.map(lambda array: array.swapaxes(0, 1).reshape(batch.advantages.size, *array.shape[2:]), batch)
    valid = buffer.steps.valid
    assert int(state.steps) == case["out/step"]
    case.check(valid, "out/buffer/loss_masks")
    case.check(buffer.advantages, "out/buffer/advantages")
    for column, stream in enumerate(agent.model.streams):
        values = np.concatenate([case[f"out/{index}/values/{stream}"] for index in range(len(pieces))])
        case.check(buffer.old_values[valid, column], values, label="values")
        case.check(buffer.returns[:, column], f"out/buffer/returns/{stream}")
        case.check((buffer.returns - buffer.old_values)[:, column], f"out/buffer/stream_advantages/{stream}")
    if buffer.critic_memory is not None:  # Only a sequence's first memory is ever read.
        case.check(buffer.critic_memory[::length], case["out/buffer/critic_memories"][::length])

    state, metrics, by_step, grads, advantages, coefficients = jax.device_get(learn(agent, state, batch))
    case.check(advantages.T.ravel(), "out/normalized_advantages")
    for name, value in coefficients.items():
        case.check(value / case[f"out/stats/Policy/{name}"][0], 1.0, label=name)
    recorded.check_gradients(case, keys.actor_state(agent.model, grads), "grad/Policy")
    recorded.check_gradients(case, keys.critic_state(agent.model, grads), "grad/Optimizer:critic")
    check_result(case, agent, state, by_step, metrics)


def fits_one_rollout(case):
    """No padding, no statistics that move between trajectories, and a single time horizon."""
    cut = {length for length, ending in case.config["trajectories"] if ending == "horizon"}
    longest = max(length for length, _ in case.config["trajectories"])
    settings = case.config["network_settings"]
    return not settings["normalize"] and "memory" not in settings and cut <= {longest}


@each("mlagents", "ppo", where=fits_one_rollout)
def test_trajectories_end_to_end_are_one_call_of_update(case):
    agent, seen = watched(build(case, time_horizon=max(length for length, _ in case.config["trajectories"])), {})
    steps = jax.tree.map(lambda *arrays: np.concatenate(arrays), *trajectories(case, agent.model))
    state, metrics = jaxrl.update(agent, first_state(case, agent), steps)
    jax.effects_barrier()
    assert int(state.steps) == case["out/step"]
    case.check(seen["batch"].advantages[:, 0], "out/normalized_advantages")
    for name in agent.reward_signals:
        case.check(metrics[f"{name}/reward"], case[f"out/buffer/rewards/{name}"].mean())
    check_result(case, agent, state, seen["policy"], metrics)
