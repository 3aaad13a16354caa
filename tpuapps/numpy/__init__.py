"""NumPy's functions on device arrays: the Python Array API standard, and NumPy's usual extras.

Each function takes Arrays, NumPy arrays, lists or numbers, and gives an Array. It runs at once on its
operands' device, or becomes part of the program that `ta.jit` is building.
"""

import sys as _sys
import typing as _typing

from numpy import bool as bool
from numpy import complex64 as complex64
from numpy import complex128 as complex128
from numpy import e as e
from numpy import float16 as float16
from numpy import float32 as float32
from numpy import float64 as float64
from numpy import inf as inf
from numpy import int8 as int8
from numpy import int16 as int16
from numpy import int32 as int32
from numpy import int64 as int64
from numpy import nan as nan
from numpy import newaxis as newaxis
from numpy import pi as pi
from numpy import uint8 as uint8
from numpy import uint16 as uint16
from numpy import uint32 as uint32
from numpy import uint64 as uint64

from tpuapps.core.dispatch import ambient as _ambient
from tpuapps.numpy import fft as fft
from tpuapps.numpy import functions as _functions
from tpuapps.numpy import linalg as linalg
from tpuapps.numpy import support
from tpuapps.numpy.contraction import einsum as einsum
from tpuapps.numpy.convolution import convolve as convolve
from tpuapps.numpy.convolution import correlate as correlate
from tpuapps.numpy.counting import bincount as bincount
from tpuapps.numpy.counting import histogram as histogram
from tpuapps.numpy.covariance import corrcoef as corrcoef
from tpuapps.numpy.covariance import cov as cov
from tpuapps.numpy.creation import arange as arange
from tpuapps.numpy.creation import array as array
from tpuapps.numpy.creation import asarray as asarray
from tpuapps.numpy.creation import copy as copy
from tpuapps.numpy.creation import empty as empty
from tpuapps.numpy.creation import empty_like as empty_like
from tpuapps.numpy.creation import eye as eye
from tpuapps.numpy.creation import from_dlpack as from_dlpack
from tpuapps.numpy.creation import full as full
from tpuapps.numpy.creation import full_like as full_like
from tpuapps.numpy.creation import identity as identity
from tpuapps.numpy.creation import linspace as linspace
from tpuapps.numpy.creation import meshgrid as meshgrid
from tpuapps.numpy.creation import mgrid as mgrid
from tpuapps.numpy.creation import ndarray as ndarray
from tpuapps.numpy.creation import ogrid as ogrid
from tpuapps.numpy.creation import ones as ones
from tpuapps.numpy.creation import ones_like as ones_like
from tpuapps.numpy.creation import tril as tril
from tpuapps.numpy.creation import triu as triu
from tpuapps.numpy.creation import zeros as zeros
from tpuapps.numpy.creation import zeros_like as zeros_like
from tpuapps.numpy.elementwise import abs as abs
from tpuapps.numpy.elementwise import acos as acos
from tpuapps.numpy.elementwise import acosh as acosh
from tpuapps.numpy.elementwise import add as add
from tpuapps.numpy.elementwise import allclose as allclose
from tpuapps.numpy.elementwise import asin as asin
from tpuapps.numpy.elementwise import asinh as asinh
from tpuapps.numpy.elementwise import atan as atan
from tpuapps.numpy.elementwise import atan2 as atan2
from tpuapps.numpy.elementwise import atanh as atanh
from tpuapps.numpy.elementwise import bitwise_and as bitwise_and
from tpuapps.numpy.elementwise import bitwise_invert as bitwise_invert
from tpuapps.numpy.elementwise import bitwise_left_shift as bitwise_left_shift
from tpuapps.numpy.elementwise import bitwise_or as bitwise_or
from tpuapps.numpy.elementwise import bitwise_right_shift as bitwise_right_shift
from tpuapps.numpy.elementwise import bitwise_xor as bitwise_xor
from tpuapps.numpy.elementwise import ceil as ceil
from tpuapps.numpy.elementwise import clip as clip
from tpuapps.numpy.elementwise import conj as conj
from tpuapps.numpy.elementwise import copysign as copysign
from tpuapps.numpy.elementwise import cos as cos
from tpuapps.numpy.elementwise import cosh as cosh
from tpuapps.numpy.elementwise import divide as divide
from tpuapps.numpy.elementwise import equal as equal
from tpuapps.numpy.elementwise import erf as erf
from tpuapps.numpy.elementwise import erfc as erfc
from tpuapps.numpy.elementwise import exp as exp
from tpuapps.numpy.elementwise import expm1 as expm1
from tpuapps.numpy.elementwise import floor as floor
from tpuapps.numpy.elementwise import floor_divide as floor_divide
from tpuapps.numpy.elementwise import greater as greater
from tpuapps.numpy.elementwise import greater_equal as greater_equal
from tpuapps.numpy.elementwise import hypot as hypot
from tpuapps.numpy.elementwise import imag as imag
from tpuapps.numpy.elementwise import isclose as isclose
from tpuapps.numpy.elementwise import isfinite as isfinite
from tpuapps.numpy.elementwise import isinf as isinf
from tpuapps.numpy.elementwise import isnan as isnan
from tpuapps.numpy.elementwise import less as less
from tpuapps.numpy.elementwise import less_equal as less_equal
from tpuapps.numpy.elementwise import log as log
from tpuapps.numpy.elementwise import log1p as log1p
from tpuapps.numpy.elementwise import log2 as log2
from tpuapps.numpy.elementwise import log10 as log10
from tpuapps.numpy.elementwise import logaddexp as logaddexp
from tpuapps.numpy.elementwise import logical_and as logical_and
from tpuapps.numpy.elementwise import logical_not as logical_not
from tpuapps.numpy.elementwise import logical_or as logical_or
from tpuapps.numpy.elementwise import logical_xor as logical_xor
from tpuapps.numpy.elementwise import maximum as maximum
from tpuapps.numpy.elementwise import minimum as minimum
from tpuapps.numpy.elementwise import multiply as multiply
from tpuapps.numpy.elementwise import negative as negative
from tpuapps.numpy.elementwise import nextafter as nextafter
from tpuapps.numpy.elementwise import not_equal as not_equal
from tpuapps.numpy.elementwise import positive as positive
from tpuapps.numpy.elementwise import pow as pow
from tpuapps.numpy.elementwise import real as real
from tpuapps.numpy.elementwise import reciprocal as reciprocal
from tpuapps.numpy.elementwise import remainder as remainder
from tpuapps.numpy.elementwise import rint as rint
from tpuapps.numpy.elementwise import round as round
from tpuapps.numpy.elementwise import sign as sign
from tpuapps.numpy.elementwise import signbit as signbit
from tpuapps.numpy.elementwise import sin as sin
from tpuapps.numpy.elementwise import sinh as sinh
from tpuapps.numpy.elementwise import sqrt as sqrt
from tpuapps.numpy.elementwise import square as square
from tpuapps.numpy.elementwise import subtract as subtract
from tpuapps.numpy.elementwise import tan as tan
from tpuapps.numpy.elementwise import tanh as tanh
from tpuapps.numpy.elementwise import trunc as trunc
from tpuapps.numpy.manipulation import broadcast_arrays as broadcast_arrays
from tpuapps.numpy.manipulation import broadcast_shapes as broadcast_shapes
from tpuapps.numpy.manipulation import broadcast_to as broadcast_to
from tpuapps.numpy.manipulation import concat as concat
from tpuapps.numpy.manipulation import diag as diag
from tpuapps.numpy.manipulation import diagonal as diagonal
from tpuapps.numpy.manipulation import expand_dims as expand_dims
from tpuapps.numpy.manipulation import flip as flip
from tpuapps.numpy.manipulation import hstack as hstack
from tpuapps.numpy.manipulation import matrix_transpose as matrix_transpose
from tpuapps.numpy.manipulation import moveaxis as moveaxis
from tpuapps.numpy.manipulation import ndim as ndim
from tpuapps.numpy.manipulation import permute_dims as permute_dims
from tpuapps.numpy.manipulation import ravel as ravel
from tpuapps.numpy.manipulation import repeat as repeat
from tpuapps.numpy.manipulation import reshape as reshape
from tpuapps.numpy.manipulation import roll as roll
from tpuapps.numpy.manipulation import shape as shape
from tpuapps.numpy.manipulation import size as size
from tpuapps.numpy.manipulation import split as split
from tpuapps.numpy.manipulation import squeeze as squeeze
from tpuapps.numpy.manipulation import stack as stack
from tpuapps.numpy.manipulation import swapaxes as swapaxes
from tpuapps.numpy.manipulation import tile as tile
from tpuapps.numpy.manipulation import unstack as unstack
from tpuapps.numpy.manipulation import vstack as vstack
from tpuapps.numpy.padding import pad as pad
from tpuapps.numpy.phases import angle as angle
from tpuapps.numpy.polynomials import polyfit as polyfit
from tpuapps.numpy.polynomials import polyval as polyval
from tpuapps.numpy.products import cross as cross
from tpuapps.numpy.products import dot as dot
from tpuapps.numpy.products import kron as kron
from tpuapps.numpy.products import matmul as matmul
from tpuapps.numpy.products import outer as outer
from tpuapps.numpy.products import tensordot as tensordot
from tpuapps.numpy.products import trace as trace
from tpuapps.numpy.products import vecdot as vecdot
from tpuapps.numpy.quantiles import median as median
from tpuapps.numpy.quantiles import nanmedian as nanmedian
from tpuapps.numpy.quantiles import nanpercentile as nanpercentile
from tpuapps.numpy.quantiles import nanquantile as nanquantile
from tpuapps.numpy.quantiles import percentile as percentile
from tpuapps.numpy.quantiles import quantile as quantile
from tpuapps.numpy.sampled import gradient as gradient
from tpuapps.numpy.sampled import interp as interp
from tpuapps.numpy.sampled import trapezoid as trapezoid
from tpuapps.numpy.searching import argmax as argmax
from tpuapps.numpy.searching import argmin as argmin
from tpuapps.numpy.searching import count_nonzero as count_nonzero
from tpuapps.numpy.searching import nonzero as nonzero
from tpuapps.numpy.searching import searchsorted as searchsorted
from tpuapps.numpy.searching import take as take
from tpuapps.numpy.searching import take_along_axis as take_along_axis
from tpuapps.numpy.searching import where as where
from tpuapps.numpy.skipping_nan import nanargmax as nanargmax
from tpuapps.numpy.skipping_nan import nanargmin as nanargmin
from tpuapps.numpy.skipping_nan import nancumprod as nancumprod
from tpuapps.numpy.skipping_nan import nancumsum as nancumsum
from tpuapps.numpy.skipping_nan import nanmax as nanmax
from tpuapps.numpy.skipping_nan import nanmean as nanmean
from tpuapps.numpy.skipping_nan import nanmin as nanmin
from tpuapps.numpy.skipping_nan import nanprod as nanprod
from tpuapps.numpy.skipping_nan import nanstd as nanstd
from tpuapps.numpy.skipping_nan import nansum as nansum
from tpuapps.numpy.skipping_nan import nanvar as nanvar
from tpuapps.numpy.sorting import argsort as argsort
from tpuapps.numpy.sorting import isin as isin
from tpuapps.numpy.sorting import sort as sort
from tpuapps.numpy.sorting import unique as unique
from tpuapps.numpy.sorting import unique_all as unique_all
from tpuapps.numpy.sorting import unique_counts as unique_counts
from tpuapps.numpy.sorting import unique_inverse as unique_inverse
from tpuapps.numpy.sorting import unique_values as unique_values
from tpuapps.numpy.statistics import all as all
from tpuapps.numpy.statistics import any as any
from tpuapps.numpy.statistics import cumprod as cumprod
from tpuapps.numpy.statistics import cumsum as cumsum
from tpuapps.numpy.statistics import cumulative_prod as cumulative_prod
from tpuapps.numpy.statistics import cumulative_sum as cumulative_sum
from tpuapps.numpy.statistics import diff as diff
from tpuapps.numpy.statistics import max as max
from tpuapps.numpy.statistics import mean as mean
from tpuapps.numpy.statistics import min as min
from tpuapps.numpy.statistics import prod as prod
from tpuapps.numpy.statistics import std as std
from tpuapps.numpy.statistics import sum as sum
from tpuapps.numpy.statistics import var as var
from tpuapps.numpy.type_info import __array_namespace_info__ as __array_namespace_info__
from tpuapps.numpy.type_info import astype as astype
from tpuapps.numpy.type_info import can_cast as can_cast
from tpuapps.numpy.type_info import finfo as finfo
from tpuapps.numpy.type_info import iinfo as iinfo
from tpuapps.numpy.type_info import isdtype as isdtype
from tpuapps.numpy.type_info import result_type as result_type
from tpuapps.runtime import fall_back as _fall_back

__array_api_version__ = "2025.12"

# NumPy's own names for functions that the standard renamed.
absolute = abs
arccos = acos
arccosh = acosh
arcsin = asin
arcsinh = asinh
arctan = atan
arctan2 = atan2
arctanh = atanh
concatenate = concat
conjugate = conj
invert = bitwise_invert
left_shift = bitwise_left_shift
right_shift = bitwise_right_shift
mod = remainder
power = pow
transpose = permute_dims

# Type checkers cannot follow this, and take each `import x as x` above as an export.
if not _typing.TYPE_CHECKING:
    __all__ = ["__array_api_version__", "__array_namespace_info__", "bfloat16", "fft", "linalg"]
    __all__ += [name for name, x in list(globals().items()) if name[0] != "_" and type(x) is not type(_sys)]

_functions.publish(_sys.modules[__name__], fft, linalg)

# Array's methods and NumPy's protocols lie below this package, and reach it through these.
_ambient.namespace = _sys.modules[__name__]
_ambient.named_device = support.named_device
_ambient.fall_back = _fall_back
_ambient.emulates_64_bit = support.emulates_64_bit
