"""Dense systems and decompositions, with SciPy's signatures."""
