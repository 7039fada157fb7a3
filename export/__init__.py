"""Policies from `jaxrl` as PyTorch modules and files, and the originals' checkpoints as policies."""

from .api import Report, from_torch, load, save, to_torch
from .api import check as check  # Not public: the command calls it before it trains.
from .tracing.function import Function

__all__ = ["Function", "Report", "from_torch", "load", "save", "to_torch"]
