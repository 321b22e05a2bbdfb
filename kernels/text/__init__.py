"""Kernels on strings, tokens and word statistics."""
