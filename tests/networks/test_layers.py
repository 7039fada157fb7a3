"""Layers against XLA's own convolution and against PyTorch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from jaxrl.backend.cpu import convolve_by_product
from jaxrl.networks.encoders import _max_pool
from jaxrl.networks.layers import ACTIVATE
from jaxrl.networks.memory import LSTM
from jaxrl.networks.operations import convolve
from jaxrl.networks.spec import ACTIVATIONS, CONVOLUTIONS

WINDOWS = sorted({(size, stride) for layers in CONVOLUTIONS.values() for _, size, stride in layers})


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize(("size", "stride"), WINDOWS)
def test_the_product_convolution_equals_the_native_one_with_its_gradients(size, stride):
    # The width leaves pixels over that no window reaches.
    images, kernel = normal(2, size + stride, size + 3 * stride - 1, 3), normal(size, size, 3, 4) / size

    def results(convolve):
        output, pull_back = jax.vjp(lambda *arrays: convolve(*arrays, stride), images, kernel)
        return output, *pull_back(normal(*output.shape))

    for ours, native in zip(*jax.jit(lambda: [results(convolve_by_product), results(convolve)])(), strict=True):
        assert_allclose(ours, native, rtol=1e-5, atol=1e-5)


def test_max_pooling_equals_pytorchs_with_its_gradient():
    images = torch.tensor(normal(2, 7, 8, 3), requires_grad=True)
    expected = torch.nn.functional.max_pool2d(images.permute(0, 3, 1, 2), 3, 2).permute(0, 2, 3, 1)
    (expected**2).sum().backward()
    assert_allclose(jax.jit(_max_pool)(normal(2, 7, 8, 3)), expected.detach())
    assert_allclose(jax.jit(jax.grad(lambda x: (_max_pool(x) ** 2).sum()))(normal(2, 7, 8, 3)), images.grad, rtol=1e-6)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_equal_pytorchs(name):
    values = 3 * normal(50)
    functional = torch.nn.functional
    renamed = {"swish": functional.silu, "gelu_tanh": torch.nn.GELU("tanh"), "identity": torch.nn.Identity()}
    expected = (renamed.get(name) or getattr(functional, name))(torch.tensor(values))
    assert_allclose(jax.jit(ACTIVATE[name])(values), expected, rtol=1e-5, atol=1e-6)


def test_the_lstm_equals_pytorchs_over_fifty_steps_and_forgets_after_an_episode():
    torch.manual_seed(0)
    cell, inputs, memory = torch.nn.LSTMCell(3, 4), normal(50, 2, 3), normal(2, 8)
    params = {name.replace("weight", "kernel"): array.numpy().T for name, array in cell.state_dict().items()}
    ended = np.zeros((50, 2), bool)
    ended[[0, 17, 18], 1] = True
    state, expected = torch.tensor(memory), []
    for row, is_end in zip(inputs, ended, strict=True):
        expected.append(torch.cat(cell(torch.tensor(row), state.chunk(2, -1)), -1).detach())
        state = expected[-1] * torch.tensor(~is_end)[:, None]

    apply = jax.jit(LSTM(8, "torch").apply)
    outputs, memories = apply({"params": params}, inputs, memory, ended)
    assert_allclose(memories, np.stack(expected), atol=1e-5)
    assert_allclose(outputs, np.stack(expected)[..., :4], atol=1e-5)
    assert_allclose(apply({"params": params}, inputs[0], jnp.asarray(memory))[1], expected[0], atol=1e-6)
