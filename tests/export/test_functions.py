"""`export.Function`: any JAX function as a torch module and in files."""

import collections
import copy
import functools
import inspect
import io
import json
import os
import pickle
import zipfile
from pathlib import Path

import flax.linen as nn
import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
import torch
from flax import struct
from hypothesis import strategies as st
from jax import lax

import export
from export import Function
from export.tracing import function, primitives, saving, translation
from jaxrl import UsageError
from tests.support.exports import assert_close, open_onnx, tensors
from tests.support.traced_networks import NETWORKS, PRIMITIVES, floats, record

X = floats(4)
W = floats(4, seed=1)[:4]

# `make test-traced` names files that other releases of JAX have recorded.
RECORDED = [Path(name) for name in os.environ.get("JAXRL_TRACED", "").split()]


def assert_files_agree(program, pairs, formats):
    for format in formats:
        run = saving.reload(saving.write(program, format), program, format)
        for inputs, expected in pairs:
            for index, (got, wanted) in enumerate(zip(run(inputs), expected, strict=True)):
                note = f"Output {index} of {format}"
                np.testing.assert_allclose(got, wanted, 1e-5 * (got.dtype.kind == "f"), 1e-5, err_msg=note, strict=True)


def reopened(path):
    """The file as a function of the inputs in their structure, which gives the leaves of the output."""
    if path.suffix == ".onnx":
        run, session = open_onnx(path)
        names = [port.name for port in session.get_inputs()]
        return lambda *inputs: run(**dict(zip(names, jax.tree.leaves(inputs), strict=True)))
    module = torch.export.load(path).module() if path.suffix == ".pt2" else torch.jit.load(path)
    return lambda *inputs: jax.tree.leaves(module(*tensors(inputs)))


@pytest.mark.heavy
@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_agrees_with_jax_in_every_format_at_batch_1_and_7(name):
    assert len(NETWORKS) == 16
    assert_files_agree(*record(NETWORKS[name]), saving.SUFFIXES.values())


@pytest.mark.parametrize("name", PRIMITIVES)
def test_each_primitive_means_what_it_does_in_jax(name):
    # `.pt2` traces the same code as TorchScript compiles, and slowly. Only sizes that depend on the batch set it apart.
    assert_files_agree(*record(PRIMITIVES[name]), ["torchscript", "onnx"])


@pytest.mark.heavy
def test_sizes_that_depend_on_the_batch_stay_free_in_pt2():
    def apply(w, x):
        rows = jnp.arange(x.shape[0])
        return (
            x[rows, rows % 4],
            x[::-1],
            x.mean(0),
            x.at[:, 1].set(2.0),
            (x @ x.T).reshape(-1),
            jnp.concatenate([x, w]),
        )

    assert_files_agree(*record(lambda: (apply, W, X)), ["pt2"])


if RECORDED:

    @pytest.mark.parametrize("path", RECORDED, ids=str)
    def test_what_another_release_of_jax_traced_agrees_with_it(path):
        recorded = pickle.loads(path.read_bytes())
        assert set(recorded) >= {*NETWORKS, *PRIMITIVES} - {"nnx"}
        for name, (program, pairs) in recorded.items():
            assert_files_agree(program, pairs, ["torchscript", "onnx", *["pt2"] * (name in NETWORKS)])


# Each takes two arrays [B, 4] and a matrix [4, 4], and gives an array [B, 4]. All are continuous, or jump only where
# the inputs say so, since rounding differs between the frameworks.
STEPS = [
    lambda x, y, w: x @ w + w[0][None],
    lambda x, y, w: (w @ x.T).T,
    lambda x, y, w: x * y,
    lambda x, y, w: x / (1 + y**2),
    lambda x, y, w: jnp.maximum(x, y) - jnp.minimum(x, 0.5),
    lambda x, y, w: jnp.where(jnp.arange(4)[None] % 2 == 0, x, y),
    lambda x, y, w: jax.nn.softmax(x, 1) + jax.nn.log_softmax(y, 0),
    lambda x, y, w: jax.nn.elu(x) + jax.nn.softplus(y) + jax.nn.gelu(x, approximate=False),
    lambda x, y, w: lax.rsqrt(1 + jnp.var(x, 1, keepdims=True)) * y,
    lambda x, y, w: jnp.broadcast_to(x.max(1, keepdims=True), x.shape),
    lambda x, y, w: jnp.broadcast_to(w[1][None], x.shape),
    lambda x, y, w: jnp.full_like(x, 2.0),
    lambda x, y, w: x - y.mean(0, keepdims=True),
    lambda x, y, w: jnp.concatenate([x[:, 1::2], y[:, :2]], 1),
    lambda x, y, w: x.reshape(-1, 2, 2).transpose(0, 2, 1).reshape(-1, 4),
    lambda x, y, w: x.T.reshape(-1, 4),
    lambda x, y, w: jnp.stack([x, y]).sum(0),
    lambda x, y, w: jnp.pad(x, ((0, 0), (1, 0)))[:, :4],
    lambda x, y, w: jnp.sort(x)[::-1, ::-1],
    lambda x, y, w: jnp.cumsum(x, 1) + lax.cummax(y, 1),
    lambda x, y, w: x.at[:, np.array([2, 0, 9])].add(y[:, :3]),
    lambda x, y, w: x[:, np.array([3, 3, 0, 1])],
    lambda x, y, w: jnp.einsum("bi,bj,jk->bk", x, y, w),
    lambda x, y, w: lax.conv_general_dilated(x[:, None], w[None, :1, :2], (1,), "SAME")[:, 0],
    lambda x, y, w: lax.reduce_window(x, 0.0, lax.add, (1, 3), (1, 1), "SAME"),
    lambda x, y, w: lax.scan(lambda total, column: (total / 2 + column,) * 2, y[:, 0], x.T)[1].T,
    lambda x, y, w: jax.jit(jnp.sin)(x) + lax.stop_gradient(y),
]


@pytest.mark.heavy
@hypothesis.settings(max_examples=20, deadline=None, derandomize=True, database=None, phases=["generate"])
@hypothesis.given(st.randoms(use_true_random=True), st.sampled_from([1, 3, 7]))
def test_random_compositions_have_the_values_and_gradients_of_jax(random, batch):
    plan = [(random.choice(STEPS), random.randrange(min(k + 1, 2)), random.randrange(k + 1)) for k in range(8)]

    def apply(w, x):
        values = [jnp.asarray(x)]
        for step, first, second in plan:
            value = step(values[-1 - first], values[second], w)
            values.append(jnp.tanh(value) if len(values) % 3 == 0 else value)
        return sum(jnp.tanh(value) for value in values) + w.sum()

    x, program = X[:batch], function.trace(Function(apply, W, X))
    gradient, expected = jax.jit(jax.grad(lambda w: (lambda y: (y.sum(), y))(apply(w, x)), has_aux=True))(W)
    for format in ("torchscript", "onnx"):
        assert_close(saving.reload(saving.write(program, format), program, format)([x]), [expected])
    module = export.to_torch(Function(apply, W, X))
    module(torch.tensor(x)).sum().backward()
    assert_close(module.params.grad, gradient, 1e-4)


Carry = collections.namedtuple("Carry", "cell hidden")


@struct.dataclass
class Seen:
    position: jax.Array
    tokens: jax.Array


@pytest.mark.parametrize("suffix", [".pt", pytest.param(".pt2", marks=pytest.mark.heavy), ".onnx"])
def test_inputs_and_outputs_keep_their_structure(suffix, tmp_path):
    def apply(w, obs, carry, nothing):
        value = obs["vector"] @ w + obs["parts"][0] + w[obs["seen"].tokens] * obs["seen"].position
        return {"carry": Carry(carry.hidden, value), "choice": value.argmax(1), "none": None}, [value[:, 0]]

    tokens = np.arange(7) % 4
    obs, carry = {"vector": X, "parts": [-X, X], "seen": Seen(X * 2, tokens)}, Carry(X, X + 1)
    report = export.save(Function(apply, jnp.asarray(W), obs, carry, None), tmp_path / f"f{suffix}")
    assert (report.target, report.difference < 1e-5) == ("torch", True)
    plain = obs | {"seen": {"position": X * 2, "tokens": tokens}}, tuple(carry), None
    assert_close(reopened(report.path)(*plain), jax.tree.leaves(apply(jnp.asarray(W), obs, carry, None)))
    if suffix == ".onnx":
        graph = onnx.load(report.path).graph
        assert [port.name for port in graph.input][1:4] == [
            "input_0.parts.1",
            "input_0.seen.position",
            "input_0.seen.tokens",
        ]
        assert [port.name for port in graph.output] == [
            "output.0.carry.0",
            "output.0.carry.1",
            "output.0.choice",
            "output.1.0",
        ]


def test_parameters_keep_their_names_and_get_the_gradients_of_jax(tmp_path):
    apply, params, carry, x = NETWORKS["lstm_cell"]()
    source = Function(apply, params, carry, x)
    module, expected = export.to_torch(source), jax.jit(jax.grad(lambda p: apply(p, carry, x)[1].sum()))(params)
    module(*tensors((carry, x)))[1].sum().backward()
    names = {
        jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in jax.tree.leaves_with_path(expected)
    }
    renamed = {name.replace(".if.", ".if_."): gradient for name, gradient in names.items()}
    assert_close({name: parameter.grad for name, parameter in module.named_parameters()}, renamed)
    assert list(torch.jit.load(export.save(source, tmp_path / "f.pt").path).state_dict()) == list(renamed)
    stored = onnx.load(export.save(source, tmp_path / "f.onnx").path).graph.initializer
    assert {each.name for each in stored} >= set(names) > {"params.OptimizedLSTMCell_0.if.kernel"}


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("name", "key"), [("nnx", "layers.1.scale"), ("equinox", "layers.2.bias"), ("brax", "1.params.hidden_0.kernel")]
)
def test_the_parameters_of_other_libraries_have_their_paths(name, key):
    assert key in dict(export.to_torch(Function(*NETWORKS[name]())).named_parameters())


def test_the_floats_in_an_equinox_module_are_its_settings():
    import equinox as eqx

    model = eqx.nn.Sequential([eqx.nn.MaxPool1d(2, 2), eqx.nn.Dropout(0.0)])
    module = export.to_torch(Function(lambda p, x: p[1] * jax.vmap(p[0])(x[:, None])[:, 0], (model, 2.0), X))
    assert list(module.state_dict()) == ["1"]
    assert_close(module(torch.tensor(X)), 2 * X.reshape(7, 2, 2).max(2))


@pytest.mark.parametrize("suffix", [".pt", pytest.param(".pt2", marks=pytest.mark.heavy), ".onnx"])
def test_any_text_can_name_a_parameter(suffix, tmp_path):
    names = [
        "",
        "training",
        "forward",
        "graph",
        "code",
        "source",
        "None",
        "mlp/~/linear",
        "a b",
        "a_b",
        "a",
        "a.b",
        "größe",
    ]
    names += ["1x1", "fixed_0", "output", "input_0", "node_1", "constant_0", "'); print('", "_parameters"]
    params = {name: np.float32(k + 1) for k, name in enumerate(names)} | {"nested": {"type": 0.5, "in": [np.ones(())]}}
    source = Function(lambda params, x: 3.0 + x * sum(jax.tree.leaves(params)), params, X)
    assert_close(reopened(export.save(source, tmp_path / f"f{suffix}").path)(X), [3 + X * (21 * 22 / 2 + 1.5)])
    assert len(export.to_torch(source).state_dict()) == len(names) + 2


def test_a_module_is_an_ordinary_one_with_its_own_weights():
    params = {"kernel": W.copy(), "steps": np.arange(3), "half": jnp.ones(4, jnp.bfloat16), "activation": jnp.tanh}

    def apply(params, x):
        return params["activation"](x @ params["kernel"]) * params["half"].astype(jnp.float32)[None] + 1, params[
            "kernel"
        ]

    module = export.to_torch(Function(apply, params, X))
    assert [(x.dtype, x.requires_grad) for x in module.parameters()][1:] == [
        (torch.float32, True),
        (torch.int32, False),
    ]
    file = io.BytesIO()
    torch.save(module, file)
    unpickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for twin in (copy.deepcopy(module), unpickled, module, torch.jit.script(module)):
        twin(torch.tensor(X))[1].detach().zero_()
        assert_close(twin(torch.tensor(X)), (np.tanh(X @ W) + 1, W))
        assert [key for key in twin.state_dict() if "fixed" not in key] == ["half_", "kernel", "steps"]
    assert len(unpickled.state_dict()) == 3
    assert module.double()(torch.tensor(X).double())[0].dtype == torch.float64
    assert module.to("meta")(torch.zeros(2, 4, device="meta", dtype=torch.float64))[0].shape == (2, 4)
    with pytest.raises(ValueError, match=r"input_0 has shape \[4\], but needs \[batch, 4\]"):
        module(torch.zeros(4))


def test_a_layer_is_one_operation_and_relu_has_no_gradient_at_zero():
    module = export.to_torch(Function(*NETWORKS["mlp"]()))
    assert [line.split("torch.")[1].split("(")[0] for line in module.source.splitlines() if "torch." in line] == [
        *("addmm", "tanh", "addmm", "relu", "addmm")
    ]
    module = export.to_torch(Function(lambda bias, x: jax.nn.relu(x + bias), 0.0, X))
    module(torch.zeros(1, 4)).sum().backward()
    assert module.params.grad == 0


def test_a_derivative_rule_of_the_users_is_not_dropped_silently():
    @jax.custom_jvp
    def straight_through(x):
        return jnp.round(x)

    straight_through.defjvp(lambda primals, tangents: (jnp.round(*primals), *tangents))
    with pytest.warns(UserWarning, match="what straight_through computes, without its custom_jvp") as caught:
        export.to_torch(Function(lambda w, x: straight_through(x @ w), W, X))
    assert caught[0].filename == __file__


def test_64_bits_make_no_difference(tmp_path):
    with jax.enable_x64(True):
        source = Function(
            lambda w, x, i: x @ w * np.float64(2) + w[i], jnp.asarray(W, jnp.float64), X, np.arange(7) % 4
        )
        (result,) = reopened(export.save(source, tmp_path / "f.onnx").path)(X, np.zeros(7, np.int64))
    assert result.dtype == np.float32
    assert_close(result, X @ W * 2 + W[0])


REFUSED = {
    r"'lu'.*write that step": lambda w, x: x @ jnp.linalg.inv(w),
    r"'lgamma'": lambda w, x: jax.jit(lambda x: lax.lgamma(x))(x) + 1,
    r"'while'.*fixed number of steps": lambda w, x: lax.while_loop(lambda x: x.sum() < 9, lambda x: x + 1, x),
    r"'random_bits'.*take the noise as an input": lambda w, x: x + jax.random.normal(jax.random.key(0), x.shape),
    r"'convert_element_type' in bfloat16.*float32": lambda w, x: x.astype(jnp.bfloat16).astype(jnp.float32),
    r"'and' on the bits of integers": lambda w, x: x.astype(int) & 1,
    r"'scan' over the batch axis": lambda w, x: lax.map(jnp.sin, x),
    r"'sort' with several keys": lambda w, x: lax.sort((x, x), num_keys=2),
    r"'scatter' with a function": lambda w, x: x.at[:, 0].apply(jnp.sin),
    r"with the size floordiv": lambda w, x: x[::2],
    r"'pure_callback'": lambda w, x: jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x),
}


@pytest.mark.parametrize("words", REFUSED)
def test_an_unsupported_primitive_is_refused_by_name_with_the_line_that_made_it(words, tmp_path):
    with pytest.raises(UsageError, match=words) as caught:
        export.save(Function(REFUSED[words], W, X), tmp_path / "f.pt")
    assert f"{__file__}:{inspect.getsourcelines(REFUSED[words])[1]} " in str(caught.value)
    assert not list(tmp_path.iterdir())


def test_the_line_is_the_users_and_not_that_of_a_library_or_of_an_earlier_caller():
    class Noisy(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dropout(0.5, deterministic=False)(x)

    for _ in range(2):
        with pytest.raises(
            UsageError, match=rf"{Path(__file__).name}:{inspect.currentframe().f_lineno - 4} \(.*__call__"
        ):
            export.to_torch(Function(functools.partial(Noisy().apply, rngs=jax.random.key(0)), {}, X))


def test_what_no_output_needs_is_not_refused():
    def apply(w, x):
        jax.debug.print("{}", jnp.linalg.inv(w))
        return jax.jit(lambda x: (x + 1, lax.lgamma(x)))(x)[0]

    assert_close(export.to_torch(Function(apply, W, X))(torch.tensor(X)), X + 1)


def test_a_loop_that_unrolls_too_far_is_refused(monkeypatch):
    monkeypatch.setattr(translation, "MAX_EQUATIONS", 3000)
    assert_close(
        export.to_torch(Function(lambda w, x: lax.fori_loop(0, 1200, lambda _, x: -x, x), W, X))(torch.tensor(X)), X
    )
    with pytest.raises(UsageError, match="'scan' of 1,000,000 steps, which unroll to more than 3,000 operations"):
        export.to_torch(Function(lambda w, x: lax.fori_loop(0, 10**6, lambda _, x: -x, x), W, X))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((nn.Dense(2), {}, X), "the flax module Dense; pass its apply method"),
        (({}, jnp.dot, X), "apply is a dict, not a function"),
        ((jnp.dot, W), "needs an example"),
        ((jnp.dot, W, X, True), r"examples\[1\] is a bool"),
        ((jnp.dot, W, {"key": jax.random.key(0)}), r"examples\[0\]\['key'\] is key<fry>\[\]"),
        ((jnp.dot, W, torch.zeros(7, 4)), "an input must be a NumPy or JAX array"),
        ((jnp.dot, W, X, X.T), r"examples\[1\] has shape \(4, 7\), but the first axis of every input is the batch"),
        ((jnp.dot, W, X[:0]), "one or more rows"),
        ((jnp.dot, W, X.astype(np.complex64)), "is complex64, which cannot be exported"),
        (
            (lambda w, x: x.reshape(len(x), 2, 2), W, X),
            r"runs on the examples, but not on a batch of any size.*x.shape\[0\]",
        ),
        ((lambda w, x: x.reshape(7, 4), W, X), r"'reshape' from \(batch, 4\) to \(7, 4\), which fits only one"),
        ((lambda w, x: None, W, X), "returns no array"),
    ],
)
def test_bad_arguments_are_refused(arguments, words):
    with pytest.raises(UsageError, match=words):
        export.to_torch(Function(*arguments))


def test_a_mistake_in_the_function_is_reported_as_jax_does():
    with pytest.raises(TypeError, match=r"\(7, 4\), \(4, 4\)"):
        export.to_torch(Function(lambda w, x: x + w, W, X))


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("f.pth", {}, "no suffix that a Function is saved with"),
        ("f.pt", {"format": "checkpoint"}, "Unknown format 'checkpoint'"),
        ("f.pt", {"target": "mlagents"}, "The mlagents target holds policies"),
        ("f.pt", {"observations": X}, "observations is for a policy"),
        ("", {}, "is a folder"),
    ],
)
def test_options_that_a_function_does_not_have_are_refused(name, options, words, tmp_path):
    with pytest.raises(UsageError, match=words):
        export.save(Function(lambda w, x: x @ w, W, X), tmp_path / name, **options)


def test_a_file_that_differs_from_jax_is_not_kept(tmp_path, monkeypatch):
    """The example of zeros, and the huge logit beside the wrong one, would each hide the mistake."""
    path = tmp_path / "f.onnx"
    source = Function(lambda w, x: jnp.sin(x @ w).at[:, 0].set(-1e9), W, np.zeros((1, 4), np.float32))
    before = export.save(source, path).path.read_bytes()
    monkeypatch.setitem(primitives.RULES, "sin", primitives.RULES["tanh"])
    with pytest.raises(UsageError, match="output differs from JAX's by .* was not written"):
        export.save(source, path)
    assert path.read_bytes() == before


def test_a_function_is_verified_only_within_its_domain(tmp_path):
    assert export.save(Function(lambda w, x: jnp.log(x).max(1), W, np.abs(X)), tmp_path / "f.onnx").difference < 1e-5


def test_a_file_describes_itself_and_is_no_policy(tmp_path):
    path = export.save(Function(lambda w, x: (x @ w).reshape(-1), W, X), tmp_path / "f.pt").path
    with zipfile.ZipFile(path) as archive:
        described = json.loads(archive.read("archive/extra/jaxrl.json"))
    assert (described["format_version"], described["target"]) == (1, "function")
    assert described["outputs"] == [{"name": "output", "dtype": "float32", "shape": ["4*batch"]}]
    with pytest.raises(UsageError, match="it holds a function, not a policy; open it with torch.jit.load"):
        export.load(path)
