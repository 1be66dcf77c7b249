"""Decides which values a group's kernel reads and writes.

It writes the matrices that have to be in memory anyway, and the few numbers of each row that
anything else uses. A matrix that is cheaper to compute again than to store, as a gradient's
`x - mean` is, stays a step of the program, for XLA or a later kernel to repeat.
"""

import dataclasses
from collections.abc import Collection, Iterable, Sequence

from jax_gpumem._core.graph import Program, Step, Value
from jax_gpumem._epilogue.expression import FLOATS
from jax_gpumem._ops.rows.formula import Role
from jax_gpumem._ops.rows.rewrite.frame import FOREIGN, Frame
from jax_gpumem._ops.rows.tiling import is_thin
from jax_gpumem._rewriting import kinds, views
from jax_gpumem._rewriting.last_bits import steps_to_compute_once
from jax_gpumem._rewriting.scalars import is_literal

# Choosing the results takes quadratic time.
_MAX_STEPS = 256


@dataclasses.dataclass(frozen=True)
class Region:
    frame: Frame
    steps: Sequence[Step]
    """The group's own, and the earlier ones that the kernel repeats. Each follows what it reads."""
    operands: Sequence[tuple[Value, Role]]
    results: Sequence[tuple[Value, Role]]


class RegionFinder:
    """For each group in turn: `find` its region, `accept` that if it is used, and `settle`."""

    def __init__(self, program: Program, storage: kinds.Storage, frame: Frame) -> None:
        self._storage, self._frame = storage, frame
        self._place = {step: i for i, step in enumerate(program.steps)}
        self._once = steps_to_compute_once(program)
        # For each matrix that is best computed again: the stored ones that it is made from.
        self._sources: dict[Value, set[Value]] = {}
        self._written: set[Value] = set()

    def find(self, group: Sequence[Step]) -> Region | None:
        frame, inside = self._frame, {*group}
        if len(group) > _MAX_STEPS or not any(map(frame.is_row_sum, group)):
            return None
        if any(x.name in FOREIGN or x.equation.ctx != group[0].equation.ctx for x in group):
            return None
        values = [step.results[0] for step in group]
        outputs, users = self._storage.outputs, self._storage.users
        used = [x for x in values if x in outputs or not inside.issuperset(users[x])]
        if not (matrices := self._matrices(values, used, inside)):
            return None
        vectors, repeated = self._vectors(used, matrices, inside)
        results = [*((x, Role.MATRIX) for x in matrices), *vectors]
        steps, operands = self._way_to([x for x, _ in results], inside)
        if repeated & self._once & {*steps} or not operands or operands[0][1] is not Role.MATRIX:
            return None
        return Region(frame, steps, operands, results)

    def saves_a_pass(self, region: Region) -> bool:
        """XLA reads the sums' sources twice. A kernel must have its operands stored first."""
        if not self._takes_two_passes(region):
            return False
        steps = {*region.steps}
        terms = [step.arguments[0] for step in steps if self._frame.is_row_sum(step)]
        copied = (x for x, role in region.operands if role is Role.MATRIX and self._is_unstored(x))
        return _bytes(self._read_for(terms, steps)) > 2 * _bytes(copied)

    def saves_a_launch(self, region: Region) -> bool:
        """XLA launches a kernel for each pass. Ours must need none of XLA's before or after it."""
        return (
            self._takes_two_passes(region)
            and not any(self._is_unstored(x) for x, _ in region.operands)
            and all(role is not Role.PER_COLUMN for _, role in region.results)
            and any(
                self._storage.is_demanded(x) for x, role in region.results if role is Role.MATRIX
            )
        )

    def accept(self, region: Region) -> None:
        self._written.update(x for x, _ in region.results)

    def settle(self, group: Sequence[Step]) -> None:
        """Notes which of its matrices a later kernel should compute again."""
        for step in group:
            (value,) = step.results
            if not self._frame.is_matrix(value) or step in self._once or step.name in FOREIGN:
                continue
            sources = self._read_for(step.arguments, ())
            is_stored = value in self._written or self._storage.is_demanded(value)
            if not is_stored and _bytes(sources) <= _bytes([value]):
                self._sources[value] = sources

    def _takes_two_passes(self, region: Region) -> bool:
        """Whether a result of more than one number for each row waits for a row's sum."""
        waiting = set[Value]()
        for step in region.steps:
            if self._frame.is_row_sum(step) or not waiting.isdisjoint(step.arguments):
                waiting.update(step.results)
        return not waiting.isdisjoint(x for x, role in region.results if role is not Role.PER_ROW)

    def _matrices(self, values: list[Value], used: list[Value], inside: set[Step]) -> list[Value]:
        """Those to write. Of one that others could compute, its narrowest form, if that pays."""
        storable = [x for x in values if self._frame.is_matrix(x) and _is_storable(x)]
        chosen = [x for x in storable if self._storage.is_demanded(x)]
        for value in filter(self._frame.is_matrix, used):
            open_steps = {x for x in inside - {y.step for y in chosen} if self._makes_a_matrix(x)}
            forms = [value]
            while (step := forms[0].step) in open_steps:
                varying = {x for x in step.arguments if self._read_for([x], open_steps)}
                if len(varying) != 1:
                    break
                forms.insert(0, *varying)
            best = min((x for x in forms if x in storable), key=_itemsize, default=None)
            if best and _bytes([best]) < _bytes(self._read_for([best], open_steps)):
                chosen.append(best)
        return chosen

    def _vectors(
        self, used: list[Value], matrices: list[Value], inside: set[Step]
    ) -> tuple[list[tuple[Value, Role]], set[Step]]:
        """The other values to write, and the steps that the rest of the program then repeats."""
        vectors, repeated, pending = dict[Value, Role](), set[Step](), list(used)
        while pending:
            step = (value := pending.pop()).step
            if step not in inside or step in repeated or value in matrices:
                continue
            if self._frame.is_column_sum(step):
                vectors[value] = Role.PER_COLUMN
            elif not self._makes_a_matrix(step) and _is_storable(value) and not _is_view(step):
                vectors[value] = Role.PER_ROW
            else:
                repeated.add(step)
                pending += step.arguments
        return sorted(vectors.items(), key=lambda x: x[1].value), repeated

    def _way_to(
        self, results: list[Value], inside: set[Step]
    ) -> tuple[list[Step], list[tuple[Value, Role]]]:
        """The kernel's steps, and its operands with the matrices first."""
        steps, operands = set[Step](), dict[tuple[Value, Role], None]()
        pending = [x.step for x in results if x.step]
        while pending:
            if (step := pending.pop()) in steps:
                continue
            steps.add(step)
            roles = self._frame.reads_in_kernel(step) or ()
            for value, role in zip(step.arguments, roles, strict=True):
                if value.step and self._computes(value, role, inside):
                    pending.append(value.step)
                elif not is_literal(value):
                    operands[value, role] = None
        in_order = sorted(steps, key=self._place.__getitem__)
        return in_order, sorted(operands, key=lambda x: x[1].value)

    def _computes(self, value: Value, role: Role, inside: set[Step]) -> bool:
        """Whether the kernel computes the value, and does not read it."""
        if role is Role.SCALAR or value.step is None or self._frame.is_column_sum(value.step):
            return False
        if role is not Role.PER_ROW and not self._frame.is_matrix(value):
            is_prepared = is_thin(self._frame.shape) and self._frame.reads_in_kernel(value.step)
            return bool(is_prepared) and value.step not in self._once and self._is_unstored(value)
        if role is Role.PER_COLUMN:
            return False
        is_a_row_s = role is Role.PER_ROW and _is_view(value.step) and self._frame.reads(value.step)
        return value.step in inside or value in self._sources or bool(is_a_row_s)

    def _read_for(self, wanted: Iterable[Value], steps: Collection[Step | None]) -> set[Value]:
        """The stored matrices that it takes to compute those values through `steps`."""
        found, seen, pending = set[Value](), set[Value](), list(wanted)
        while pending:
            if (value := pending.pop()) in seen:
                continue
            seen.add(value)
            if value.step in steps:
                pending += value.arguments
            elif self._frame.is_matrix(value):
                found |= self._sources.get(value, {value})
        return found

    def _makes_a_matrix(self, step: Step) -> bool:
        return self._frame.is_matrix(step.results[0])

    def _is_unstored(self, value: Value) -> bool:
        source = kinds.behind(value, "reshape")
        if source.step is None or value in self._written or self._storage.is_demanded(value):
            return False
        return source.name == "transpose" or not self._storage.is_written(source)


def _is_view(step: Step) -> bool:
    return step.name == "broadcast_in_dim" or views.keeps_order(step)


def _is_storable(value: Value) -> bool:
    return value.aval.dtype in FLOATS and not value.aval.weak_type


def _itemsize(value: Value) -> int:
    return value.aval.dtype.itemsize


def _bytes(matrices: Iterable[Value]) -> int:
    """For each element."""
    return sum(map(_itemsize, matrices))
