"""Finds the products whose only use is to be cut into sections, some rotated or normalised.

That is before differentiation, so that the backward pass gets a rotation of its own. Afterwards,
a rotation that follows one of our products goes into its kernel.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_gpumem._core.graph import Program, Step, Value
from jax_gpumem._core.request import Request
from jax_gpumem._core.shardings import varying_alike
from jax_gpumem._errors import Obstacle
from jax_gpumem._ops.dense.primitive import dot_p
from jax_gpumem._ops.dense.rotary.primitive import (
    IN_PROJECTION,
    NORM,
    kind_of,
    rotary_dot_p,
    rotate_p,
)
from jax_gpumem._ops.dense.rotary.rotation import Rotation
from jax_gpumem._rewriting import kinds
from jax_gpumem._rewriting.candidate import Candidate
from jax_gpumem._rewriting.heads import Section, section_of, shared_formula
from jax_gpumem._rewriting.kinds import Storage
from jax_gpumem._rewriting.merging import Merge
from jax_gpumem._rewriting.reading import is_plain
from jax_gpumem._rewriting.rewrite import EarlyRewrite, ProgramRewrite
from jax_gpumem._rewriting.views import keeps_order

# With fewer, XLA's pass takes no longer than the launch that prepares our tables.
_FEWEST_TOKENS = 1024
# These are what a projection of queries, keys and values needs.
_MOST_SECTIONS, _MOST_STEPS = 3, 128
_DTYPES = jnp.bfloat16, jnp.float16
# Any rotation joins its pairs again, and any norm adds.
_SIGNS = ("concatenate", "reduce_sum", "stack")


class _Match(NamedTuple):
    rotation: Rotation
    sections: Sequence[Section]
    steps: Sequence[Step]
    """Those between the product and the sections."""


def _find(kind: str, product: Step, storage: Storage) -> list[Value] | None:
    return [] if _match(kind, product, storage) else None


def _replace(candidate: Candidate) -> list[Step] | None:
    product, request = candidate.step, candidate.request
    match = _match(request.op, product, candidate.storage)
    assert match is not None
    rotation, sections, steps = match
    tables = [table for x in sections for table in x.tables]
    arguments, results = [*product.results, *(x.value for x in tables)], [x.value for x in sections]
    merge = Merge(candidate, product, steps, arguments, results)
    tokens = product.results[0].aval.size // rotation.columns
    if not merge.is_allowed(pays_on_hopper=tokens >= _FEWEST_TOKENS):
        return None

    def function(features: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
        entries = (table.gather(x) for table, x in zip(tables, arrays, strict=True))
        operands = varying_alike(features, *entries)
        pieces = rotate_p.bind(*operands, rotation=rotation, request=request)
        return [x.view_of(pieces[rotation.pieces.index(x.columns)]) for x in sections]

    try:
        return [product, *merge.steps_of(function)]
    except Obstacle:
        return None  # Within `shard_map`, only some of the sections vary between devices.


def _match(kind: str, product: Step, storage: Storage) -> _Match | None:
    (_, weights), (result,) = product.arguments, product.results
    (_, summed), (batch, _) = product.params["dimension_numbers"]
    if batch or product.function or not is_plain(result) or result.aval.dtype not in _DTYPES:
        return None
    width = math.prod(n for axis, n in enumerate(weights.aval.shape) if axis not in summed)
    try:
        steps, stored = _until_stored(product, storage)
        if (kind == NORM) != any(x.name == "reduce_sum" and not keeps_order(x) for x in steps):
            return None
        found = (section_of(x, result, width) for x in stored)
        sections = sorted(found, key=lambda x: x.columns.start)
        rotation = _rotation_of(sections, width)
    except Obstacle:
        return None
    tables = [table.value for x in sections for table in x.tables]
    return _Match(rotation, sections, steps) if kinds.can_precede(tables, {product}) else None


def _until_stored(product: Step, storage: Storage) -> tuple[list[Step], list[Value]]:
    """The steps after it that XLA would fuse, and the first arrays that have to be stored."""
    pending, steps, stored = [*product.results], list[Step](), dict[Value, None]()
    while pending and len(steps) <= _MOST_STEPS and len(stored) <= _MOST_SECTIONS:
        if storage.is_demanded(value := pending.pop()):
            stored[value] = None
            continue
        later = [step for step in storage.users[value] if step not in steps]
        steps += later
        pending += (x for step in later for x in step.results)
    if pending or len(stored) > _MOST_SECTIONS or all(x.name not in _SIGNS for x in steps):
        raise Obstacle("what follows is no rotation and no norm")
    if not all(map(is_plain, stored)):
        raise Obstacle("an array's size is not known")
    return steps, [*stored]


def _rotation_of(sections: Sequence[Section], width: int) -> Rotation:
    if any(x.columns.stop > y.columns.start for x, y in itertools.pairwise(sections)):
        raise Obstacle("some columns are stored in two forms")
    formula, rotated = shared_formula(sections), [x for x in sections if x.formula]
    if width % 8 or any(edge % formula.head_size for x in rotated for edge in x.edges):
        raise Obstacle("a head would be unaligned, or lie in two tiles")
    if formula.sums and rotated[-1].columns.stop > sum(len(x.columns) for x in rotated):
        raise Obstacle("the array that is kept for the gradient would have gaps")
    if formula.sums and width == formula.head_size:
        raise Obstacle("a norm of whole rows has a kernel of its own")
    edges = sorted({0, width, *(edge for x in sections for edge in x.edges)})
    pieces = itertools.starmap(range, itertools.pairwise(edges))
    return Rotation(formula, tuple(pieces), tuple(x.columns for x in rotated))


def _fold(program: Program, request: Request, storage_now: Callable[[], Storage]) -> None:
    steps = (x for x in program.steps if x.equation.primitive is rotate_p and not x.function)
    if rotations := [x for x in steps if kind_of(x.params["rotation"]) == request.op]:
        storage = storage_now()
        program.substitute({x: [y] for x in rotations if (y := _with_product(x, storage))})


def _with_product(rotate: Step, storage: Storage) -> Step | None:
    (features, *tables), rotation = rotate.arguments, rotate.params["rotation"]
    product = features.step
    if not product or product.equation.primitive is not dot_p or product.function:
        return None
    labels, request = product.params["contraction"], product.params["request"]
    columns = math.prod(features.aval.shape[len(labels.lhs_free) :])
    if not (
        request.is_from_accelerate
        and rotation.kept != "read"
        and storage.only_user(features) is rotate
        and {x.aval.dtype for x in product.arguments} == {features.aval.dtype}
        and (labels.out, columns) == (labels.lhs_free + labels.rhs_free, rotation.columns)
    ):
        return None
    name = IN_PROJECTION[kind_of(rotation)]
    own = {"rotation": rotation, "request": dataclasses.replace(request, op=name)}
    equation = product.equation.replace(primitive=rotary_dot_p, params=product.params | own)
    return Step(equation, [*product.arguments, *tables], rotate.results, rotate.name_stack)


REWRITES: Sequence[EarlyRewrite | ProgramRewrite] = (
    *(
        EarlyRewrite("dot_general", x, functools.partial(_find, x), _replace, turn=2)
        for x in IN_PROJECTION
    ),
    *(ProgramRewrite(x, _fold, before_epilogues=True) for x in IN_PROJECTION),
)
