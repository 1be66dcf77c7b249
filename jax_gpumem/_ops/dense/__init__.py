"""Dense products: matmul, dot_general and einsum, with and without an epilogue."""

from jax_gpumem._ops.dense import op  # noqa: F401 (it registers the op)
