"""Settings for the comparisons with the originals' recordings. `cases.py` finds the recordings."""

import jax
import pytest

from tests.support.parity.cases import ROOT, all_cases

if not all_cases():
    raise pytest.UsageError(f"{ROOT} holds no <original>/index.json; point JAXRL_REFERENCE at a recording.")


@pytest.fixture(autouse=True)
def full_precision():
    """The recordings are float32, and a GPU's default products are coarser than that."""
    with jax.default_matmul_precision("highest"):
        yield
