"""Choosing a strategy: counts of work, devices' rates, the planner, and the compilers' estimates."""
