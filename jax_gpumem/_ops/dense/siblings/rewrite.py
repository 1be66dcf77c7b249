"""Finds the thin products that share their rows, among those that have taken no epilogue."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax

from jax_gpumem._core.contraction import Contraction
from jax_gpumem._core.graph import Program, Step, Value
from jax_gpumem._core.request import Request
from jax_gpumem._core.scopes import with_fused_name
from jax_gpumem._gemm.thin_planner import MAX_ROWS
from jax_gpumem._ops.dense.primitive import dot_p
from jax_gpumem._ops.dense.siblings.primitive import siblings_p
from jax_gpumem._rewriting import kinds
from jax_gpumem._rewriting.rewrite import ProgramRewrite

# With fewer weights in all, there is nothing to gain for a compilation.
FEWEST_WEIGHTS = 2**22
# Each product adds to the kernel's parameters, and to the search by which a CTA finds its own.
_MOST_IN_A_LAUNCH = 4


class _Thin(NamedTuple):
    """A product, with its few rows as the left operand."""

    step: Step
    rows: Value
    weights: Value
    contraction: Contraction

    @property
    def params(self) -> dict[str, Any]:
        return self.step.params | {"contraction": self.contraction}


def _join(program: Program, request: Request, _: Callable[[], kinds.Storage]) -> None:
    if request.implementation in ("pallas", "xla"):
        return
    groups: dict[Hashable, list[_Thin]] = collections.defaultdict(list)
    # What follows a thin product or an effect. As weights, it could make a launch wait for itself.
    late = set[Value]()
    for step in program.steps:
        product = _as_thin(step)
        if product and product.weights not in late:
            settings = step.equation.ctx, *sorted(product.params.items())
            groups[kinds.origin(product.rows), settings].append(product)
        if product or step.equation.effects or not late.isdisjoint(step.arguments):
            late.update(step.results)
    launches = (x for group in groups.values() for x in itertools.batched(group, _MOST_IN_A_LAUNCH))
    worthwhile = (
        x for x in launches if len(x) > 1 and sum(y.weights.aval.size for y in x) >= FEWEST_WEIGHTS
    )
    if replacements := {x[0].step: [_joined(x, request.op)] for x in worthwhile}:
        program.substitute(replacements)


def _as_thin(step: Step) -> _Thin | None:
    """The caller's own uses of our op stay as they are, and so do products on a mesh's axes."""
    is_ours = step.equation.primitive is dot_p and step.params["request"].is_from_accelerate
    if not is_ours or step.function or step.params["out_sharding"] is not None:
        return None
    (lhs, rhs), labels = step.arguments, step.params["contraction"]
    sizes = labels.sizes(lhs.aval.shape, rhs.aval.shape)
    if labels.batch or not all(isinstance(size, int) for size in sizes.values()):
        return None
    if lhs.aval.dtype != rhs.aval.dtype or lhs.aval.dtype.itemsize != 2:
        return None
    if lhs.aval.size > rhs.aval.size:
        lhs, rhs, labels = rhs, lhs, labels.swapped()
    rows = math.prod(sizes[x] for x in labels.lhs_free)
    return _Thin(step, lhs, rhs, labels) if rows <= MAX_ROWS else None


def _joined(products: Sequence[_Thin], op: str) -> Step:
    first = products[0]
    params = first.params | {"request": dataclasses.replace(first.params["request"], op=op)}

    def function(*operands: jax.Array) -> list[jax.Array]:
        return siblings_p.bind(*operands, **params)

    names = with_fused_name(first.step.name_stack, [x.step.name_stack for x in products])
    arguments = [first.rows, *(x.weights for x in products)]
    results = [x.step.results[0] for x in products]
    return Step(first.step.equation, arguments, results, names, function)


REWRITES = (ProgramRewrite("sibling_products", _join),)
