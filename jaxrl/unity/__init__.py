"""Training against a live Unity game, in place of `mlagents-learn`. It needs the `unity` extra."""

from jaxrl.unity.api import Result, connect, train

__all__ = ["Result", "connect", "train"]
