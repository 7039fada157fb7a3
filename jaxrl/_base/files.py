"""Atomic writes: a reader, or a crash, finds either the old file or the new one. Links and modes are kept."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from jaxrl._base.errors import UsageError

PARTIAL_PREFIX = ".partial-"


class NotWritableError(UsageError, PermissionError):
    """A path that cannot be written. It is also a `PermissionError`, as an ordinary write's complaint would be."""


def check_writable(path: Path) -> Path:
    """Check that `path` can be written, and return it with links resolved. It and its folders need not exist."""
    target = Path(os.path.realpath(path))
    if os.path.exists(path) and not os.path.isfile(path):
        raise NotWritableError(f"{path} is not a regular file, and would be replaced by one; choose another name.")
    try:
        # Replacing a file needs no permission of its own, so ask for the one that writing into it would need.
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            os.close(os.open(path, os.O_WRONLY))
    except OSError as error:
        raise NotWritableError(f"Cannot write {path} ({error.strerror}); fix that, or choose another name.") from error
    folder = next(parent for parent in target.parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise NotWritableError(
            f"Cannot write {path}, as {folder} is not a folder that can be written to; choose another."
        )
    return target


@contextlib.contextmanager
def atomic_path(path: Path, keep_old_as: Path | None = None) -> Iterator[Path]:
    """A temporary path to write, which becomes `path` if the block ends without an error and vanishes otherwise.

    A link at `path` is followed, and a file that is there passes on its mode and, where the system allows, its owner.
    """
    target = check_writable(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex[:8]}{path.suffix}")
    try:
        # The file that it replaces may be private. A new one gets what the umask leaves.
        temporary.touch(0o600 if target.exists() else 0o666, exist_ok=False)
        yield temporary
        with temporary.open("rb+") as written:
            if target.exists():
                _copy_permissions(target, temporary)
            os.fsync(written.fileno())
        if keep_old_as is not None and target.exists():
            shutil.move(target, os.path.realpath(keep_old_as))  # A link may lead to another file system.
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def remove_partial(folder: Path) -> None:
    """Remove what killed writers have left in `folder`."""
    for leftover in folder.glob(f"{PARTIAL_PREFIX}*"):
        if leftover.is_dir() and not leftover.is_symlink():
            shutil.rmtree(leftover)
        else:
            leftover.unlink()


def write_bytes(path: Path, data: bytes) -> None:
    with atomic_path(path) as temporary:
        temporary.write_bytes(data)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def _copy_permissions(old: Path, new: Path) -> None:
    """The group, the owner, the mode and any access list, each as far as the user and the file system allow."""
    if hasattr(os, "chown"):
        with contextlib.suppress(OSError):
            os.chown(new, -1, old.stat().st_gid)
            os.chown(new, old.stat().st_uid, -1)
    with contextlib.suppress(OSError):
        shutil.copystat(old, new)
    with contextlib.suppress(OSError):
        os.utime(new)  # `copystat` has brought the old times too.
