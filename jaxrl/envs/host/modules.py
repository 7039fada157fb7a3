"""Importing the module that an env's id names."""

import importlib
from types import ModuleType

from jaxrl._base import UsageError


def imported(module: str, env_id: str) -> ModuleType | None:
    """Import `module`, or return None if it does not exist. If one of its own imports fails, raise a `UsageError`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            return None
        raise UsageError(f"{env_id} cannot be made: {error}; install what it needs.") from error
