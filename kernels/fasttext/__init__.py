"""Kernels for fastText training, inference and quantization."""
