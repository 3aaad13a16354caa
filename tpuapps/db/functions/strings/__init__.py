"""Functions of text, and of the lists that it is split into."""
