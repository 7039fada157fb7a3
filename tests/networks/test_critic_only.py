"""A critic that sees more of the observation than the actor."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import export
import jaxrl
from jaxrl import ppo, spaces
from jaxrl.normalizer import Normalizer
from jaxrl.policies import adapt
from tests.support.policies import random_policy

# The critic's entry comes first, so the actor's leaves have other numbers than they have in the whole space.
OBSERVED = spaces.Dict(
    ("privileged_state", "image", "state"), (spaces.Box((3,)), spaces.Box((2, 2, 1)), spaces.Box((2,)))
)
ACTED = spaces.Box((2,))
RNG = np.random.default_rng(0)
OBS = spaces.join(OBSERVED, [RNG.normal(size=(5, *leaf.shape)).astype(np.float32) for leaf in spaces.leaves(OBSERVED)])
SEEN = {key: OBS[key] for key in ("image", "state")}


@pytest.fixture(scope="module")
def policy():
    normalizers = [Normalizer.create((size,)).replace(mean=np.full(size, size, np.float32)) for size in (3, 2)]
    return random_policy(OBSERVED, ACTED, streams=("extrinsic",)).replace(
        normalizers=(normalizers[0], None, normalizers[1])
    )


def expected_action(policy):
    def dense(layer, values):
        return values @ layer["kernel"].reshape(values.shape[1], -1) + layer["bias"]

    body = policy.params["actor"]
    image = dense(body["encoder_0"]["dense"], OBS["image"].reshape(5, -1))
    features = np.concatenate([np.maximum(image, 0.01 * image), OBS["state"] - 2], axis=1)
    return dense(policy.params["action"]["mean"], np.tanh(dense(body["dense_0"], features)))


def test_the_actor_needs_only_its_own_entries_and_the_critic_reads_the_rest(policy):
    np.testing.assert_allclose(policy.act(SEEN)[0], expected_action(policy), atol=1e-5)
    training = jax.jit(lambda obs: policy.distribution(obs)[0].mode().continuous)(OBS)
    np.testing.assert_allclose(training, expected_action(policy), atol=1e-5)
    other = OBS | {"privileged_state": OBS["privileged_state"] + 1}
    assert (policy.value(other) != policy.value(OBS)).all()
    with pytest.raises(jaxrl.UsageError, match="privileged_state"):
        policy.value(SEEN)


def test_an_actor_without_its_critic_fits_the_whole_env_again(policy):
    actor = policy.actor_only()
    assert actor.model.observation_space.keys == ("image", "state") and set(actor.params) == {"actor", "action"}
    fitted = adapt.fit_to_spaces(actor, OBSERVED, ACTED, "the policy")
    assert fitted.model.observation_space == OBSERVED
    np.testing.assert_allclose(fitted.act(OBS)[0], expected_action(policy), atol=1e-5)


def test_an_empty_list_shows_everything_to_the_actor():
    assert random_policy(OBSERVED, ACTED, critic_only=()).model.actor_space == OBSERVED


@pytest.mark.parametrize(
    ("observed", "network", "words"),
    [
        (OBSERVED, {"critic_only": ["stat"]}, "did you mean 'state'"),
        (OBSERVED, {"critic_only": "state"}, "must list keys"),
        (OBSERVED, {"critic_only": OBSERVED.keys}, "leaves the actor nothing"),
        (OBSERVED, {"shared_critic": True}, "shared critic cannot see 'privileged_state'"),
        (ACTED, {"critic_only": ["state"]}, "needs a Dict observation"),
    ],
)
def test_a_wrong_choice_of_entries_is_refused(observed, network, words):
    with pytest.raises(jaxrl.UsageError, match=words):
        random_policy(observed, ACTED, **network)


@pytest.mark.heavy
def test_the_exported_file_needs_only_the_actors_entries(policy, tmp_path):
    export.save(policy, tmp_path / "policy.pt")
    with torch.no_grad():
        action = torch.jit.load(tmp_path / "policy.pt")({key: torch.tensor(part) for key, part in SEEN.items()})
    np.testing.assert_allclose(action, expected_action(policy), atol=1e-5)


class Secret(jaxrl.envs.probes.Probe):
    """Pays a hidden ±1, and 1 more for choice 1."""

    observation_space = gymnasium.spaces.Dict(dict.fromkeys(("secret", "state"), gymnasium.spaces.Box(-1, 1, (1,))))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, key):
        sign = super().reset(key)[0]
        return sign, {"secret": sign, "state": jnp.ones(1)}

    def step(self, key, sign, action):
        return sign, {"secret": sign, "state": jnp.ones(1)}, sign[0] + action, True, False


@pytest.mark.heavy
def test_ppo_learns_values_from_what_only_the_critic_sees():
    network = jaxrl.Network((), initializer="torch", critic_only=["secret"])
    settings = {"num_envs": 16, "rollout_length": 4, "num_minibatches": 1, "entropy_coefficient": 0.0}
    agent = ppo.standard(Secret, **settings, learning_rate=0.02, network=network)
    state = jaxrl.init(agent, jax.random.key(0))
    for _ in range(200):
        state, _ = jaxrl.step(agent, state)
    obs = {"secret": np.float32([[-1], [1]]), "state": np.ones((2, 1), np.float32)}
    np.testing.assert_allclose(agent.policy(state).value(obs), [0, 2], atol=0.1)
    assert agent.policy(state).act({"state": obs["state"]})[0].tolist() == [1, 1]
