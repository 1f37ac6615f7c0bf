"""Gradients of any module by autograd, and compiled kernels for the operations that have one."""
