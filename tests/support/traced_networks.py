"""Sixteen networks as people write them, and small functions that reach every rule. It needs no PyTorch.

`python -m tests.support.traced_networks FILE [NAME ...]` traces all but the named ones and records what JAX gives, so
that an environment with PyTorch can check the files that another release of JAX would make.
"""

import functools
import importlib.util
import pickle
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

NETWORKS = {}
"""By name, a function that gives `(apply, params, *examples)`, with examples of 7 rows."""


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal((7, *shape), np.float32)


def whole(high, *shape, low=0):
    return np.random.default_rng(0).integers(low, high, (7, *shape), np.int32)


def drawn(shapes):
    """Weights with no zero anywhere, made without compiling anything. Variances are positive."""
    random = np.random.default_rng(1)

    def draw(path, leaf):
        spread = 0.5 if leaf.ndim < 2 else np.prod(leaf.shape[:-1]) ** -0.5
        values = random.normal(0, spread, leaf.shape).astype(np.float32)
        return np.abs(values) + 0.5 if "'var'" in jax.tree_util.keystr(path) else values

    return jax.tree.map_with_path(draw, shapes)


class Compact(nn.Module):
    body: object

    @nn.compact
    def __call__(self, *inputs):
        return self.body(*inputs)


def linen(*examples):
    """Add the body of a compact Linen module to `NETWORKS`."""

    def add(body):
        def make():
            module = Compact(body)
            return module.apply, drawn(jax.eval_shape(module.init, jax.random.key(0), *examples)), *examples

        NETWORKS[body.__name__] = make
        return body

    return add


@linen(floats(5))
def mlp(x):
    return nn.Dense(2)(nn.relu(nn.Dense(8)(nn.tanh(nn.Dense(8)(x)))))


@linen(floats(5))
def activations(x):
    x, exact_gelu = 3 * nn.Dense(6)(x), functools.partial(nn.gelu, approximate=False)
    functions = [nn.elu, nn.selu, nn.celu, nn.gelu, exact_gelu, nn.swish, nn.leaky_relu, nn.softplus, jax.nn.mish]
    return jnp.concatenate(
        [f(x) for f in [*functions, nn.sigmoid, nn.hard_tanh, nn.relu6, nn.softmax, nn.log_softmax]], 1
    )


@linen(floats(5))
def norms(x):
    x = nn.RMSNorm()(nn.Dense(8)(nn.LayerNorm()(nn.Dense(8)(x))))
    return nn.BatchNorm(use_running_average=True)(nn.GroupNorm(2)(x))


@linen((floats(4, seed=1), floats(4, seed=2)), floats(5))
def lstm_cell(carry, x):
    return nn.OptimizedLSTMCell(4)(carry, x)


@linen(floats(4, seed=1), floats(5))
def gru_cell(carry, x):
    return nn.GRUCell(4)(carry, x)


@linen(whole(256, 10, 9, 3).astype(np.uint8))
def cnn(x):
    x = nn.max_pool(nn.relu(nn.Conv(4, (3, 3))(x / 255)), (2, 2), (2, 2))
    x = nn.avg_pool(nn.relu(nn.Conv(4, (2, 3), strides=2)(x)), (2, 2))
    return nn.Dense(3)(x.reshape(x.shape[0], -1))


@linen(floats(8, 8, 2))
def impala(x):
    x = nn.max_pool(nn.Conv(4, (3, 3))(x), (3, 3), (2, 2), "SAME")
    x = x + nn.Conv(4, (3, 3))(nn.relu(nn.Conv(4, (3, 3))(nn.relu(x))))
    return nn.Dense(3)(nn.relu(x).reshape(x.shape[0], -1))


@linen(floats(3, 4))
def attention(x):
    x = x + nn.MultiHeadDotProductAttention(2)(x, mask=nn.make_causal_mask(x[..., 0]))
    return nn.Dense(2)(x[:, -1])


@linen(whole(6, 3))
def embedding(tokens):
    return nn.Dense(2)(nn.Embed(6, 4)(tokens).mean(1))


@linen(floats(5), whole(3, 4) > 0)
def masked_choice(x, mask):
    logits = jnp.where(mask, nn.Dense(4)(x), -1e9)
    return {"action": logits.argmax(-1), "probabilities": nn.softmax(logits)}


@linen(floats(5))
def ensemble(x):
    members = nn.vmap(nn.Dense, {"params": 0}, {"params": True}, in_axes=None, axis_size=3)
    return members(2)(x).min(0)


@linen(floats(3, 5))
def rnn(x):
    return nn.RNN(nn.LSTMCell(4))(x)


@linen(floats(5))
def simba(x):
    x = nn.Dense(6)(x)
    x = x + nn.Dense(6)(nn.relu(nn.Dense(24)(nn.LayerNorm()(x))))
    return nn.tanh(nn.Dense(2)(nn.LayerNorm()(x)))


def _nnx():
    from flax import nnx

    def make():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(
            nnx.Linear(5, 8, rngs=rngs), nnx.LayerNorm(8, rngs=rngs), nnx.gelu, nnx.Linear(8, 2, rngs=rngs)
        )

    graph, shapes = nnx.split(nnx.eval_shape(make))
    return lambda state, x: nnx.merge(graph, state)(x), drawn(shapes), floats(5)


def _equinox():
    import equinox as eqx

    shapes = eqx.filter_eval_shape(eqx.nn.MLP, 5, 2, 8, 2, key=jax.random.key(0))
    arrays, rest = eqx.partition(shapes, lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct))
    return lambda model, x: jax.vmap(model)(x), eqx.combine(drawn(arrays), rest), floats(5)


def _brax():
    from brax.training.acme import running_statistics
    from brax.training.agents.ppo import networks

    made = networks.make_ppo_networks(5, 2, running_statistics.normalize, policy_hidden_layer_sizes=(8, 8))
    statistics = running_statistics.init_state(np.zeros(5, np.float32))
    statistics = statistics.replace(mean=floats(5)[0], std=np.abs(floats(5)[1]) + 0.5)
    params = statistics, drawn(jax.eval_shape(made.policy_network.init, jax.random.key(0)))

    @jax.numpy_rank_promotion("allow")
    def act(params, obs):
        return networks.make_inference_fn(made)(params, deterministic=True)(obs, None)[0]

    return act, params, floats(5)


NETWORKS |= {"nnx": _nnx, "equinox": _equinox, "brax": _brax}


def _maths(w, x, i):
    unit, special = jnp.tanh(x), jnp.array([[0.0, -0.0, jnp.inf, -jnp.inf]])
    plain = [
        jnp.sin,
        jnp.cos,
        jnp.sinh,
        jnp.cosh,
        jnp.arctan,
        jnp.arcsinh,
        jnp.exp2,
        jnp.floor,
        jnp.ceil,
        jnp.sign,
        lax.erf,
    ]
    halves = jnp.concatenate([i / 2, x * 3], 1)
    return (
        [f(x) for f in plain] + [f(unit / 2) for f in (jnp.tan, jnp.arcsin, jnp.arccos, jnp.arctanh, jnp.log1p)],
        [
            jnp.arccosh(2 + unit),
            jnp.log2(2 + unit),
            (2 + unit) ** x,
            x**3,
            (2 + unit) ** -2,
            x**0,
            lax.clamp(-0.5, x, 1.0),
        ],
        [1e6 * jnp.expm1(x * 1e-6), 1e6 * jnp.log1p(x * 1e-6), jnp.isfinite(x * special), x % 0.75, jnp.square(x)],
        [jnp.arctan2(x, x[:, ::-1]), jnp.arctan2(i * 1.0, i[:, ::-1] * 1.0), jnp.round(halves), lax.round(halves)],
        [
            jax.checkpoint(jnp.sin)(x),
            jax.grad(lambda x: (jnp.tanh(x @ w) * x).sum())(x),
            x / x.shape[0],
            jnp.polyval(w[0], x),
            x.var(0),
        ],
    )


def _whole_numbers(w, x, i):
    other, pixels, flags = i[:, ::-1], (x * 200).astype(jnp.uint8), x > 0
    return (
        [i // other, i % other, lax.div(i, other), lax.rem(i, other), i // 2, abs(i), -i, i**2, i.sum(1), i.prod(1)],
        [i @ (w * 3).astype(int), i.cumsum(1), i.max(1), jnp.sign(i), lax.select_n(abs(i) % 3, x, -x, 2 * x)],
        [pixels, pixels + pixels, pixels.max(1), pixels > 7, (x * 1e10).astype(int) // 1024, (x * jnp.nan).astype(int)],
        [
            flags.any(1),
            flags.all(1),
            flags ^ (i <= 0),
            ~flags | (i != 1),
            flags.argmax(1),
            jnp.where(flags, i > 0, flags),
        ],
        [jnp.log(x).argmax(1), x.argmin(1), flags.sum(), x.sum(()), jax.nn.one_hot(i, 3), x.astype(bool)],
    )


def _indexing(w, x, i):
    rows, cube = jnp.arange(x.shape[0]), x[:, :, None] * w[None]
    return (
        [
            x[:, 0],
            x[:, -1],
            x[:, 1:3],
            x[:, ::2],
            x[:, ::-1],
            x[:, np.array([3, 0, 0])],
            x[0],
            x[-1],
            x[::-1],
            x[:, 2:2],
        ],
        [
            w[i],
            w[i, i[:, ::-1]],
            w[:, i],
            jnp.take(w, i, 0, mode="clip"),
            jnp.take(w, i, 1, mode="fill", fill_value=9.0),
        ],
        [jnp.take_along_axis(x, i % 4, 1), x[rows, i[:, 0]], cube[rows, :, i[:, 1]], cube[:, i[0], 1:], jnp.tril(cube)],
        [
            jax.vmap(lambda row, k: lax.dynamic_slice(row, (k, -k), (2, 3)))(cube, i[:, 0]),
            lax.dynamic_slice(w, i[0, :2], (2, 2)),
        ],
        [
            x.at[:, 0].set(1.0),
            jnp.empty(x.shape).at[:, :].set(x).at[:, 1].subtract(2.0),
            x.at[:, 1:3].add(x[:, :2]),
            x.at[rows, i[:, 0]].set(5.0),
            w.at[i].add(1.0),
        ],
        [lax.dynamic_update_slice(x, x[:, :2] * 2, (0, i[0, 0])), w.at[i[:, 0]].add(x, mode="clip")],
        [jnp.sort(x), jnp.argsort(i), jnp.argsort(x, axis=0), *lax.top_k(x, 2), lax.top_k(i, 3)[1], jnp.median(x, 1)],
    )


def _layout(w, x, i):
    cube = x[:, :, None] * w[None]
    return (
        [jnp.stack([x, -x], 1), *jnp.unstack(x, axis=1), jnp.tile(x, (2, 2)), jnp.repeat(x, 2, 1), jnp.roll(x, 1, 1)],
        [jnp.concatenate([x, w]), x.reshape(-1), (x @ x.T).reshape(-1), x.T, jnp.zeros_like(x), x, w, jnp.ones(2)],
        [lax.pad(x, 7.0, [(0, 0, 0), (2, -1, 1)]), jnp.pad(x, ((1, 0), (1, 2)), "edge"), lax.reshape(w, (16,), (1, 0))],
        [
            jnp.einsum("bij,bkj->kbi", cube, cube),
            jnp.einsum("bij,ij->b", cube, w),
            x @ w[0],
            w @ x.T,
            jnp.outer(x, w[0]),
            jnp.einsum("ij,kj", w, w),
        ],
        [jnp.cumprod(x, 1), lax.cummax(x, 1, reverse=True), lax.cummin(x, 1), jnp.cumsum(x, 0), cube.prod((1, 2))],
    )


def _windows(w, x, i):
    image, kernel = (x[:, :, None] * w[None])[:, None], w.reshape(4, 1, 2, 2)
    planes = lax.conv_general_dilated(image, kernel, (1, 1), "SAME")
    return (
        lax.conv_general_dilated(planes, kernel, (2, 1), [(2, 1), (-1, 2)], rhs_dilation=(1, 2), feature_group_count=4),
        lax.conv_transpose(image, kernel, (2, 2), "SAME", dimension_numbers=("NCHW", "OIHW", "NHWC")),
        lax.conv_general_dilated(x[:, None], w[:, None, :3], (1,), [(2, 0)]),
        lax.conv_general_dilated(planes[:, None], w.reshape(2, 1, 2, 2, 2), (1, 1, 1), "VALID"),
        lax.reduce_window(planes, jnp.inf, lax.min, (1, 2, 2, 1), (1, 1, 2, 1), "SAME", window_dilation=(1, 2, 1, 1)),
        lax.reduce_window(i, 0, lax.add, (1, 3), (1, 2), [(0, 0), (1, 1)], base_dilation=(1, 2)),
    )


def _control(w, x, i):
    def step(carry, column):
        return jnp.tanh(carry @ w + column[:, None]), (carry.sum(1), column)

    return (
        lax.scan(step, x, x.T, reverse=True),
        lax.fori_loop(0, 3, lambda k, x: x * w[k, 0] + k, x),
        lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x),
        lax.switch(i[0, 0], [jnp.sin, jnp.cos, jnp.abs], x),
        jax.vmap(lambda row: lax.cond(row[0] > 0, lambda: row, lambda: -row))(x),
        x @ jnp.linalg.inv(jnp.eye(4) + 1),
    )


PRIMITIVES = {
    f.__name__[1:]: functools.partial(
        lambda f: (f, jnp.asarray(floats(4, seed=3)[:4]), floats(4), whole(7, 4, low=-6)), f
    )
    for f in (_maths, _whole_numbers, _indexing, _layout, _windows, _control)
}
"""Like `NETWORKS`. The indices go out of range, and the divisors include zero."""


def record(make):
    """The program, and the leaves of inputs with those of JAX's own outputs, at batch 1 and 7."""
    from export.tracing import function

    apply, params, *examples = make()
    run, batches = jax.jit(functools.partial(apply, params)), [jax.tree.map(lambda x: x[:1], examples), examples]
    pairs = [(jax.tree.leaves(inputs), list(map(np.array, jax.tree.leaves(run(*inputs))))) for inputs in batches]
    return function.trace(function.Function(apply, params, *examples)), pairs


def import_brax_alone():
    """Without its `__init__`, which imports the simulators: its networks do not need them."""
    sys.modules["brax"] = importlib.util.module_from_spec(importlib.util.find_spec("brax"))


if __name__ == "__main__":
    import_brax_alone()
    file, *left_out = sys.argv[1:]
    recorded = {name: record(make) for name, make in (NETWORKS | PRIMITIVES).items() if name not in left_out}
    Path(file).write_bytes(pickle.dumps(recorded))
