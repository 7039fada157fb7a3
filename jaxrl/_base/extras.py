"""Importing a package that only an extra installs."""

import importlib
from types import ModuleType

from jaxrl._base.errors import UsageError


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """`module`, or an error that says which extra `purpose` needs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"{purpose} needs {error.name}; install jaxrl-bridge with its {extra} extra: pip install '.[{extra}]'."
        ) from error
