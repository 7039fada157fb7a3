"""The modules and the ONNX graph of the `torch` target, which act as `Policy.act` does."""
