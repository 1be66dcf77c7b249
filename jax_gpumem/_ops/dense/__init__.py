"""Dense products: matmul, dot_general and einsum, with and without an epilogue."""

from jax_gpumem._ops.dense import op  # noqa: F401 (it registers the op)
from jax_gpumem._ops.dense.rotary import op as rotary_op  # noqa: F401 (and so do these)
from jax_gpumem._ops.dense.siblings import op as siblings_op  # noqa: F401
