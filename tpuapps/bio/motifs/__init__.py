"""Scanning sequences for motifs."""
