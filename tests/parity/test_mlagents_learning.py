"""Curiosity and whole updates of `ppo.mlagents` against ML-Agents'."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxrl
from export import weights
from export.targets.mlagents import keys, signals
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
SCHEDULED = {
    "learning_rate": ("learning_rate", 3e-4),
    "epsilon": ("clip_range", 0.2),
    "beta": ("entropy_coefficient", 5e-3),
}
"""Our name and the original's default for each setting that has a schedule."""


def read_curiosity(model, shapes, recording):
    template = shapes, keys.blank_statistics(model, recording)
    return weights.gather(lambda tree: signals.curiosity_state(model, *tree), template, recording)[0]


@each("mlagents", "icm")
def test_curiosity(case):
    icm, model = (
        recorded.curiosity_of(case.config["curiosity"]),
        Model(*recorded.spaces_of(case.config), jaxrl.Network()),
    )
    obs, next_obs = (recorded.observations(case, f"in/{name}") for name in ("obs", "next_obs"))
    valid = case["in/loss_masks"] == 1
    case.config.require(batch=len(valid))
    steps = jaxrl.Rollout(obs, None, None, next_obs, None, None, recorded.sample_of(case, "in"), valid=valid)
    shapes = jax.eval_shape(lambda: icm.init(KEY, model, 1))
    state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    state = state.replace(params=read_curiosity(model, shapes.params, case.under("w")))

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
        recorded.check_gradients(case, signals.curiosity_state(model, tree), prefix)


def coefficients_of(given):
    """What the hyperparameters leave at a linear schedule from the default is left to our default."""
    coefficients, usual = {}, given.get("learning_rate_schedule", "linear")
    for theirs, (ours, default) in SCHEDULED.items():
        if given.one_of(f"{theirs}_schedule", ("linear", "constant"), usual) == "constant":
            coefficients[ours] = given.get(theirs, default)
        elif theirs in given:
            coefficients[ours] = schedules.Linear(given[theirs], FLOORS[ours])
    return coefficients


def build(case):
    """The agent of the case's trainer, for one env whose rollout is the whole buffer."""
    config, trainer, signals = case.config, recorded.trainer_of(case.config), recorded.signals_of(case.config)
    config.require(conditional_sigma=False, tanh_squash=False)  # The original's PPO has neither.
    given, extrinsic = trainer.section("hyperparameters"), {"reward_strength": 0.0}
    if "extrinsic" in signals:
        extrinsic = signals["extrinsic"].renamed(gamma="gamma", reward_strength="strength")
    agent = ppo.mlagents(
        StandIn(*recorded.spaces_of(config)),
        num_envs=1,
        rollout_length=len(case["out/buffer/advantages"]),
        time_horizon=max(length for length, _ in config["trajectories"]),
        sequence_length=recorded.sequence_length(config),
        normalize_observations=recorded.body_of(config).normalize,
        network=recorded.network_of(config, recorded.shares_critic(config)),
        addons={name: recorded.curiosity_of(signal) for name, signal in signals.items() if name == "curiosity"},
        **given.renamed(num_epochs="num_epoch", batch_size="batch_size", gae_lambda="lambd"),
        **coefficients_of(given) | extrinsic,
    )
    return agent.with_horizon(trainer.get("max_steps", 500_000))


def unused_head(case, model):
    """Zeros for the value head of the env's reward, which we keep even where the original has no such stream."""
    if "extrinsic" in recorded.signals_of(case.config):
        return {}
    width = model.network.memory_size // 2 or model.network.hidden[-1]
    shapes = {"weight": (1, width), "bias": (1,)}
    return {f"{keys.VALUE_HEADS}.extrinsic.{name}": np.zeros(shape, np.float32) for name, shape in shapes.items()}


def first_state(case, agent):
    actor, critic = case.under("w/Policy"), case.under("w/Optimizer:critic")
    (actor if agent.model.shared_critic else critic).update(unused_head(case, agent.model))
    policy = keys.read_policy(agent.model, actor, critic)
    assert any(each is not None for each in policy.normalizers) == recorded.normalizes(case.config)
    state = jaxrl.init(agent, KEY)
    addons = {
        name: own.replace(
            params=read_curiosity(agent.model, own.params, case.under("w/Module:Curiosity")), updated=np.True_
        )
        for name, own in state.addons.items()
    }
    steps = Counter.of(case.config["start_step"])
    return state.replace(params=policy.params, normalizers=policy.normalizers, addons=addons, steps=steps)


def trajectories(case, model):
    """Each recorded trajectory as a rollout [T, 1]."""
    for index, (length, ending) in enumerate(case.config["trajectories"]):
        assert ending in ("horizon", "terminal", "interrupted"), f"config.trajectories has the ending {ending!r}"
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
    actor = keys.constants(model) | keys.actor_state(*arguments)
    modules = {"Policy": actor, "Optimizer:critic": actor if model.shared_critic else keys.critic_state(*arguments)}
    if model.shared_critic and not case.under("w/Optimizer:critic"):  # It is the actor under another name.
        del modules["Optimizer:critic"]
    for name in state.addons:
        for loss in ("Forward", "Inverse"):
            expected = case[f"out/stats/Losses/Curiosity {loss} Loss"].mean()
            case.check(metrics[f"{name}/{loss.lower()}_loss"], expected, label=loss, after_adam=True)
    unused = unused_head(case, model)
    ours = {f"{module}/{name}": own[name] for module, own in modules.items() for name in own if name not in unused}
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
        if agent.model.shared_critic:  # The original updates them for the actor and again for the critic.
            moved = update_normalizers(moved, agent.env_spec.observation_space, steps.obs, steps.valid)
        state = state.replace(normalizers=moved, steps=state.steps.add(steps.valid.sum()))
        state, batch, _ = agent.replace(normalize_advantages=False).estimate(state, steps)
        return state, batch.in_sequences(length)

    @jax.jit
    def learn(agent, state, batch):
        agent = agent.with_schedules_at(state, state.steps.as_float())
        # The original counts its padding into the mean and the deviation. Training leaves it out.
        batch = batch.replace(advantages=standardize(batch.advantages, None, agent.recipe.advantage_epsilon))
        (phase,) = agent.phases(state, batch, agent.rollout_length, KEY).values()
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
    for stream in recorded.signals_of(case.config):
        column = agent.model.streams.index(stream)
        values = np.concatenate([case[f"out/{index}/values/{stream}"] for index in range(len(pieces))])
        case.check(buffer.old_values[valid, column], values, label="values")
        case.check(buffer.returns[:, column], f"out/buffer/returns/{stream}")
        case.check((buffer.returns - buffer.old_values)[:, column], f"out/buffer/stream_advantages/{stream}")
    if buffer.critic_memory is not None:  # Only a sequence's first memory is ever read.
        case.check(buffer.critic_memory[::length], case["out/buffer/critic_memories"][::length])

    state, metrics, by_step, grads, advantages, coefficients = jax.device_get(learn(agent, state, batch))
    case.check(advantages.T.ravel(), "out/normalized_advantages")
    for name, value in coefficients.items():
        expected = case[f"out/stats/Policy/{name}"][0]
        unit = expected or 1.0  # Or the absolute tolerance would swallow a learning rate.
        case.check(value / unit, expected / unit, label=name)
    recorded.check_gradients(case, keys.actor_state(agent.model, grads), "grad/Policy")
    if not agent.model.shared_critic:
        recorded.check_gradients(case, keys.critic_state(agent.model, grads), "grad/Optimizer:critic")
    elif case.under("grad/Optimizer:critic"):  # A recording may list the shared parameters only once.
        recorded.check_gradients(case, keys.actor_state(agent.model, grads), "grad/Optimizer:critic")
    check_result(case, agent, state, by_step, metrics)


def fits_one_rollout(case):
    """No padding, no statistics that move between trajectories, and a single time horizon."""
    cut = {length for length, ending in case.config["trajectories"] if ending == "horizon"}
    longest = max(length for length, _ in case.config["trajectories"])
    body = recorded.body_of(case.config)
    return not body.normalize and not body.memory_size and cut <= {longest}


@each("mlagents", "ppo", where=fits_one_rollout)
def test_trajectories_end_to_end_are_one_call_of_update(case):
    agent, seen = watched(build(case), {})
    steps = jax.tree.map(lambda *arrays: np.concatenate(arrays), *trajectories(case, agent.model))
    state, metrics = jaxrl.update(agent, first_state(case, agent), steps)
    jax.effects_barrier()
    assert int(state.steps) == case["out/step"]
    case.check(seen["batch"].advantages[:, 0], "out/normalized_advantages")
    for name in agent.reward_signals:
        case.check(metrics[f"{name}/reward"], case[f"out/buffer/rewards/{name}"].mean())
    check_result(case, agent, state, seen["policy"], metrics)
