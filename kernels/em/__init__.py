"""Kernels of the E-step and the M-step."""
