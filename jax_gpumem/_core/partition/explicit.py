"""Explicit mesh axes: the types hold the shardings, so the op goes into a `shard_map`."""

import functools
from collections.abc import Sequence

import jax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh, NamedSharding

from jax_gpumem._core.op import Site
from jax_gpumem._core.partition.call import ShardedCall
from jax_gpumem._core.partition.factors import Factors
from jax_gpumem._core.partition.layout import Layout
from jax_gpumem._core.partition.moves import Spec
from jax_gpumem._core.partition.placement import Placement
from jax_gpumem._core.partition.traffic import Sharded, nbytes_of
from jax_gpumem._core.shardings import partitions, sharded_like


def mesh_of(arrays: Sequence[ShapedArray]) -> AbstractMesh | None:
    """The arrays' Explicit mesh, or None unless their types give their whole shardings."""
    meshes = (x.sharding.mesh for x in arrays)
    mesh = next((x for x in meshes if x.explicit_axes), None)
    if mesh is None or any(mesh.shape[axis] > 1 for axis in mesh.auto_axes):
        return None
    return mesh


def specs_of(call: ShardedCall, site: Site, mesh: AbstractMesh) -> list[Spec]:
    """The shardings of the call's operands, and then of its results."""
    pairs = zip(call.factors.operands, call.orders, strict=True)
    given = (
        [*_spec(site.operands[x.source], order, mesh), *[()] * x.is_indices] for x, order in pairs
    )
    return [*given, *(_spec(x, range(x.ndim), mesh) for x in site.results)]


def operands_moved(
    factors: Factors, operands: Sequence[ShapedArray], result: ShapedArray
) -> set[int] | None:
    """The indices of the operands that `in_shard_map` would move; None if shardings disagree."""
    arrays = *operands, result
    if (mesh := mesh_of(arrays)) is None or any(0 in x.shape for x in arrays):
        return set()
    whole = Layout(factors, factors.sizes(operands, [result]), dict(mesh.shape), split={})
    labels = *(x.labels for x in factors.operands), *factors.results
    *given, wanted = (
        Sharded(own, _spec(x, range(x.ndim), mesh), nbytes_of(x))
        for own, x in zip(labels, arrays, strict=True)
    )
    placement = Placement(whole, given, [wanted], may_pad=False)
    if not placement.is_settled(layout := placement.best_layout()):
        return None
    return {i for i, x in enumerate(given) if x.spec != layout.spec(x.labels)}


def in_shard_map(
    call: ShardedCall,
    layout: Layout,
    mesh: AbstractMesh,
    results: Sequence[ShapedArray],
    *operands: jax.Array,
) -> list[jax.Array]:
    with jax.sharding.use_abstract_mesh(mesh):
        shardings = [NamedSharding(mesh, spec) for spec in layout.operand_specs]
        shards = jax.shard_map(
            functools.partial(call.run, layout),
            in_specs=layout.operand_specs,
            out_specs=layout.result_specs,
            axis_names={*mesh.explicit_axes, *mesh.auto_axes},
            check_vma=False,
        )(*jax.sharding.reshard(call.stored(*operands), shardings))
        return list(map(sharded_like, shards, results))


def _spec(array: ShapedArray, order: Sequence[int], mesh: AbstractMesh) -> Spec:
    entries = partitions(array.sharding, array.ndim)
    names = (x if isinstance(x, tuple) else (x,) for x in map(entries.__getitem__, order))
    return [tuple(x for x in axes if mesh.shape.get(x, 1) > 1) for axes in names]
