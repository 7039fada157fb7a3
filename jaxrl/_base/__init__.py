"""Errors, checks, files, records, counters and keys: nothing about learning."""

from jaxrl._base.errors import GameError, NonFiniteError, StopTraining, UsageError, suggest
from jaxrl._base.types import Action, AnyArray, Json, Metrics, Observation, Params, PathLike, PyTree, Scalar
