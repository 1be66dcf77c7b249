"""Finds the gathers and scatter-adds whose indices come from an `argsort`.

That is before differentiation, so that their gradients are gathers too. Afterwards, a gather whose
rows would be stored goes into the loads of ragged products, or else to our `take`.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jax_gpumem._core.contraction import Side
from jax_gpumem._core.graph import Program, Step, Value
from jax_gpumem._core.request import Request
from jax_gpumem._errors import Obstacle
from jax_gpumem._ops.movement import indexed
from jax_gpumem._ops.movement.indexed.rewrite import indexes_rows, is_zeros, take_is_faster
from jax_gpumem._ops.ragged.primitive import BY_ROWS
from jax_gpumem._ops.ragged.rewrite import is_bare_product
from jax_gpumem._ops.ragged.routing.permutations import Routing, routing_of
from jax_gpumem._ops.ragged.routing.primitive import route, route_p
from jax_gpumem._rewriting.candidate import Candidate
from jax_gpumem._rewriting.kinds import Storage
from jax_gpumem._rewriting.merging import Merge
from jax_gpumem._rewriting.reading import is_plain
from jax_gpumem._rewriting.rewrite import EarlyRewrite, ProgramRewrite
from jax_gpumem._rewriting.views import keeps_order

KIND = "routing"
# With fewer, XLA's scatter takes no longer than the launches that invert the permutation.
_FEWEST_BYTES = 2**23
# A product that gathers is a few percent slower. With more columns, that outweighs the gather.
_MOST_COLUMNS = 2048


def _routing(step: Step) -> Routing | None:
    table, indices, *_ = step.arguments
    if (
        all(map(is_plain, step.arguments))
        and indexes_rows(step)
        and step.params["mode"] != lax.GatherScatterMode.ONE_HOT
        and indices.aval.ndim == 2
        and jnp.issubdtype(table.aval.dtype, jnp.floating)
        and table.aval.dtype.itemsize > 1
        and indices.aval.size < 2**31
    ):
        return routing_of(indices, table.aval.shape[0])
    return None


def _find(step: Step, _: Storage) -> list[Value] | None:
    return [] if _routing(step) else None


def _replace(candidate: Candidate) -> list[Step] | None:
    step, routing = candidate.step, _routing(candidate.step)
    assert routing is not None
    (table, indices, *updates), (result,) = step.arguments, step.results
    source, copies = (table, 1) if updates or not routing.is_by_token else _before_repeat(table)
    tokens, rows = table.aval.shape[0] // copies, (updates or [result])[0].aval
    merge = Merge(candidate, step, [step], [routing.order, indices, source, *updates], [result])
    if not merge.is_allowed(pays_on_hopper=rows.size * rows.dtype.itemsize >= _FEWEST_BYTES):
        return None
    own = {"adds": bool(updates), "mode": step.params["mode"], "request": candidate.request}

    def function(order: jax.Array, ids: jax.Array, array: jax.Array, *added: jax.Array) -> object:
        inverse, token = _inverse(order), lax.div(ids.ravel().astype(jnp.int32), jnp.int32(copies))
        places = (
            inverse.reshape(tokens, -1) if routing.is_by_token else inverse.reshape(-1, tokens).T
        )
        if not added:
            return route(array, token, places, **own)
        sums = route(*added, token, places, **own)
        return sums if is_zeros(table) else array + sums

    try:
        return [candidate.program.unused_copy(step), *merge.steps_of(function)]  # For `checkify`.
    except Obstacle:
        return None  # Its result is weakly typed.


def _before_repeat(table: Value) -> tuple[Value, int]:
    """What `jnp.repeat` made it from, and with how many copies of each row."""
    spread = table.arguments[0] if table.step and keeps_order(table.step) else table
    rank = table.aval.ndim + 1
    if not spread.step or spread.name != "broadcast_in_dim" or spread.aval.ndim != rank:
        return table, 1
    (tokens, copies, *row), source = spread.aval.shape, spread.arguments[0]
    adds_second_axis = [*spread.step.params["broadcast_dimensions"]] == [0, *range(2, rank)]
    keeps_rows = source.aval.shape == (tokens, *table.aval.shape[1:]) == (tokens, *row)
    return (source, copies) if adds_second_axis and keeps_rows else (table, 1)


def _inverse(order: jax.Array) -> jax.Array:
    positions = lax.iota(jnp.int32, len(order))
    places = jnp.zeros_like(positions).at[order.astype(jnp.int32)]
    return places.set(positions, mode="promise_in_bounds", unique_indices=True)


def _fold(program: Program, request: Request, storage_now: Callable[[], Storage]) -> None:
    routes = (x for x in program.steps if x.equation.primitive is route_p and not x.function)
    if not (gathers := [x for x in routes if not x.params["adds"]]):
        return
    storage, replacements = storage_now(), dict[Step, list[Step]]()
    for gather in gathers:
        (table, token, _), (rows,) = gather.arguments, gather.results
        users = storage.users[rows]
        if not storage.is_demanded(rows):
            continue
        if request.implementation is None and not take_is_faster(table, rows, storage):
            continue
        if rows not in storage.outputs and _can_gather(users, rows):
            replacements |= {x: [_gathering(x, table, token)] for x in users}
            continue
        zero, own = bytes(rows.aval.dtype.itemsize), dataclasses.replace(request, op="take")
        take = functools.partial(indexed.take, indexing=BY_ROWS, fill=zero, request=own)
        candidate = Candidate(program, storage, [gather], own)
        with contextlib.suppress(Obstacle):
            replacements[gather] = candidate.steps_giving([rows], take, [table, token])
    program.substitute(replacements)


def _can_gather(products: Sequence[Step], rows: Value) -> bool:
    """A weight gradient would lose as much by gathering as the whole gather takes."""
    return (
        rows.aval.dtype.itemsize == 2
        and all(is_bare_product(x) and x.arguments[0] is rows for x in products)
        and sum(x.results[0].aval.shape[1] for x in products) <= _MOST_COLUMNS
    )


def _gathering(product: Step, table: Value, token: Value) -> Step:
    equation = product.equation.replace(params=product.params | {"indexed": Side.LHS})
    arguments = [table, *product.arguments[1:], token]
    return dataclasses.replace(product, equation=equation, arguments=arguments)


REWRITES = (
    EarlyRewrite("gather", KIND, _find, _replace),
    EarlyRewrite("scatter-add", KIND, _find, _replace),
    ProgramRewrite(KIND, _fold, before_epilogues=True),
)
