"""Reads and edits the shardings that types hold, on Explicit mesh axes."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.sharding import NamedSharding


def explicit_sharding(aval: ShapedArray) -> NamedSharding | None:
    return aval.sharding if aval.sharding.mesh.explicit_axes else None


def sharded_like(array: jax.Array, aval: ShapedArray) -> jax.Array:
    return jax.sharding.reshard(array, aval.sharding) if explicit_sharding(aval) else array


def partitions(sharding: NamedSharding, rank: int) -> list[Any]:
    named = list(sharding.spec.partitions)
    return named + [None] * (rank - len(named))


def with_partitions(sharding: NamedSharding, new: Sequence[Any]) -> NamedSharding:
    return sharding.update(spec=sharding.spec.update(partitions=tuple(new)))


def transposed_sharding(
    sharding: NamedSharding | None, axes: Sequence[int]
) -> NamedSharding | None:
    if sharding is None:
        return None
    old = partitions(sharding, len(axes))
    return with_partitions(sharding, [old[axis] for axis in axes])
