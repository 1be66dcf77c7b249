"""For ops whose steps have no sharding that JAX could name, so that XLA is left to find one."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jax_gpumem._core.request import Request


def can_use_auto_axes(request: Request, out_sharding: Any) -> bool:
    """Whether `in_auto_axes` can give this result, and a kernel could gain by that."""
    if request.implementation == "xla":
        return False
    if not isinstance(out_sharding, NamedSharding | PartitionSpec):
        return False
    spec = out_sharding.spec if isinstance(out_sharding, NamedSharding) else out_sharding
    return bool(_explicit_axes(out_sharding)) and not spec.unreduced


def in_auto_axes(
    function: Callable[..., jax.Array], out_sharding: NamedSharding | PartitionSpec, *operands: Any
) -> jax.Array:
    def of_arrays(arrays: dict[int, jax.Array]) -> jax.Array:
        return function(*(arrays.get(i, x) for i, x in enumerate(operands)))

    arrays = {i: x for i, x in enumerate(operands) if isinstance(x, jax.Array)}
    axes = _explicit_axes(out_sharding)
    return jax.sharding.auto_axes(of_arrays, axes=axes, out_sharding=out_sharding)(arrays)


def _explicit_axes(sharding: NamedSharding | PartitionSpec) -> tuple[str, ...]:
    if isinstance(sharding, NamedSharding):
        return sharding.mesh.explicit_axes
    return jax.sharding.get_abstract_mesh().explicit_axes
