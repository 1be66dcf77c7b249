"""Launches the kernels of the backward pass: the queries' statistics, and then the gradients."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_gpumem._card import Card
from jax_gpumem._cuda.entry_point import Argument, EntryPoint, braced, pointer, u32
from jax_gpumem._ops.attention.cuda.kernel import (
    COUNTER,
    NO_COUNTER,
    Members,
    TiledKernel,
    definitions,
    head_offsets,
    shape_argument,
)
from jax_gpumem._ops.attention.cuda.scoring_code import ScoringCode
from jax_gpumem._ops.attention.cuda.storage import (
    Place,
    from_buffers,
    places,
    stored_arrays,
    to_buffers,
)
from jax_gpumem._ops.attention.cuda.tiling import STEP_ALIGNMENT, Pass, Tiling
from jax_gpumem._ops.attention.problem import Problem

_STATISTICS_THREADS = 256
_UNUSED = braced()
_NAMES = "dq", "dk", "dv"
_GRADIENTS = {
    Pass.QUERIES: ("dq",),
    Pass.KEYS_AND_VALUES: ("dk", "dv"),
    Pass.KEYS: ("dk",),
    Pass.VALUES: ("dv",),
}


@dataclasses.dataclass(frozen=True)
class BackwardKernels:
    problem: Problem
    tilings: Sequence[Tiling]
    card: Card
    with_scores: bool

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        q, k, v, out, maxima, sums, remainder, cotangent, *operands = arrays
        problem, query = self.problem, stored_arrays(self.problem)[0]
        views = [*to_buffers(problem, (q, k, v)), query.view(cotangent)]
        statistics, flags, *counters = self._statistics([maxima, sums], operands)
        saved = [query.view(out), query.view(remainder)]
        written: dict[int, jax.Array] = {}
        d_scores = []
        for kernel, counter in zip(self.kernels, counters, strict=True):
            inputs = [*views, statistics, flags, counter]
            statistics, buffers, others = kernel(inputs, operands, saved, written)
            written |= buffers
            d_scores += others
        return [*from_buffers(problem, [written[x.owner] for x in places(problem)]), *d_scores]

    @property
    def kernels(self) -> list["GradientKernel"]:
        return [
            GradientKernel(self.problem, x, self.card, self.with_scores and x.kind is Pass.QUERIES)
            for x in self.tilings
        ]

    def _statistics(self, inputs: list[jax.Array], operands: list[jax.Array]) -> list[jax.Array]:
        problem = self.problem
        shape = problem.batch, problem.heads, _slices(problem)
        results = [
            jax.ShapeDtypeStruct((*shape, 3 * STEP_ALIGNMENT), np.float32),
            jax.ShapeDtypeStruct(shape, np.uint8),
            *[COUNTER] * len(self.tilings),
        ]
        grid = math.ceil(math.prod(shape) * STEP_ALIGNMENT / _STATISTICS_THREADS), 1, 1
        launch = self.statistics_entry_point().launch(self.card.arch, grid=grid)
        return launch([*inputs, *ScoringCode(problem).arrays(operands)], results)

    def statistics_entry_point(self) -> EntryPoint:
        problem, scoring = self.problem, ScoringCode(self.problem)
        out = 2 + scoring.buffers
        counters = (pointer("u32", f"counter{i}", out + 2 + i) for i in range(len(self.tilings)))
        return EntryPoint(
            name="gpumem_attention_statistics",
            headers=["attention/prepare_statistics.cuh"],
            definitions=definitions(problem, scoring.source(), {}, "PrepareStatistics"),
            arguments=[
                pointer("const float", "maxima", 0),
                pointer("const float", "sums", 1),
                shape_argument(problem),
                scoring.argument(2),
                _statistics_argument(problem, out, out + 1),
                braced(*counters),
            ],
            threads=_STATISTICS_THREADS,
            min_blocks=1,
        )


@dataclasses.dataclass(frozen=True)
class GradientKernel(TiledKernel):
    """Its buffers are q, k, v, the cotangent, the statistics and their flags, a counter, and the
    scoring's. Then come the result and its remainder if it reads them, and any that it writes only
    a part of. The counter is also its first result. For dQ, the statistics are also its last.
    """

    with_scores: bool

    def __call__(
        self,
        inputs: list[jax.Array],
        operands: list[jax.Array],
        saved: list[jax.Array],
        written: dict[int, jax.Array],
    ) -> tuple[jax.Array, dict[int, jax.Array], list[jax.Array]]:
        """Returns the statistics, its gradients' buffers by their owners, and any of the scores.

        `saved` has the result and its remainder. `written` has the earlier launches' buffers.
        """
        problem, owners = self.problem, self._owners
        inputs = [*inputs, *self.scoring.arrays(operands), *saved * self._reads_result]
        results, aliases = [COUNTER, *(places(problem)[i].buffer.type for i in owners)], {6: 0}
        for owner in self._taken_over:
            aliases[len(inputs)] = 1 + owners.index(owner)
            inputs.append(written[owner])
        if self.with_scores:
            shape = problem.batch, problem.heads, problem.queries, problem.keys
            results.append(jax.ShapeDtypeStruct(shape, np.float32))
        if self._clears_scores:
            aliases[len(inputs)] = len(results) - 1
            inputs.append(jnp.zeros_like(results[-1]))
        if self._makes_dots:
            aliases[4] = len(results)
            results.append(jax.ShapeDtypeStruct(inputs[4].shape, inputs[4].dtype))
        _, *arrays = self.launch(self.entry_point())(inputs, results, aliases=aliases)
        statistics = arrays.pop() if self._makes_dots else inputs[4]
        return statistics, dict(zip(owners, arrays, strict=False)), arrays[len(owners) :]

    @property
    def scoring(self) -> ScoringCode:
        return dataclasses.replace(super().scoring, with_slope=self.tiling.kind is not Pass.VALUES)

    @property
    def _makes_dots(self) -> bool:
        return self.tiling.kind is Pass.QUERIES

    @property
    def _reads_result(self) -> bool:
        return self._makes_dots and not self.tiling.has_all_keys

    @property
    def _clears_scores(self) -> bool:
        """Whether the kernel may skip blocks, and so leave their scores' cotangent unwritten."""
        scoring = self.problem.scoring
        return self.with_scores and (scoring.mask is not None or scoring.query_lengths is not None)

    @property
    def _gradients(self) -> dict[str, Place]:
        return {x: places(self.problem)[_NAMES.index(x)] for x in _GRADIENTS[self.tiling.kind]}

    @property
    def _owners(self) -> list[int]:
        """Those of the buffers that it writes gradients into."""
        return [*dict.fromkeys(x.owner for x in self._gradients.values())]

    @property
    def _taken_over(self) -> list[int]:
        """Those of them that an earlier launch began. The launches go in the order of `_NAMES`."""
        earlier = places(self.problem)[: _NAMES.index(_GRADIENTS[self.tiling.kind][0])]
        return [owner for owner in self._owners if any(x.owner == owner for x in earlier)]

    def entry_point(self) -> EntryPoint:
        problem, tiling, scoring = self.problem, self.tiling, self.scoring
        query, key, value = stored_arrays(problem)
        sides = [(("q", query, 0), ("cotangent", query, 3)), (("k", key, 1), ("v", value, 2))]
        rows, columns = sides[::-1] if tiling.kind.keys_are_rows else sides
        maps = [x.tensor_map(name, buffer, tiling.tile_tokens) for name, x, buffer in rows]
        maps += [x.tensor_map(name, buffer, tiling.columns) for name, x, buffer in columns]
        names = enumerate(("out", "remainder") * self._reads_result, 7 + scoring.buffers)
        saved = [query.tensor_map(name, buffer, tiling.columns) for buffer, name in names]

        counter = 7 + scoring.buffers + len(saved) + len(self._taken_over) + self._clears_scores
        last = counter + len(self._owners) + self.with_scores + 1
        statistics = _statistics_argument(problem, last if self._makes_dots else 4, 5)
        written = {
            name: x.buffer.token_array(name, counter + 1 + self._owners.index(x.owner))
            for name, x in self._gradients.items()
        }
        of_rows = written.get("dq") or written.get("dk", _UNUSED)
        of_scores = pointer("float", "d_scores", counter + 2) if self.with_scores else _UNUSED
        arguments = [
            braced(*maps, shape_argument(problem), scoring.argument(7), statistics, braced(*saved)),
            braced(of_rows, written.get("dv", _UNUSED), of_scores),
            self.order_argument(),
            pointer("u32", "counter", counter) if tiling.is_dynamic else NO_COUNTER,
        ]
        members: Members = {
            "kForRows": of_rows is not _UNUSED,
            "kForValues": "dv" in written,
            "kReadsResult": self._reads_result,
            "kOverlaps": tiling.overlaps,
            # A large scale comes before the rounding of dS, which might otherwise underflow.
            "kScalesEarly": abs(problem.scoring.scale) > 1,
            "kForScores": self.with_scores,
        }
        q, k, v = (x.head_offset for x in places(problem))
        if tiling.kind.keys_are_rows:
            members |= head_offsets(rows=k, other_rows=v, first=q, second=0)
        else:
            members |= head_offsets(rows=q, first=k, second=v)
        return self.describe("Backward", scoring.source(), members, arguments)


def _slices(problem: Problem) -> int:
    """With room for the planner's longest tile or step of queries to start at the end."""
    overhang = 64 if problem.queries <= 64 else 128
    return math.ceil((problem.queries + overhang) / STEP_ALIGNMENT)


def _statistics_argument(problem: Problem, buffer: int, flags: int) -> Argument:
    arrays = pointer("QuerySlice", "statistics", buffer), pointer("u8", "flags", flags)
    return braced(*arrays, u32("slices", _slices(problem)))
