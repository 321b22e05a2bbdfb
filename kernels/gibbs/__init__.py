"""Kernels for collapsed Gibbs sampling, and for inference with Gibbs-trained models."""
