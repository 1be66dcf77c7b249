"""Sorts a program's steps into groups that could each be done a row at a time."""

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence

from jax_gpumem._core import calls
from jax_gpumem._core.graph import Program, Step, Value
from jax_gpumem._epilogue.expression import FLOATS
from jax_gpumem._ops.rows.formula import Role
from jax_gpumem._ops.rows.tiling import is_thin
from jax_gpumem._rewriting import kinds, views

# A group with one of these is a softmax or the like, which XLA has a kernel of its own for.
FOREIGN = ("reduce_max", "reduce_min", "stop_gradient")
_BY_ROWS = (Role.MATRIX, Role.PER_ROW)


@dataclasses.dataclass(frozen=True)
class Frame:
    """The shape of the matrices. It has more than one column, and one row only if it is thin."""

    shape: tuple[int, ...]

    @classmethod
    def of_row_sums(cls, program: Program) -> list["Frame"]:
        sums = (step for step in program.steps if step.name == "reduce_sum")
        shapes = (x.arguments[0].aval.shape for x in sums if kinds.reduces_last_axis(x))
        known = (x for x in dict.fromkeys(shapes) if all(isinstance(size, int) for size in x))
        matrices = (x for x in known if len(x) > 1 and min(x) > 0 and x[-1] > 1)
        return [cls(x) for x in matrices if max(x[:-1]) > 1 or is_thin(x)]

    def role(self, shape: Sequence[int]) -> Role | None:
        """In a square frame a vector counts as `PER_ROW`, unless a broadcast says otherwise.

        With one row, what has the matrices' shape counts as one of them.
        """
        *rows, columns = self.shape
        roles = {
            (*[1] * len(rows), columns): Role.PER_COLUMN,
            (*rows,): Role.PER_ROW,
            (*rows, 1): Role.PER_ROW,
            self.shape: Role.MATRIX,
        }
        return roles.get(tuple(shape), Role.SCALAR if all(size == 1 for size in shape) else None)

    def is_matrix(self, value: Value) -> bool:
        return getattr(value.aval, "shape", None) == self.shape

    def is_row_sum(self, step: Step) -> bool:
        return self._reduces_a_matrix(step) and kinds.reduces_last_axis(step)

    def is_column_sum(self, step: Step) -> bool:
        if step.name != "reduce_sum" or not self._reduces_a_matrix(step):
            return False
        kept = (i for i, size in enumerate(self.shape) if size > 1 and i not in step.params["axes"])
        return [*kept] == [len(self.shape) - 1]

    def reads(self, step: Step) -> list[Role] | None:
        """The roles of its arguments, if the step keeps rows apart or is a sum over all of them."""
        if step.function or len(step.results) != 1 or calls.is_call(step.equation):
            return None
        if kinds.is_unreduced(step):
            return None
        if self.is_row_sum(step) or self.is_column_sum(step):
            return [Role.MATRIX]
        own, *shapes = (getattr(x.aval, "shape", ()) for x in (*step.results, *step.arguments))
        if self.role(own) not in _BY_ROWS or not shapes or views.is_transposing_broadcast(step):
            return None
        if step.name == "broadcast_in_dim":
            sizes = dict(zip(step.params["broadcast_dimensions"], shapes[0], strict=True))
            shapes = [[sizes.get(axis, 1) for axis in range(len(own))]]
        elif views.keeps_order(step):
            if step.name == "pvary" or self.role(shapes[0]) is not self.role(own):
                return None
        elif not kinds.is_elementwise(step.equation):
            return None
        roles = [role for role in map(self.role, shapes) if role]
        return roles if len(roles) == len(shapes) else None

    def reads_in_kernel(self, step: Step) -> list[Role] | None:
        """As `reads`. In a thin frame, a kernel also prepares vectors, as in `1 + scale`.

        XLA would launch a kernel of its own for that, which takes as long as ours.
        """
        if (roles := self.reads(step)) or not is_thin(self.shape):
            return roles
        if step.function or calls.is_call(step.equation) or kinds.is_unreduced(step):
            return None
        is_view = views.keeps_order(step) and step.name != "pvary"
        if len(step.results) != 1 or not (is_view or kinds.is_elementwise(step.equation)):
            return None
        shapes = (x.aval.shape for x in (*step.results, *step.arguments))
        kinds_by_size = {(1, 1): Role.SCALAR, (self.shape[-1],) * 2: Role.PER_COLUMN}
        own, *found = (kinds_by_size.get((math.prod(x), (1, *x)[-1])) for x in shapes)
        roles = [role for role in found if role]
        return roles if own is Role.PER_COLUMN and len(roles) == len(found) else None

    def groups(self, program: Program) -> Iterator[list[Step]]:
        """Connected steps that wait for the same other step, each group after those it reads.

        Whatever leaves a group and comes back has passed a step that mixes rows, and so waits for
        a later one. No group can therefore wait for itself.
        """
        # By value, once it depends on any of the steps: the place of the last that it waits for.
        stages: dict[Value, int] = {}
        places: dict[Value, int] = {}
        by_stage = collections.defaultdict(list)
        for place, step in enumerate(program.steps):
            # With one row, a reshaped scale looks like a matrix. It is nothing to wait for.
            is_one_row_s_view = max(self.shape[:-1]) == 1 and step.name == "reshape"
            values = *step.arguments, *(() if is_one_row_s_view else step.results)
            is_involved = any(x in stages or self.is_matrix(x) for x in values)
            if is_involved and (roles := self.reads(step)):
                pairs = zip(step.arguments, roles, strict=True)
                waits = ((stages if y in _BY_ROWS else places).get(x, -1) for x, y in pairs)
                by_stage[stage := max(waits)].append(step)
                stages[step.results[0]] = place if self.is_column_sum(step) else stage
            elif step.equation.effects or is_involved:
                stages.update(dict.fromkeys(step.results, place))
            else:
                continue
            places.update(dict.fromkeys(step.results, place))
        for stage in sorted(by_stage):
            yield from self._connected(by_stage[stage])

    def _connected(self, steps: Sequence[Step]) -> list[list[Step]]:
        """A step joins those that it reads, and those that read the same matrix."""
        leaders: dict[Step, Step] = {}
        first_met: dict[Value, Step] = {}

        def leader(step: Step) -> Step:
            while leaders[step] is not step:
                leaders[step] = leaders[leaders[step]]
                step = leaders[step]
            return step

        for step in steps:
            leaders[step] = first_met[step.results[0]] = step
            for value in (x for x in step.arguments if x in first_met or self.is_matrix(x)):
                leaders[leader(first_met.setdefault(value, step))] = step
        parts = collections.defaultdict(list)
        for step in steps:
            parts[leader(step)].append(step)
        return list(parts.values())

    def _reduces_a_matrix(self, step: Step) -> bool:
        is_reduction = step.name in ("reduce_sum", "reduce_max", "reduce_min")
        source = step.arguments[0] if is_reduction else None
        return source is not None and self.is_matrix(source) and source.aval.dtype in FLOATS
