"""Binding what FROM can name: tables, joins, pivots, samples and table functions."""
