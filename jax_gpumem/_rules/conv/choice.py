"""Chooses the implementation of one convolution, or of one of its gradients."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax

from jax_gpumem._card import HOPPER, Card
from jax_gpumem._cuda.gemm.conv import HopperConv
from jax_gpumem._errors import Obstacle
from jax_gpumem._gemm import config_rules, conv_planner
from jax_gpumem._gemm.conv_arrangement import ConvArrangement
from jax_gpumem._gemm.product import run_fused
from jax_gpumem._options import Implementation
from jax_gpumem._ragged import Side
from jax_gpumem._rules import lowering
from jax_gpumem._rules.choice import BY_NAME, Choice, choose
from jax_gpumem._rules.conv.primitive import arranged, conv_p, xla_conv
from jax_gpumem._rules.lowering import Site

# By result: what `explain` calls the image, the other operand and the result.
_NAMES = {
    Side.OUT: ("the input", "the filter", "the output"),
    Side.LHS: ("the output's cotangent", "the filter", "the input gradient"),
    Side.RHS: ("the input", "the output's cotangent", "the weight gradient"),
}


def choose_conv(site: Site) -> Choice:
    xla, result = functools.partial(xla_conv, **site.params), site.params["result"]
    choice = choose(site.request, site.target, xla, _admit, functools.partial(_choose_kernel, site))
    if result is Side.OUT:
        return choice
    return dataclasses.replace(choice, reason=f"for {_NAMES[result][-1]}, {choice.reason}")


def _admit(card: Card) -> None:
    if card.compute_capability != HOPPER:
        raise Obstacle(f"the card is {card.arch}, and the convolution kernel needs Hopper (sm_90a)")


def _choose_kernel(site: Site, implementation: Implementation, card: Card) -> Choice:
    request, (out,) = site.request, site.results
    problem = arranged(implementation, site.operands, out, site.params)
    if problem is None:
        empty = "an empty convolution needs no kernel"
        return Choice(implementation, empty, lambda *_: jnp.zeros(out.shape, out.dtype))
    if request.config is not None:
        config_rules.check(request.config, card)  # Tracing may have assumed another card.
    plan, reason = conv_planner.plan(problem, request.config, card), BY_NAME
    if request.implementation is None:
        if request.config is None and (doubt := conv_planner.why_xla_may_be_faster(problem)):
            raise Obstacle(doubt)
        reason = "measured ahead of XLA on convolutions like this"
        reason = reason if request.config is None else "a config was given"
    reason += f"; K is split into {plan.parts} parts" * (plan.parts > 1) + _copies(problem)
    kernel = HopperConv(problem, plan.config, card, parts=plan.parts)

    def function(first: jax.Array, second: jax.Array) -> jax.Array:
        side, image, other = Side.LHS, first, second
        if problem.result is Side.LHS:
            side, image, other = Side.OUT, second, first
        if problem.spreads:
            image = _spread(image, site.params["convolution"].dimension_numbers[side], problem)
        launch = lambda a, b: [kernel(a, b)]  # noqa: E731
        return run_fused(launch, problem, problem.stored, image, [other], (), out.shape)[0]

    return Choice(implementation, reason, function, plan.config)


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


lowering.register(conv_p, choose_conv)
