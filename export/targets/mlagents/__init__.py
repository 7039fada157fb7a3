"""Unity ML-Agents: release 1.1, which is called "current" here, and release 0.22, which is called "legacy".

`target` serves `export.save` and `export.load`, and only it and the PyTorch modules that it builds import torch.
`results` serves a trainer that takes the place of `mlagents-learn`. Both rest on `keys`, which names every tensor.
"""
