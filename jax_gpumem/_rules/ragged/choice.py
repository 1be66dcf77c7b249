"""Chooses the implementation of one ragged product."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray

from jax_gpumem._card import HOPPER, Card
from jax_gpumem._cuda.gemm.ragged import HopperRaggedGemm
from jax_gpumem._errors import Obstacle
from jax_gpumem._gemm import config_rules, ragged_planner, support
from jax_gpumem._gemm.arrangement import Arrangement, Stack
from jax_gpumem._options import Implementation
from jax_gpumem._ragged import Form
from jax_gpumem._rules.choice import BY_NAME, Choice, Function, choose
from jax_gpumem._rules.dot_choice import describe_copies
from jax_gpumem._rules.lowering import Site
from jax_gpumem._rules.request import Request


def check_while_tracing(
    request: Request, arrays: Sequence[ShapedArray], form: Form, precision: Any
) -> None:
    """Refuses what no GPU could run, at the user's own line rather than at lowering."""
    if request.implementation in ("cuda", "pallas"):
        try:
            if problem := _arranged(request.implementation, arrays, form, precision):
                ragged_planner.complete(problem, form, request.config)
        except Obstacle as obstacle:
            request.allow_fallback(obstacle)


def choose_ragged(xla: Function, site: Site) -> Choice:
    admit, choose_kernel = functools.partial(_admit, site), functools.partial(_choose_kernel, site)
    meaning = functools.partial(xla, **site.params)
    return choose(site.request, site.target, meaning, admit, choose_kernel)


def _admit(site: Site, card: Card) -> None:
    if card.compute_capability != HOPPER:
        raise Obstacle(f"the card is {card.arch}, and the ragged kernel needs Hopper (sm_90a)")
    if site.request.implementation is None:
        raise Obstacle("the ragged kernel has never run on a GPU, so it is chosen only by name")


def _arranged(
    implementation: Implementation, arrays: Sequence[ShapedArray], form: Form, precision: Any
) -> Arrangement | None:
    """None if the product is empty, and needs no kernel."""
    if implementation == "pallas":
        raise Obstacle("there is no Pallas kernel for ragged products")
    lhs, rhs, group_sizes, out = arrays
    dtype = support.operand_dtype(lhs.dtype, rhs.dtype, out.dtype, precision)
    letters = "g" + form.value.partition("->")[0].replace(",", "")
    sizes = dict(zip(letters, (*group_sizes.shape, *lhs.shape, *rhs.shape), strict=True))
    if not all(isinstance(size, int) for size in sizes.values()):
        raise Obstacle("the shapes are symbolic")
    if 0 in sizes.values():
        return None
    problem = ragged_planner.arrange(form, sizes, dtype, out.dtype)
    stacks = {
        "the left operand": problem.a,
        "the right operand": problem.b,
        "the result": problem.c,
    }
    support.check_not_too_long({name: stack.shape for name, stack in stacks.items()})
    return problem


def _choose_kernel(site: Site, implementation: Implementation, card: Card) -> Choice:
    form, (out,) = site.params["form"], site.results
    problem = _arranged(implementation, (*site.operands, out), form, site.params["precision"])
    if problem is None:
        empty = "an empty product needs no kernel"
        return Choice(implementation, empty, lambda *_: jnp.zeros(out.shape, out.dtype))
    config = ragged_planner.complete(problem, form, site.request.config)
    config_rules.check(config, card)
    gemm = HopperRaggedGemm(problem, config, card, form=form)

    def function(lhs: jax.Array, rhs: jax.Array, sizes: jax.Array) -> jax.Array:
        (result,) = gemm.run(_as_stack(lhs, gemm.problem.a), _as_stack(rhs, gemm.problem.b), sizes)
        return lax.slice(result, (0,) * result.ndim, out.shape)

    return Choice(implementation, BY_NAME + describe_copies(problem), function, config)


def _as_stack(array: jax.Array, stack: Stack) -> jax.Array:
    array = (array.mT if stack.transposed else array).astype(stack.dtype)
    return jnp.pad(array, [(0, zeros) for zeros in stack.padding]) if stack.padded else array
