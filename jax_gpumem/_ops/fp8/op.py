"""The record of the product of scaled fp8 matrices."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.interpreters import ad

from jax_gpumem._core.contraction import Labels
from jax_gpumem._core.define import define
from jax_gpumem._core.kernel_op import Task
from jax_gpumem._core.op import Site
from jax_gpumem._core.request import Request
from jax_gpumem._errors import Obstacle
from jax_gpumem._fusion.product import ProductKernel, ProductOp, Stores
from jax_gpumem._gemm.arrangement import SWIZZLE_ATOM, TMA_GRANULE, Arrangement
from jax_gpumem._gemm.config import GemmConfig
from jax_gpumem._gemm.fusion import Fusion
from jax_gpumem._gemm.op import as_dot_general
from jax_gpumem._gemm.product import describe_copies, run_fused
from jax_gpumem._ops.fp8 import blackwell, cuda
from jax_gpumem._ops.fp8.axes import scaled_axes
from jax_gpumem._ops.fp8.formats import E2M1, widened
from jax_gpumem._ops.fp8.primitive import (
    direct_sums,
    scaled_p,
    with_mapped_axis_first,
    xla_scaled_dot,
)
from jax_gpumem._ops.fp8.product import ScaledProduct
from jax_gpumem._options import Implementation


class Scaled(ProductOp[Arrangement]):
    primitive = scaled_p
    axes = staticmethod(scaled_axes)
    as_jax_op = staticmethod(as_dot_general)
    checked_like = "dot_general"

    def reference(self, *operands: jax.Array, request: Request, **params: Any) -> jax.Array:
        return xla_scaled_dot(*operands, **params)

    def result_types(self, *operands: ShapedArray, **params: Any) -> list[ShapedArray]:
        """They are found much more quickly than by tracing the reference."""
        scaling = params["scaling"]
        traced = jax.make_jaxpr(lambda *x: direct_sums(x, scaling.scales(x), scaling))(*operands)
        return [traced.out_avals[0].update(dtype=params["preferred_element_type"])]

    def problem(
        self, site: Site, implementation: Implementation, stores: Stores | None = None
    ) -> Arrangement | None:
        granule = SWIZZLE_ATOM if implementation == "pallas" else TMA_GRANULE
        return _product(site).arranged((stores or site.results[0]).dtype, granule)

    def kernel(self, task: Task[Arrangement], fusion: Fusion | None) -> ProductKernel:
        product, config = _product(task.site), task.site.request.config
        if _scales_in_tensor_memory(task):
            return blackwell.kernel(product, task, fusion)
        if task.problem.a.dtype == E2M1:
            raise Obstacle("only Blackwell's CUDA kernel multiplies float4_e2m1fn")
        if task.implementation == "pallas":
            return _pallas_kernel(task, fusion)
        gemm = cuda.plan(task.problem, product.scales(), config, task.card, fusion)
        where = gemm.problem, product.contraction, task.site.results[0].shape

        def run(lhs: jax.Array, rhs: Any, routing: Any, operands: Any) -> list[jax.Array]:
            return run_fused(gemm.run, *where, lhs, rhs, product.as_stored(routing), operands)

        return ProductKernel(run, gemm.problem, gemm.config, describe_copies(gemm.problem))

    def why_default(self, task: Task[Any], config: GemmConfig, fused: bool) -> str:
        if _scales_in_tensor_memory(task):
            raise Obstacle("its kernel for this format has never run, so it is chosen only by name")
        if task.site.request.is_from_accelerate:  # Its rewrite has weighed this already.
            return "it is level with XLA, or ahead, with any transposition counted"
        if task.site.params["scaling"].blocks:
            return "XLA would first multiply the values by their scales"
        return super().why_default(task, config, fused)

    def traits(self, task: Task[Arrangement], config: GemmConfig) -> list[str]:
        blocks, grouped = task.site.params["scaling"]
        return super().traits(task, config) + ["by blocks"] * bool(blocks) + ["ragged"] * grouped

    def made_valid(self, site: Site, drawn: Sequence[jax.Array]) -> Sequence[Any]:
        if _product(site).format is None:
            return super().made_valid(site, drawn)
        # A negative scale would be NaN, and so would most of the results that are compared.
        return *drawn[:2], *(jnp.where(widened(x) > 1, 2.0, 1.0) for x in drawn[2:])

    def result_labels(self, site: Site) -> Labels:
        return _product(site).contraction.out

    def routing_count(self, params: dict[str, Any]) -> int:
        return params["scaling"].grouped + len(params["scaling"].blocks)

    def check_tangents(self, *tangents: Any, **params: Any) -> None:
        of_floats = *tangents[:2], *params["scaling"].scales(tangents)
        if any(type(x) is not ad.Zero for x in of_floats):
            raise Obstacle("the product's scales are being differentiated")

    def batcher(self, params: dict[str, Any]) -> Callable[..., Any] | None:
        def batch(axis_data: Any, operands: Sequence[jax.Array], axes: Sequence[int | None]) -> Any:
            return with_mapped_axis_first(axis_data.size, operands, axes), params

        return None if params["scaling"].grouped else batch


def _pallas_kernel(task: Task[Arrangement], fusion: Fusion | None) -> ProductKernel:
    site, _, problem, card = task
    request, product = site.request, _product(site)
    if request.implementation is None:
        raise Obstacle("its kernel for fp8 has not been timed, so it is chosen only by name")
    from jax_gpumem._ops.fp8 import pallas  # Late: Pallas is slow to import.

    config = pallas.plan(problem, request.config, card, request.interpret, fusion)
    gemm = functools.partial(pallas.gemm, problem, product.scales(), config, fusion)
    where = problem, product.contraction, site.results[0].shape

    def run(lhs: jax.Array, rhs: Any, routing: Any, operands: Any) -> list[jax.Array]:
        return run_fused(gemm, *where, lhs, rhs, [*map(widened, routing)], operands)

    return ProductKernel(run, problem, config, describe_copies(problem))


def _scales_in_tensor_memory(task: Task[Any]) -> bool:
    is_on_blackwell = task.card.has_tmem and task.implementation == "cuda"
    return is_on_blackwell and _product(task.site).format is not None


def _product(site: Site) -> ScaledProduct:
    return ScaledProduct(site.operands, site.params["scaling"])


SCALED = define(Scaled())
