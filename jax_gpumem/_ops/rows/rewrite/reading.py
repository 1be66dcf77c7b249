"""Turns a region's steps into the formula for one element."""

from typing import Any

import jax
import numpy as np

from jax_gpumem._epilogue.extraction import is_operation
from jax_gpumem._ops.rows.formula import Formula
from jax_gpumem._ops.rows.rewrite.regions import Region
from jax_gpumem._rewriting.constants import contents
from jax_gpumem._rewriting.scalars import expression_of, is_literal, on_scalars


def formula_of(region: Region) -> Formula:
    frame = region.frame
    sums = list(filter(frame.is_row_sum, region.steps))
    dtypes = [x.aval.dtype for x, _ in region.operands] + [np.float32] * len(sums)

    def of_scalars(*scalars: jax.Array) -> list[jax.Array]:
        given = dict(zip([*region.operands, *sums], scalars, strict=True))
        computed, terms = dict[Any, jax.Array](), []
        for step in region.steps:
            arguments = [
                given[x, role] if (x, role) in given else computed.get(x, _constant(x))
                for x, role in zip(step.arguments, frame.reads_in_kernel(step) or (), strict=True)
            ]
            if step in given:
                terms += arguments
                arguments = [given[step].astype(step.results[0].aval.dtype)]
            elif is_operation(step.equation):
                arguments = [on_scalars(step, *arguments)]
            # To one element, a view is nothing. So is a sum over the rows, which the op makes last.
            computed[step.results[0]] = arguments[0]
        return terms + [computed[x] for x, _ in region.results]

    operands, results = (tuple(role for _, role in x) for x in (region.operands, region.results))
    return Formula(expression_of(of_scalars, dtypes), operands, results)


def _constant(value: Any) -> Any:
    return contents(value) if is_literal(value) else None
