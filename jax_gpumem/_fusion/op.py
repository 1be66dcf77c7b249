"""The record of the fused primitive: one kernel, or else products whose epilogue is XLA's."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray

from jax_gpumem._card import Card
from jax_gpumem._core.choice import Choice, Function
from jax_gpumem._core.contraction import Labels
from jax_gpumem._core.define import define
from jax_gpumem._core.kernel_op import Plan, Task
from jax_gpumem._core.op import Op, Site
from jax_gpumem._core.search_space import SearchSpace
from jax_gpumem._epilogue.expression import FLOATS, Expression
from jax_gpumem._epilogue.reductions import divided
from jax_gpumem._epilogue.wide_sums import with_wide_sums
from jax_gpumem._errors import Obstacle, UnsupportedError
from jax_gpumem._fusion.axes import fused_axes
from jax_gpumem._fusion.eager import reusable
from jax_gpumem._fusion.operands import without_unit_axes
from jax_gpumem._fusion.peeling import peeled
from jax_gpumem._fusion.primitive import Epilogue, fused_p, result_dtype, run_unfused
from jax_gpumem._fusion.product import ProductKernel, ProductOp, Stores
from jax_gpumem._gemm import cost
from jax_gpumem._gemm.arrangement import Arrangement
from jax_gpumem._gemm.config import GemmConfig
from jax_gpumem._gemm.fusion import Fusion, as_one_product, operand_stack
from jax_gpumem._gemm.op import GemmOp
from jax_gpumem._gemm.partials import TileReduction
from jax_gpumem._options import Implementation


class Fused(GemmOp[Arrangement]):
    primitive = fused_p
    axes = staticmethod(fused_axes)
    when_split_apart = "XLA runs the epilogue, because devices share the sum"

    def reference(self, *operands: jax.Array, **params: Any) -> list[jax.Array]:
        return run_unfused(None, *operands, **params)

    checked_steps = reference

    def abstract_eval(self, *_: ShapedArray, **params: Any) -> list[ShapedArray]:
        epilogue, dtype = params["epilogue"], params["dtype"]
        matrices, reduced = divided(epilogue.jaxpr.out_avals, epilogue.reductions)
        return [
            *(x.update(dtype=result_dtype(x.dtype, dtype), weak_type=False) for x in matrices),
            *(reduction.result_type(x) for reduction, (x, *_) in reduced),
        ]

    def run_eagerly(self, *operands: jax.Array, **params: Any) -> list[jax.Array]:
        params["epilogue"] = reusable(params["epilogue"], operands)
        return super().run_eagerly(*operands, **params)

    def as_jax_op(self, *types: Any, product: Any, **params: Any) -> Any:
        return product.as_jax_op(*types, **params)

    def signature(self, site: Site) -> str:
        return site.params["product"].signature(site)

    def fingerprint(self, params: dict[str, Any], card: Card | None) -> object:
        meaning = {"epilogue": params["epilogue"].meaning}
        return params["product"].fingerprint(params | meaning, card)

    def search(self, site: Site) -> Callable[[Implementation, Card], SearchSpace] | None:
        if not all(x.sharding.mesh.empty for x in site.params["epilogue"].jaxpr.in_avals):
            raise Obstacle(
                "its epilogue was traced on a mesh; tune one device's share with no mesh"
            )
        return site.params["product"].search(_product(site, 0)) and super().search(site)

    def price(self, task: Task[Arrangement], table: cost.Table) -> np.ndarray:
        whole = as_one_product(task.problem, task.site.params["epilogue"].products)
        alone = task._replace(site=_product(task.site, 0), problem=whole)
        return task.site.params["product"].price(alone, table)

    def made_valid(self, site: Site, drawn: Sequence[jax.Array]) -> Sequence[jax.Array]:
        product, epilogue = site.params["product"], site.params["epilogue"]
        lhs, rhs, operands = epilogue.split(drawn)
        routing = product.routing_among(drawn, site.params)
        _, _, *routing = product.made_valid(_product(site, 0), [lhs, rhs[0], *routing])
        prepared = epilogue.extraction.prepared and epilogue.extraction.prepare(operands)
        return lhs, *rhs, *operands, *prepared, *routing

    def choose(self, site: Site) -> Choice:
        try:
            fused = super().choose(site)
        except UnsupportedError as error:
            if not site.request.is_from_accelerate:
                raise
            # The caller of `accelerate` named a kernel for the product, and asked for no epilogue.
            return self._unfused(site, str(error.__context__))
        return self._unfused(site, fused.reason) if fused.implementation == "xla" else fused

    def when_empty(self, site: Site) -> Function:
        return self.reference_at(site)

    def _unfused(self, site: Site, cause: str) -> Choice:
        if choice := self._without_sums(site, cause):
            return choice
        alone = _product(site, 0)
        if (dtype := site.request.plain_dtype) is not None:
            params = alone.params | {"preferred_element_type": dtype}
            results = (alone.results[0].update(dtype=dtype),)
            alone = dataclasses.replace(alone, params=params, results=results)
        first = alone.op.choose(alone)
        reason = f"XLA runs the epilogue, because {cause}"
        reason += f"; as for the product, {first.reason}" * (first.reason != cause)
        function = self.reference_at(site)
        return dataclasses.replace(first, reason=reason, function=function, keeps_types=True)

    def _without_sums(self, site: Site, cause: str) -> Choice | None:
        """A kernel for the rest of the epilogue, if `accelerate` folded sums into it."""
        if (parts := peeled(site.params["epilogue"], site.request)) is None:
            return None
        params, results = (
            site.params | {"epilogue": parts.epilogue},
            site.results[: parts.epilogue.stored],
        )
        rest = self.choose(dataclasses.replace(site, params=params, results=results))
        if rest.keeps_types:
            return None
        reason = f"{rest.reason}; XLA adds up the sums, because {cause}"
        return dataclasses.replace(
            rest,
            reason=reason,
            function=lambda *xs: parts.complete(jax.tree.leaves(rest.function(*xs))),
        )

    def admit(self, site: Site, card: Card) -> None:
        site.params["product"].admit(_product(site, 0), card)

    def owner(self, site: Site) -> Op:
        return site.params["product"]

    def title_at(self, site: Site) -> str:
        return f"fused {self.owner(site).title}"

    def traits(self, task: Task[Arrangement], config: GemmConfig) -> list[str]:
        product, epilogue = task.site.params["product"], task.site.params["epilogue"]
        traits = product.traits(task._replace(site=_product(task.site, 0)), config)
        return (
            traits + ["gated"] * (epilogue.products > 1) + ["reducing"] * bool(epilogue.reductions)
        )

    def problem(self, site: Site, implementation: Implementation) -> Arrangement | None:
        out = site.params["product"].result_labels(_product(site, 0))
        reduced = (tuple(out[i] for i in x.axes) for x in site.params["epilogue"].reductions)
        stores = Stores(_stored_dtype(site), [*_operand_labels(site), *reduced])
        problem = site.params["product"].problem(_product(site, 0), implementation, stores)
        if problem is not None and problem.is_symbolic:
            raise Obstacle("the shapes are symbolic, and an epilogue's operands need fixed strides")
        return problem

    def plan(self, task: Task[Arrangement]) -> Plan:
        site, implementation, problem, _ = task
        epilogue: Epilogue = site.params["epilogue"]
        product: ProductOp[Arrangement] = site.params["product"]
        request, alone, found = site.request, _product(site, 0), epilogue.extraction
        is_ours_to_choose = request.implementation is None and request.config is None
        if is_ours_to_choose and (calls := found.expression.calls):
            raise Obstacle(f"the kernel has too few warps to be quick at {calls[0]}")
        labels = _operand_labels(site)
        dtypes = [site.operands[1 + epilogue.products + leaf.source].dtype for leaf in found.leaves]
        out = product.result_labels(alone)
        reductions = tuple(TileReduction.of(x, problem, out) for x in epilogue.reductions)
        reads = [i for i, leaf in enumerate(found.leaves) if leaf.source == epilogue.donated]
        donated = reads[0] if len(reads) == 1 else None

        def kernel_for(expression: Expression) -> ProductKernel:
            if implementation == "pallas" and expression.products > 1:
                raise Obstacle("the Pallas kernel makes one product")
            stacks = tuple(map(functools.partial(operand_stack, problem), labels, dtypes))
            fusion = Fusion(expression, stacks, reductions, donated)
            return product.kernel(task._replace(site=alone), fusion)

        note, expression = "", found.expression.with_results_as_floats()
        if request.has_wide_sums:
            expression = with_wide_sums(expression)
        second: Choice | None = None
        try:
            kernel = kernel_for(expression)
        except Obstacle as obstacle:
            if epilogue.products == 1:
                raise
            # A launch of its own makes the second product, and the epilogue reads it.
            labels.append(out)
            dtypes.append(jnp.dtype(jnp.float32))
            kernel = kernel_for(expression.with_product_as_operand(len(found.leaves)))
            named = dataclasses.replace(request, implementation=implementation)
            second = product.choose(_product(dataclasses.replace(site, request=named), 1))
            note = f"; the gate takes two launches, because {obstacle}"

        def why_default() -> str:
            whole = as_one_product(kernel.problem, 1 if second else epilogue.products)
            return product.why_default(
                task._replace(site=alone, problem=whole), kernel.config, fused=True
            )

        def function(lhs: jax.Array, *rest: jax.Array) -> list[jax.Array]:
            rhs, sources = rest[: epilogue.products], rest[epilogue.products :]
            routing = product.routing_among(rest, site.params)
            operands = [without_unit_axes(sources[x.source], x.axes) for x in found.leaves]
            if second is not None:
                operands += jax.tree.leaves(second.function(lhs, rhs[1], *routing))
                rhs = rhs[:1]
            stored = kernel.run(lhs, rhs, routing, list(zip(operands, labels, strict=True)))
            return [_restored(x, y.dtype) for x, y in zip(stored, site.results, strict=True)]

        return Plan(function, why_default, kernel.config, note + kernel.notes)


def _product(site: Site, number: int) -> Site:
    """One product alone, in float32."""
    params = dict(site.params)
    product, epilogue, _ = map(params.pop, ("product", "epilogue", "dtype"))
    places = 0, 1 + number, *product.routing_among(range(len(site.operands)), params)
    operands, values = [site.operands[i] for i in places], [site.values[i] for i in places]
    results = (epilogue.jaxpr.in_avals[number],)
    return dataclasses.replace(
        site, op=product, operands=operands, results=results, params=params, values=values
    )


def _stored_dtype(site: Site) -> np.dtype:
    """A kernel stores all its matrices in one float type. Each of those holds any 8-bit integer."""
    epilogue, dtype = site.params["epilogue"], site.params["dtype"]
    own = {x.dtype for x in epilogue.jaxpr.out_avals[: epilogue.stored]}
    if any(x not in FLOATS and x.itemsize > 1 for x in own):
        return jnp.dtype(jnp.float32)
    # Reductions need a float32 `dtype`, which must not double the bytes of a matrix that the
    # epilogue has narrowed. XLA widens that, unless the caller narrows it again.
    floats = own & {*FLOATS} or {jnp.dtype(jnp.bfloat16)}
    may_narrow = epilogue.reductions and dtype == jnp.float32 and len(floats) == 1
    return floats.pop() if may_narrow else dtype


def _operand_labels(site: Site) -> list[Labels]:
    """The axes of the product along which each of the epilogue's operands lies."""
    out = site.params["product"].result_labels(_product(site, 0))
    leaves = site.params["epilogue"].extraction.leaves
    return [tuple(out[axis] for axis in leaf.axes if axis is not None) for leaf in leaves]


def _restored(stored: jax.Array, dtype: np.dtype) -> jax.Array:
    """Undoes `Expression.with_results_as_floats`."""
    is_bits = dtype not in FLOATS and dtype.itemsize == 4
    return lax.bitcast_convert_type(stored, dtype) if is_bits else stored.astype(dtype)


define(Fused())
