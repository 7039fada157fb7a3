"""Two ways for a module to hold something."""

import numpy as np
from torch import nn

from ... import layers


def fix(module: nn.Module, **arrays: np.ndarray) -> None:
    """Tensors named `fixed_…`, which move with `module` but follow from the rest, and so are not in its state_dict."""
    for name, array in arrays.items():
        module.register_buffer(f"fixed_{name}", layers.tensor(array), persistent=False)


def within_reach(module: nn.Module, *names: str) -> None:
    """Let Python find these submodules without `nn.Module.__getattr__`. Assigning another one undoes it."""
    vars(module).update({name: getattr(module, name) for name in names})
