"""Rounding sizes up, without the error of a float quotient."""


def ceil_divide(a: int, b: int) -> int:
    return -(-a // b)


def round_up(size: int, multiple: int) -> int:
    return ceil_divide(size, multiple) * multiple
