"""The jobs behind the README's figures, each with a generator of input, peers and an outside reference.

A job is a function from its input to a `Case`. Given a `share`, it does only about that share of the work.
"""


def portion(count: int, share: float) -> int:
    """A share of `count` rows, sequences or steps, and at least one."""
    return max(round(count * share), 1)
