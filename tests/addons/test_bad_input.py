"""Mistakes with add-ons and recipes are refused by name, before anything is compiled."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import Network, UsageError, ppo, spaces
from jaxrl.addons import ICM, AttractionKL, LossTerm, RepulsionKL, RewardSignal
from jaxrl.envs.jax.tasks import CueRecall
from jaxrl.schedules import Linear
from tests.support.addon_envs import PictureRecall
from tests.support.policies import random_policy

FOUR, TWO_WAYS = spaces.Box((4,)), spaces.Discrete((2,), (0,))
PRIOR = random_policy(FOUR, TWO_WAYS)


def refused(words):
    return pytest.raises(UsageError, match=re.escape(words))


@pytest.mark.parametrize("kind", [AttractionKL, RepulsionKL])
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"weights": [1, -1]}, "weights[1]=-1 must be at least 0"),
        ({"weights": np.zeros(2, int)}, "weights=[0.0, 0.0] are all zero"),
        ({"weights": [1.0]}, "weights=[1.0] must have one entry for each of the 2 behaviours"),
        ({"weights": 1.0}, "weights=1.0 must have one entry"),
        ({"weights": [1, np.nan]}, "weights[1]=nan"),
        ({"coefficient": -1}, "coefficient=-1"),
        ({"coefficient": Linear(1.0, -1.0)}, "coefficient.end=-1"),
        ({"behaviors": []}, "at least one policy"),
        ({"behaviors": PRIOR}, "such as [run.policy]"),
        ({"coeficient": 1.0}, "'coefficient'"),
    ],
)
def test_bad_arguments_of_a_kl_term(kind, arguments, words):
    with refused(words):
        kind(**{"behaviors": [PRIOR, PRIOR]} | arguments)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: RepulsionKL([PRIOR], cap=0), "cap=0 must be above 0"),
        (lambda: ICM(-0.1), "strength=-0.1"),
        (lambda: ICM(gamma=1.5), "gamma=1.5"),
        (lambda: ICM(feature_size=0), "feature_size=0"),
        (lambda: ICM(encoder="simpel"), "'simple'"),
        (lambda: ICM(ignore_done="no"), "ignore_done='no'"),
    ],
)
def test_bad_arguments_of_other_kinds(make, words):
    with refused(words):
        make()


def attracted_to(*behaviors):
    return {"addons": {"prior": AttractionKL(behaviors)}}


@pytest.mark.parametrize("recipe", [ppo.standard, ppo.mushroom, ppo.mlagents])
@pytest.mark.parametrize(
    ("env", "settings", "words"),
    [
        (
            "CartPole-v1",
            attracted_to(PRIOR, random_policy(spaces.Box((5,)), TWO_WAYS)),
            "space of behaviour 1 of 'prior'",
        ),
        ("CartPole-v1", attracted_to(random_policy(FOUR, spaces.Box((2,)))), "action space of behaviour 0 of 'prior'"),
        ("CartPole-v1", attracted_to("prior.pt"), "behaviour 0 of 'prior' is a str"),
        (
            "Pendulum-v1",
            attracted_to(random_policy(spaces.Box((3,)), spaces.Box((1,), low=(-2.0,), high=(2.0,)), squash=True)),
            "train with Network(squash=True)",
        ),
        ("CartPole-v1", {"addons": [ICM()]}, "must be a dict from a name to an add-on"),
        ("CartPole-v1", {"addons": {"curiosity": ICM}}, "pass an instance"),
        ("CartPole-v1", {"addons": {"extrinsic": ICM()}}, "cannot be named 'extrinsic'"),
        ("CartPole-v1", {"addons": {"a/b": ICM()}}, "cannot be named 'a/b'"),
        (PictureRecall(), {"network": Network(encoder="resnet")}, "too small for encoder='resnet'"),
        (
            PictureRecall(),
            {"network": Network(encoder="small"), "addons": {"curiosity": ICM(encoder="match3")}},
            "too small for encoder='match3'",
        ),
    ],
)
def test_what_does_not_fit_the_env_is_refused_by_every_builder(recipe, env, settings, words):
    with refused(words):
        recipe(env, **settings)


def test_a_mask_of_the_wrong_width():
    class Narrow(CueRecall):
        def action_mask(self, state):
            return jnp.ones(2)

    with pytest.raises(UsageError, match=r"mask.*\(2,\)"):
        ppo.standard(Narrow())


class Column(RewardSignal):
    def reward(self, state, model, rollout):
        return rollout.reward[..., None]


class Unreduced(LossTerm):
    def loss(self, policy, minibatch, distribution, prepared):
        return distribution.entropy()


@pytest.mark.parametrize(
    ("addon", "words"), [(Column(), "reward of 'own' has shape"), (Unreduced(), "loss of 'own' has shape")]
)
def test_an_own_addon_with_a_result_of_the_wrong_shape(addon, words):
    agent = ppo.standard("CartPole-v1", network=Network(()), addons={"own": addon})
    with refused(words):
        jax.eval_shape(lambda: jaxrl.step(agent, jaxrl.init(agent, jax.random.key(0))))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"network": Network(shared_critic=True)}, "Network(shared_critic=False)"),
        ({"batch_size": 64, "num_minibatches": 4}, "give exactly one"),
        ({"batch_size": Linear(64, 0)}, "batch_size.end=0"),
        ({"critic_validation_split": 0}, "critic_validation_split=0"),
        ({"critic_epochs": 0}, "critic_epochs=0"),
    ],
)
def test_bad_settings_of_the_mushroom_recipe(settings, words):
    with refused(words):
        ppo.mushroom("CartPole-v1", **settings)
