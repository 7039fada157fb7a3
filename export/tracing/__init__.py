"""Exporting any JAX function to PyTorch or ONNX. Its jaxpr is first translated to a `Program` of simple operations.

Only `torch_module`, `onnx_nodes`, `own_body` and `saving` need PyTorch or ONNX.
"""
