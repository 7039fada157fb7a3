"""Export `jaxrl` policies to PyTorch and ONNX, and import other libraries' checkpoints as policies."""

from .api import Report, from_torch, load, save, to_torch
from .api import check as check  # Not public: the command calls it before it trains.
from .tracing.function import Function

__all__ = ["Function", "Report", "from_torch", "load", "save", "to_torch"]
