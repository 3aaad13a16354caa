"""Functions of arrays, which queries and the pandas calls build their programs from."""
