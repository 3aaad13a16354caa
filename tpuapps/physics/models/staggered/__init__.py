"""Elastic and electromagnetic waves on staggered grids."""
