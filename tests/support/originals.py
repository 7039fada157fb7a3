"""Importing the real originals beside current PyTorch, NumPy and protobuf."""

import functools
import importlib
import importlib.metadata
import pkgutil
import sys
from unittest import mock

import numpy as np


@functools.cache
def import_mlagents():
    """Make `mlagents.trainers` importable. Call it before importing anything from there.

    Its protobuf modules, and a few packages that serve only the connection to Unity and the logs, are stand-ins
    while it loads. Networks, trainers and the saver are the real ones.
    """
    import mlagents_envs.communicator_objects as messages
    import torch

    absent = ["grpc", "h5py", "PIL", "pkg_resources", "torch.utils.tensorboard"]
    absent += [module.name for module in pkgutil.iter_modules(messages.__path__, f"{messages.__name__}.")]
    absent = [name for name in absent if name not in sys.modules]
    threads = torch.get_num_threads()
    sys.modules.update({name: mock.MagicMock(get_distribution=importlib.metadata.distribution) for name in absent})
    try:
        with mock.patch.object(np, "float", float, create=True):
            importlib.import_module("mlagents.plugins.trainer_type").get_default_trainer_types()
    finally:
        for name in absent:
            del sys.modules[name]
        torch.set_num_threads(threads)
        torch.set_default_device(None)  # It installs a default device, which slows every later call.
