"""Medusa for Python. `medusa_cuda.torch` is for PyTorch, and `medusa_cuda.api` is the C API."""
