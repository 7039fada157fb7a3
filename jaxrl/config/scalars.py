"""Values as people type them. A scalar stays text until its setting is known: a folder named 007 is no number."""

import math
import re
from typing import Any

from jaxrl._base import UsageError, checks
from jaxrl.config import limits

_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_WHOLE = re.compile(rf"[-+]?{_DIGITS}")
_DECIMAL = re.compile(rf"[-+]?(?:{_DIGITS}\.?(?:{_DIGITS})?|\.{_DIGITS})(?P<exponent>e[-+]?[0-9]+)?")
_LONGEST_NUMBER = 400
_WORDS: dict[str, Any] = {
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    **dict.fromkeys(("null", "none", "~"), None),
    **dict.fromkeys((".inf", "inf", "infinity"), math.inf),
    **dict.fromkeys(("-.inf", "-inf", "-infinity"), -math.inf),
}


class Scalar(str):
    """Text that may still turn out to be a number, a flag or nothing."""


class Quoted(Scalar):
    """A scalar that stood in quotes."""


def interpret(value: object, exactly: bool = False) -> Any:
    """`value` with each `Scalar` in it read. Quotes keep text as text only with `exactly`, for what a program wrote.

    >>> [interpret(Scalar(text)) for text in ["3e-4", "5e5", "500_000", "010", "True", "None", "tanh"]]
    [0.0003, 500000, 500000, 10, True, None, 'tanh']
    """
    if isinstance(value, dict):
        return {key: interpret(item, exactly) for key, item in value.items()}
    if isinstance(value, list):
        return [interpret(item, exactly) for item in value]
    if not isinstance(value, Scalar):
        return value
    if exactly and isinstance(value, Quoted):
        return str(value)
    text = value.strip().lower().replace("−", "-")
    if len(text) <= _LONGEST_NUMBER:
        if _WHOLE.fullmatch(text):
            return int(text)
        if found := _DECIMAL.fullmatch(text):
            number = float(text)
            return int(number) if found["exponent"] and number.is_integer() and abs(number) < 2**53 else number
    return _WORDS.get(text, str(value))


def is_nothing(value: object) -> bool:
    return value is None or (isinstance(value, Scalar) and interpret(value) is None)


def refuse_separators(name: str, value: object) -> None:
    """Refuse a count such as 500.000, which would otherwise be read as 500."""
    if isinstance(value, Scalar) and re.fullmatch(r"[1-9][0-9]{0,2}([.,' ][0-9]{3})+", value.strip()):
        digits = re.sub(r"\D", "", value)
        raise UsageError(f"{name}={value} has a separator that may be a decimal mark; write it like {digits}.")


def count(name: str, value: object, minimum: int = 1, limit: int | None = None) -> int:
    """A whole number within its limit."""
    refuse_separators(name, value)
    return limits.check(name, checks.count(name, interpret(value), minimum), limit)


def setting(name: str, value: object, limit: int | None = None) -> Any:
    """The scalar or the list that the setting `name` holds. One that has a `limit` is a count."""
    if isinstance(value, list):
        limits.check_length(name, value)
        return tuple(setting(name, item, limit) for item in value)
    if is_nothing(value) or isinstance(value, dict):
        return interpret(value)
    if limit is not None:
        read = interpret(value)  # One below zero is left to the setting's own check, which knows its least value.
        return read if isinstance(read, int) and read < 0 else count(name, value, 0, limit)
    if isinstance(value, Scalar) and re.fullmatch(r"[-+]?[0-9]+,[0-9]+(e[-+]?[0-9]+)?", value.strip().lower()):
        raise UsageError(f"{name}={value} has a comma; write a number with a point, as in {value.replace(',', '.')}.")
    return interpret(value)


def text(name: str, value: object, strip: bool = True) -> str:
    """A name or a path, as it was typed."""
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise UsageError(f"{name}={interpret(value)!r} must be a name or a path.")
    return str(value).strip() if strip else str(value)


def mapping(name: str, value: object) -> dict[str, Any]:
    """A copy of a section. One that is left empty has no entries."""
    if not isinstance(value, dict) and not is_nothing(value):
        raise UsageError(f"{name} is {interpret(value)!r}, but it must hold settings, each as `name: value`.")
    return dict(value) if isinstance(value, dict) else {}
