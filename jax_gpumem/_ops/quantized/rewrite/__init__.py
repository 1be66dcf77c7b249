"""How `accelerate` finds dequantise-then-multiply. `products.py` shows the order of the steps."""

from jax_gpumem._ops.quantized.rewrite import products, stacked
from jax_gpumem._rewriting.rewrite import EarlyRewrite, ProgramRewrite

REWRITES = (
    EarlyRewrite("dot_general", "quantized_matmul", products.find, products.replace),
    EarlyRewrite("ragged_dot_general", "quantized_ragged_dot", products.find, products.replace),
    ProgramRewrite("quantized_matmul", stacked.scan_over_bytes),
)
