"""Finds the writes to caches that one of our ops waits for, and the small arrays beside them.

XLA launches a kernel for each, and in a decode step a launch takes longer than their work.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np

from jax_gpumem._core.graph import Program, Step, Value, in_order
from jax_gpumem._core.op import OPS
from jax_gpumem._core.request import Request
from jax_gpumem._epilogue.expression import FLOATS
from jax_gpumem._errors import Obstacle
from jax_gpumem._ops.rows.cache_update.formula import Formula, Part, Result, Start
from jax_gpumem._ops.rows.primitive import cache_update_p
from jax_gpumem._rewriting import boxes, kinds
from jax_gpumem._rewriting.constants import contents
from jax_gpumem._rewriting.last_bits import steps_to_compute_once
from jax_gpumem._rewriting.reading import is_plain
from jax_gpumem._rewriting.rewrite import ProgramRewrite
from jax_gpumem._rewriting.scalars import is_literal

_UPDATE = "dynamic_update_slice"
# The kernel moves single elements. Beyond this many in an array, XLA's wider loads should win.
_MOST_ELEMENTS = 2**18
# With smaller caches, there is nothing to gain for a compilation.
FEWEST_CACHED = 2**16


def _join(program: Program, request: Request, storage_now: Callable[[], kinds.Storage]) -> None:
    if request.implementation in ("pallas", "xla") or all(x.name != _UPDATE for x in program.steps):
        return
    storage, once = storage_now(), steps_to_compute_once(program)
    places = {step: place for place, step in enumerate(program.steps)}
    written: dict[Value, Value] = {}
    launches, last_joined = {}, -1
    for reader in (x for x in program.steps if x.equation.primitive in OPS):
        found = (_written_for(x, storage) for x in reader.arguments)
        arrays = [x for x in dict.fromkeys(found) if x and x not in written]
        has_cache = any(x.name == _UPDATE and x.aval.size >= FEWEST_CACHED for x in arrays)
        if len(arrays) > 1 and has_cache:
            with contextlib.suppress(Obstacle):
                launch = _Launch(arrays, storage)
                launch.check(once, places, last_joined)
                last_joined = max(places[x.step] for x in arrays if x.step)
                launches[reader] = [step := launch.step(request), reader]
                written.update(zip(arrays, step.results, strict=True))
    # The caller's steps stay, for wherever no kernel runs, but only their own launch reads them.
    for step in program.steps:
        step.arguments = [written.get(x, x) for x in step.arguments]
    for step, _ in launches.values():
        count = len(step.results)
        step.arguments[:-count] = [written.get(x, x) for x in step.arguments[:-count]]
    program.outputs = [written.get(x, x) for x in program.outputs]
    program.substitute(launches)


def _written_for(argument: Value, storage: kinds.Storage) -> Value | None:
    """The updated cache that it is a part of, or else the small array that XLA would compute."""
    cache = argument
    while cache.step and cache.arguments and _takes_from_its_first(cache.step):
        cache = cache.arguments[0]
    value = cache if cache.name == _UPDATE else argument
    new = value.arguments[1] if value.name == _UPDATE else value
    is_small = is_plain(value) and is_plain(new) and new.aval.size <= _MOST_ELEMENTS
    if not is_small or value.step is None or value.step.function or value.aval.dtype not in FLOATS:
        return None
    is_on_device = value.aval.memory_space == jax.memory.Space.Device
    return value if is_on_device and (new is not value or not storage.is_written(value)) else None


def _takes_from_its_first(step: Step) -> bool:
    """A view, a cast or a slice, such as the `jit` that picks one layer's cache from a stack."""
    _, *others = step.arguments
    return kinds.is_fusible(step.equation) and not any(x.aval.shape for x in others)


class _Launch:
    def __init__(self, arrays: Sequence[Value], storage: kinds.Storage) -> None:
        self._arrays, self._storage = arrays, storage
        self._operands: list[Value] = []
        self._steps = {x.step for x in arrays if x.step}
        self._results = tuple(map(self._result, arrays))

    def check(self, once: set[Step], places: dict[Step, int], last_joined: int) -> None:
        """`last_joined` is the place of the last step that another launch has taken."""
        users, outputs, inexact = self._storage.users, self._storage.outputs, set[Value]()
        for step in sorted(self._steps, key=places.__getitem__):
            if step in once or not inexact.isdisjoint(step.arguments):
                inexact.update(step.results)
        for value in inexact:
            is_shared = value in outputs or not self._steps.issuperset(users[value])
            if is_shared and value not in self._arrays:
                raise Obstacle("XLA would compute a value again, with other last bits")
        caches = [self._operands[x.cache] for x in self._results if x.cache is not None]
        read = (i for x in self._results for part in x.parts for i, _ in part.sources)
        buffers = [kinds.behind(x, *kinds.VIEWS) for x in caches]
        if len({*buffers} - {self._operands[i] for i in read}) < len(caches):
            raise Obstacle("it would use a cache while it writes that")
        first = min(places[x.step] for x in self._arrays if x.step)
        if first <= last_joined:
            raise Obstacle("it overlaps an earlier launch, so each might wait for the other")
        steps = [x.step for x in self._arrays if x.step]
        needed = in_order(steps, lambda x: x.step is None or places[x.step] < first)
        if any(x in self._arrays for step in needed for x in step.arguments):
            raise Obstacle("one of the arrays waits for another")

    def step(self, request: Request) -> Step:
        formula = Formula(range(len(self._operands)), self._results)
        request = dataclasses.replace(request, plain_dtype=self._arrays[0].aval.dtype)
        update = next(x.step for x in self._arrays if x.step and x.name == _UPDATE)
        equation = update.equation.replace(primitive=cache_update_p, params={"formula": formula})
        function = functools.partial(cache_update_p.bind, formula=formula, request=request)
        results = [Value(x.aval) for x in self._arrays]
        arguments = [*self._operands, *self._arrays]
        return Step(equation, arguments, results, update.name_stack, function)

    def _result(self, value: Value) -> Result:
        if value.name != _UPDATE:
            return Result(self._parts(value, value.aval.shape, 0))
        (cache, new, *indices), shape = value.arguments, value.aval.shape
        first, starts = 0, []
        for axis, stride in enumerate(map(int, boxes.strides_of(shape))):
            (index, wrap), most = _unwrapped(indices[axis]), shape[axis] - new.aval.shape[axis]
            if (known := _number(index)) is not None:
                first += min(max(known + wrap * (known < 0), 0), most) * stride
            elif most:
                if index.aval.dtype != np.int32:
                    raise Obstacle("an index is not int32")
                starts.append(Start(self._operand(index), wrap, most, stride))
        return Result(self._parts(new, shape, first), self._operand(cache), tuple(starts))

    def _parts(self, value: Value, shape: Sequence[int], first: int) -> tuple[Part, ...]:
        found = []
        for box, coordinates, expression, sources, steps in boxes.read(value):
            large = (x for x, _ in sources if x.aval.size >= value.aval.size)
            if not all(map(self._storage.is_written, large)):
                raise Obstacle("XLA would still launch a kernel for it")
            self._steps.update(steps)
            numbered = tuple((self._operand(x), at) for x, at in sources)
            places = boxes.places(coordinates, shape)
            places = places._replace(first=places.first + first)
            found.append(Part(box.sizes, expression, numbered, places))
        return tuple(found)

    def _operand(self, value: Value) -> int:
        if value not in self._operands:
            self._operands.append(value)
        return self._operands.index(value)


def _number(value: Value) -> int | None:
    known = contents(value) if is_literal(value) else None
    return None if known is None else int(known)


def _unwrapped(index: Value) -> tuple[Value, int]:
    """JAX writes `select(i < 0, i + size, i)` for an index, on which XLA would spend a launch."""
    if index.name == "select_n" and len(index.arguments) == 3:
        test, plain, wrapped = index.arguments
        if (test.name, wrapped.name) == ("lt", "add"):
            (tested, zero), (added, size) = test.arguments, wrapped.arguments
            is_same = _alike(tested, plain) and _alike(added, plain)
            if is_same and _number(zero) == 0 and (wrap := _number(size) or 0) > 0:
                return _without_casts(plain), wrap
    return _without_casts(index), 0


def _without_casts(index: Value) -> Value:
    """Those that only change whether its type is weak."""
    while (
        index.name == "convert_element_type" and index.arguments[0].aval.dtype == index.aval.dtype
    ):
        index = index.arguments[0]
    return index


def _alike(first: Value, second: Value) -> bool:
    return _without_casts(first) is _without_casts(second)


REWRITES = (ProgramRewrite("cache_update", _join),)
