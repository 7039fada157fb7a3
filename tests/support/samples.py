"""One policy for each target, and ways to alter its file."""

import io
import zipfile

import numpy as np
import torch

from tests.support.exports import UNIT, make_policy, make_team

SUFFIXES = {"mushroom": "msh", "pytorchrl": "pt", "policies": "pt", "maddpg": "pt"}
HINTS = {"mushroom": {}, "pytorchrl": {"activation": "tanh"}, "policies": {"action_squashing": "tanh"}, "maddpg": {}}


def sample(target):
    if target == "maddpg":
        return make_team(clip=np.inf, batch_norm=True)
    if target == "policies":
        return make_policy(action=UNIT, activation="relu", std="state", squash=True, streams=())
    return make_policy(clip=3.0) if target == "mushroom" else make_policy(action_range=1.0)


def entries(path):
    with zipfile.ZipFile(path) as file:
        return {name: file.read(name) for name in file.namelist()}


def zipped(contents, compression=zipfile.ZIP_STORED):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", compression) as file:
        for name, content in contents.items():
            file.writestr(name, content)
    return data.getvalue()


def without_description(path):
    """The same file as the original would have written it."""
    bare = path.with_stem("bare")
    if path.suffix == ".msh":
        bare.write_bytes(zipped({name: data for name, data in entries(path).items() if name != "jaxrl.json"}))
    else:
        torch.save(dict(torch.load(path, weights_only=True)), bare)
    return bare
