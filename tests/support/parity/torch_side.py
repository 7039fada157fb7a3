"""Recorded arrays as the tensors and files that PyTorch code takes."""

import numpy as np
import torch


def tensor(array):
    return torch.tensor(np.array(array))


def saved(state, folder):
    """The file that `torch.save` makes of the recorded state_dict `state`."""
    torch.save({key: tensor(array) for key, array in state.items()}, folder / "recorded.pt")
    return folder / "recorded.pt"
