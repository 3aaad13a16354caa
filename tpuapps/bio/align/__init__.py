"""Exact pairwise alignment."""
