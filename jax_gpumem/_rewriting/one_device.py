"""For the rewrites that might make XLA send more between devices."""

from collections.abc import Iterable

import jax

from jax_gpumem import _jax_private
from jax_gpumem._core.graph import Step, Value
from jax_gpumem._core.request import Request


def on_one_device(step: Step, request: Request) -> bool:
    """Whether the step runs on one device, or on one device's shards within `shard_map`.

    Types do not show `jit`'s `in_shardings`, so without a mesh any device might take part, unless
    the caller has named an implementation.
    """
    meshes = {x.aval.sharding.mesh for x in (*step.arguments, *step.results)}
    if all(x.empty for x in meshes):
        # To count the devices would start JAX's backends, which tracing must not do.
        is_alone = _jax_private.has_started_backends() and jax.device_count() == 1
        return is_alone or request.implementation is not None
    return all(x.shape[axis] == 1 for x in meshes for axis in (*x.auto_axes, *x.explicit_axes))


def name_no_axis(values: Iterable[Value]) -> bool:
    """JAX checks reshapes and concatenations even against an Explicit axis of size 1."""
    return not any(axis for x in values for axis in x.aval.sharding.spec)
