"""MushroomRL's `.msh`: a zip with a folder for each object, and an entry for each of its attributes."""

import io
import zipfile
from typing import Any, NamedTuple

import numpy as np

from jaxrl._base import UsageError

from .. import description
from . import archive, checkpoint, pickle_writer, pickles
from .pickle_writer import Global

ROOT = "mushroom_rl"
"""The key under which `read` returns the saved object."""


class Serializable(NamedTuple):
    """An object of the class `name`.

    For `write`, each attribute is a pair such as `("pickle", value)`, which says how to save it.
    """

    name: str
    attributes: dict[str, Any]


def write(root: Serializable, text: str) -> bytes:
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as zipped:
        zipped.writestr(zipfile.ZipInfo(description.FILE), text)
        _write(zipped, "", root)
    return file.getvalue()


def is_msh(file: zipfile.ZipFile) -> bool:
    return "config" in file.namelist()


def read(file: zipfile.ZipFile) -> tuple[checkpoint.Contents, bytes | None]:
    """Return the saved objects, with stand-ins for their classes, and the description if there is one."""
    text = file.read(description.FILE) if description.FILE in file.namelist() else None
    return {ROOT: _read(file, set(file.namelist()), "", [archive.MAX_BYTES])}, text


def _write(file: zipfile.ZipFile, folder: str, saved: Serializable | list[Serializable]) -> None:
    def config(name: str, methods: dict[str, str], primitives: dict[str, object]) -> None:
        entries = {"type": Global(name), "save_attributes": methods, "primitive_dictionary": primitives}
        file.writestr(zipfile.ZipInfo(f"{folder}config"), pickle_writer.dumps(entries))

    if isinstance(saved, list):
        config("builtins.list", {}, {"len": len(saved)})
        for index, item in enumerate(saved):
            _write(file, f"{folder}{index}/", item)
        return
    primitives = {name: value for name, (method, value) in saved.attributes.items() if method == "primitive"}
    config(saved.name, {name: method for name, (method, _) in saved.attributes.items()}, primitives)
    encoders = {"pickle": pickle_writer.dumps, "torch": checkpoint.dumps, "numpy": _npy}
    for name, (method, value) in saved.attributes.items():
        if method == "mushroom":
            _write(file, f"{folder}{name}.mushroom/", value)
        elif method in encoders and value is not None:
            file.writestr(zipfile.ZipInfo(f"{folder}{name}.{method}"), encoders[method](value))


def _npy(array: np.ndarray) -> bytes:
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def _from_npy(data: bytes) -> np.ndarray | None:
    """Read a `.npy` array, or return None if it is not numeric.

    `np.load` would allocate any size that the header declares.
    """
    file = io.BytesIO(data)
    is_first_version = np.lib.format.read_magic(file) == (1, 0)
    header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
    shape, by_column, dtype = header(file)
    if dtype.kind not in "fiub":
        return None
    return np.frombuffer(data, dtype, offset=file.tell()).reshape(shape, order="F" if by_column else "C")


def _read(file: zipfile.ZipFile, unread: set[str], folder: str, room: list[int]) -> object:
    """Read the object or list in `folder`, if any.

    `room[0]` counts down the bytes that inner archives may unpack to.
    """
    if folder.count("/") > archive.MAX_DEPTH:
        raise UsageError(f"it is nested more than {archive.MAX_DEPTH} deep")
    if f"{folder}config" not in unread:
        return None
    unread.remove(f"{folder}config")
    kind, methods, primitives = pickles.load(file, f"{folder}config").values()
    if kind.name == "builtins.list":
        return [_read(file, unread, f"{folder}{k}/", room) for k in range(min(primitives["len"], len(unread) + 1))]
    attributes = dict.fromkeys(methods) | primitives
    for name, method in methods.items():
        entry = f"{folder}{name}.{method.rstrip('!')}"
        if entry.endswith(".mushroom"):
            attributes[name] = _read(file, unread, f"{entry}/", room)
        elif entry in unread and entry.endswith(".pickle"):
            attributes[name] = pickles.load(file, entry)
        elif entry in unread and entry.endswith(".numpy"):
            attributes[name] = _from_npy(file.read(entry))
        elif entry in unread and entry.endswith(".torch"):
            inner = archive.open_zip(file.read(entry))
            room[0] -= sum(each.file_size for each in inner.infolist())
            if room[0] < 0:
                raise UsageError(f"it unpacks to more than {archive.MAX_BYTES:,} bytes, which is the limit")
            attributes[name] = pickles.load_torch(inner)
    return Serializable(kind.name, attributes)
