"""A `Program` as a PyTorch module, whose `forward` is generated Python that TorchScript can compile."""

import functools
import hashlib
import keyword
import linecache
import re
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from jaxrl._base import PyTree

from .. import layers
from . import trees
from .program import BATCH, Node, Path, Program

_RENAMED = {
    **{f"arc{name[1:]}": name for name in ("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh")},
    **{"equal": "eq", "not_equal": "ne", "less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge"},
    **{"subtract": "sub", "multiply": "mul", "divide": "div", "negative": "neg", "power": "pow", "rint": "round"},
}
_TEMPLATES = {
    "size": "torch.full([], {size}, dtype=torch.int64, device={device})",
    "arange": "torch.arange({shape[0]}, device={device})",
    "cast": "{0}.to({dtype})",
    "detach": "{0}.detach()",
    "divide_towards_zero": "torch.div({0}, {1}, rounding_mode='trunc')",
    "affine": "torch.addmm({2}, {0}, {1})",
    "sum": "{0}.sum({axes}{whole})",
    "max": "{0}.amax({axes})",
    "min": "{0}.amin({axes})",
    "argmax": "{0}.argmax({axis})",
    "argmin": "{0}.argmin({axis})",
    "cumsum": "{0}.cumsum({axis}{whole})",
    "argsort": "torch.sort({0}, stable=True, dim={axis}, descending={descending})[1]",
    "expand": "{0}.expand({sizes})",
    "reshape": "{0}.reshape({sizes})",
    "transpose": "{0}.permute({order})",
    "concatenate": "torch.cat([{all}], {axis})",
    "take": "{0}.index_select({axis}, {1})",
    "take_along_axis": "{0}.gather({axis}, {1})",
    "convolution": "torch.conv{spatial}d({0}, {1}, None, {strides}, {padding}, {dilations}, {groups})",
}
_VIEWS = ("cast", "detach", "expand", "reshape", "slice", "transpose")
_TAKEN = {*dir(nn.Module()), *dir(torch.fx.GraphModule), "code_with_constants", "inlined_graph", "graph_for", "save"}
"""Names that a parameter cannot have: the attributes of scripted or exported modules, and TorchScript's keywords."""
_TAKEN |= {"define", "original_name", "meta", "range_constraints", "example_inputs", "Ellipsis", "NoneType"}
"""What a module has, once it is scripted or exported, or what TorchScript reads as a keyword."""


class TracedModule(layers.TargetModule):
    """A JAX function in PyTorch's own operations. `source` is the code of its `forward`."""

    python_only = ("source",)
    source: typing.ClassVar[str]

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (self.source,), vars(self)  # Its class has no name that pickle could import.


def build(program: Program) -> TracedModule:
    keys = parameter_keys([path for path, _ in program.parameters])
    source, constants = _source(program, keys)
    module = _blank(source)
    for key, (_, array) in zip(keys, program.parameters, strict=True):
        *parents, name = key.split(".")
        owner: nn.Module = module
        for parent in parents:
            if not hasattr(owner, parent):
                owner.add_module(parent, nn.Module())
            owner = getattr(owner, parent)
        owner.register_parameter(name, nn.Parameter(layers.tensor(array), requires_grad=array.dtype.kind == "f"))
    layers.register_constants(module, **constants)
    return module.eval()


def parameter_keys(paths: Sequence[Path]) -> list[str]:
    """Return each parameter's key in the state_dict, which is its path joined by dots.

    The keys appear in generated code, so each part is made a safe name. `a-b` becomes `a_b`. A keyword, such as the
    layer `if` of flax's LSTM cell, becomes `if_`, and an attribute of every module, such as `training`, becomes
    `training_`.
    """
    given: dict[Path | int, str] = {}
    used: set[str] = set()
    for index, path in enumerate(paths):
        parts, prefix = ".".join(path).split("."), ""
        for depth, part in enumerate(parts, 1):
            place = index if depth == len(parts) else tuple(parts[:depth])
            if place not in given:
                name = re.sub(r"\W", "_", part, flags=re.ASCII) or "_"
                while keyword.iskeyword(name) or _is_taken(prefix, name) or prefix + name in used:
                    name += "_"
                given[place] = prefix + name
                used.add(prefix + name)
            prefix = given[place] + "."
    return [given[index] for index in range(len(paths))]


def _is_taken(prefix: str, name: str) -> bool:
    return name in _TAKEN or (
        not prefix and bool(re.fullmatch(r"fixed_\d+", name) or name in [*dir(TracedModule), "source"])
    )


def _blank(source: str) -> TracedModule:
    return _class_with(source)()


@functools.lru_cache(maxsize=64)
def _class_with(source: str) -> type[TracedModule]:
    file = f"<traced {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)  # TorchScript reads it there.
    scope = {"torch": torch, "Tensor": torch.Tensor, "__name__": __name__}
    scope |= {name: getattr(typing, name) for name in ("Any", "Dict", "List", "Tuple")}
    exec(compile(source, file, "exec"), scope)
    return type("Traced", (TracedModule,), {"forward": scope["forward"], "source": source})


def _source(program: Program, keys: Sequence[str]) -> tuple[str, dict[str, np.ndarray]]:
    """Return the source of `forward`, and the constants that it reads."""
    names: dict[Node, str] = {}
    lines = [line for k, tree in enumerate(program.input_tree) for line in _unpack(tree, f"input_{k}", program, names)]
    first = names[program.inputs[0]]
    lines.append(f"{BATCH} = {first}.size(0)")
    for node in program.inputs:
        name, shape = names[node], _sizes(node)
        lines.append(f"if list({name}.shape) != {shape}:")
        lines.append(f"    raise ValueError('{name} has shape {{}}, but needs {shape}.'.format(list({name}.shape)))")

    constants: dict[tuple[Any, ...], tuple[str, np.ndarray]] = {}
    for node in program.nodes:
        if node.op == "parameter":
            names[node] = functools.reduce(_attribute, keys[node.settings["index"]].split("."), "self")
        elif node.op == "constant":
            value = node.settings["value"]
            number, _ = constants.setdefault((value.dtype, value.shape, value.tobytes()), (str(len(constants)), value))
            names[node] = f"self.fixed_{number}"
        elif node.op != "input":
            names[node] = f"x{len(names)}"
            lines.append(f"{names[node]} = {_expression(node, [names[x] for x in node.inputs], first)}")

    outputs = [names[node] + ".clone()" * _is_shared(node) for node in program.outputs]
    lines.append(f"return {_pack(program.output_tree, 'output', outputs, lines.append)}")
    arguments = ", ".join(f"input_{k}: {_type(tree)}" for k, tree in enumerate(program.input_tree))
    return "\n    ".join([f"def forward(self, {arguments}):", *lines]) + "\n", dict(constants.values())


def _expression(node: Node, inputs: list[str], first_input: str) -> str:
    settings, dtype = node.settings, f"torch.{node.dtype}"
    whole = "" if node.dtype.kind == "f" else f", dtype={dtype}"  # PyTorch would sum whole numbers to int64.
    match node.op:
        case "slice":
            step = f":{settings['step']}" if settings["step"] != 1 else ""
            return f"{inputs[0]}[{':, ' * settings['axis']}{settings['start']}:{settings['stop']}{step}]"
        case "prod":
            return inputs[0] + "".join(f".prod({axis}{whole})" for axis in reversed(settings["axes"]))
        case "scatter":
            return f"{inputs[0]}.scatter{'_add' * (settings['how'] == 'add')}(0, {inputs[1]}, {inputs[2]})"
    template = _TEMPLATES.get(node.op, f"torch.{_RENAMED.get(node.op, node.op)}({{all}})")
    general = {"all": ", ".join(inputs), "device": f"{first_input}.device", "dtype": dtype, "whole": whole}
    return template.format(*inputs, **settings, **general, shape=node.shape, sizes=_sizes(node), spatial=node.ndim - 2)


def _sizes(node: Node) -> str:
    return f"[{', '.join(map(str, node.shape))}]"


def _attribute(owner: str, name: str) -> str:
    return f"{owner}.{name}" if name.isidentifier() else f"getattr({owner}, {name!r})"


def _is_shared(node: Node) -> bool:
    """Whether this output shares memory with an input, the module or itself, so that it must be cloned."""
    while node.op in _VIEWS and node.op != "expand":
        node = node.inputs[0]
    return node.op in ("expand", "input", "parameter", "constant")


def _unpack(tree: PyTree, name: str, program: Program, names: dict[Node, str]) -> Iterator[str]:
    """Yield lines that assign each leaf of the argument `name` to a variable, and record the variables in `names`."""
    if isinstance(tree, int):
        names[program.inputs[tree]] = name
        return
    for index, (key, part) in enumerate(trees.items(tree or ())):
        if part is not None:
            yield f"{name}_{index} = {name}[{key!r}]"
            if _type(tree).endswith(", Any]") and isinstance(tree, dict):
                yield "if torch.jit.is_scripting():"  # It learns the types in a mixed dict only from assertions.
                yield f"    assert torch.jit.isinstance({name}_{index}, {_type(part)})"
            yield from _unpack(part, f"{name}_{index}", program, names)


def _pack(tree: PyTree, name: str, outputs: Sequence[str], add_line: Callable[[str], None]) -> str:
    """Return an expression for the result. TorchScript needs each dict's type declared, so each dict gets a line."""
    if tree is None or isinstance(tree, int):
        return "None" if tree is None else outputs[tree]
    parts = {key: _pack(part, f"{name}_{k}", outputs, add_line) for k, (key, part) in enumerate(trees.items(tree))}
    if isinstance(tree, Mapping):
        add_line(f"{name}: {_type(tree)} = {{{', '.join(f'{key!r}: {part}' for key, part in parts.items())}}}")
        return name
    joined = "".join(f"{part}, " for part in parts.values()).rstrip()
    return f"[{joined}]" if _type(tree).startswith("List") else f"({joined})"


def _type(tree: PyTree) -> str:
    """Return the TorchScript type of `tree`. A list of mixed types becomes a tuple."""
    if tree is None or isinstance(tree, int):
        return "None" if tree is None else "Tensor"
    parts = [_type(part) for _, part in trees.items(tree)]
    common = parts[0] if len(set(parts)) == 1 else None
    if isinstance(tree, dict):
        return f"Dict[{type(next(iter(tree), '')).__name__}, {common or 'Any'}]"
    return f"List[{common}]" if common and isinstance(tree, list) else f"Tuple[{', '.join(parts) or '()'}]"
