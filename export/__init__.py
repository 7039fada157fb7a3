"""Policies from `jaxrl` as PyTorch modules and files, and the originals' checkpoints as policies."""

from .api import Report, load, save, to_torch
from .api import check as check  # Not public: the command calls it before it trains.

__all__ = ["Report", "load", "save", "to_torch"]
