"""How attention turns the product of a query and a key into a score.

Its operands have the axes [batch, heads, queries, keys], each of full size or of size 1. Its
functions take one element of each, so they hold no shapes, and `vmap` and sharding leave them as
they are. A batch or head number that they need is one more operand.
"""

import dataclasses

import numpy as np
from jax.extend.core import ClosedJaxpr

BATCH, HEAD, QUERY, KEY = range(4)
# What `jax.nn.dot_product_attention` gives a masked score.
JAX_FILL = float(np.float32(-0.7 * float(np.finfo(np.float32).max)))


@dataclasses.dataclass(frozen=True)
class Scoring:
    """A final score is `where(mask(i, j, *operands), score(scale * q @ k, i, j, *operands), fill)`.

    `i` and `j` are the int32 positions of the query and the key, and scores are float32.
    """

    scale: float
    score: ClosedJaxpr | None = None
    mask: ClosedJaxpr | None = None
    fill: float = JAX_FILL
    """It matters only in a row with no larger score. If all keys are masked, they share equally."""
    query_lengths: int | None = None
    """Which operand, of [batch, 1, 1, 1] int32, gives the first query whose result is zero."""
    sinks: int | None = None
    """Which operand, of [batch, heads, 1, 1] float32, is a further score with a value of zero."""
