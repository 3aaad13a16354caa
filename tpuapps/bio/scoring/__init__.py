"""Substitution matrices, gap costs, and the statistics of scores."""
