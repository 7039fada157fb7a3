"""Building an ONNX graph node by node, and running the file."""

import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper

import jaxrl

from .. import description
from ..description import Signature, TensorSpec

Value = str
"""The name of a tensor in the graph."""

Session = Callable[[Mapping[str, np.ndarray]], dict[str, np.ndarray]]
"""Runs a file on inputs by name, and gives its outputs by name."""

HEAD_PREFIX = "head/"
"""The prefix of the intermediate tensors that verification reads."""

_IR_VERSIONS = {9: 4, 17: 8}


class Graph:
    """An ONNX graph under construction. `graph("Add", value, array)` adds a node and returns its output.

    Args:
        defaults: whether an optional input gets a default. Some runtimes, such as Unity's Sentis, treat such an input
            as a constant.
        reserved: names that `initializer` must not use.
    """

    def __init__(self, opset: int, defaults: bool = True, reserved: Iterable[str] = ()) -> None:
        self.opset, self._has_defaults, self._reserved = opset, defaults, set(reserved)
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []

    def __call__(self, operator: str, *inputs: ArrayLike, name: str | None = None, **attributes: object) -> Value:
        return self.node(operator, inputs, [name or f"node_{len(self._nodes)}"], **attributes)[0]

    def node(self, operator: str, inputs: Sequence[ArrayLike], outputs: list[Value], **attributes: Any) -> list[Value]:
        values = [item if isinstance(item, str) else self.constant(item) for item in inputs]
        self._nodes.append(helper.make_node(operator, values, outputs, f"{operator}_{len(self._nodes)}", **attributes))
        return outputs

    def constant(self, values: ArrayLike, name: str | None = None) -> Value:
        """Add a constant, as int64 if it holds integers and as float32 otherwise."""
        array = np.asarray(values)
        array = np.asarray(array, np.int64 if array.dtype.kind == "i" else np.float32, order="C")
        return self._stored(array, name)

    def initializer(self, array: np.ndarray, name: str | None = None) -> Value:
        """Add `array` in its own dtype. If `name` is taken, underscores are appended to it."""
        if name is not None:
            while name in self._reserved or re.fullmatch(r"((node|constant)_\d+(\.\d)?)?", name):
                name += "_"
            self._reserved.add(name)
        return self._stored(array, name)

    def _stored(self, array: np.ndarray, name: str | None) -> Value:
        self._constants.append(numpy_helper.from_array(array, name or f"constant_{len(self._constants)}"))
        return self._constants[-1].name

    def several(self, count: int, operator: str, *inputs: ArrayLike, **attributes: object) -> list[Value]:
        """Add a node with `count` outputs."""
        return self.node(operator, inputs, [f"node_{len(self._nodes)}.{k}" for k in range(count)], **attributes)

    def optional_input(self, name: Value, default: ArrayLike) -> Value:
        """Refer to the input `name`, which has the value `default` if the caller or the signature leaves it out."""
        return self.constant(default, name) if self._has_defaults else name

    def cast(self, value: Value, dtype: str) -> Value:
        return self("Cast", value, to=element_type(dtype))

    def reshape(self, value: Value, *shape: int) -> Value:
        return self("Reshape", value, np.array(shape, np.int64))

    def join(self, values: Sequence[Value], axis: int = 1) -> Value:
        return values[0] if len(values) == 1 else self("Concat", *values, axis=axis)

    def split(self, value: Value, sizes: Sequence[int], axis: int = 1) -> list[Value]:
        edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        bounds = [{"starts": [start], "ends": [end], "axes": [axis]} for start, end in edges]
        return [value] if len(sizes) == 1 else [self._versioned("Slice", value, each) for each in bounds]

    def clip(self, value: Value, low: float, high: float) -> Value:
        return self._versioned("Clip", value, {"min": float(low), "max": float(high)})

    def serialize(self, signature: Signature, values: Sequence[Value], text: str) -> bytes:
        """Return the ONNX file, with `values` as the outputs of `signature` and `text` as its description."""
        inputs, outputs = signature
        for spec, value in zip(outputs, values, strict=True):
            self("Identity", value, name=spec.name)

        def declared(specs: Sequence[TensorSpec]) -> list[onnx.ValueInfoProto]:
            return [helper.make_tensor_value_info(spec.name, element_type(spec.dtype), spec.shape) for spec in specs]

        model = helper.make_model(
            helper.make_graph(self._nodes, "policy", declared(inputs), declared(outputs), self._constants),
            opset_imports=[helper.make_opsetid("", self.opset)],
            ir_version=_IR_VERSIONS[self.opset],
            producer_name="jaxrl",
            producer_version=jaxrl.__version__,
        )
        helper.set_model_props(model, {description.FILE: text})
        return model.SerializeToString()

    def _versioned(self, operator: str, value: Value, settings: dict[str, Any]) -> Value:
        """Add an operator whose `settings` are attributes in opset 9 and inputs in later ones."""
        return self(operator, value, **settings) if self.opset == 9 else self(operator, value, *settings.values())


def reload(data: bytes) -> Session:
    """Open the file for verification. The network's heads become extra outputs, and Gaussian noise becomes zero."""
    model = onnx.load_from_string(data)
    onnx.checker.check_model(model)
    for node in model.graph.node:
        if node.output[0].startswith(HEAD_PREFIX):
            model.graph.output.append(helper.make_empty_tensor_value_info(node.output[0]))
        if node.op_type == "RandomNormalLike":
            node.CopyFrom(helper.make_node("Sub", [node.input[0]] * 2, node.output))
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(None, dict(feeds)), strict=True))


def path_part(key: str) -> str:
    """Return what `key` adds to the name of an input or output.

    Dots are escaped, so that every path has its own name.
    """
    return "." + key.replace("\\", "\\\\").replace(".", "\\.")


def element_type(dtype: str) -> int:
    """Return ONNX's code for a NumPy dtype."""
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
