"""What the distributions share: the one import of distrax, and the constants that other libraries add."""

import warnings
from dataclasses import dataclass

with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)  # TensorFlow Probability uses names that JAX is retiring.
    import distrax as distrax


@dataclass(frozen=True)
class Epsilons:
    """Small constants that some libraries add to the textbook formulas. By default there are none.

    Attributes:
        delta: added inside each logarithm and to the Gaussian's 2σ², as ML-Agents does.
        std: added to σ where it divides, as the ASAF policies do.
    """

    delta: float = 0.0
    std: float = 0.0


EXACT = Epsilons()
