"""The on-policy and the off-policy actors of PyTorchRL 3.2."""
