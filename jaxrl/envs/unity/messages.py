"""ML-Agents' protobuf messages, built at run time. Its own package pins versions that JAX cannot run beside.

The numbers and types are those of protocol 1.5, and the names are ours. A field that is not listed is skipped.
"""

import functools
from typing import Any, TypeAlias

from jaxrl._base import UsageError, extras

Message: TypeAlias = Any  # An instance of one of the classes that protobuf makes from `_FIELDS`.

_PACKAGE = "jaxrl.unity"
_FIELDS: dict[str, dict[int, str]] = {  # A * marks a repeated field.
    "ActionSpec": {1: "int32 continuous_size", 2: "int32 branch_count", 3: "int32* branches"},
    "Brain": {3: "int32* old_sizes", 6: "int32 old_is_continuous", 7: "string name", 9: "ActionSpec actions"},
    "Floats": {1: "bytes packed"},  # Repeated floats are sent as their bytes, which NumPy reads without a loop.
    "Observation": {
        1: "int32* shape",
        2: "int32 compression",
        3: "bytes png",
        4: "Floats floats",
        5: "int32* channel_mapping",
        6: "int32* axis_properties",
        7: "int32 is_goal",
        8: "string name",
    },
    "Agent": {
        7: "float reward",
        8: "bool done",
        9: "bool interrupted",
        10: "int32 id",
        11: "bool* blocked",
        13: "Observation* observations",
        14: "int32 group_id",
        15: "float group_reward",
    },
    "Action": {1: "float* joined", 6: "float* continuous", 7: "int32* discrete"},
    "Agents": {1: "Agent* agents"},
    "Actions": {1: "Action* actions"},
    "NamedAgents": {1: "string name", 2: "Agents value"},  # An entry of a map.
    "NamedActions": {1: "string name", 2: "Actions value"},
    "Capabilities": {
        1: "bool base",
        2: "bool joined_pngs",
        3: "bool channel_mapping",
        4: "bool hybrid_actions",
        6: "bool variable_length",
        7: "bool groups",
    },
    "InitOutput": {2: "string version", 5: "Brain* brains", 7: "string package_version"},
    "InitInput": {
        1: "int32 seed",
        2: "string version",
        3: "string package_version",
        4: "Capabilities capabilities",
        5: "int32 num_areas",
    },
    "StepOutput": {2: "NamedAgents* behaviors", 3: "bytes side_channels"},
    "StepInput": {1: "NamedActions* behaviors", 4: "int32 command", 5: "bytes side_channels"},
    "Header": {1: "int32 status"},
    "Output": {1: "StepOutput step", 2: "InitOutput init"},
    "Input": {1: "StepInput step", 2: "InitInput init"},
    "Exchange": {1: "Header header", 2: "Output output", 3: "Input input"},
    "DemoHeader": {1: "int32 version", 3: "int32 records"},
    "DemoRecord": {1: "Agent agent", 2: "Action action"},
}


def parse(name: str, data: bytes | memoryview) -> Message:
    """The message of the type `name` that `data` holds."""
    cls = message_class(name)
    try:
        return cls.FromString(data)
    except _protobuf("message").DecodeError:
        raise UsageError(f"its {name} message is damaged") from None


def new(name: str, /, **fields: Any) -> Message:
    """A message of the type `name`. A dict stands for a message within it."""
    return message_class(name)(**fields)


@functools.cache
def message_class(name: str) -> Any:
    return _protobuf("message_factory").GetMessageClass(_pool().FindMessageTypeByName(f"{_PACKAGE}.{name}"))


@functools.cache
def _pool() -> Any:
    descriptors = _protobuf("descriptor_pb2")
    kinds = descriptors.FieldDescriptorProto
    file = descriptors.FileDescriptorProto(name="jaxrl_unity.proto", package=_PACKAGE, syntax="proto3")
    for name, fields in _FIELDS.items():
        message = file.message_type.add(name=name)
        for number, declaration in fields.items():
            kind, field_name = declaration.split()
            label, kind = kinds.LABEL_REPEATED if kind.endswith("*") else kinds.LABEL_OPTIONAL, kind.rstrip("*")
            field = message.field.add(name=field_name, number=number, label=label)
            if kind in _FIELDS:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{_PACKAGE}.{kind}"
            else:
                field.type = kinds.Type.Value(f"TYPE_{kind.upper()}")
    pool = _protobuf("descriptor_pool").DescriptorPool()
    pool.Add(file)
    return pool


def _protobuf(module: str) -> Any:
    return extras.require(f"google.protobuf.{module}", "unity", "Reading Unity's messages")
