"""SIMD²'s eight applications."""
