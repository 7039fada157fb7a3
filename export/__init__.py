"""Policies from `jaxrl` as PyTorch modules and files, and the originals' checkpoints as policies."""

from .api import Report, check, load, save, to_torch

__all__ = ["Report", "check", "load", "save", "to_torch"]
