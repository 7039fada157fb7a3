"""A `Program` as nodes of an ONNX graph, in opset 17."""

import ast
import math
from collections.abc import Sequence

import numpy as np

from ..formats.onnx_graph import Graph, Value
from .program import Node, Program, Size

OPSET = 17

_OPERATORS = {
    **{name: name.title() for name in ("abs", "add", "ceil", "cos", "cosh", "erf", "exp", "floor", "log", "relu")},
    **{name: name.title() for name in ("sigmoid", "sign", "sin", "sinh", "sqrt", "tan", "tanh", "where")},
    **{f"arc{name}": f"A{name}" for name in ("cos", "cosh", "sin", "sinh", "tan", "tanh")},
    **{f"logical_{name}": name.title() for name in ("and", "or", "xor", "not")},
    **{"equal": "Equal", "less": "Less", "less_equal": "LessOrEqual", "greater": "Greater"},
    **{"greater_equal": "GreaterOrEqual", "isnan": "IsNaN", "maximum": "Max", "minimum": "Min", "negative": "Neg"},
    **{"subtract": "Sub", "multiply": "Mul", "divide": "Div", "divide_towards_zero": "Div", "power": "Pow"},
    **{"rint": "Round", "matmul": "MatMul", "affine": "Gemm", "detach": "Identity"},
}
_ARITHMETIC = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul"}
_NARROW = ("bool", "uint8", "int8", "int16")
_TAKE_ANY_DTYPE = ("cast", "concatenate", "detach", "expand", "reshape", "slice", "take", "transpose", "logical_")


def add(graph: Graph, program: Program, inputs: Sequence[Value], prefix: str = "") -> list[Value]:
    """Add the program's nodes, and return its outputs. Each parameter is named by `prefix` and its path."""
    writer = _Writer(graph, inputs[0])
    values = dict(zip(program.inputs, inputs, strict=True))
    for node in program.nodes:
        if node.op == "parameter":
            path, array = program.parameters[node.settings["index"]]
            values[node] = graph.initializer(array, prefix + ".".join(path))
        elif node.op != "input":
            values[node] = writer.widened(node, [values[x] for x in node.inputs])
    return [values[node] for node in program.outputs]


class _Writer:
    def __init__(self, graph: Graph, first_input: Value) -> None:
        self.graph, self.first_input = graph, first_input
        self.sizes: dict[str, Value] = {}

    def widened(self, node: Node, inputs: list[Value]) -> Value:
        """Write a node, computing in int32 if it has bool or small integer inputs, which few runtimes compute with."""
        first = int(node.op == "where")
        narrow = [k for k in range(first, len(inputs)) if node.inputs[k].dtype.name in _NARROW]
        if not narrow or node.op.startswith(_TAKE_ANY_DTYPE):
            return self.write(node, inputs)
        wide = [self.graph.cast(value, "int32") if k in narrow else value for k, value in enumerate(inputs)]
        return self.graph.cast(self.write(node, wide), node.dtype.name)

    def write(self, node: Node, inputs: list[Value]) -> Value:
        graph, settings, x = self.graph, node.settings, inputs[0] if inputs else ""
        match node.op:
            case "constant":
                return graph.initializer(settings["value"])
            case "size":
                return graph("Squeeze", self.vector(settings["size"]))
            case "arange":
                return graph("Range", 0, graph("Squeeze", self.vector(*node.shape)), 1)
            case "cast":
                return graph.cast(x, node.dtype.name)
            case "expand":
                return graph("Expand", x, self.vector(*node.shape))
            case "reshape":
                return self.reshape(x, node.shape)
            case "transpose":
                return graph("Transpose", x, perm=settings["order"])
            case "slice":
                return graph("Slice", x, *(self.vector(settings[key]) for key in ("start", "stop", "axis", "step")))
            case "concatenate":
                return graph.join(inputs, settings["axis"])
            case "take" | "take_along_axis":
                return graph("Gather" if node.op == "take" else "GatherElements", *inputs, axis=settings["axis"])
            case "scatter":
                return graph("ScatterElements", *inputs, reduction="add" if settings["how"] == "add" else "none")
            case "sum":
                return graph("ReduceSum", x, settings["axes"], keepdims=0)
            case "prod" | "max" | "min":
                return graph(f"Reduce{node.op.title()}", x, axes=settings["axes"], keepdims=0)
            case "cumsum":
                return graph("CumSum", x, settings["axis"])
            case "argmax" | "argmin":
                x = self.without_nan(node, x, math.inf if node.op == "argmax" else -math.inf)
                return graph(f"Arg{node.op[3:].title()}", x, axis=settings["axis"], keepdims=0)
            case "argsort":
                axis, x = settings["axis"], self.without_nan(node, x, math.inf)
                count = self.vector(node.shape[axis])
                return graph.several(2, "TopK", x, count, axis=axis, largest=int(settings["descending"]))[1]
            case "convolution":
                steps = {key: settings[key] for key in ("strides", "dilations")}
                return graph("Conv", *inputs, pads=settings["padding"] * 2, group=settings["groups"], **steps)
            case "fmod":
                return graph("Mod", *inputs, fmod=1)
        return graph(_OPERATORS[node.op], *inputs) if node.op in _OPERATORS else _composed(graph, node.op, *inputs)

    def without_nan(self, node: Node, x: Value, replacement: float) -> Value:
        """Replace NaNs, whose order ONNX leaves undefined. In JAX a NaN wins both argmax and argmin, and sorts last."""
        return self.graph("Where", self.graph("IsNaN", x), replacement, x) if node.inputs[0].dtype.kind == "f" else x

    def reshape(self, x: Value, shape: Sequence[Size]) -> Value:
        if sum(isinstance(size, str) for size in shape) == 1 and 0 not in shape:
            shape = [-1 if isinstance(size, str) else size for size in shape]
        return self.graph("Reshape", x, self.vector(*shape), allowzero=int(0 in shape))

    def vector(self, *sizes: Size) -> Value:
        """Return the sizes as an int64 vector."""
        if not any(isinstance(size, str) for size in sizes):
            return self.graph.constant(np.array(sizes, np.int64))
        return self.graph.join([self.size(str(size)) for size in sizes], axis=0)

    def size(self, text: str) -> Value:
        """Compute a polynomial in the batch size, such as "2*batch", as int64 [1]."""
        if text not in self.sizes:
            match ast.parse(text, mode="eval").body:
                case ast.BinOp(left, operator, right):
                    sides = (self.size(ast.unparse(side)) for side in (left, right))
                    self.sizes[text] = self.graph(_ARITHMETIC[type(operator)], *sides)
                case ast.UnaryOp(_, operand):
                    self.sizes[text] = self.graph("Neg", self.size(ast.unparse(operand)))
                case ast.Name():
                    self.sizes[text] = self.graph("Shape", self.first_input, end=1)
                case _:
                    self.sizes[text] = self.vector(int(text))
        return self.sizes[text]


def _composed(graph: Graph, op: str, x: Value, y: Value = "") -> Value:
    """Build an elementwise operation that ONNX lacks from those that it has."""
    match op:
        case "not_equal":
            return graph("Not", graph("Equal", x, y))
        case "isfinite":
            return graph("Less", graph("Abs", x), math.inf)
        case "rsqrt":
            return graph("Reciprocal", graph("Sqrt", x))
        case "erfc":
            return graph("Sub", 1.0, graph("Erf", x))
        case "expm1":  # tanh(x/2)·(eˣ + 1) keeps its digits near 0, where eˣ − 1 loses them.
            return graph("Mul", graph("Tanh", graph("Mul", x, 0.5)), graph("Add", graph("Exp", x), 1.0))
        case "log1p":  # x / (u − 1) makes up for the rounding of u = 1 + x (Goldberg 1991).
            rounded = graph("Add", x, 1.0)
            corrected = graph("Mul", graph("Log", rounded), graph("Div", x, graph("Sub", rounded, 1.0)))
            is_plain = graph("Or", graph("Equal", rounded, 1.0), graph("Equal", x, math.inf))
            return graph("Where", is_plain, x, corrected)
    assert op == "arctan2", op
    rise, run = x, y
    is_flat = graph("Equal", rise, 0.0)
    angle = graph("Atan", graph("Where", is_flat, rise, graph("Div", rise, run)))
    points_down, points_left = (graph("Less", graph("Add", v, graph("Reciprocal", v)), 0.0) for v in (rise, run))
    return graph("Add", angle, graph("Where", points_left, graph("Where", points_down, -math.pi, math.pi), 0.0))
