"""Paths from the command line."""

import os
import re
from pathlib import Path

from jaxrl._base import UsageError, files
from jaxrl.config import scalars


def of(name: str, text: str) -> Path:
    """The path that the argument `name` holds, with ~ expanded."""
    path = Path(scalars.text(name, text, strip=False))
    try:
        return path.expanduser()
    except RuntimeError:
        raise UsageError(
            f"{name} {path} starts with ~, but names no home folder; write ./{path} if it is here."
        ) from None


def check_writable(folder: Path, name: str) -> None:
    """Refuse a folder that can be neither written to nor made."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise UsageError(f"{name} cannot be written, since {nearest} is not a folder.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise UsageError(f"{name} cannot be written: there is no permission to write in {nearest}.")


def to_write(name: str, text: str) -> Path:
    """The path of a file that can be written."""
    path = of(name, text)
    if os.path.isdir(path):
        raise UsageError(f"{name} {path} is a folder; name the file to write.")
    if not path.is_symlink():
        check_writable(path.parent, str(path))
    files.check_writable(path)
    return path


def labelled(path: Path, *labels: object) -> Path:
    """`path` with the labels before its suffix. An agent's name stays text, and cannot lead to another folder.

    >>> labelled(Path("policy.pt"), 3, None, "red/0").name
    'policy-3-red%2F0.pt'
    """
    given = (str(label) for label in labels if label is not None)
    words = [re.sub(r"[^\w.-]", lambda found: f"%{ord(found[0]):02X}", label) for label in given]
    return path.with_name("-".join([path.stem, *words]) + path.suffix)
