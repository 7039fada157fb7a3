"""Opening a file that may be damaged or hostile, within fixed limits."""

import contextlib
import io
import zipfile
from collections.abc import Iterator
from pathlib import Path

from jaxrl._base import UsageError

MAX_BYTES = 2**30
"""The limit on a file's size, on what it unpacks to, and on the arrays that it declares."""
MAX_ENTRIES = 20_000
MAX_DEPTH = 32


@contextlib.contextmanager
def blaming_the_file() -> Iterator[None]:
    """Turn any other error of a reader into one that says that the file is damaged."""
    try:
        yield
    except (UsageError, Warning):  # A warning is raised if the user has made warnings errors.
        raise
    except Exception as error:  # A malformed file can make a reader raise anything.
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:120]
        raise UsageError(f"it is damaged or is not a checkpoint ({cause})") from error


def read_bytes(path: Path) -> bytes:
    try:
        if (size := path.stat().st_size) > MAX_BYTES:
            raise UsageError(f"it has {size:,} bytes, and the limit is {MAX_BYTES:,}")
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"it cannot be read ({error.strerror})") from error


def is_zip(data: bytes) -> bool:
    return data.startswith(b"PK")


def open_zip(data: bytes) -> zipfile.ZipFile:
    """Open an archive after checking its sizes and checksums. PyTorch itself checks neither."""
    try:
        archive = zipfile.ZipFile(io.BytesIO(data))
    except zipfile.BadZipFile as error:
        raise UsageError("it is truncated or damaged, as its archive has no table of contents") from error
    entries = archive.infolist()
    if len(entries) > MAX_ENTRIES:
        raise UsageError(f"it has {len(entries):,} entries, and the limit is {MAX_ENTRIES:,}")
    if (size := sum(entry.file_size for entry in entries)) > MAX_BYTES:
        raise UsageError(f"it unpacks to {size:,} bytes, and the limit is {MAX_BYTES:,}")
    # Python unpacks bzip2 and LZMA in full, whatever size an entry declares.
    if any(entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in entries):
        raise UsageError("it is damaged, or compressed in a way that PyTorch never uses")
    # A changed length or attribute can hide an entry, or make PyTorch skip its bytes, and leave every checksum right.
    if len(entries) != data.count(b"PK\x01\x02", archive.start_dir) or any(
        entry.external_attr & 0x10 and not entry.is_dir() for entry in entries
    ):
        raise UsageError("its table of contents is damaged")
    if (name := archive.testzip()) is not None:
        raise UsageError(f"it is damaged, as the checksum of {name!r} does not match")
    return archive


def find(archive: zipfile.ZipFile, name: str) -> str | None:
    """Return the full name of the entry `name`, or None. Like PyTorch, this looks only in the first entry's folder."""
    folder = next(iter(archive.NameToInfo), "").partition("/")[0]
    return entry if (entry := f"{folder}/{name}") in archive.NameToInfo else None
