"""The errors that the library raises on purpose."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """An argument or a file is wrong. The message is one line that names the value and says how to fix it."""


class UnknownSettingError(UsageError, TypeError):
    """A keyword that does not exist. It is also a `TypeError`, as Python's own complaint would be."""


class NonFiniteError(FloatingPointError):
    """Training produced a NaN or an infinity. The message says where."""


class GameError(ConnectionError):
    """A Unity game does not answer, has crashed too often, or has sent something that cannot be read."""


class StopTraining(Exception):
    """Raise this in a callback to stop training. `train` or `sweep` then saves the run and returns it."""


def suggest(name: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown `name`: the nearest known one, or else the choices.

    >>> suggest("gama", ["gamma", "seed"])
    "did you mean 'gamma'?"
    """
    by_lower_case = {choice.lower(): choice for choice in known}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1)
    if nearest:
        return f"did you mean {by_lower_case[nearest[0]]!r}?"
    return f"choose from {', '.join(by_lower_case.values())}." if by_lower_case else "there are none."
