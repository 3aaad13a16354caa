"""Acoustic waves, and their gradient."""
