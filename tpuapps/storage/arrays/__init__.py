"""Tiled arrays, on zarr. What is ours: replacing an array in one step, and noticing a missing tile."""
