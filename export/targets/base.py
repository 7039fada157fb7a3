"""The base class of the export targets."""

from collections.abc import Mapping
from typing import ClassVar, Generic, TypeVar

from jaxrl._base import UsageError
from jaxrl.core import TrainingParts
from jaxrl.policies import AnyPolicy

from ..description import Description, Models, Signature
from ..formats import checkpoint
from ..formats.checkpoint import Contents
from ..formats.onnx_graph import Graph, Session, Value
from ..layers import TargetModule
from ..verification import Inputs, Outputs
from .plain import graph as plain_graph

PolicyT = TypeVar("PolicyT", bound=AnyPolicy)
ModuleT = TypeVar("ModuleT", bound=TargetModule)


class Target(Generic[PolicyT, ModuleT]):
    """A policy in another library's form: a PyTorch module, a writer of its files and a reader of its checkpoints.

    In this package, "the original" means that library. The module and the writer take a policy that `adapt` has
    returned.

    Attributes:
        suffixes: the format that each file suffix stands for.
        key_prefixes: the beginnings of keys that occur only in this target's checkpoints.
        hints: the settings that its checkpoints may not record, which the user then passes to `export.load`.
        q_formats: the formats that store a policy's `q_function`, where "module" means `to_torch`. For any other
            format, `adapt` gets the policy without it.
    """

    suffixes: ClassVar[Mapping[str, str]] = {".pt": "checkpoint", ".pth": "checkpoint", ".onnx": "onnx"}
    opset: ClassVar[int] = 17
    key_prefixes: ClassVar[tuple[str, ...]] = ()
    hints: ClassVar[tuple[str, ...]] = ()
    q_formats: ClassVar[tuple[str, ...]] = ()

    def adapt(self, policy: PolicyT, parts: TrainingParts) -> PolicyT:
        """Rewrite the policy into the form that the target needs, without changing how it acts."""
        return policy

    # The module.

    def module(self, policy: PolicyT) -> ModuleT:
        raise NotImplementedError

    def signature(self, policy: PolicyT) -> Signature:
        """Return the inputs and outputs of the module's `forward`."""
        return self.onnx_signature(policy)

    def run(self, module: ModuleT, policy: PolicyT, team: list[Inputs]) -> list[Outputs]:
        """Run the module, or its compiled copy, on one step of every agent, for verification."""
        return [self.run_one(module, policy, *team)]

    def run_one(self, module: ModuleT, policy: PolicyT, inputs: Inputs) -> Outputs:
        """Do the work of `run` for a target that holds one agent."""
        raise NotImplementedError

    # The writer. Unless the original has an ONNX graph, the graph is that of the torch target.

    def details(self, policy: PolicyT) -> Mapping[str, object]:
        """Return what the description stores beside the model. An entry named like a hint replaces that hint."""
        return {}

    def write(self, policy: PolicyT, parts: TrainingParts, text: str) -> bytes:
        """Return the bytes of the checkpoint, with the description `text`."""
        return checkpoint.write(self.contents(policy, parts), text)

    def companions(self, policy: PolicyT, parts: TrainingParts) -> Mapping[str, bytes | None]:
        """Return the files that the original needs beside the checkpoint, by what their names add to its stem.

        A file that this policy does not need is None.
        """
        return {}

    def contents(self, policy: PolicyT, parts: TrainingParts) -> Contents:
        """Return what `write` passes to `torch.save`. By default it is the module's state_dict."""
        return {key: tensor.numpy() for key, tensor in self.module(policy).state_dict().items()}

    def onnx_signature(self, policy: PolicyT) -> Signature:
        return plain_graph.signature(policy)

    def build_onnx(self, graph: Graph, policy: PolicyT) -> list[Value]:
        """Add the nodes, and return the value of each output."""
        return plain_graph.build(graph, policy)

    def run_onnx(self, session: Session, policy: PolicyT, team: list[Inputs]) -> list[Outputs]:
        """Run the ONNX file on one step of every agent, for verification."""
        return plain_graph.run(session, policy, team)

    # The reader.

    def recognises(self, contents: Contents) -> bool:
        return any(str(key).startswith(self.key_prefixes) for key in contents)

    def infer(self, contents: Contents, hints: Mapping[str, object]) -> Models:
        """Work out the spaces and the network of a checkpoint that has no description."""
        raise UsageError("it has lost the description that export.save gave it")

    def read(self, contents: Contents, description: Description) -> PolicyT:
        """Read the policy in a checkpoint."""
        raise NotImplementedError


def missing_hint(what: str, *choices: str) -> UsageError:
    return UsageError(f"it does not say {what}; give the hint {' or '.join(choices)}")
