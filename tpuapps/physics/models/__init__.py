"""The named solvers."""
