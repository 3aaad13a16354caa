"""Reading sequences, and encoding their letters."""
