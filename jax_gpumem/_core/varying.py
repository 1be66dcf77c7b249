"""For primitives whose operands may differ under shard_map."""

import jax
from jax import lax


def varying_alike(*operands: jax.Array) -> list[jax.Array]:
    """Each varies over every mesh axis that any does, as a cotangent will."""
    own = [jax.typeof(x).manual_axis_type.varying for x in operands]
    every = frozenset().union(*own)
    return [
        lax.pcast(x, tuple(every - y), to="varying") for x, y in zip(operands, own, strict=True)
    ]
