"""Action distributions with distrax's interface: `sample(seed=key)`, `log_prob`, `entropy`, `mode` and so on.

Each is a pytree of arrays and crosses `jit`, `vmap` and `scan`. Methods that end in `_columns` keep one entry for
each action dimension or branch. `from_noise` turns noise that was drawn beforehand into a sample.
"""

from jaxrl.distributions.base import EXACT, Epsilons
from jaxrl.distributions.branches import Branches, split_branches
from jaxrl.distributions.categorical import Categorical, MultiCategorical, joined_scores, sum_over_branches
from jaxrl.distributions.gaussian import Gaussian, SquashedGaussian, unsquash
from jaxrl.distributions.hybrid import Hybrid, Sample

__all__ = ["Categorical", "Epsilons", "Gaussian", "Hybrid", "MultiCategorical", "Sample", "SquashedGaussian"]
