"""Under `accelerate`, the backward pass takes over the forward one, which saves a product of four.

That is possible wherever a row's cotangents depend on no other row's statistics.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive

from jax_gpumem._core.graph import Step, Value, in_order
from jax_gpumem._core.shardings import explicit_sharding, sharded_like
from jax_gpumem._epilogue import extraction
from jax_gpumem._ops.loss.cotangents import Given
from jax_gpumem._ops.loss.head import Named
from jax_gpumem._ops.loss.primitive import backward_p, statistics_p
from jax_gpumem._rewriting import views
from jax_gpumem._rewriting.candidate import Candidate
from jax_gpumem._rewriting.rewrite import Pattern, Rewrite

# These keep the rows in their order, if they keep their number.
_VIEWS = "broadcast_in_dim", "name", "reshape", "reshard", "sharding_constraint", "squeeze"


class _Operation(NamedTuple):
    primitive: Primitive
    params: tuple[tuple[str, Any], ...]
    arguments: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class _Formula:
    """`Cotangents` from the caller's own elementwise steps, for arrays of any one shape.

    Values are numbered in this order: the statistics that it reads, its operands, and the results
    of its operations.
    """

    names: tuple[str, ...]
    reads: tuple[str, ...]
    operations: tuple[_Operation, ...]
    results: tuple[int, ...]

    def __call__(self, statistics: Named, *operands: jax.Array) -> Named:
        values = [*(statistics[name] for name in self.reads), *operands]
        for primitive, params, arguments in self.operations:
            values.append(primitive.bind(*(values[i] for i in arguments), **dict(params)))
        return {name: values[i] for name, i in zip(self.names, self.results, strict=True)}


class _Leaf(NamedTuple):
    """A value that needs no forward pass, and the shape to which a step broadcasts it."""

    value: Value
    shape: tuple[int, ...]


def _merge(candidate: Candidate) -> list[Step] | None:
    backward, params = candidate.step, candidate.step.params
    forward = _forward_of(backward, candidate)
    if forward is None or candidate.request.implementation == "xla":
        return None
    if (found := _formula(forward, backward)) is None:
        return None
    (formula, leaves), arrays = found, forward.arguments
    wanted = *params["wanted"], *forward.params["wanted"]

    def function(*operands: jax.Array) -> list[jax.Array]:
        own, rest = operands[: len(arrays)], operands[len(arrays) :]
        extras = map(functools.partial(_like_labels, own[2]), rest, leaves)
        changes = {"cotangents": formula, "wanted": wanted}
        return [*backward_p(*own, *extras, **params | changes).values()]

    results = [*backward.results, *forward.results]
    steps = candidate.steps_giving(results, function, [*arrays, *(x.value for x in leaves)])
    # Another loss may be weighed by this one, and must see what this one now waits for.
    for value in results:
        value.step = steps[-1]
    return steps


def _forward_of(backward: Step, candidate: Candidate) -> Step | None:
    params = backward.params
    if not isinstance(params["cotangents"], Given):
        return None
    arrays = backward.arguments[: -len(params["cotangents"].names)]
    for step in candidate.storage.users[arrays[0]]:
        is_forward = step.equation.primitive is statistics_p and step.results[0].step is step
        is_alike = is_forward and all(step.params[x] == params[x] for x in ("head", "request"))
        if is_alike and step.arguments == arrays:
            return step
    return None


def _formula(forward: Step, backward: Step) -> tuple[_Formula, list[_Leaf]] | None:
    cotangents = backward.arguments[len(forward.arguments) :]
    if (steps := _steps_between(forward, cotangents)) is None:
        return None
    inside = {*forward.results, *(step.results[0] for step in steps)}
    uses = [_Leaf(x, step.results[0].aval.shape) for step in steps for x in step.arguments]
    uses += [_Leaf(x, x.aval.shape) for x in cotangents]
    leaves = [*dict.fromkeys(x for x in uses if x.value not in inside)]
    statistics = zip(forward.params["wanted"], forward.results, strict=True)
    reads = {name: x for name, x in statistics if any(x is use.value for use in uses)}

    inputs: list[Value | _Leaf] = [*reads.values(), *leaves]
    places, operations = {x: i for i, x in enumerate(inputs)}, list[_Operation]()

    def place_of(value: Value, reader: Value) -> int:
        return places[value if value in inside else _Leaf(value, reader.aval.shape)]

    for step in steps:
        (result,) = step.results
        arguments = tuple(place_of(x, result) for x in step.arguments)
        if step.name in _VIEWS:
            places[result] = arguments[0]
            continue
        places[result] = len(inputs) + len(operations)
        params = tuple((x, None if x == "sharding" else y) for x, y in step.params.items())
        operations.append(_Operation(step.equation.primitive, params, arguments))
    names, results = backward.params["cotangents"].names, (place_of(x, x) for x in cotangents)
    return _Formula(names, (*reads,), (*operations,), (*results,)), leaves


def _steps_between(forward: Step, cotangents: Sequence[Value]) -> list[Step] | None:
    """Those that lead from the statistics to the cotangents, unless one may mix the rows."""
    reached, steps = {*forward.results}, []
    rows = forward.results[0].aval.size
    for step in in_order([x.step for x in cotangents if x.step]):
        if step.equation.effects:  # Whatever prints the loss would have to come after it.
            return None
        if not reached.isdisjoint(step.arguments):
            if not _is_row_by_row(step) or step.results[0].aval.size != rows:
                return None
            reached.update(step.results)
            steps.append(step)
    return steps


def _is_row_by_row(step: Step) -> bool:
    if step.name == "reshape":
        return step.params["dimensions"] is None
    if views.is_transposing_broadcast(step):
        return False
    return step.name in (*_VIEWS, "stop_gradient") or extraction.is_operation(step.equation)


def _like_labels(labels: jax.Array, array: jax.Array, leaf: _Leaf) -> jax.Array:
    like = jax.typeof(labels)
    array = jnp.broadcast_to(array, leaf.shape if array.ndim else like.shape)
    return sharded_like(jnp.reshape(array, like.shape, out_sharding=explicit_sharding(like)), like)


MERGE = Rewrite(Pattern(backward_p.name), "linear_cross_entropy", _merge)
