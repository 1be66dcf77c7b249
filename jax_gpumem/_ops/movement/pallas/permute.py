"""Fits any permutation of any dtype to the copy kernel or the transposition kernel."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gpumem._errors import Obstacle
from jax_gpumem._ops.movement.pallas.copy import copy
from jax_gpumem._ops.movement.pallas.transpose import Transposition
from jax_gpumem._ops.movement.permutation import simplify
from jax_gpumem.pallas._tiling import MAX_SIZE

_MAX_WORD_BYTES = 4
# Mosaic folds the axes outside a tile into one 32-bit coordinate, which may count 32 bytes.
_MAX_BYTES_WITH_OUTER_AXES = 2**36


def plan(
    shape: Sequence[int], dtype: np.dtype, axes: Sequence[int]
) -> tuple[Callable[[jax.Array], jax.Array], bool]:
    """The function that permutes such an array, and whether XLA copies the array on the way."""
    merged, run_bytes = simplify(shape, axes, dtype.itemsize)
    word = np.dtype(f"u{min(dtype.itemsize, _MAX_WORD_BYTES)}")
    wrap = functools.partial(_through_words, [shape[axis] for axis in axes], word)
    converted = dtype.kind in "bc"
    if not merged:
        return functools.partial(wrap, [-1], copy), converted

    source = sorted(merged, key=lambda axis: -axis.stride)
    sizes, order = [axis.size for axis in source], [source.index(axis) for axis in merged]
    if run_bytes > word.itemsize:
        sizes, order = [*sizes, run_bytes // word.itemsize], [*order, len(order)]
    kernel = Transposition(tuple(sizes), tuple(order), word)
    padded = kernel.padded_shape
    if max(padded) > MAX_SIZE:
        raise Obstacle(f"merging axes gives the shape {padded}, and the limit is {MAX_SIZE}")
    if len(padded) > 3 and math.prod(padded) * word.itemsize >= _MAX_BYTES_WITH_OUTER_AXES:
        raise Obstacle(f"merging axes gives the shape {padded}, and past 3 the limit is 64 GiB")
    return functools.partial(wrap, sizes, kernel), converted or padded != kernel.shape


def _through_words(
    out_shape: Sequence[int],
    word: np.dtype,
    shape: Sequence[int],
    kernel: Callable[[jax.Array], jax.Array],
    x: jax.Array,
) -> jax.Array:
    """TMA moves few dtypes, and a bitcast is free. XLA has none for booleans or complex numbers."""
    run = functools.partial(_through_words, word=word, shape=shape, kernel=kernel)
    if x.dtype == jnp.bool_:
        return run(out_shape, x=x.astype(word)).astype(x.dtype)
    if jnp.iscomplexobj(x):
        parts = run([*out_shape, 2], x=jnp.stack([x.real, x.imag], axis=-1))
        return lax.complex(parts[..., 0], parts[..., 1])
    words = kernel(lax.bitcast_convert_type(x, word).reshape(shape))
    per_element = [x.dtype.itemsize // word.itemsize] if x.dtype.itemsize > word.itemsize else []
    return lax.bitcast_convert_type(words.reshape([*out_shape, *per_element]), x.dtype)
