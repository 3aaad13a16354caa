"""Tensor decompositions, and fields of small tensors."""
