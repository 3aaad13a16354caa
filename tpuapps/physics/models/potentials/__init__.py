"""Poisson's equation, solved directly or by iteration."""
