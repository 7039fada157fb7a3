"""The description that every exported file carries as JSON: its inputs, outputs, spaces and network."""

import collections
import json
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jaxrl
from jaxrl import spaces
from jaxrl._base import Json, UsageError, records
from jaxrl.networks import Model, custom
from jaxrl.policies import AnyPolicy, MultiAgentPolicy, Policy

FILE = "jaxrl.json"
FORMAT_VERSION = 1
FUNCTION = "function"
LIMITS = {
    "characters of description": 2**24,
    "levels of nesting": 32,
    "layers": 1024,
    "parts of spaces": 1024,
    "discrete branches": 1024,
    "numbers in its spaces": 2**23,
}
"""The most that a file may declare, summed over its agents. Past these, even working out the shapes is slow."""

Models = Model | dict[str, Model]
"""The architecture of a policy: one model, or a dict with a model for each agent."""


class TensorSpec(NamedTuple):
    """An input or an output of a file. An axis named "batch" may have any size."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]

    @classmethod
    def batch(cls, name: str, *shape: int, dtype: str = "float32") -> "TensorSpec":
        return cls(name, dtype, ("batch", *shape))


Signature = tuple[list[TensorSpec], list[TensorSpec]]
"""The inputs and the outputs."""


class Description(NamedTuple):
    """What a file says about itself. `details` holds whatever else the target needs to read it, such as hints."""

    target: str
    models: Models
    details: dict[str, Json]

    @property
    def model(self) -> Model:
        """The model, for a target that holds only one agent."""
        if not isinstance(self.models, Model):
            raise UsageError(f"it describes several agents, but a {self.target} checkpoint holds only one")
        return self.models

    @property
    def team(self) -> list[Model]:
        """The model of each agent. A single agent is a team of one."""
        return [self.models] if isinstance(self.models, Model) else list(self.models.values())

    def combine(self, policies: Sequence[Policy]) -> AnyPolicy:
        """Join one policy for each model of `team` into the file's policy."""
        return policies[0] if isinstance(self.models, Model) else MultiAgentPolicy(tuple(self.models), tuple(policies))


def write(target: str, policy: AnyPolicy, signature: Signature, details: Mapping[str, object]) -> str:
    """Return the description of a policy as JSON."""
    models = policy.model if isinstance(policy, Policy) else {name: policy[name].model for name in policy}
    return _text(target, signature, model=records.encode(models, {}, ""), details=records.encode(details, {}, ""))


def write_function(signature: Signature) -> str:
    """Return the description of a traced function, which has no spaces and no network."""
    return _text(FUNCTION, signature)


def _text(target: str, signature: Signature, **rest: Json) -> str:
    inputs, outputs = ([spec._asdict() for spec in side] for side in signature)
    head = {"format_version": FORMAT_VERSION, "written_by": f"jaxrl {jaxrl.__version__}", "target": target}
    return json.dumps(head | {"inputs": inputs, "outputs": outputs} | rest, allow_nan=False)


def read(text: str | bytes) -> Description:
    """Parse a description, after checking its version and its `LIMITS`."""
    check_limits({"characters of description": len(text)})
    data = json.loads(text, object_hook=_with_stand_in)
    if data["format_version"] != FORMAT_VERSION:
        raise UsageError(
            f"it has format version {data['format_version']}, and this release reads {FORMAT_VERSION}; upgrade jaxrl"
        )
    if data["target"] == FUNCTION:
        raise UsageError("it holds a function, not a policy; open it with torch.jit.load")
    counts: collections.Counter[str] = collections.Counter()
    _count(data, 0, False, counts)
    check_limits(counts)
    described = Description(data["target"], records.decode(data["model"], {}), records.decode(data["details"], {}))
    for model in described.team:
        for space in (model.observation_space, model.action_space):
            spaces.to_gymnasium(space)  # Gymnasium refuses bounds, sizes and dtypes that make no sense.
    return described


def _with_stand_in(record: Json) -> Json:
    """Put a stand-in in place of a user's own flax body. The body is code, so a file has only its name and settings."""
    if record.get("type") == "network" and record.get("body") is not None:
        return record | {"body": custom.StandIn(json.dumps(record["body"]))}
    return record


def check_limits(counts: Mapping[str, int]) -> None:
    for name, count in counts.items():
        if count > LIMITS[name]:
            raise UsageError(f"it has {count:,} {name}, and the limit is {LIMITS[name]:,}")


def _count(data: Json, depth: int, in_actions: bool, counts: collections.Counter[str]) -> None:
    """Add the layers, spaces and branches that `data` declares to `counts`, before anything is built from it."""
    if not isinstance(data, dict | list):
        return
    check_limits({"levels of nesting": depth})
    record = data if isinstance(data, dict) else {}
    match record.get("type"):
        case "network":
            counts["layers"] += len(record["hidden"]) + len(record["critic_hidden"] or ())
            counts["layers"] += record.get("memory_layers", 1) if record["memory_size"] else 0
        case "box" | "discrete":
            counts["parts of spaces"] += 1
            counts["numbers in its spaces"] += int(min(math.prod(map(math.fabs, record["shape"])), 1e30))
            counts["discrete branches"] += len(record.get("sizes", ())) if in_actions else 0
        case str(kind) if kind not in ("model", "dict_space", "tuple_space", "dict", "float"):
            raise UsageError(f"its description has a {kind[:40]!r}, which no export writes")
    for key, part in data.items() if isinstance(data, dict) else enumerate(data):
        _count(part, depth + 1, in_actions or key == "action_space", counts)
