"""Typed columns: their types, their values as terms of a tensor program, and their way in and out."""
