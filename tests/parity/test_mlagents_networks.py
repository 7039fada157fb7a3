"""Actors, critics and starting weights against ML-Agents'."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxrl
from export import weights
from export.targets.mlagents import keys
from tests.support.parity import mlagents_cases as recorded
from tests.support.parity.cases import each


def to_sequences(tree, length):
    """Rows [n·L, ...] in the original's order as [L, n, ...]."""
    return jax.tree.map(lambda rows: rows.reshape(len(rows) // length, length, *rows.shape[1:]).swapaxes(0, 1), tree)


def to_rows(sequences):
    return sequences.swapaxes(0, 1).reshape(-1, *sequences.shape[2:])


def actor_outputs(policy, obs, mask, memory, sample):
    model = policy.model
    embedding, _ = model.embed(policy.params, "actor", policy.features(obs), memory)
    distribution, _ = policy.distribution(obs, mask, memory)
    outputs = {
        "encoding": embedding,
        "log_probs": distribution.log_prob_columns(sample),
        "entropy": distribution.entropy(average_continuous=True),
    }
    if model.continuous_size:
        outputs |= {"mean": distribution.gaussian.mean(), "std": distribution.gaussian.stddev()}
        outputs["env_continuous_actions"] = model.to_action(sample)[0]
    if model.branches:
        outputs["all_log_prob"] = jnp.concatenate([each.log_probs for each in distribution.discrete.branches], -1)
    for column, stream in enumerate(model.streams):
        outputs[f"values/{stream}"] = model.values(policy.params, embedding)[:, column]
    return outputs


@each("mlagents", "actor")
def test_actor_outputs_and_gradients(case):
    model = recorded.model_of(case.config, recorded.shares_critic(case.config))
    policy, length = keys.read_policy(model, case.under("w")), recorded.sequence_length(case.config)
    assert any(each is not None for each in policy.normalizers) == recorded.normalizes(case.config)
    case.config.require(batch=len(case["in/obs/0"]))
    case.entry.ignore("parameter_order", "forward_order", because="they describe the PyTorch module")
    obs, mask, sample = (
        recorded.observations(case, "in/obs"),
        recorded.mask_of(case, "in"),
        recorded.sample_of(case, "in"),
    )
    if model.network.squash:  # We keep the draw from before the squash, and the original the one after it.
        sample = sample._replace(continuous=np.arctanh(sample.continuous))
    memory = case["in/memories"][0] if model.network.memory_size else None

    def objective(params):
        learner = policy.replace(params=params)
        outputs, prefix = actor_outputs(learner, obs, mask, memory, sample), ""
        if memory is not None:
            *steps, drawn, ended = to_sequences((obs, mask, sample, np.zeros(len(memory), bool)), length)
            distribution, after = learner.distribution(*steps, case["in/sequence_memories"][0], ended)
            prefix = "sequence/"
            outputs["sequence/log_probs"] = to_rows(distribution.log_prob_columns(drawn))
            outputs["sequence/entropy"] = to_rows(distribution.entropy(average_continuous=True))
            outputs["sequence/memories"] = after[-1:]
        return outputs[f"{prefix}log_probs"].mean() + outputs[f"{prefix}entropy"].mean(), outputs

    if case.under("grad"):
        grads, outputs = jax.jit(jax.grad(objective, has_aux=True))(policy.params)
        recorded.check_gradients(case, keys.actor_state(model, jax.device_get(grads)), "grad")
    else:
        _, outputs = jax.jit(objective)(policy.params)
    assert outputs.keys() == {name for name in case.under("out") if not name.startswith("forward/")}
    for name, value in outputs.items():
        case.check(value, f"out/{name}")

    actions, next_memory = policy.act(obs, mask=mask, memory=memory)
    if model.continuous_size:
        mean = case["out/forward/deterministic_continuous_actions"]
        case.check(actions[0], np.tanh(mean) if model.network.squash else mean)
    if model.branches:
        case.check(actions[-1], "out/forward/deterministic_discrete_actions")
    if memory is not None:
        case.check(next_memory[None], "out/forward/recurrent_out")


@each("mlagents", "critic")
def test_critic_values(case):
    model, length = recorded.model_of(case.config), recorded.sequence_length(case.config)
    blank = keys.blank_statistics(model, case.under("w"))
    assert any(blank) == recorded.normalizes(case.config)
    case.config.require(batch=len(case["in/obs/0"]))
    shapes = {part: weights.param_shapes(model)[part] for part in ("critic", "value")}
    params, statistics = weights.gather(lambda tree: keys.critic_state(model, *tree), (shapes, blank), case.under("w"))
    policy = jaxrl.Policy(model, params, tuple(entries and keys.normalizer_from(entries) for entries in statistics))
    obs = to_sequences(recorded.observations(case, "in/obs"), length)
    memory = case["in/sequence_memories"][0] if model.network.memory_size else None

    @jax.jit
    def evaluate(policy):
        ended = np.zeros(obs[0].shape[:2], bool)
        embedding, after = model.embed(policy.params, "critic", policy.features(obs), memory, ended)
        return to_rows(model.values(policy.params, embedding)), after

    values, after = evaluate(policy)
    for column, stream in enumerate(model.streams):
        case.check(values[:, column], f"out/values/{stream}")
    if memory is not None:
        case.check(after[-1:], "out/memories")


@each("mlagents", "initial_weights")
def test_starting_weights_come_from_the_same_distributions(case):
    case.config.ignore("batch", because="nothing is evaluated")
    model = recorded.model_of(case.config, shared_critic=True)
    ours = keys.actor_state(model, jax.device_get(jax.jit(model.init)(jax.random.key(0))))
    assert case.under("out").keys() == {name for name in ours if not name.startswith("network_body.processors")}
    for name, (count, mean, std, largest) in case.under("out").items():
        values = ours[name]
        assert values.size == count, name
        # Four standard errors of the difference between two samples.
        assert abs(values.mean() - mean) <= 4 * std * np.sqrt(2 / count), name
        assert abs(values.std() - std) <= 4 * std / np.sqrt(count), name
        if std and count > 1000:  # A uniform draw ends at √3 standard deviations, and a truncated normal at 2.3.
            assert (abs(values).max() > 2.5 * std) == (largest > 2.5 * std), name
        if "lstm.bias" in name:
            assert ([0, largest, 0, 0] == values.reshape(4, -1).T).all()
