"""Any JAX function as a PyTorch module or an ONNX graph, by way of a `Program` of a few simple operations.

Only `torch_module`, `onnx_nodes`, `own_body` and `saving` need PyTorch or ONNX.
"""
