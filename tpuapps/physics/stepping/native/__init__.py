"""The ``native`` strategy: machine code made from a recorded rule, run on tiles that stay in the cache."""
