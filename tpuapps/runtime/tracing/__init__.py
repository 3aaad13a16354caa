"""How `jit` turns a user's Python function into a program, and when it runs it on NumPy instead."""
