"""What the fused ops mean, in plain JAX."""

import jax
import jax.numpy as jnp


def fused_matmul(a, b, epilogue, *operands, preferred_element_type=None):
    dtype = preferred_element_type or jnp.result_type(a, b)
    sums = jnp.matmul(a, b, preferred_element_type=jnp.float32)
    results = epilogue(sums, *operands)
    return jax.tree.map(
        lambda x: x.astype(dtype) if jnp.isdtype(x.dtype, "real floating") else x, results
    )


def gated_matmul(x, w_gate, w_up, activation=jax.nn.silu):
    gate, up = (jnp.matmul(x, w, preferred_element_type=jnp.float32) for w in (w_gate, w_up))
    return (activation(gate) * up).astype(x.dtype)
