"""Importing the module that an env's id names."""

import importlib
from types import ModuleType

from jaxrl._base import UsageError


def imported(module: str, env_id: str) -> ModuleType | None:
    """The module, or None if there is no such one. One that lacks what it imports itself is refused for that."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            return None
        raise UsageError(f"{env_id} cannot be made: {error}; install what it needs.") from error
