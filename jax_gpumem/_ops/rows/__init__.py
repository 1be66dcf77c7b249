"""The work between a model's products: norms and their gradients, and a decoder's cache update."""

from jax_gpumem._ops.rows import op  # noqa: F401 (it registers the op)
from jax_gpumem._ops.rows.cache_update import op as cache_update_op  # noqa: F401 (and so does this)
