"""Scanning DNA for motifs."""
