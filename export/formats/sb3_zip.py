"""Stable-Baselines3's zip: `data`, which is JSON with pickles inside it, and a PyTorch file for each state_dict."""

import base64
import io
import json
import zipfile
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxrl._base import UsageError

from .. import description, weights
from ..weights import StateDict
from . import archive, checkpoint, pickle_writer, pickles

ROOT = "stable_baselines3"
"""The key under which `read` returns what was saved."""
VARIABLES = "pytorch_variables"
"""The entry for tensors that belong to no module, such as SAC's temperature."""

_POLICY, _NORMALIZER, _PICKLED = "policy.pth", "vecnormalize.pkl", ":serialized:"
_MAX_DATA_BYTES = 2**28  # It holds the last observation of every env, which may be an image.


class Saved(NamedTuple):
    """The contents of a zip: the agent's attributes as JSON, and its policy's state_dict.

    Only our own zips hold `normalizer`, which is the pickle of a `VecNormalize`.
    """

    data: Mapping[str, Any]
    state: StateDict
    normalizer: bytes | None
    variables: bytes | None = None

    def variable(self, name: str) -> object:
        """Return a tensor from `VARIABLES`, or None. That entry is read only on demand, since few agents use it."""
        return None if self.variables is None else _tensors(self.variables).get(name)

    def attribute(self, name: str) -> Any:
        """Return an attribute of the agent, or None.

        It is unpickled on demand, and objects become `pickles.Record`s.
        """
        value = self.data.get(name)
        if isinstance(value, dict) and _PICKLED in value:
            return pickles.loads(base64.b64decode(value[_PICKLED]))
        return value


def pickled(value: object) -> dict[str, str]:
    """Encode a `value` that `pickle_writer.dumps` accepts as an entry of `data`."""
    return {_PICKLED: base64.b64encode(pickle_writer.dumps(value)).decode()}


def write(saved: Saved, others: Mapping[str, Mapping[str, object]], text: str) -> bytes:
    """Return the zip, with the description `text`. `others` are further state_dicts, such as "policy.optimizer"."""
    entries = {"data": json.dumps(saved.data, indent=4), description.FILE: text, _NORMALIZER: saved.normalizer}
    for name, state in {"policy": saved.state, **others}.items():
        entries[f"{name}.pth"] = checkpoint.dumps(checkpoint.with_tensors(state))
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as zipped:
        for name, content in entries.items():
            if content is not None:
                zipped.writestr(zipfile.ZipInfo(name), content)
    return file.getvalue()


def is_sb3(file: zipfile.ZipFile) -> bool:
    return "data" in file.namelist()


def read(file: zipfile.ZipFile) -> tuple[checkpoint.Contents, bytes | None]:
    """Return the contents of the zip, and its description if it has one."""
    names = file.namelist()
    if _POLICY not in names:
        raise UsageError(
            f"it has no {_POLICY}; only Stable-Baselines3's files are read, and not TensorFlow's older ones"
        )
    if (size := file.getinfo("data").file_size) > _MAX_DATA_BYTES:
        raise UsageError(f"its entry 'data' has {size:,} bytes, and the limit is {_MAX_DATA_BYTES:,}")
    state = weights.checked(_tensors(file.read(_POLICY)), _POLICY)
    normalizer, text = (file.read(name) if name in names else None for name in (_NORMALIZER, description.FILE))
    # Before release 0.9 the variables had another name.
    variables = next((file.read(name) for name in (f"{VARIABLES}.pth", "tensors.pth") if name in names), None)
    return {ROOT: Saved(json.loads(file.read("data")), state, normalizer, variables)}, text


def _tensors(data: bytes) -> checkpoint.Contents:
    return checkpoint.read(data, pickles.main_pickle(archive.open_zip(data)) if archive.is_zip(data) else data)[0]
