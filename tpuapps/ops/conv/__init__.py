"""Correlation in one to three dimensions."""
