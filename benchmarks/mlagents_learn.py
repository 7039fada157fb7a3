"""The real `mlagents-learn` of release 1.1.0, made to run beside current PyTorch, NumPy and protobuf.

`python benchmarks/mlagents_learn.py` takes that command's arguments, and `COMMAND` starts it from other code. Its
trainers are unchanged, and protobuf keeps its compiled parser. It listens on loopback only. Its workers must inherit
these patches by forking, so it does not run on Windows.
"""

import ast
import functools
import importlib.metadata
import importlib.util
import json
import multiprocessing
import sys
import types
from pathlib import Path
from typing import Any

COMMAND = (sys.executable, "-P", __file__)  # -P keeps the other benchmarks' names from hiding installed modules.


def listen_on_loopback() -> None:
    """The original listens on every interface."""
    from grpc._server import _Server

    bind = _Server.add_insecure_port
    _Server.add_insecure_port = lambda server, address: bind(server, f"127.0.0.1:{address.rpartition(':')[2]}")


def rebuild_messages() -> None:
    """Its generated modules do not import under a current protobuf, but each holds its descriptor as a literal."""
    from google.protobuf import descriptor_pb2, descriptor_pool
    from google.protobuf.internal import builder

    root = Path(importlib.util.find_spec("mlagents_envs").origin).parents[1]

    @functools.cache
    def rebuild(file: str) -> None:
        stem = file.removesuffix(".proto") + "_pb2"
        nodes = ast.walk(ast.parse((root / f"{stem}.py").read_text("utf-8")))
        literal = next((node.value for node in nodes if getattr(node, "arg", None) == "serialized_pb"), None)
        if literal is None:
            return
        serialized = literal.args[0].value.encode("latin1")
        for other in descriptor_pb2.FileDescriptorProto.FromString(serialized).dependency:
            rebuild(other)
        name = stem.replace("/", ".")
        module = sys.modules[name] = types.ModuleType(name)
        module.DESCRIPTOR = descriptor_pool.Default().AddSerializedFile(serialized)
        builder.BuildTopDescriptorsAndMessages(module.DESCRIPTOR, name, vars(module))

    for path in sorted(root.glob("mlagents_envs/communicator_objects/*_pb2.py")):
        rebuild(path.relative_to(root).as_posix().replace("_pb2.py", ".proto"))


def restore_old_libraries() -> None:
    """What it uses of NumPy 1, setuptools 80 and PyTorch 2.1."""
    import numpy as np
    import torch

    def as_json(encoder: json.JSONEncoder, value: Any) -> Any:
        return value.item() if isinstance(value, np.generic) else refuse(encoder, value)

    np.float = float
    refuse, json.JSONEncoder.default = json.JSONEncoder.default, as_json
    torch.onnx.export = functools.partial(torch.onnx.export, dynamo=False)
    sys.modules["pkg_resources"] = types.SimpleNamespace(get_distribution=importlib.metadata.distribution)


def main() -> None:
    multiprocessing.set_start_method("fork")
    listen_on_loopback()
    rebuild_messages()
    restore_old_libraries()
    from mlagents.trainers import learn

    learn.main()


if __name__ == "__main__":
    main()
