"""What every export says about itself: its inputs and outputs, its spaces and its network, as JSON."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jaxrl
from jaxrl import records
from jaxrl.errors import UsageError
from jaxrl.networks.model import Model
from jaxrl.policy import Policy

FILE = "jaxrl.json"
FORMAT_VERSION = 1
MOST_LAYERS = 256

Models = Model | dict[str, Model]
"""A policy without its arrays: a model, or one for each agent by name."""


class Port(NamedTuple):
    """An input or an output. The axis "batch" may have any size."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]


class Description(NamedTuple):
    """`details` has whatever else the target needs to read its file back, such as the values of its hints."""

    target: str
    models: Models
    details: dict[str, Any]


def write(target: str, policy: Any, ports: tuple[Sequence[Port], Sequence[Port]], details: Mapping[str, Any]) -> str:
    models = policy.model if isinstance(policy, Policy) else {name: policy[name].model for name in policy}
    inputs, outputs = ([port._asdict() for port in side] for side in ports)
    head = {"format_version": FORMAT_VERSION, "written_by": f"jaxrl {jaxrl.__version__}", "target": target}
    rest = {"model": records.encode(models, {}, ""), "details": records.encode(details, {}, "")}
    return json.dumps(head | {"inputs": inputs, "outputs": outputs} | rest, allow_nan=False)


def read(text: str | bytes) -> Description:
    data = json.loads(text)
    if data["format_version"] != FORMAT_VERSION:
        raise UsageError(
            f"it has format version {data['format_version']}, and this release reads {FORMAT_VERSION}; upgrade jaxrl"
        )
    models = records.decode(data["model"], {})
    for model in models.values() if isinstance(models, dict) else [models]:
        if len(model.network.hidden) + len(model.network.critic_hidden or ()) > MOST_LAYERS:
            raise UsageError(f"it describes more than {MOST_LAYERS} layers")
    return Description(data["target"], models, records.decode(data["details"], {}))
