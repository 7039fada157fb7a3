import jax
import jax.numpy as jnp
import pytest


def _vmapped(function):
    """`function` as the second member of a batch of two, under jit."""

    def call(*arrays):
        stacked = jax.tree.map(lambda array: jnp.stack([jnp.zeros_like(array), jnp.asarray(array)]), arrays)
        return jax.tree.map(lambda result: result[1], jax.jit(jax.vmap(function))(*stacked))

    return call


@pytest.fixture(params=[lambda function: function, jax.jit, _vmapped], ids=["eager", "jit", "vmap"])
def transform(request):
    return request.param
