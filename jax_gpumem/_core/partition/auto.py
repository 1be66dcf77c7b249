"""Auto mesh axes: XLA finds the shardings as it compiles, and then calls back for the local op."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir
from jax.sharding import AxisType, Mesh, NamedSharding

from jax_gpumem import _jax_private
from jax_gpumem._core.partition.call import ShardedCall
from jax_gpumem._core.partition.layout import Layout, partition_spec
from jax_gpumem._core.partition.moves import Spec
from jax_gpumem._core.partition.selects import flags_of_readers, select
from jax_gpumem._core.shardings import sharded_like


class _Flags(NamedTuple):
    """Constants that the partitioning callback returns after the op's own results."""

    stands_alone: bool
    """If false, the op also goes to XLA when an earlier op that reads one of its operands does.

    XLA shares a gather between its own products, but not always between one of those and ours.
    """
    is_ours: bool


def mesh_of(ctx: mlir.LoweringRuleContext) -> Mesh | None:
    """A mesh of the program's devices, or None where XLA could not call back.

    Each of the caller's axes is cut into primes, because XLA may use a part of one after a reshape.
    """
    module: Any = ctx.module_context
    if module.lowering_parameters.for_export or not _jax_private.partitioner_is_shardy():
        return None
    axes, manual = module.axis_context, frozenset[str]()
    if isinstance(axes, mlir.SPMDAxisContext):
        given, manual = axes.mesh, axes.manual_axes
        devices = given.devices if isinstance(given, Mesh) else None
    else:
        given, devices = axes.abstract_mesh, axes.device_assignment
    if devices is None:
        return None
    count = np.size(devices)
    shape = given.shape if given is not None and given.size == count else {"all": count}
    parts = [(name, prime) for name, size in shape.items() for prime in _primes(size)]
    return Mesh(
        np.reshape(devices, [prime for _, prime in parts]),
        tuple(f"gpumem_{i}" for i in range(len(parts))),
        tuple(AxisType.Manual if name in manual else AxisType.Auto for name, _ in parts),
    )


def lower(
    call: ShardedCall, mesh: Mesh, key: str, in_xla: mlir.LoweringRule, ctx: Any, *values: Any
) -> Any:
    """Lowers to a custom partitioning, whose `key` must change whenever the shards' code does.

    The callback comes too late to hand an op back to XLA. So an op that may yield is lowered both
    ways, the callback returns a constant that selects one, and XLA deletes the other.
    """
    flags = [ShapedArray((), bool)] * len(_Flags._fields)
    results = [*(ShapedArray(x.shape, x.dtype) for x in ctx.avals_out), *flags]

    def arguments(*operands: jax.Array) -> list[jax.Array]:
        probes = [_order_probe(ctx.module_context.axis_context)] if mesh.manual_axes else []
        return [*call.stored(*operands), *probes]

    @custom_partitioning
    def op(*_: jax.Array) -> tuple[jax.Array, ...]:
        """On several devices, JAX takes only the types from this."""
        return tuple(jnp.zeros(x.shape, x.dtype) for x in results)

    op.def_partition(
        functools.partial(_partition, call.allowing_finer_splits(), mesh),
        decode_shardings=False,
        sharding_rule=_sharding_rule(call, has_probe=bool(mesh.manual_axes)),
    )
    types = jax.make_jaxpr(arguments)(*ctx.avals_in).out_avals
    stored = mlir.lower_fun(arguments)(ctx.replace(), *values)
    inner = ctx.replace(avals_in=types, avals_out=results)
    *ours, stands_alone, is_ours = _jax_private.lower_custom_partitioning(inner, op, key, stored)
    if call.may_yield_to_xla:
        if earlier := [x for value in values for x in flags_of_readers(value)]:
            all_are_ours = functools.reduce(stablehlo.and_, earlier)
            is_ours = stablehlo.and_(is_ours, stablehlo.or_(stands_alone, all_are_ours))
        pairs = zip(ours, in_xla(ctx.replace(), *values), strict=True)
        ours = [select(is_ours, *pair) for pair in pairs]
    typed = mlir.lower_fun(lambda *xs: list(map(sharded_like, xs, ctx.avals_out)))
    return typed(ctx.replace(avals_in=ctx.avals_out), *ours)


def _sharding_rule(call: ShardedCall, has_probe: bool) -> SdyShardingRule:
    """Shardy's rule. If XLA's op is lowered too, only that op propagates shardings."""
    factors, names = call.factors, dict[Any, str]()

    def mapping(labels: Sequence[Any]) -> ArrayMapping:
        own = (object() if x is None or call.may_yield_to_xla else x for x in labels)
        return ArrayMapping(*(names.setdefault(label, f"f{len(names)}") for label in own))

    operands = [x.labels for x in factors.operands]
    arrays = operands + [[None]] * has_probe, [*factors.results, *[[]] * len(_Flags._fields)]
    mappings = [(*map(mapping, x),) for x in arrays]
    labels = {label for own in operands for label in own}
    summed = tuple(name for x, name in names.items() if x in labels and factors.is_summed(x))
    return SdyShardingRule(*mappings, reduction_factors=summed)


def _partition(call: ShardedCall, mesh: Mesh, _: Any, arguments: Any, results: Any) -> Any:
    count = len(call.factors.operands)
    operands, probes = arguments[:count], arguments[count:]
    group = _group_of(probes[0], mesh) if probes else mesh
    arrays = *operands, *results[: len(call.factors.results)]
    layout, stands_alone = _layout(call, mesh, group, arrays)
    flags = _Flags(stands_alone, is_ours=layout is not None)
    manual = mesh.abstract_mesh.update(axis_types=(AxisType.Manual,) * len(mesh.axis_names))

    def run(*shards: jax.Array) -> tuple[jax.Array, ...]:
        with jax.sharding.use_abstract_mesh(manual), _jax_private.without_tracebacks():
            if layout is None:
                return tuple(jnp.zeros(x.shape, x.dtype) for x in results)
            return *call.run(layout, *shards[:count]), *map(jnp.array, flags)

    def shardings(specs: Sequence[jax.P]) -> tuple[NamedSharding, ...]:
        return tuple(NamedSharding(group or _submesh(mesh, mesh.auto_axes), x) for x in specs)

    if layout is None:
        return mesh, run, shardings([jax.P()] * len(results)), tuple(x.sharding for x in arguments)
    taken = *shardings(layout.operand_specs), *(x.sharding for x in probes)
    return mesh, run, shardings((*layout.result_specs, *(jax.P() for _ in flags))), taken


def _layout(
    call: ShardedCall, mesh: Mesh, group: Mesh | None, arrays: Sequence[Any]
) -> tuple[Layout | None, bool]:
    """The layout, which is None if the op is left to XLA, and `_Flags.stands_alone`."""
    if group is None:
        return None if call.may_yield_to_xla else call.on(mesh.shape), True
    specs = [_spec(x, group) for x in arrays]
    if call.may_yield_to_xla and not all(map(functools.partial(_is_exact, group), specs, arrays)):
        return None, True
    layout = call.layout_for(placement := call.placed(mesh.shape, specs, may_pad=True))
    return layout, not (layout and call.factors.has_a_match_in_xla and placement.fetches(layout))


def _is_exact(mesh: Mesh, spec: Spec, array: jax.ShapeDtypeStruct) -> bool:
    read = NamedSharding(mesh, partition_spec(spec))
    tiles = (_jax_private.tile_of_each_device(x, array.ndim) for x in (read, array.sharding))
    return operator.eq(*tiles)


def _order_probe(axes: Any) -> jax.Array:
    """A vector that is sharded in the mesh's order, from which `_group_of` reads XLA's order."""
    names = axes.mesh.axis_names
    types = (AxisType.Manual if x in axes.manual_axes else AxisType.Auto for x in names)
    mesh = axes.mesh.abstract_mesh.update(axis_types=tuple(types))
    with jax.sharding.use_abstract_mesh(mesh):
        places = jnp.arange(math.prod(mesh.shape[x] for x in mesh.auto_axes))
        return jax.lax.with_sharding_constraint(places, jax.P(mesh.auto_axes))


def _group_of(probe: jax.ShapeDtypeStruct, mesh: Mesh) -> Mesh | None:
    """The Auto axes of a partly manual mesh, in the order in which XLA counts their devices.

    There XLA shows only shardings within one group of devices, and each op has its own order.
    """
    own = _submesh(mesh, mesh.auto_axes)
    places = [tile for (tile,) in _jax_private.tile_of_each_device(probe.sharding, rank=1)]
    if sorted(places) != list(range(own.size)):
        return None
    order = np.argsort([-places.index(stride) for stride in _strides(own)]).tolist()
    if np.arange(own.size).reshape(own.axis_sizes).transpose(order).ravel().tolist() != places:
        return None
    return _submesh(mesh, [own.axis_names[i] for i in order])


def _submesh(mesh: Mesh, names: Sequence[str]) -> Mesh:
    """A mesh with only these axes. Its shape matters, but not which devices it has."""
    shape = [mesh.shape[name] for name in names]
    return Mesh(mesh.devices.flat[: math.prod(shape)].reshape(shape), tuple(names))


def _strides(mesh: Mesh) -> list[int]:
    return [math.prod(mesh.axis_sizes[i + 1 :]) for i in range(len(mesh.axis_sizes))]


def _spec(array: jax.ShapeDtypeStruct, mesh: Mesh) -> Spec:
    """Steps along each mesh axis, to see which of the array's axes that moves along.

    A sharding that does not fit the mesh is misread, and then XLA moves the array to one that does.
    """
    tiles = _jax_private.tile_of_each_device(array.sharding, array.ndim)
    steps: list[list[tuple[int, str]]] = [[] for _ in array.shape]
    for name, stride in zip(mesh.axis_names, _strides(mesh), strict=True):
        if tiles and (step := np.subtract(tiles[stride], tiles[0])).any():
            steps[np.flatnonzero(step)[0]].append((abs(step).max(), name))
    return [tuple(name for _, name in sorted(along, reverse=True)) for along in steps]


def _primes(number: int) -> list[int]:
    least = next((x for x in range(2, number + 1) if number % x == 0), None)
    return [least, *_primes(number // least)] if least else []
