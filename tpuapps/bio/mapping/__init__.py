"""Mapping reads to a reference."""
