"""Writing `.demo` files with ML-Agents' own message definitions."""

import ast
import functools
import importlib.util
import io
from pathlib import Path

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, proto
from PIL import Image

_POOL = descriptor_pool.DescriptorPool()


@functools.cache
def _register(file):
    """Its generated modules do not import under a current protobuf, but each holds its descriptor as a literal."""
    root = Path(importlib.util.find_spec("mlagents_envs").origin).parents[1]
    tree = ast.parse((root / file.replace(".proto", "_pb2.py")).read_text("utf-8"))
    (literal,) = (node.value for node in ast.walk(tree) if getattr(node, "arg", None) == "serialized_pb")
    serialized = literal.args[0].value.encode("latin1")
    for other in descriptor_pb2.FileDescriptorProto.FromString(serialized).dependency:
        _register(other)
    return _POOL.AddSerializedFile(serialized)


def message(file, **fields):
    name = f"{file.title().replace('_', '')}Proto"
    descriptor = _register(f"mlagents_envs/communicator_objects/{file}.proto").message_types_by_name[name]
    return message_factory.GetMessageClass(descriptor)(**fields)


def vector(values, **fields):
    return {"shape": np.shape(values), "float_data": {"data": np.ravel(values).tolist()}, **fields}


def png(*pictures):
    """RGB pictures [H, W, 3] of bytes, as files back to back."""
    data = io.BytesIO()
    for picture in pictures:
        Image.fromarray(picture).save(data, "PNG")
    return data.getvalue()


def image(shape, data, **fields):
    return {"shape": shape, "compression_type": 1, "compressed_data": data, **fields}


def record(observations, done=False, **action):
    agent = {"observations": observations, "done": done, "reward": 0.5, "id": -7}
    return message("agent_info_action_pair", agent_info=agent, action_info=action)


def brain(continuous=0, branches=()):
    sizes = {"num_continuous_actions": continuous, "num_discrete_actions": len(branches)}
    return {"action_spec": sizes | {"discrete_branch_sizes": branches}}


def write(path, brain_fields, records, **header):
    """As Unity's recorder leaves it, with a second copy of the header at the end."""
    header = message("demonstration_meta", **{"api_version": 1, "number_steps": len(records), **header})
    with open(path, "wb") as file:
        proto.serialize_length_prefixed(header, file)
        file.seek(33)
        for each in (message("brain_parameters", brain_name="Expert?team=0", **brain_fields), *records):
            proto.serialize_length_prefixed(each, file)
        file.write(header.SerializeToString())
    return path


def write_cartpole(path, steps=9):
    """One unfinished episode that pushes left and right in turn."""
    records = [record([vector([0.01 * t] * 4)], discrete_actions=[t % 2]) for t in range(steps + 1)]
    return write(path, brain(branches=[2]), records)
