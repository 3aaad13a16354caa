"""The primitives, with NumPy's promotion, broadcasting and errors."""
