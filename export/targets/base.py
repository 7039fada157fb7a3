"""What a target consists of."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

from jaxrl._base.errors import UsageError
from jaxrl.core.training_parts import TrainingParts

from ..description import Description, Models, Port
from ..formats import checkpoint
from ..formats.onnx_graph import Graph, Value
from ..layers import Exported
from ..verification import Inputs, Outputs, Probe
from .plain import graph as plain_graph


class Target:
    """Names, signatures and a file layout. Every method but `adapt` takes a policy that has been through it.

    Attributes:
        suffixes: the format that each file suffix stands for.
        hints: the names of what its checkpoints may leave unsaid.
    """

    suffixes: ClassVar[Mapping[str, str]] = {".pt": "checkpoint", ".pth": "checkpoint", ".onnx": "onnx"}
    hints: ClassVar[tuple[str, ...]] = ()
    opset: ClassVar[int] = 17

    def adapt(self, policy: Any, parts: TrainingParts) -> Any:
        """The same behaviour in the form that the target has."""
        return policy

    def details(self, policy: Any) -> dict[str, Any]:
        """What the description keeps beside the model. Entries named as hints answer them."""
        return {}

    def module(self, policy: Any) -> Exported:
        raise NotImplementedError

    def probe(self, module: Any, policy: Any) -> Probe:
        """The way to run the module, eager or scripted, for verification."""
        return lambda team: [self.outputs(module, policy, *team)]

    def outputs(self, module: Any, policy: Any, inputs: Inputs) -> Outputs:
        """`probe` for a target of one agent."""
        raise NotImplementedError

    def signature(self, policy: Any) -> tuple[list[Port], list[Port]]:
        """The inputs and outputs of the module's `forward`."""
        return self.ports(policy)

    def ports(self, policy: Any) -> tuple[list[Port], list[Port]]:
        """The inputs and outputs of the ONNX graph. Unless the original has one, it is that of the torch target."""
        return plain_graph.ports(policy)

    def graph(self, graph: Graph, policy: Any) -> list[Value]:
        """Add the nodes, and return the value of each output."""
        return plain_graph.build(graph, policy)

    def probe_graph(self, run: Callable[..., dict[str, np.ndarray]], policy: Any) -> Probe:
        return plain_graph.probe(run, policy)

    def write(self, policy: Any, parts: TrainingParts, original: Any, text: str) -> bytes:
        """The checkpoint, with the description `text` in it."""
        return checkpoint.write(self.contents(policy, parts, original), text)

    def contents(self, policy: Any, parts: TrainingParts, original: Any) -> Mapping[str, Any]:
        """What `torch.save` gets. `parts` belong to `original`, which is `policy` before `adapt`."""
        raise NotImplementedError

    def recognises(self, contents: Any) -> bool:
        return False

    def infer(self, contents: Any, **hints: Any) -> Models:
        """The spaces and the network of a checkpoint that has no description."""
        raise UsageError("it has lost the description that export.save gave it")

    def read(self, contents: Any, description: Description) -> Any:
        """The policy in a checkpoint."""
        raise NotImplementedError


def missing_hint(what: str, *choices: str) -> UsageError:
    return UsageError(f"it does not say {what}; give the hint {' or '.join(choices)}")
