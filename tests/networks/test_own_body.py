"""A user's Linen or NNX module as a network's body, and `Model` on its own."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from gymnasium import spaces

import jaxrl
from jaxrl import Network, UsageError, maddpg, ppo
from tests.support.agents import assert_close, assert_identical, cartpole, compilations, drifting, step

pytestmark = pytest.mark.heavy

KEY = jax.random.key(0)


class Body(nnx.Module):
    def __init__(self, inputs, rngs, last=lambda rngs: nnx.relu):
        self.layers = nnx.List([nnx.Linear(inputs, 5, rngs=rngs), nnx.LayerNorm(5, rngs=rngs)])
        self.scale, self.last = nnx.Variable(jnp.full((1, 5), 2.0)), last(rngs)

    def __call__(self, obs):
        return self.last(self.scale[...] * self.layers[1](self.layers[0](obs)))


class Twin(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return nn.relu(2 * nn.LayerNorm(name="norm")(nn.Dense(5, name="linear")(obs)))


def as_twin(own):
    layers = {"linear": ("layers.0", ("kernel", "bias")), "norm": ("layers.1", ("scale", "bias"))}
    return {"custom": {name: {x: own["custom"][f"{at}.{x}"] for x in keys} for name, (at, keys) in layers.items()}}


def test_an_nnx_body_starts_from_its_weights_and_learns_what_its_linen_twin_does():
    module = Body(2, nnx.Rngs(0))
    agent, twin = drifting(network=module, learning_rate=0.01), drifting(network=Twin(), learning_rate=0.01)
    state, first = jaxrl.init(agent, KEY), np.array(module.layers[0].kernel[...])
    np.testing.assert_array_equal(state.params["actor"]["custom"]["layers.0.kernel"], first)

    def converted(params):
        return params | {part: as_twin(params[part]) for part in ("actor", "critic")}

    after = step(agent, state)[0].params
    expected = step(twin, jaxrl.init(twin, KEY).replace(params=converted(state.params)))[0].params
    assert_close(converted(after), expected, 1e-4)
    assert abs(after["actor"]["custom"]["layers.0.kernel"] - first).max() > 1e-2
    np.testing.assert_array_equal(module.layers[0].kernel[...], first)


def test_a_function_of_rngs_gives_each_seed_and_the_critic_weights_of_their_own():
    agent = drifting(network=Network(body=lambda rngs: Body(2, rngs), memory_size=4, shared_critic=False))
    params = jax.vmap(jaxrl.init, (None, 0))(agent, jax.random.split(KEY)).params
    kernels = np.concatenate([params[part]["custom"]["layers.0.kernel"] for part in ("actor", "critic")])
    assert len(np.unique(kernels[:, 0, 0])) == 4


def test_a_run_with_an_nnx_body_resumes_without_compiling_again_and_not_with_another_module(tmp_path):
    def train(body, steps, **options):
        return jaxrl.train(cartpole(network=body, learning_rate=0.01), steps, progress=False, **options)

    whole = train(Body(4, nnx.Rngs(0)), 64)
    train(Body(4, nnx.Rngs(0)), 32, out=tmp_path)
    with compilations() as compiled:
        resumed = train(Body(4, nnx.Rngs(0)), 64, out=tmp_path, resume=True)
    assert_identical(resumed.state, whole.state)
    assert not any("run_updates" in name for name in compiled)
    with pytest.raises(UsageError, match="network.body was 'Body' and is now 'Twin'"):
        train(Twin(), 96, out=tmp_path, resume=True)
    other = train(Body(4, nnx.Rngs(1)), 64).state.params["actor"]
    assert (
        abs(other["custom"]["layers.0.kernel"] - whole.state.params["actor"]["custom"]["layers.0.kernel"]).max() > 0.1
    )


@pytest.mark.parametrize("build", [ppo.standard, maddpg.standard])
@pytest.mark.parametrize(
    ("body", "words"),
    [
        (
            lambda: nn.Sequential([nn.Dense(4), nn.Dropout(0.5, deterministic=False)]),
            "draws random numbers, as dropout",
        ),
        (lambda: nn.Sequential([nn.Dense(4), nn.Dropout(0.5)]), "remove that layer, or give it deterministic=True"),
        (lambda: Body(3, nnx.Rngs(0), lambda rngs: nnx.Dropout(0.5)), "Body draws random numbers"),
        (lambda: Body(3, nnx.Rngs(0), lambda rngs: nnx.Dropout(0.5, rngs=rngs)), "Body changes last.rngs.count"),
        (lambda: Body(3, nnx.Rngs(0), lambda rngs: nnx.BatchNorm(5, rngs=rngs)), "Body changes last.mean"),
        (lambda: nn.Sequential([nn.Dense(4), lambda x: (x, x)]), "returns a tuple for a batch of 1"),
        (lambda: nn.Sequential([nn.Dense(4), lambda x: x.mean(0)]), r"returns shape \(4,\) for a batch of 2"),
        (lambda: Body, "must be a jaxrl.Network or a flax.linen module, an NNX module or a function of `rngs`"),
    ],
)
def test_a_body_that_is_no_pure_function_of_each_row_is_refused_by_the_builder(build, body, words):
    with pytest.raises(UsageError, match=words):
        build("Pendulum-v1", network=body())


def test_a_policy_that_cannot_be_loaded_blames_the_body_and_not_the_env(tmp_path):
    agent = drifting(network=Twin())
    jaxrl.Run(agent, jaxrl.init(agent, KEY)).save(tmp_path)
    with pytest.raises(UsageError, match=r"'Twin' is your own code.*agent=agent"):
        _ = jaxrl.load(tmp_path).policy


def test_an_nnx_body_in_eval_mode_keeps_its_statistics():
    module = Body(3, nnx.Rngs(0), lambda rngs: nnx.BatchNorm(5, rngs=rngs))
    module.last.mean[...] = jnp.arange(5.0)
    module.eval()
    model, obs = ppo.standard("Pendulum-v1", network=module).model, jnp.arange(6.0).reshape(2, 3)
    assert_close(model.embed(model.init(KEY), "actor", model.encode(obs))[0], module(obs))


def test_a_model_is_made_from_gymnasium_spaces_and_gives_a_policy():
    model = jaxrl.Model(spaces.Discrete(3), spaces.Box(2, 4, (1,)), Network(hidden=(6, 7), squash=True))
    policy = jaxrl.Policy(model, jax.tree.map(jnp.zeros_like, model.init(KEY)), (None,))
    assert (model.embedding_size, model.continuous_size, model.branches) == (7, 1, ())
    assert policy.act(np.array([0, 2]))[0].tolist() == [[3.0], [3.0]]
