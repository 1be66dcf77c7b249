"""Turns a region's steps into the formula for one element."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jax_gpumem._core.graph import Step
from jax_gpumem._epilogue import expression as ir
from jax_gpumem._epilogue.extraction import extract, is_operation
from jax_gpumem._errors import Obstacle
from jax_gpumem._ops.rows.formula import Formula
from jax_gpumem._ops.rows.rewrite.regions import Region, is_literal
from jax_gpumem._rewriting.constants import contents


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


def expression_of(of_scalars: Callable[..., Any], dtypes: Sequence[Any]) -> ir.Expression:
    """Its operands are the function's arguments, in their order."""
    if not {*map(np.dtype, dtypes)} <= {*ir.DTYPES}:
        raise Obstacle("an operand has a dtype that the kernel lacks")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        jaxpr = jax.make_jaxpr(of_scalars)(*(jax.ShapeDtypeStruct((), x) for x in dtypes))
    extraction = extract(jaxpr, products=0)
    expression, leaves = extraction.expression, extraction.leaves
    if extraction.prepared or expression.calls or expression.operations > ir.MAX_OPERATIONS:
        raise Obstacle("its arithmetic would take longer than the pass that it saves")
    nodes = (
        x._replace(numbers=(leaves[x.numbers[0]].source,)) if x.op == ir.OPERAND else x
        for x in expression.nodes
    )
    return dataclasses.replace(expression, nodes=(*nodes,))


def on_scalars(step: Step, *scalars: Any) -> jax.Array:
    """Runs an elementwise step on one element of each argument."""
    unsharded = {"sharding": None} if "sharding" in step.params else {}
    return step.bind(*scalars, **unsharded)[0]


def _constant(value: Any) -> Any:
    return contents(value) if is_literal(value) else None
