"""Filters, and derivatives by finite differences."""
