"""The types of attention's results, with their shardings."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.core import ShapedArray

from jax_gpumem._core.shardings import partitions, with_partitions


def like(array: ShapedArray) -> ShapedArray:
    return array.update(weak_type=False)


def forward_types(query: ShapedArray) -> list[ShapedArray]:
    """Those of the result, the maxima and the sums."""
    axes, spec = (0, 2, 1), partitions(query.sharding, query.ndim)
    by_row = like(query).update(
        shape=tuple(query.shape[axis] for axis in axes),
        dtype=np.dtype(np.float32),
        sharding=with_partitions(query.sharding, [spec[axis] for axis in axes]),
    )
    return [like(query), by_row, by_row]


def in_auto_axes_giving(
    function: Callable[..., list[jax.Array]], results: Sequence[ShapedArray]
) -> Callable[..., list[jax.Array]]:
    """On Explicit mesh axes, XLA is left to shard the steps, whose shardings JAX cannot name."""
    mesh = next((x.sharding.mesh for x in results if x.sharding.mesh.explicit_axes), None)
    if mesh is None:
        return function

    def sharded(*arrays: jax.Array) -> list[jax.Array]:
        shardings = [jax.NamedSharding(mesh, x.sharding.spec) for x in results]
        with jax.sharding.use_abstract_mesh(mesh):
            automatic = jax.sharding.auto_axes(
                function, axes=mesh.explicit_axes, out_sharding=shardings
            )
            return automatic(*arrays)

    return sharded
