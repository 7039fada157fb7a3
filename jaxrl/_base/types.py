"""Names for the types that recur."""

import os
from typing import Any, TypeAlias

import numpy as np
from jax import Array

PyTree: TypeAlias = Any
"""Arrays in any nesting of containers that JAX knows. Python's types cannot say more about it."""

Observation: TypeAlias = PyTree
"""One array for each leaf of an observation space, in the structure of that space."""

Action: TypeAlias = PyTree
"""One array for each leaf of an action space, in the structure of that space."""

Params: TypeAlias = dict[str, PyTree]
"""A network's weights by name, as flax nests them."""

Json: TypeAlias = Any
"""What `json.loads` gives. Its reader knows the layout."""

AnyArray: TypeAlias = Array | np.ndarray
Scalar: TypeAlias = float | Array
Metrics: TypeAlias = dict[str, Array]
PathLike: TypeAlias = str | os.PathLike[str]
