"""Finding what the `forward` of a TorchScript file computes, by reading its source without running it.

The names of the classes are not enough, since a `forward` may also scale or clip. So the input is followed through the
source, and anything but a single chain of operations on it is refused.
"""

import ast
import re
import zipfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxrl._base import UsageError

from . import archive, pickles
from .pickles import Array, Stub

MAX_SOURCE_BYTES = 2**20
MAX_EXPRESSIONS = 50_000
_PYTORCH = ("torch", "__torch__.torch.nn.functional")
_RECURRENT = "__torch__.torch.nn.modules.rnn."


class Step(NamedTuple):
    """One PyTorch operation on the input, with its other arguments.

    For "rnn", that is an LSTM's or a GRU's state_dict.
    """

    name: str
    arguments: tuple[Any, ...]


class _Flow(NamedTuple):
    """The input tensor after some steps."""

    steps: tuple[Step, ...] = ()


class _Function(NamedTuple):
    """A dotted name, such as `torch.tanh`, or a method of `owner`."""

    name: str
    owner: Stub | None = None


class _NextState(NamedTuple):
    """The next state of a recurrent layer that read its state from `buffer`."""

    buffer: np.ndarray


def read(file: zipfile.ZipFile) -> tuple[tuple[Step, ...], list[str]]:
    """Return the steps from the only input to the only output, and the names of the weights that they do not use."""
    root, reader = pickles.load_torch(file), _Reader(file)
    result = reader.method(root, "forward", [_Flow()], 0)
    if not isinstance(result, _Flow) or reader.unsaved:
        raise refusal("does not return one tensor, or does not store its next memory")
    return result.steps, [name for name, array in _weights(root, "", set()) if id(array) not in reader.used]


def _weights(module: Stub, prefix: str, seen: set[int]) -> Iterator[tuple[str, np.ndarray]]:
    seen.add(id(module))
    for name, part in module.state.items() if isinstance(module.state, dict) else ():
        if isinstance(part, Stub) and id(part) not in seen:
            yield from _weights(part, f"{prefix}{name}.", seen)
        elif isinstance(part, Array) and name.startswith("weight"):
            yield f"{prefix}{name}", part.values


def refusal(problem: str) -> UsageError:
    return UsageError(
        f"it is TorchScript, which is code and is never run here, and it {problem}; load the checkpoint instead"
    )


class _Reader:
    """Evaluates TorchScript source symbolically, to a `_Flow`, a module, an array, a `_Function` or a plain value."""

    def __init__(self, file: zipfile.ZipFile) -> None:
        self.used: set[int] = set()
        self.unsaved: set[int] = set()
        self._file, self._expressions, self._bytes = file, 0, 0
        self._sources: dict[str, list[ast.stmt]] = {}

    def method(self, module: Stub, name: str, arguments: list[Any], depth: int) -> Any:
        """Evaluate the method `name` of `module`."""
        if module.name.startswith(_RECURRENT) and module.name.endswith((".LSTM", ".GRU")):
            return self._recurrent(module, *arguments)
        method = next(x for x in self._class(module.name).body if isinstance(x, ast.FunctionDef) and x.name == name)
        names = [argument.arg for argument in method.args.args]
        if depth > archive.MAX_DEPTH or len(names) != 1 + len(arguments):
            raise refusal("takes more than the observation, or is nested too deeply")
        return self._block(method.body, dict(zip(names, [module, *arguments], strict=True)), depth + 1)

    def _class(self, name: str) -> ast.ClassDef:
        path, _, own = name.rpartition(".")
        if path not in self._sources:
            entry = self._file.getinfo(archive.find(self._file, f"code/{path.replace('.', '/')}.py") or path)
            self._bytes += entry.file_size
            if self._bytes > MAX_SOURCE_BYTES:
                raise refusal(f"has more than {MAX_SOURCE_BYTES:,} bytes of source")
            self._sources[path] = ast.parse(self._file.read(entry)).body
        found = next(x for x in self._sources[path] if isinstance(x, ast.ClassDef) and x.name == own)
        if any(isinstance(x, ast.Assign) and ast.unparse(x.targets[0]).endswith("_hooks__") for x in found.body):
            raise refusal("has hooks")
        return found

    def _block(self, statements: list[ast.stmt], names: dict[str, Any], depth: int) -> Any:
        for statement in statements:
            match statement:
                case ast.Return(value=ast.expr() as value):
                    return self._value(value, names, depth)
                case ast.Assign(targets=[ast.Name(id=name)], value=value):
                    names[name] = self._value(value, names, depth)
                case ast.Assign(targets=[ast.Tuple(elts=targets)], value=value) if isinstance(
                    items := self._value(value, names, depth), list
                ):
                    names |= zip(map(ast.unparse, targets), items, strict=True)
                case ast.If(test=test) if isinstance(taken := self._value(test, names, depth), bool):
                    if (result := self._block(statement.body if taken else statement.orelse, names, depth)) is not None:
                        return result
                case ast.Pass():
                    pass
                case _:
                    raise refusal(f"has {ast.unparse(statement)[:60]!r}")
        return None

    def _value(self, node: ast.expr, names: dict[str, Any], depth: int) -> Any:
        self._expressions += 1
        if self._expressions > MAX_EXPRESSIONS:
            raise refusal(f"has more than {MAX_EXPRESSIONS:,} expressions")
        match node:
            case ast.Constant() | ast.UnaryOp(operand=ast.Constant()):
                return ast.literal_eval(node)
            case ast.Name(id=name):
                return names.get(name, _Function(name))
            case ast.Tuple(elts=items) | ast.List(elts=items):
                return [self._value(item, names, depth) for item in items]
            case ast.Subscript(slice=ast.Constant(value=int(index))):
                parts = self._value(node.value, names, depth)
                if isinstance(parts, list):
                    return parts[index]
            case ast.Attribute(value=owner, attr=name):
                return self._attribute(self._value(owner, names, depth), name)
            case ast.Call() if isinstance(function := self._value(node.func, names, depth), _Function):
                given = [self._value(x, names, depth) for x in (*node.args, *(each.value for each in node.keywords))]
                if function.owner is not None:
                    return self.method(function.owner, function.name, given, depth)
                if function.name == "getattr":
                    return self._attribute(*given)
                package, _, name = re.sub(r"\.___torch_mangle_\d+", "", function.name).rpartition(".")
                if package in _PYTORCH and (result := self._operation(name, given)) is not None:
                    return result
        raise refusal(f"has {ast.unparse(node)[:60]!r}")

    def _attribute(self, owner: object, name: str) -> Any:
        if isinstance(owner, _Function):
            return _Function(f"{owner.name}.{name}")
        if not isinstance(owner, Stub):
            raise refusal(f"uses the attribute {name!r} of a tensor")
        if name == "training":  # A module that was saved in training mode is read as it acts after `eval()`.
            return False
        part = owner.state.get(name, _Function(name, owner))
        if isinstance(part, Array):
            self.used.add(id(part.values))
            return part.values
        return part

    def _operation(self, name: str, arguments: list[Any]) -> Any:
        """Evaluate `torch.name(*arguments)`. The result is None if the operation is not understood."""
        match name, arguments:
            case ("squeeze" | "unsqueeze", [_Flow() as same, 0]) | ("slice", [same] | [same, -1]):
                return same
            case "add", [np.ndarray() as array, float(number)] if array.size <= MAX_SOURCE_BYTES // 16:
                return array.astype(np.float64) + number
            case "copy_", [buffer, _NextState(buffer=source)] if buffer is source:
                self.unsaved.discard(id(buffer))
                return buffer
            case "add" | "mul", [np.ndarray() | float() as other, _Flow(steps=steps)]:
                return _Flow((*steps, Step(name, (other,))))
            # In-place operations are refused, since they would also change other variables.
            case _, [_Flow(steps=steps), *others] if not name.endswith("_") and _Flow not in map(type, others):
                return _Flow((*steps, Step(name, tuple(others))))
        return None

    def _recurrent(self, module: Stub, flow: _Flow, state: Any = None) -> list[Any]:
        buffers = state if isinstance(state, list) else [state]
        if not all(isinstance(buffer, np.ndarray) for buffer in buffers):
            raise refusal("does not keep its memory in buffers")
        self.unsaved |= set(map(id, buffers))
        layer = {name: self._attribute(module, name) for name, x in module.state.items() if isinstance(x, Array)}
        after = list(map(_NextState, buffers))
        return [_Flow((*flow.steps, Step("rnn", (layer,)))), after if isinstance(state, list) else after[0]]
