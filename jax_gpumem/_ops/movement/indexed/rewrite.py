"""Replaces JAX's scatter-adds, the gathers that products read, and the gradients of gathers."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gpumem._core.graph import Step, Value
from jax_gpumem._errors import Obstacle
from jax_gpumem._ops.movement import against_xla
from jax_gpumem._ops.movement.indexed import primitives
from jax_gpumem._ops.movement.indexed.one_hot import one_hot_p, within_mode
from jax_gpumem._ops.movement.indexing import Indexing, at_least_32_bits
from jax_gpumem._rewriting.candidate import Candidate, card_of
from jax_gpumem._rewriting.kinds import Storage, behind
from jax_gpumem._rewriting.one_device import on_one_device
from jax_gpumem._rewriting.rewrite import Pattern, Rewrite

_MIB = 2**20
# By a float's size, the bytes from which the kernel repays its sort. XLA adds 16-bit floats slowly.
_LEAST_BYTES = {2: 16 * _MIB, 4: 256 * _MIB}
_LEAST_ROW_BYTES = 256
# The kernel passes over the whole table, which XLA updates in place.
_MAX_TABLE_PER_ROW = 4
# XLA's atomics queue up at a few counters. Comparing each index with every counter is then quicker.
_MOST_COUNTERS, _FEWEST_COUNTED = 128, 2**15
_PROMISES = "indices_are_sorted", "unique_indices"
_Mode = lax.GatherScatterMode


def _scatter_add(candidate: Candidate) -> list[Step] | None:
    """Our op hides indices that are out of range, so JAX's stays, unused, for `checkify`."""
    steps = _scatter_add_steps(candidate)
    return steps and [candidate.program.unused_copy(candidate.step), *steps]


def _scatter_add_steps(candidate: Candidate) -> list[Step] | None:
    step, request = candidate.step, candidate.request
    table, _, rows = (x.aval for x in step.arguments)
    into_zeros = is_zeros(step.arguments[0])
    if into_zeros and _is_one_in_each_row(candidate):
        return _as_one_hot(candidate)
    if _counts_into_few(candidate):
        return candidate.steps_of(functools.partial(_counted, mode=step.params["mode"]))
    if not indexes_rows(step):
        return None
    _check(candidate, table, rows, into_zeros)

    def function(table: jax.Array, indices: jax.Array, rows: jax.Array) -> jax.Array:
        ids, indexing = _ids(indices, size := table.shape[0], step.params)
        if into_zeros:
            return primitives.segment_sum(rows, ids, indexing=indexing, size=size, request=request)
        return primitives.scatter(table, ids, rows, indexing=indexing, op="add", request=request)

    return candidate.steps_of(function)


def _gather(candidate: Candidate) -> list[Step] | None:
    """Where XLA can fuse the gather, only its derivative becomes ours."""
    step, request = candidate.step, candidate.request
    table, rows = step.arguments[0].aval, step.results[0].aval
    if not (jnp.issubdtype(table.dtype, jnp.floating) and indexes_rows(step)):
        return None

    def derivative(tangent: jax.Array, _out: Any, table: jax.Array, indices: jax.Array) -> Any:
        ids, indexing = _ids(indices, table.shape[0], step.params)
        zero = bytes(table.dtype.itemsize)
        return primitives.take(tangent, ids, indexing=indexing, fill=zero, request=request)

    try:
        _check(candidate, table, rows, into_zeros=True)
    except Obstacle:
        return None
    if _is_stored_for_a_product(candidate):
        steps = candidate.steps_of(functools.partial(_take, candidate))
        return [candidate.program.unused_copy(step), *steps]  # JAX's stays for `checkify`.
    function = jax.custom_jvp(candidate.original)
    function.defjvps(derivative, None)
    return [dataclasses.replace(step, function=lambda *arrays: [function(*arrays)])]


def _is_stored_for_a_product(candidate: Candidate) -> bool:
    """Whether XLA would store the rows as they are, which our kernel does sooner."""
    step, storage = candidate.step, candidate.storage
    table, (rows,) = step.arguments[0], step.results
    is_read = any(x.name == "ragged_dot_general" for x in storage.users[rows])
    if not (is_read and on_one_device(step, candidate.request)):
        return False
    return not candidate.must_gain or take_is_faster(table, rows, storage)


def take_is_faster(table: Value, rows: Value, storage: Storage) -> bool:
    """Than XLA's gather, where the rows have to be stored."""
    try:
        against_xla.take(rows.aval, math.prod(table.aval.shape[1:]) * rows.aval.dtype.itemsize)
    except Obstacle:
        return False
    # XLA can compute the table as it gathers, which for few rows is less work than storing it.
    return storage.is_written(table) or rows.aval.size >= 2 * table.aval.size


def _take(candidate: Candidate, table: jax.Array, indices: jax.Array) -> jax.Array:
    params = candidate.step.params
    ids, indexing = _ids(indices, table.shape[0], params)
    value = params["fill_value"] if params["mode"] == _Mode.FILL_OR_DROP else 0
    fill = np.asarray(value, table.dtype).tobytes()
    return primitives.take(table, ids, indexing=indexing, fill=fill, request=candidate.request)


def _counts_into_few(candidate: Candidate) -> bool:
    """Matches `bincount`, with which an expert layer finds the sizes of its groups."""
    step, request = candidate.step, candidate.request
    table, indices, updates = (x.aval for x in step.arguments)
    return (
        tuple(step.params["dimension_numbers"]) == ((), (0,), (0,), (), ())
        and step.params["mode"] in (_Mode.CLIP, _Mode.FILL_OR_DROP)
        and table.dtype in (np.int32, np.int64)
        and indices.dtype in (np.int32, np.int64)
        and updates.ndim == 1
        and all(isinstance(size, int) for size in (*table.shape, *updates.shape))
        and table.size <= _MOST_COUNTERS
        and updates.size >= _FEWEST_COUNTED
        and request.implementation != "xla"
        and card_of(request) is not None  # A CPU needs no atomics.
        and on_one_device(step, request)
    )


def _counted(table: jax.Array, indices: jax.Array, updates: jax.Array, *, mode: Any) -> jax.Array:
    ids = within_mode(indices[:, 0], len(table), mode)
    is_hit = lax.iota(ids.dtype, len(table))[:, None] == ids[None]
    return table + jnp.where(is_hit, updates[None], 0).sum(1, table.dtype)


def indexes_rows(step: Step) -> bool:
    """Whether a gather or a scatter moves whole rows."""
    table, indices, rows, *_ = (x.aval for x in (*step.arguments, *step.results))
    picks, numbers = indices.ndim - 1, tuple(step.params["dimension_numbers"][:4])
    return (
        numbers == (tuple(range(picks, rows.ndim)), (0,), (0,), ())
        and rows.shape[picks:] == table.shape[1:]
        and table.ndim > 1
    )


def _is_one_in_each_row(candidate: Candidate) -> bool:
    """Matches a cross-entropy's gradient, where XLA's scatter stores all the logits again."""
    table, indices, updates = (x.aval for x in candidate.step.arguments)
    last, rest = (table.ndim - 1,), tuple(range(table.ndim - 1))
    return (
        # In the other modes, JAX's transpose reads what the scatter dropped, and a select's cannot.
        candidate.step.params["mode"] in (_Mode.CLIP, _Mode.FILL_OR_DROP)
        and tuple(candidate.step.params["dimension_numbers"]) == ((), last, last, rest, rest)
        and table.ndim > 1
        and updates.shape == (*table.shape[:-1], 1)
        and indices.dtype == np.int32
        and isinstance(table.shape[-1], int)
        and table.shape[-1] < 2**31
        and not table.sharding.mesh.explicit_axes
    )


def _as_one_hot(candidate: Candidate) -> list[Step]:
    """The one-hot op has no kernel, so an implementation that was named does not apply."""
    request = dataclasses.replace(candidate.request, implementation=None, interpret=False)
    names = "dimension_numbers", "mode", *_PROMISES
    params = {name: candidate.step.params[name] for name in names}
    return candidate.steps_of(functools.partial(one_hot_p.bind, request=request, **params))


def _check(candidate: Candidate, table: Any, rows: Any, into_zeros: bool) -> None:
    step = candidate.step
    if candidate.request.implementation == "pallas":
        raise Obstacle("there is no Pallas kernel for indexing")
    if step.params["mode"] == _Mode.ONE_HOT:
        raise Obstacle('only JAX implements the mode "one_hot"')
    if any(any(x.aval.sharding.spec.partitions) for x in (*step.arguments, *step.results)):
        raise Obstacle("an array is sharded explicitly")
    if not all(isinstance(size, int) for size in (*table.shape, *rows.shape)):
        raise Obstacle("the shapes are symbolic")
    if not candidate.must_gain:
        return
    itemsize, elements = table.dtype.itemsize, rows.size
    if not jnp.issubdtype(table.dtype, jnp.floating) or itemsize not in _LEAST_BYTES:
        raise Obstacle(f"the kernel has not been measured ahead on {table.dtype}")
    if step.params["unique_indices"]:
        raise Obstacle("the indices are unique, so XLA needs no atomics")
    row_bytes, least = math.prod(table.shape[1:]) * itemsize, _LEAST_BYTES[itemsize]
    if elements * itemsize < least or row_bytes < _LEAST_ROW_BYTES or row_bytes % 16:
        raise Obstacle(
            f"XLA is as fast below {least // _MIB} MiB, or on rows that are unaligned or under"
            f" {_LEAST_ROW_BYTES} bytes"
        )
    if not into_zeros and table.size > _MAX_TABLE_PER_ROW * elements:
        raise Obstacle("most of the table is untouched, and XLA updates it in place")


def _ids(indices: jax.Array, size: int, params: dict[str, Any]) -> tuple[Any, Indexing]:
    ids = within_mode(at_least_32_bits(indices[..., 0]), size, params["mode"])
    promises = {name: params[name] for name in _PROMISES}
    clamps = params["mode"] == _Mode.PROMISE_IN_BOUNDS
    return ids, Indexing(0, from_end=False, xla_widens=False, take_clamps=clamps, **promises)


def is_zeros(value: Value) -> bool:
    value = behind(value, "broadcast_in_dim", "pvary")
    is_literal = value.constant is not None and not isinstance(value.constant, jax.Array)
    return is_literal and not np.any(value.constant)


GATHER = Rewrite(Pattern("gather"), "take", _gather)
SCATTER_ADD = Rewrite(Pattern("scatter-add"), "scatter_reduce", _scatter_add)
