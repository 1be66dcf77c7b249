"""Finds the products whose only use is to be cut into sections, some of which are rotated."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence

import jax

from jax_gpumem._core.graph import Program, Step, Value, in_order
from jax_gpumem._core.request import Request
from jax_gpumem._core.scopes import with_fused_name
from jax_gpumem._errors import Obstacle
from jax_gpumem._ops.dense.primitive import dot_p
from jax_gpumem._ops.dense.rotary.cuda import HEAD_SIZES
from jax_gpumem._ops.dense.rotary.primitive import Rotation, rotary_p
from jax_gpumem._ops.dense.rotary.sections import Section, section_of
from jax_gpumem._rewriting import kinds
from jax_gpumem._rewriting.candidate import may_run_on_hopper
from jax_gpumem._rewriting.kinds import Storage
from jax_gpumem._rewriting.one_device import name_no_axis, on_one_device
from jax_gpumem._rewriting.reading import is_plain
from jax_gpumem._rewriting.rewrite import ProgramRewrite

# With fewer, XLA's pass takes no longer than the launch that prepares our tables.
_FEWEST_TOKENS = 1024
# These are what a projection of queries, keys and values needs, with a sine and a cosine for each
# half of a head.
_MOST_SECTIONS, _MOST_TABLES, _MOST_STEPS = 3, 4, 64
_JOINS = ("concatenate", "stack")


def _fold(program: Program, request: Request, storage_now: Callable[[], Storage]) -> None:
    may_launch = request.implementation == "cuda" or (
        request.implementation is None and may_run_on_hopper(request)
    )
    if not may_launch or all(x.name not in _JOINS for x in program.steps):
        return
    storage, replacements = storage_now(), {}
    places = {step: place for place, step in enumerate(program.steps)}
    for product in (x for x in program.steps if _is_a_projection(x, request)):
        with contextlib.suppress(Obstacle):
            steps, stored = _until_stored(product, storage)
            sections = _sections(product, stored)
            _check_tables_come_first(product, sections, places)
            replacements[product] = [_step(product, sections, steps, request.op)]
    program.substitute(replacements)


def _is_a_projection(step: Step, request: Request) -> bool:
    """The caller's own uses of our op stay as they are."""
    is_ours = step.equation.primitive is dot_p and step.params["request"].is_from_accelerate
    if not is_ours or step.function or not on_one_device(step, request):
        return False
    labels, values = step.params["contraction"], (*step.arguments, *step.results)
    dtypes = {x.aval.dtype for x in values}
    return (
        all(map(is_plain, values))
        and [x.itemsize for x in dtypes] == [2]
        and labels.out == labels.lhs_free + labels.rhs_free
        and (request.implementation is not None or _matrix_shape(step)[0] >= _FEWEST_TOKENS)
    )


def _matrix_shape(product: Step) -> tuple[int, int]:
    shape, rows = product.results[0].aval.shape, len(product.params["contraction"].lhs_free)
    return math.prod(shape[:rows]), math.prod(shape[rows:])


def _until_stored(product: Step, storage: Storage) -> tuple[list[Step], list[Value]]:
    """The steps after it that XLA would fuse, and the first arrays that have to be stored."""
    pending, steps, stored = [*product.results], list[Step](), dict[Value, None]()
    while pending and len(steps) <= _MOST_STEPS:
        if storage.is_demanded(value := pending.pop()):
            stored[value] = None
            continue
        later = [step for step in storage.users[value] if step not in steps]
        steps += later
        pending += (x for step in later for x in step.results)
    if pending or len(stored) > _MOST_SECTIONS or all(x.name not in _JOINS for x in steps):
        raise Obstacle("what follows is no rotation")
    if not all(map(is_plain, stored)):
        raise Obstacle("an array's size is not known")
    return steps, [*stored]


def _sections(product: Step, stored: Sequence[Value]) -> list[Section]:
    found = (section_of(x, product.results[0], _matrix_shape(product)[1]) for x in stored)
    sections = sorted(found, key=lambda x: x.columns.start)
    if any(x.columns.stop > y.columns.start for x, y in itertools.pairwise(sections)):
        raise Obstacle("some columns are stored in two forms")
    return sections


def _check_tables_come_first(
    product: Step, sections: Sequence[Section], places: dict[Step, int]
) -> None:
    """A table may come later in the program, but not from this product, nor from any later one."""
    place = places[product]
    steps = [x.value.step for section in sections for x in section.tables if x.value.step]
    needed = in_order(steps, lambda x: x.step is None or places[x.step] < place)
    if any(places[x] >= place and not kinds.is_fusible(x.equation) for x in needed):
        raise Obstacle("a table would have to wait for the product")


def _step(product: Step, sections: Sequence[Section], steps: Sequence[Step], op: str) -> Step:
    rotated = [x for x in sections if x.pairing]
    pairings = {(x.pairing, *(y.value.aval.dtype for y in x.tables)) for x in rotated}
    if len(pairings) != 1 or (pairing := rotated[0].pairing) is None:
        raise Obstacle("its sections are not all rotated in one way")
    if pairing.head_size not in HEAD_SIZES or len(rotated[0].tables) > _MOST_TABLES:
        raise Obstacle("the kernel lacks that head size, or registers for the tables")
    if any(edge % pairing.head_size for x in rotated for edge in (x.columns.start, x.columns.stop)):
        raise Obstacle("a head would lie in two tiles, or in two rows")
    columns = tuple(x.columns for x in rotated)
    rotation = Rotation(*pairing, _matrix_shape(product)[1], columns)
    tables = [table for x in rotated for table in x.tables]
    params = product.params | {"request": dataclasses.replace(product.params["request"], op=op)}

    def function(lhs: jax.Array, rhs: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
        entries = (table.gather(x) for table, x in zip(tables, arrays, strict=True))
        (matrix,) = rotary_p.bind(lhs, rhs, *entries, rotation=rotation, **params)
        return [x.view_of(matrix) for x in sections]

    arguments = [*product.arguments, *(x.value for x in tables)]
    results = [x.value for x in sections]
    if not name_no_axis([*arguments, *results, *product.results]):
        raise Obstacle("an array is sharded")
    equation = product.equation.replace(primitive=rotary_p)
    names = with_fused_name(product.name_stack, [x.name_stack for x in steps])
    return Step(equation, arguments, results, names, function)


REWRITES = (ProgramRewrite("rotary_projection", _fold, before_epilogues=True),)
