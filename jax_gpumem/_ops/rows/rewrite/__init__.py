"""Makes one op of sums along rows and the elementwise work round them."""

import math
from collections.abc import Callable, Iterator

from jax_gpumem._core.graph import Program
from jax_gpumem._core.request import Request
from jax_gpumem._errors import Obstacle
from jax_gpumem._ops.rows.formula import Formula
from jax_gpumem._ops.rows.primitive import plain_results, rows_p
from jax_gpumem._ops.rows.rewrite.frame import Frame
from jax_gpumem._ops.rows.rewrite.reading import formula_of
from jax_gpumem._ops.rows.rewrite.regions import Region, RegionFinder
from jax_gpumem._ops.rows.rewrite.splicing import Fusion, splice
from jax_gpumem._ops.rows.tiling import is_thin, tiling_for
from jax_gpumem._rewriting.kinds import Storage, behind
from jax_gpumem._rewriting.rewrite import ProgramRewrite

# Below this, a launch takes longer than a pass, so the kernel gains only if it saves a launch.
FEWEST_ELEMENTS = 2**21


def _fuse_rows(program: Program, request: Request, storage_now: Callable[[], Storage]) -> None:
    if request.implementation in ("pallas", "xla"):
        return
    for frame in Frame.of_row_sums(program):
        counts_passes = bool(request.implementation) or math.prod(frame.shape) >= FEWEST_ELEMENTS
        if counts_passes or is_thin(frame.shape):
            splice(program, list(_fusions(program, storage_now(), frame, counts_passes)), request)


def _fusions(
    program: Program, storage: Storage, frame: Frame, counts_passes: bool
) -> Iterator[Fusion]:
    ours = (x for x in program.steps if x.equation.primitive is rows_p)
    plain = (y for x in ours for y in plain_results(x.arguments, x.params["formula"]))
    # An inner `accelerate` has had these.
    taken = {behind(x, "reshape").step for x in plain}
    finder = RegionFinder(program, storage, frame)
    gains = finder.saves_a_pass if counts_passes else finder.saves_a_launch
    for group in frame.groups(program):
        region = finder.find(group) if taken.isdisjoint(group) else None
        if region and gains(region) and (formula := _formula_if_it_fits(region)):
            finder.accept(region)
            yield Fusion(group, region, formula)
        finder.settle(group)


def _formula_if_it_fits(region: Region) -> Formula | None:
    try:
        formula = formula_of(region)
        tiling_for(formula, [x.aval.dtype for x, _ in region.operands], region.frame.shape[-1])
    except Obstacle:
        return None
    return formula


REWRITES = (ProgramRewrite("row_fusion", _fuse_rows),)
