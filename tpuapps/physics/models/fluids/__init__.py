"""Incompressible flow, by a spectral method or on a lattice."""
