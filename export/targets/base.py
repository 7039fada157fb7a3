"""What a target consists of."""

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
    """Another library's form of a policy: a PyTorch module, a writer of its files and a reader of its checkpoints.

    The module and the writer take a policy that `adapt` has returned.

    Attributes:
        suffixes: the format that each file suffix stands for.
        key_prefixes: how the keys start that only this target's checkpoints have.
        hints: the names of the settings that its checkpoints may lack, which the user then gives.
        q_formats: those in which it has room for a policy's `q_function`, with "module" for `to_torch`. For any other
            the policy comes without one.
    """

    suffixes: ClassVar[Mapping[str, str]] = {".pt": "checkpoint", ".pth": "checkpoint", ".onnx": "onnx"}
    opset: ClassVar[int] = 17
    key_prefixes: ClassVar[tuple[str, ...]] = ()
    hints: ClassVar[tuple[str, ...]] = ()
    q_formats: ClassVar[tuple[str, ...]] = ()

    def adapt(self, policy: PolicyT, parts: TrainingParts) -> PolicyT:
        """The same behaviour in the form that the target has."""
        return policy

    # The module.

    def module(self, policy: PolicyT) -> ModuleT:
        raise NotImplementedError

    def signature(self, policy: PolicyT) -> Signature:
        """The inputs and outputs of the module's `forward`."""
        return self.onnx_signature(policy)

    def run(self, module: ModuleT, policy: PolicyT, team: list[Inputs]) -> list[Outputs]:
        """Run the module, or its compiled copy, on one step of every agent, for verification."""
        return [self.run_one(module, policy, *team)]

    def run_one(self, module: ModuleT, policy: PolicyT, inputs: Inputs) -> Outputs:
        """`run` for a target of one agent."""
        raise NotImplementedError

    # The writer. Unless the original has an ONNX graph, the graph is that of the torch target.

    def details(self, policy: PolicyT) -> Mapping[str, object]:
        """What the description keeps beside the model. An entry with the name of a hint makes that hint needless."""
        return {}

    def write(self, policy: PolicyT, parts: TrainingParts, text: str) -> bytes:
        """The checkpoint, with the description `text`."""
        return checkpoint.write(self.contents(policy, parts), text)

    def companions(self, policy: PolicyT, parts: TrainingParts) -> Mapping[str, bytes | None]:
        """The files that the original needs beside the checkpoint, by what their names add to its stem."""
        return {}

    def contents(self, policy: PolicyT, parts: TrainingParts) -> Contents:
        """What `write` gives to `torch.save`. By default it is the module's state_dict."""
        return {key: tensor.numpy() for key, tensor in self.module(policy).state_dict().items()}

    def onnx_signature(self, policy: PolicyT) -> Signature:
        return plain_graph.signature(policy)

    def build_onnx(self, graph: Graph, policy: PolicyT) -> list[Value]:
        """Add the nodes, and return the value of each output."""
        return plain_graph.build(graph, policy)

    def run_onnx(self, session: Session, policy: PolicyT, team: list[Inputs]) -> list[Outputs]:
        """As `run`, for the ONNX file."""
        return plain_graph.run(session, policy, team)

    # The reader.

    def recognises(self, contents: Contents) -> bool:
        return any(str(key).startswith(self.key_prefixes) for key in contents)

    def infer(self, contents: Contents, hints: Mapping[str, object]) -> Models:
        """The spaces and the network of a checkpoint that has no description."""
        raise UsageError("it has lost the description that export.save gave it")

    def read(self, contents: Contents, description: Description) -> PolicyT:
        """The policy in a checkpoint."""
        raise NotImplementedError


def missing_hint(what: str, *choices: str) -> UsageError:
    return UsageError(f"it does not say {what}; give the hint {' or '.join(choices)}")
