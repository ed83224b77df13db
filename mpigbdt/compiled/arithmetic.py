"""Exponentials and logarithms that give the same bits on every processor.

NumPy's and libm's differ by instruction set and version. These use only the basic operations, which
IEEE 754 specifies exactly, and have no branches or tables, so loops over them vectorize.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mpigbdt.compiled.kernel import inlined, kernel
from mpigbdt.compiled.lazy import LazyModule
from mpigbdt.compiled.types import Array, Floats, ReadOnlyFloats

processor = LazyModule("mpigbdt.compiled.processor")

LN2 = 0.6931471805599453
_LN2_HIGH = 0.693145751953125  # It has so few bits that its product with an exponent is exact.
_LN2_LOW = 1.4286068203094173e-06
_MANTISSA_BITS = 52
_EXPONENT_BIAS = 1023
_ROUNDER = 1.5 * 2.0**_MANTISSA_BITS  # Adding it to a float leaves the nearest integer in the low bits.
_HIGH_HALF_ROUNDER = _ROUNDER * 2.0**32  # It does the same for the nearest multiple of 2**32.
_MIN_EXP_ARGUMENT = -708.0
_MAX_EXP_ARGUMENT = 709.0
_MIN_NORMAL = 2.0**-1022
_SUBNORMAL_SHIFT = 54.0  # Multiplication by 2 to this power makes any subnormal number normal.
_SUBNORMAL_SCALE = 2.0**_SUBNORMAL_SHIFT
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
_SQRT_TWO_MINUS_ONE = 0.41421356


@inlined
def to_bits(number: float) -> Any:
    """Return the bit pattern of the float64 `number` as an int64."""
    return np.float64(number).view(np.int64)


@inlined
def from_bits(bits: int) -> Any:
    """Return the float64 whose bit pattern is the int64 `bits`."""
    return np.int64(bits).view(np.float64)


@inlined
def round_to_integer(x: float) -> int:
    """Return the int64 nearest to `x`, whose magnitude must be below 2**63. Ties go to the even one."""
    if processor.HAS_VECTOR_INT64_CONVERSION:
        return int(np.rint(x))
    # Without AVX-512, only a conversion in two halves vectorizes.
    high_half = x + _HIGH_HALF_ROUNDER
    low_half = x - (high_half - _HIGH_HALF_ROUNDER) + _ROUNDER
    return (to_bits(high_half) << 32) + to_bits(low_half) - to_bits(_ROUNDER)


@inlined
def scalar_exp(x: float) -> float:
    """Return exp(x), with `x` clipped to [-708, 709] so that the result is never zero or infinite."""
    x = _MIN_EXP_ARGUMENT if x < _MIN_EXP_ARGUMENT else x
    x = _MAX_EXP_ARGUMENT if x > _MAX_EXP_ARGUMENT else x
    # The range reduction gives x = exponent * log(2) + r. The variables r2 and r4 are powers of r.
    rounded = x * (1 / LN2) + _ROUNDER
    exponent = rounded - _ROUNDER
    r = (x - exponent * _LN2_HIGH) - exponent * _LN2_LOW
    r2 = r * r
    r4 = r2 * r2
    # The Taylor series to the 13th power is evaluated in three independent parts.
    low_terms = (1 / 2 + r * (1 / 6)) + r2 * (1 / 24 + r * (1 / 120))
    middle_terms = (1 / 720 + r * (1 / 5040)) + r2 * (1 / 40320 + r * (1 / 362880))
    high_terms = (1 / 3628800 + r * (1 / 39916800)) + r2 * (1 / 479001600 + r * (1 / 6227020800))
    series = 1.0 + (r + r2 * (low_terms + r4 * (middle_terms + r4 * high_terms)))
    return series * from_bits((to_bits(rounded) + _EXPONENT_BIAS) << _MANTISSA_BITS)


@inlined
def _compute_twice_atanh(s: float) -> float:
    """Return 2 * atanh(s), which is log((1 + s) / (1 - s)), for |s| up to 0.172."""
    s2 = s * s
    s4 = s2 * s2
    s8 = s4 * s4
    low_terms = (2 / 3 + s2 * (2 / 5)) + s4 * (2 / 7 + s2 * (2 / 9))
    high_terms = (2 / 11 + s2 * (2 / 13)) + s4 * (2 / 15 + s2 * (2 / 17))
    return 2.0 * s + s * s2 * (low_terms + s8 * (high_terms + s8 * (2 / 19)))


@inlined
def scalar_log(x: float) -> float:
    """Return the natural logarithm of `x`, which is -inf for 0 and NaN for a negative number."""
    is_subnormal = x < _MIN_NORMAL
    bits = to_bits(x * _SUBNORMAL_SCALE if is_subnormal else x)
    # The range reduction gives x = mantissa * 2**exponent, with a mantissa between sqrt(1/2) and sqrt(2).
    scaled_exponent = (bits - _SQRT_HALF_BITS) >> _MANTISSA_BITS
    mantissa = from_bits(bits - (scaled_exponent << _MANTISSA_BITS))
    exponent = np.int32(scaled_exponent) - (_SUBNORMAL_SHIFT if is_subnormal else 0.0)
    log_mantissa = _compute_twice_atanh((mantissa - 1.0) / (mantissa + 1.0))
    result: Any = exponent * _LN2_HIGH + (log_mantissa + exponent * _LN2_LOW)
    result = result if x < np.inf else x
    result = -np.inf if x == 0.0 else result
    return np.nan if x < 0.0 else result


@inlined
def scalar_log1p(x: float) -> float:
    """Return log(1 + x) for `x` from 0 to 1, with full precision close to 0."""
    is_halved = x > _SQRT_TWO_MINUS_ONE
    atanh_argument = (x - 1.0 if is_halved else x) / (x + (3.0 if is_halved else 2.0))
    return _compute_twice_atanh(atanh_argument) + (LN2 if is_halved else 0.0)


@kernel
def _compute_exp(values: ReadOnlyFloats, scale: float, ceiling: float) -> Floats:
    """Return exp(min(scale * value, ceiling)) for each of the one-dimensional `values`."""
    results = np.empty(values.size)
    for i in range(values.size):
        exponent = scale * values[i]
        results[i] = scalar_exp(ceiling if exponent > ceiling else exponent)
    return results


@kernel
def _compute_log(values: ReadOnlyFloats) -> Floats:
    """Return the natural logarithm of each of the one-dimensional `values`."""
    results = np.empty(values.size)
    for i in range(values.size):
        results[i] = scalar_log(values[i])
    return results


def exp(values: ArrayLike, scale: float = 1.0, ceiling: float = np.inf) -> Array:
    """Return exp(min(scale * values, ceiling)) as a float64 array of the same shape, in one pass."""
    array = np.asarray(values, np.float64)
    compute = _compute_exp.select_implementation(array.size)
    return compute(array.ravel(), scale, ceiling).reshape(array.shape)


def log(values: ArrayLike) -> Array:
    """Return the natural logarithm of `values` as a float64 array of the same shape."""
    array = np.asarray(values, np.float64)
    compute = _compute_log.select_implementation(array.size)
    return compute(array.ravel()).reshape(array.shape)
