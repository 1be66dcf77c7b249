"""Multiplies by float32 scales of any magnitude, with no overflow or underflow on the way.

Exponents are read and written as bits. That is exact, and it keeps subnormal scales, which XLA's
arithmetic on a CPU takes for zeros.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_MANTISSA_BITS, _BIAS = 23, 127
_EXPONENT_FIELD = 0xFF << _MANTISSA_BITS
_MAGNITUDE = 2**31 - 1
_LOWEST_EXPONENT = -149
# A product of two fp8 values is within 2^-32 and 2^32, and a sum has fewer than 2^31 of them.
_MODERATE_EXPONENTS = -47, 31
# The binades in a band, which are moderate once they are centred on 1.
_BAND = 64
# With a larger root, the other factor could overflow the sums before a zero clears them. With a
# smaller one, the derivative by the zero would underflow sooner.
_ROOT_EXPONENT_OF_ZERO = -21


class _Parts(NamedTuple):
    exponent: jax.Array
    mantissa_bits: jax.Array
    """The mantissa's bits, with the sign bit."""
    is_zero: jax.Array
    is_regular: jax.Array
    """Whether it is finite and not zero."""


def _parts(x: jax.Array) -> _Parts:
    bits = lax.bitcast_convert_type(x, np.int32)
    magnitude = bits & _MAGNITUDE
    is_subnormal = magnitude < 1 << _MANTISSA_BITS
    # The bits of a subnormal count units of 2^-149, and that count is a normal float.
    as_count = lax.bitcast_convert_type(magnitude.astype(np.float32), np.int32)
    normal = jnp.where(is_subnormal, as_count, magnitude)
    exponent = (normal >> _MANTISSA_BITS) - _BIAS
    return _Parts(
        jnp.where(is_subnormal, exponent + _LOWEST_EXPONENT, exponent),
        normal & ~_EXPONENT_FIELD | bits & ~_MAGNITUDE,
        magnitude == 0,
        (magnitude > 0) & (magnitude < _EXPONENT_FIELD),
    )


def _power_of_two(exponent: jax.Array) -> jax.Array:
    """Gives 2^exponent, which is zero below the normal floats and infinity above them."""
    field = jnp.clip(exponent + _BIAS, 0, 0xFF) << _MANTISSA_BITS
    return lax.bitcast_convert_type(field, np.float32)


@jax.custom_jvp
@jax.jit(inline=jax.Inline.JAX_EARLY)
def times_power_of_two(x: jax.Array, exponent: jax.Array) -> jax.Array:
    """Unlike `jnp.ldexp`, it takes subnormals on every platform."""
    parts = _parts(x)
    mantissa = lax.bitcast_convert_type(parts.mantissa_bits | _BIAS << _MANTISSA_BITS, np.float32)
    # Two steps reach the subnormals, where the platform has them.
    total = parts.exponent + exponent
    first = jnp.maximum(total, 1 - _BIAS)
    scaled = mantissa * _power_of_two(first) * _power_of_two(total - first)
    return jnp.where(parts.is_regular, scaled, x)


@times_power_of_two.defjvp
def _times_power_of_two_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return times_power_of_two(*primals), tangents[0] * _power_of_two(primals[1])


class Factor(NamedTuple):
    """The number `root * root * rest`. Both are near its cube root, and `root` is a power of two.

    The product of two scales may be no float32, but that of their cube roots always is.
    """

    root: jax.Array
    rest: jax.Array


@jax.jit(inline=jax.Inline.JAX_EARLY)
def as_factor(scales: jax.Array) -> Factor:
    parts = _parts(scales)
    third = jnp.where(parts.is_zero, _ROOT_EXPONENT_OF_ZERO, parts.exponent // 3)
    return Factor(_power_of_two(third), times_power_of_two(scales, -2 * third))


def multiplier(a: Factor, b: Factor) -> Callable[[jax.Array], jax.Array]:
    """Multiplies by both in three like steps, so that each result lies between the first and last.

    Exchanging `a` and `b` changes no bit.
    """

    def times(x: jax.Array, root: jax.Array, rest: jax.Array) -> jax.Array:
        # The negations are free, and stop XLA from multiplying the factors with each other first.
        for _ in range(2):
            x = -(x * root)
        return x * rest

    if 1 in (a.root.size, b.root.size):  # These products are small, and save an epilogue work.
        root, rest = a.root * b.root, a.rest * b.rest
        return lambda x: times(x, root, rest)
    return lambda x: times(x, a.root * b.root, a.rest * b.rest)


def are_moderate(scales: jax.Array) -> jax.Array:
    """Whether sums of products of two such scales and two fp8 values stay within float32."""
    parts = _parts(scales)
    lowest, highest = _MODERATE_EXPONENTS
    return (~parts.is_regular | (parts.exponent >= lowest) & (parts.exponent <= highest)).all()


class Bands:
    """An array's scales by magnitude, from the largest down. The first band has any NaN."""

    def __init__(self, scales: jax.Array) -> None:
        parts = _parts(scales)
        self._scales = scales
        self._top = parts.exponent.max(where=parts.is_regular, initial=_LOWEST_EXPONENT)
        self._numbers = jnp.where(parts.is_regular, (self._top - parts.exponent) // _BAND, 0)
        self.count = self._numbers.max(initial=0) + 1

    def __getitem__(self, number: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A band's scales over 2 to some power, with zeros for the others, and that power."""
        middle = self._top + 1 - number * _BAND - _BAND // 2
        own = jnp.where(self._numbers == number, self._scales, 0)
        return times_power_of_two(own, -middle), middle
