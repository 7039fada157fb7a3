"""`export.from_torch`: running a user's PyTorch actor to find its layers, and matching them to a `Network`."""
