"""SHMT's ten kernels."""
