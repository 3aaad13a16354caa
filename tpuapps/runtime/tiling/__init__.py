"""Cutting work into pieces, and keeping their inputs on a device."""
