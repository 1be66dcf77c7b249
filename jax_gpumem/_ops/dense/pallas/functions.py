"""Functions that Mosaic GPU lacks, or defines otherwise than XLA, made of those that it has."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Array = jax.Array


def where(condition: Array, yes: Array | float, no: Array | float, like: Array) -> Array:
    """Mosaic selects only between arrays of the condition's shape."""
    yes, no = (x if isinstance(x, Array) else lax.full_like(like, x) for x in (yes, no))
    return lax.select(condition, yes, no)


def logistic(x: Array) -> Array:
    return 1 / (1 + lax.exp(-x))


def expm1(x: Array) -> Array:
    series = x * _polynomial(x, [1 / math.factorial(i) for i in range(1, 9)])
    return lax.select(abs(x) < 0.5, series, lax.exp(x) - 1)


def log1p(x: Array) -> Array:
    """Near zero it is 2 atanh(x / (2 + x)), whose series is short."""
    s = x / (2 + x)
    series = s * _polynomial(s * s, [2 / i for i in range(1, 11, 2)])
    return lax.select(abs(x) < 0.3, series, lax.log(1 + x))


def _fit_erfc() -> list[float]:
    """erfc(x) exp(x^2) / t, for t = 2 / (2 + x), is nearly a polynomial in t - 1/2."""

    def smooth(centred: float) -> float:
        t = centred + 0.5
        x = 2 / t - 2
        return math.erfc(x) * math.exp(x * x) / t

    # It reaches x = 10.5, beyond which the result is zero in float32.
    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(smooth), 9, domain=(-0.34, 0.5))
    return [float(x) for x in fit.convert(kind=np.polynomial.Polynomial).coef]


_ERFC = _fit_erfc()


def erfc(x: Array) -> Array:
    """1 - erf(x) would lose the tail, and with it all of GELU below -5."""
    t = 2 / (2 + abs(x))
    tail = lax.exp(-x * x) * (t * _polynomial(t - 0.5, _ERFC))
    return lax.select(x < 0, 2 - tail, tail)


def erf(x: Array) -> Array:
    taylor = [(-1) ** i * 2 / (math.pi**0.5 * math.factorial(i) * (2 * i + 1)) for i in range(8)]
    return lax.select(abs(x) < 0.7, x * _polynomial(x * x, taylor), 1 - erfc(x))


def sign(x: Array) -> Array:
    """Keeps NaN, which Mosaic's own sign turns into 1."""
    positive = where(x > 0, 1, x, x)
    return positive if x.dtype == jnp.uint32 else where(x < 0, -1, positive, x)


def floor(x: Array) -> Array:
    nearest = lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
    return lax.select(nearest > x, nearest - 1, nearest)


def integer_pow(x: Array, exponent: int) -> Array:
    if exponent < 0:
        return 1 / integer_pow(x, -exponent)
    if exponent < 2:
        return x if exponent else lax.full_like(x, 1)
    return lax.integer_pow(x, exponent)


def reduce_precision(x: Array, exponent_bits: int, mantissa_bits: int) -> Array:
    """Takes float32 and rounds to even. What would be subnormal becomes zero."""
    reduced = x
    if (dropped := 23 - mantissa_bits) > 0:
        bits = lax.bitcast_convert_type(x, jnp.int32)
        bits += (1 << dropped - 1) - 1 + ((bits >> dropped) & 1)
        reduced = lax.bitcast_convert_type(bits & -(1 << dropped), jnp.float32)
    if exponent_bits < 8:
        bias, size = 2 ** (exponent_bits - 1) - 1, abs(reduced)
        reduced = lax.select(size < 2.0 ** (1 - bias), x * 0, reduced)
        reduced = lax.select(size >= 2.0 ** (bias + 1), x * math.inf, reduced)
    return lax.select(lax.ne(x, x), x, reduced)


def to_integer(x: Array, dtype: np.dtype, held: np.dtype) -> Array:
    """Converts floats to integers. They saturate at `dtype`'s limits, and NaN becomes zero."""
    limits = np.iinfo(dtype)
    too_large = x >= float(limits.max)
    safe = where(too_large | lax.ne(x, x), 0, jnp.maximum(x, float(limits.min)), x)
    converted = lax.convert_element_type(safe, held)
    return where(too_large, held.type(limits.max), converted, converted)


def divide_integers(x: Array, y: Array) -> tuple[Array, Array]:
    """The quotient and remainder. Mosaic leaves undefined those by 0, and the overflow by -1."""
    by_zero, all_ones = y == 0, y.dtype.type(np.array(-1).astype(y.dtype))
    if y.dtype == jnp.uint32:
        quotient = lax.div(x, where(by_zero, 1, y, y))
    else:
        quotient = lax.select(y == -1, -x, lax.div(x, where(by_zero | (y == -1), 1, y, y)))
    return where(by_zero, all_ones, quotient, y), x - quotient * y


def _polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    """Evaluates a polynomial whose constant term comes first."""
    total = lax.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total
