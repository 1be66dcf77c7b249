"""The record of the product with quantised weights."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.interpreters import ad, batching

from jax_gpumem._card import HOPPER, Card
from jax_gpumem._core.choice import Choice
from jax_gpumem._core.contraction import Labels
from jax_gpumem._core.define import define
from jax_gpumem._core.kernel_op import Task
from jax_gpumem._core.op import Site
from jax_gpumem._core.request import Request
from jax_gpumem._errors import Obstacle
from jax_gpumem._fusion.product import ProductKernel, ProductOp, Stores
from jax_gpumem._gemm.config import GemmConfig
from jax_gpumem._gemm.fusion import Fusion
from jax_gpumem._gemm.op import as_dot_general
from jax_gpumem._gemm.product import describe_copies, run_fused
from jax_gpumem._ops.quantized import planner
from jax_gpumem._ops.quantized.axes import quantized_axes
from jax_gpumem._ops.quantized.cuda import QuantizedGemm
from jax_gpumem._ops.quantized.formats import bits_in
from jax_gpumem._ops.quantized.primitive import expanded_dot, quantized_p
from jax_gpumem._ops.quantized.product import QuantizedArrangement, arranged, contraction_of
from jax_gpumem._ops.quantized.rewrite import REWRITES
from jax_gpumem._options import Implementation


class Quantized(ProductOp[QuantizedArrangement]):
    primitive = quantized_p
    axes = staticmethod(quantized_axes)
    as_jax_op = staticmethod(as_dot_general)
    rewrites = REWRITES
    has_narrow_weights = True

    def reference(self, *operands: jax.Array, **params: Any) -> jax.Array:
        return expanded_dot(*operands, **params)

    def checked_steps(self, *operands: jax.Array, request: Request, **params: Any) -> jax.Array:
        in_xla = dataclasses.replace(request, implementation="xla", interpret=False)
        return expanded_dot(*operands, request=in_xla, **params)

    def result_types(self, *operands: ShapedArray, **params: Any) -> list[ShapedArray]:
        return jax.make_jaxpr(functools.partial(self.checked_steps, **params))(*operands).out_avals

    def admit(self, site: Site, card: Card) -> None:
        if card.compute_capability != HOPPER:
            raise Obstacle(f"the card is {card.arch}, and the kernel needs Hopper (sm_90a)")

    def choose(self, site: Site) -> Choice:
        choice = super().choose(site)
        is_ours_to_choose = site.request.implementation is None and site.target.card is not None
        if choice.implementation == "xla" and is_ours_to_choose and site.params["form"].is_ragged:
            reason = f"{choice.reason}; XLA expands the weights for our ragged product"
            return dataclasses.replace(choice, reason=reason, changes_ops=True, keeps_types=True)
        return choice

    def problem(
        self, site: Site, implementation: Implementation, stores: Stores | None = None
    ) -> QuantizedArrangement | None:
        if implementation == "pallas":
            raise Obstacle("there is no Pallas kernel for quantised weights")
        return arranged(site, (stores or site.results[0]).dtype)

    def kernel(self, task: Task[QuantizedArrangement], fusion: Fusion | None) -> ProductKernel:
        site, _, problem, card = task
        if fusion is not None and fusion.expression.products > 1:
            raise Obstacle("the kernel unpacks one matrix")
        config = planner.complete(problem, site.request.config, card)
        gemm = QuantizedGemm(problem, config, card, fusion)
        run = functools.partial(
            run_fused, gemm.run, problem, contraction_of(site), site.results[0].shape
        )
        strips = {"scales": problem.scales, "zero points": problem.zeros}
        copies = (f"; the {name} are copied" for name, x in strips.items() if x and x.is_copied)
        return ProductKernel(run, problem, config, describe_copies(problem) + "".join(copies))

    def why_default(self, task: Task[Any], config: GemmConfig, fused: bool) -> str:
        problem, values = task.problem, task.site.operands[1]
        planner.check_gains(problem.m.size, problem.groups or 1, math.prod(values.shape))
        is_fused_by_xla = not problem.groups and not any(x.group for x in problem.strips)
        if problem.b.copied and is_fused_by_xla:
            raise Obstacle("the product would not repay copying the weights to pad them")
        return "it reads the weights as they are stored, and unpacks them in registers"

    def traits(self, task: Task[QuantizedArrangement], config: GemmConfig) -> list[str]:
        return [f"{bits_in(task.problem.b.dtype)}-bit", *["ragged"] * bool(task.problem.groups)]

    def note_on_rates(self, card: Card) -> str:
        return ""

    def made_valid(self, site: Site, drawn: Sequence[jax.Array]) -> Sequence[Any]:
        """An e8m0 scale is NaN unless it is positive."""
        x, values, *rest = super().made_valid(site, drawn)
        return x, values, *(jnp.where(jnp.isnan(y), jnp.ones_like(y), y) for y in rest)

    def shortlist(self, task: Task[QuantizedArrangement]) -> Iterable[GemmConfig]:
        return planner.shortlist(task.problem, task.card)

    def neighbours(self, task: Task[Any], best: GemmConfig) -> Iterable[GemmConfig]:
        return planner.neighbours(task.problem, best)

    def result_labels(self, site: Site) -> Labels:
        return contraction_of(site).out

    def routing_count(self, params: dict[str, Any]) -> int:
        return sum(params["form"])

    def check_tangents(self, *tangents: Any, **params: Any) -> None:
        if any(type(x) is not ad.Zero for x in tangents[1:]):
            raise Obstacle("the weights are being differentiated")

    def batcher(self, params: dict[str, Any]) -> Callable[..., Any] | None:
        def batch(axis_data: Any, operands: Sequence[jax.Array], axes: Sequence[int | None]) -> Any:
            if any(axis is not None for axis in axes[1:]):
                raise Obstacle("the weights are mapped")
            x = batching.bdim_at_front(operands[0], axes[0], axis_data.size)
            return [x, *operands[1:]], params

        return None if params["form"].is_ragged else batch

    def fused_names(self, params: dict[str, Any]) -> tuple[str, str] | None:
        return params["request"].op, params["request"].op


QUANTIZED = define(Quantized())
