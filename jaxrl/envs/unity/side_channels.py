"""The bytes that travel beside a step: the engine's settings and environment parameters out, and statistics in."""

import struct
import uuid
from collections.abc import Iterator

from jaxrl._base import UsageError
from jaxrl.envs.unity.options import Engine
from jaxrl.envs.unity.steps import Sampler, Stat

_ENGINE = uuid.UUID("e951342c-4f7e-11ea-b238-784f4387d1f7").bytes_le
_PARAMETERS = uuid.UUID("534c891e-810f-11ea-a9d0-822485860400").bytes_le
_STATS = uuid.UUID("a1d8f7b7-cec8-50f9-b78b-d3e165a78520").bytes_le
_HEADER = struct.Struct("<16si")
_AGGREGATIONS = dict(enumerate(("mean", "latest", "sum", "histogram")))


def engine(settings: Engine) -> bytes:
    try:
        payloads = (
            struct.pack("<iii", 0, settings.width, settings.height),
            struct.pack("<ii", 1, settings.quality_level),
            struct.pack("<if", 2, settings.time_scale),
            struct.pack("<ii", 3, settings.target_frame_rate),
            struct.pack("<ii", 4, settings.capture_frame_rate),
        )
    except (struct.error, OverflowError):
        raise UsageError(f"Unity cannot take {settings}; give 32-bit numbers, whole but for the time scale.") from None
    return b"".join(_message(_ENGINE, payload) for payload in payloads)


def parameter(name: str, sampler: Sampler) -> bytes:
    if not name.isascii():
        raise UsageError(f"Unity reads the names of environment parameters as ASCII; rename {name!r}.")
    try:
        return _message(_PARAMETERS, struct.pack("<i", len(name)) + name.encode() + _sampler(sampler))
    except (struct.error, OverflowError, KeyError):
        raise UsageError(f"Unity cannot take {sampler} for {name!r}; check its kind and its 32-bit numbers.") from None


def stats(data: bytes) -> list[Stat]:
    """Other channels are skipped. An error is a clause."""
    try:
        return [_stat(payload) for channel, payload in _messages(data) if channel == _STATS]
    except (struct.error, KeyError):
        raise UsageError("its side-channel data is damaged") from None


def _sampler(sampler: Sampler) -> bytes:
    kind, values, seed = sampler
    if kind == "constant":
        return struct.pack("<if", 0, *values)
    if kind == "multirangeuniform":
        return struct.pack(f"<iiii{len(values)}f", 1, seed, 2, len(values), *values)
    return struct.pack("<iiiff", 1, seed, {"uniform": 0, "gaussian": 1}[kind], *values)


def _message(channel: bytes, payload: bytes) -> bytes:
    return _HEADER.pack(channel, len(payload)) + payload


def _messages(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    position = 0
    while position < len(data):
        channel, length = _HEADER.unpack_from(data, position)
        yield channel, struct.unpack_from(f"{length}s", data, position + _HEADER.size)[0]
        position += _HEADER.size + length


def _stat(payload: bytes) -> Stat:
    (length,) = struct.unpack_from("<i", payload)
    tag, value, aggregation = struct.unpack_from(f"<{length}sfi", payload, 4)
    return Stat(tag.decode(errors="replace"), value, _AGGREGATIONS[aggregation])
