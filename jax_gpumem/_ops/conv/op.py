"""The record of a convolution, and of each of its gradients."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_gpumem._card import HOPPER, Card
from jax_gpumem._core.choice import Choice
from jax_gpumem._core.contraction import Side
from jax_gpumem._core.define import define
from jax_gpumem._core.kernel_op import Plan, Task
from jax_gpumem._core.op import Site
from jax_gpumem._core.request import Request
from jax_gpumem._errors import Obstacle
from jax_gpumem._gemm.op import GemmOp, numerics_for_policy
from jax_gpumem._gemm.product import run_fused
from jax_gpumem._ops.conv import planner, rewrite
from jax_gpumem._ops.conv.arrangement import ConvArrangement, arrange
from jax_gpumem._ops.conv.axes import conv_axes
from jax_gpumem._ops.conv.cuda import HopperConv
from jax_gpumem._ops.conv.primitive import Convolution, conv_p, operand_sides, xla_conv
from jax_gpumem._options import Implementation

# For each kind of result, what `explain` calls the image, the other operand and the result.
_NAMES = {
    Side.OUT: ("the input", "the filter", "the output"),
    Side.LHS: ("the output's cotangent", "the filter", "the input gradient"),
    Side.RHS: ("the input", "the output's cotangent", "the weight gradient"),
}


class Conv(GemmOp[ConvArrangement]):
    primitive = conv_p
    rewrites = rewrite.REWRITES
    axes = staticmethod(conv_axes)
    checked_like = "conv_general_dilated"

    def reference(self, *operands: jax.Array, request: Request, **params: Any) -> jax.Array:
        return xla_conv(*operands, **params)

    def as_jax_op(self, *types: Any, convolution: Convolution, **params: Any) -> Any:
        return lax.conv_general_dilated_p, types, numerics_for_policy(params) | vars(convolution)

    def check_while_tracing(self, site: Site) -> None:
        """A gradient is checked only at lowering, since it may go unused."""
        if site.params["result"] is Side.OUT:
            super().check_while_tracing(site)

    def choose(self, site: Site) -> Choice:
        choice, result = super().choose(site), site.params["result"]
        if result is Side.OUT:
            return choice
        return dataclasses.replace(choice, reason=f"for {_NAMES[result][-1]}, {choice.reason}")

    def admit(self, site: Site, card: Card) -> None:
        if card.compute_capability != HOPPER:
            raise Obstacle(
                f"the card is {card.arch}, and the convolution kernel needs Hopper (sm_90a)"
            )

    def problem(self, site: Site, implementation: Implementation) -> ConvArrangement | None:
        if implementation == "pallas":
            raise Obstacle("there is no Pallas kernel for convolutions")
        result = site.params["result"]
        sides, types = (*operand_sides(result), result), (*site.operands, *site.results)
        return arrange(site.params["convolution"], result, dict(zip(sides, types, strict=True)))

    def plan(self, task: Task[ConvArrangement]) -> Plan:
        site, _, problem, card = task
        (out,), priced = site.results, planner.plan(problem, site.request.config, card)
        kernel = HopperConv(problem, priced.config, card, parts=priced.parts)

        def function(first: jax.Array, second: jax.Array) -> jax.Array:
            side, image, other = Side.LHS, first, second
            if problem.result is Side.LHS:
                side, image, other = Side.OUT, second, first
            if problem.spreads:
                image = _spread(image, site.params["convolution"].dimension_numbers[side], problem)
            return run_fused(kernel, problem, problem.stored, out.shape, image, [other])[0]

        notes = f"; K is split into {priced.parts} parts" * (priced.parts > 1) + _copies(problem)
        return Plan(function, lambda: planner.why_it_beats_xla(problem), priced.config, notes)


def _spread(image: jax.Array, spec: tuple[int, ...], problem: ConvArrangement) -> jax.Array:
    gaps = {axis: sweep.spread - 1 for axis, sweep in zip(spec[2:], problem.sweeps, strict=True)}
    widths = [(0, 0, gaps.get(axis, 0)) for axis in range(image.ndim)]
    return lax.pad(image, jnp.zeros((), image.dtype), widths)


def _copies(problem: ConvArrangement) -> str:
    names = _NAMES[problem.result]
    copies = [f"{names[0]} is copied to put zeros between its pixels"] * problem.spreads
    for name, stack in zip(names, (problem.a, problem.b, problem.c), strict=True):
        if stack.transposed:
            copies.append(f"{name} is copied to reorder its axes")
        elif stack.padded:
            copies.append(f"{name} is copied to align its channels")
    return "".join(f"; {copy}" for copy in copies)


define(Conv())
