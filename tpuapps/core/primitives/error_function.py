"""The error function in float64, from two polynomials.

XLA's own evaluates several rational functions and an exponential for each element, which is far slower.
The coefficients, lowest power first, are weighted least-squares fits made with 70 digits.
"""

from collections.abc import Sequence

from tpuapps import core
from tpuapps.core.array import Array

# erf(x)/x − 1 in powers of x², for |x| < 1.
_NEAR = (
    *(0.12837916709551256, -0.3761263890318347, 0.11283791670943219, -0.026866170643026575),
    *(0.005223977605729017, -0.0008548325919650351, 0.00012055293465187195, -1.492471250893426e-05),
    *(1.6447154860430853e-06, -1.6206608295934612e-07, 1.3712628546197462e-08, -7.783071541978582e-10),
)
# The fourth root of erfc(x) in powers of x − 1. It falls slowly enough for one polynomial to follow it.
_FAR = (
    *(0.6297695139034098, -0.41548532216164447, 0.00431572172753509, 0.05089054940908682),
    *(-0.004030979304171705, -0.004930831028079189, 0.0007768004909002049, 0.00029609916704660303),
    *(-7.336856984816122e-05, -9.555988024788067e-06, 3.6894357255050206e-06, 2.064940504131859e-07),
    *(-9.88783444933704e-08, -2.9044948114255258e-08, 1.1172658519490518e-08, -4.555191634500934e-10),
    *(-3.3274111183724756e-10, 7.179444882813982e-11, -6.281416997224594e-12, 2.155480742486344e-13),
)
# From here on, erf rounds to 1.
_SATURATION = 5.92


def _horner(coefficients: Sequence[float], x: Array) -> Array:
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total


def _polynomial(coefficients: Sequence[float], x: Array) -> Array:
    """The odd and the even terms are summed apart, so that a processor works on both at once."""
    square = x * x
    odd, even = _horner(coefficients[1::2], square), _horner(coefficients[2::2], square)
    return coefficients[0] + x * (odd + x * even)


def erf_by_polynomials(x: Array) -> Array:
    """erf(x), within a few units in the last place."""
    size = core.abs(x)
    near = x + x * _polynomial(_NEAR, x * x)
    far = core.where(size > _SATURATION, 1, 1 - _polynomial(_FAR, size - 1) ** 4)
    return core.where(size < 1, near, core.where(x < 0, -far, far))
