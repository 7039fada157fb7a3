import flax.linen as nn
import gymnasium
import jax
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl import ppo, sac
from tests.support import agents as toys


class Talker(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Text(5), gymnasium.spaces.Discrete(2)


def standard(**settings):
    return lambda: ppo.standard("CartPole-v1", **settings)


def train(**arguments):
    return lambda: jaxrl.train(toys.cartpole(), **{"steps": 32} | arguments)


def sweep(**arguments):
    return lambda: jaxrl.sweep(toys.cartpole(), 32, **arguments)


def step_a_stack():
    states = jax.eval_shape(jax.vmap(jaxrl.init, (None, 0)), toys.cartpole(), np.zeros((3, 2), np.uint32))
    jax.eval_shape(jaxrl.step, toys.cartpole(), states)


MISTAKES = [
    (step_a_stack, "a stack of 3; step it with jax.vmap"),
    (lambda: ppo.standard("CartPol-v1"), "did you mean 'CartPole-v1'"),
    (lambda: ppo.standard(Talker), "Text"),
    (lambda: ppo.standard("simple_spread"), "use maddpg"),
    (standard(gama=0.9), "did you mean 'gamma'"),
    (standard(ent_coef=0.0), "did you mean 'entropy_coefficient'"),
    (lambda: sac.standard("Pendulum-v1", ent_coef=0.1), "did you mean 'temperature'"),
    (standard(clip_range_vf=0.2), "did you mean 'value_clip_range'"),
    (standard(n_steps=64), "did you mean 'rollout_length'"),
    (standard(batch_size=64), "give num_minibatches, which is"),
    (standard(network=nn.Dense), r"network is the class Dense; give an instance, as in Dense\(\)"),
    (standard(init_from="model.zip"), "init_from is a str; .* read the file with export.load"),
    (standard(num_envs=3, rollout_length=5), "num_minibatches=4 does not divide the 15 samples.*try 3 or 5"),
    (standard(num_envs=3, num_minibatches=2, network=jaxrl.Network(memory_size=4)), "the 3 sequences"),
    (standard(num_envs=-1), "num_envs=-1"),
    (standard(num_epochs=2.5), "num_epochs=2.5"),
    (standard(gamma=1.5), "gamma=1.5"),
    (standard(learning_rate=float("nan")), "learning_rate=nan"),
    (standard(normalize_rewards="no"), "true or false"),
    (standard(precision="float16"), "precision"),
    (standard(optimizer=optax.sgd(0.1), learning_rate=0.2), "would be ignored"),
    (standard(num_envs=1, rollout_length=4), "A minibatch of one sample"),
    (lambda: jaxrl.init(toys.cartpole(), 0), r"jax.random.key\(0\)"),
    (lambda: jaxrl.train("CartPole-v1", 32), "not an agent"),
    (train(steps=-5), "steps=-5"),
    (train(steps=None), "steps is missing"),
    (train(seed=-1), "seed=-1"),
    (train(resume=True), "give `out`"),
    (train(tensorboard=True), "give `out`"),
    (train(eval_every=0), "eval_every=0"),
    (train(callback=3), "callback=3"),
    (sweep(seeds=4), r"range\(8\)"),
    (sweep(gamma=[]), "gamma is empty"),
    (sweep(gamma=[0.9, 2]), "gamma=2"),
    (sweep(gama=[0.9]), "did you mean 'gamma'"),
    (sweep(lr=[0.1]), "did you mean 'learning_rate'"),
    (sweep(num_envs=[2, 4]), "num_envs cannot be swept"),
    (sweep(**{"network.hidden": [(4,), (8,)]}), "network.hidden cannot be swept"),
    (lambda: jaxrl.load("no/such/run"), "There is no run"),
]


@pytest.mark.parametrize(("mistake", "words"), MISTAKES, ids=[words for _, words in MISTAKES])
def test_a_mistake_gets_one_line_before_anything_compiles(mistake, words):
    with toys.compilations() as compiled, pytest.raises(jaxrl.UsageError, match=words) as caught:
        mistake()
    assert "\n" not in str(caught.value)
    assert not compiled


def test_the_count_of_compilations_sees_one():
    with toys.compilations() as compiled:
        jax.jit(lambda: 1)()
    assert len(compiled) == 1
