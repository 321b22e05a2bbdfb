"""numba kernels on arrays. They do not use MPI or HDF5, and do not print.

Docstrings and field comments give an array as `dtype (shape)`. Arrays are C-contiguous, indices are
not bounds-checked, and a kernel mutates only the arrays that its docstring names. `width` is a row
length, which vectorized code requires to be padded to a multiple of `simd.LANES`.
"""
