"""NumPy and Numba kernels for common operations, which train on a CPU without padding.

A step on a few records is mostly overhead in torch. Each kernel returns its output and its own
backward pass. A module that has any other operation trains with autograd instead.
"""
