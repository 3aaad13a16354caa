"""Factorisations of stacks of matrices, for use inside kernels."""
