"""Names for the types that recur. They import nothing heavy, so that `jaxrl --help` does not wait for JAX."""

import os
from typing import TYPE_CHECKING, Any, TypeAlias, Union

if TYPE_CHECKING:
    import jax
    import numpy as np

PyTree: TypeAlias = Any  # Arrays in any nesting of containers that JAX knows. Python's types cannot say more.
Observation: TypeAlias = PyTree  # One array for each leaf of the space, in the structure of that space.
Action: TypeAlias = PyTree  # One array for each leaf of the action space.
Params: TypeAlias = dict[str, PyTree]
Json: TypeAlias = Any  # What `json.loads` returns.
AnyArray: TypeAlias = Union["jax.Array", "np.ndarray"]
Scalar: TypeAlias = Union[float, "jax.Array"]
Metrics: TypeAlias = dict[str, "jax.Array"]
PathLike: TypeAlias = str | os.PathLike[str]
