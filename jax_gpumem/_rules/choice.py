"""Chooses the implementation of one product."""

import dataclasses
import functools
import warnings

import jax

from jax_gpumem._contraction import Contraction
from jax_gpumem._cuda import hopper_tiling, launcher, nvrtc, planner, support
from jax_gpumem._cuda.arrangement import Arrangement
from jax_gpumem._cuda.card import HOPPER, Card
from jax_gpumem._cuda.config import GemmConfig
from jax_gpumem._errors import MissingComponent, Obstacle, UnsupportedError
from jax_gpumem._options import Implementation
from jax_gpumem._rules.product import Product
from jax_gpumem._rules.request import Request
from jax_gpumem._rules.target import Target


@dataclasses.dataclass(frozen=True)
class Choice:
    implementation: Implementation
    reason: str
    problem: Arrangement | None = None
    config: GemmConfig | None = None


def check_while_tracing(request: Request, product: Product) -> None:
    """Refuses what no GPU could run, at the user's own line rather than at lowering."""
    if request.implementation == "cuda":
        try:
            product.arranged(product.contraction)
        except Obstacle as obstacle:
            request.allow_fallback(obstacle)
    elif request.implementation is None:
        try:
            support.check_not_too_long(product.operand_shapes)
        except Obstacle as obstacle:
            # XLA's own GPU product overflows too, with an error that names nothing.
            if request.card or jax.default_backend() == "gpu":
                raise UnsupportedError(
                    f"{request.op} cannot run on a GPU: {obstacle}. Split that axis, or pass"
                    ' implementation="xla" to leave it to XLA.'
                ) from None


def choose(request: Request, product: Product, stored: Contraction, target: Target) -> Choice:
    """`stored` is the product's contraction with each operand's axes in their memory order."""
    if request.implementation == "xla":
        return Choice("xla", "asked for by name")
    try:
        return _choose_cuda(request, product, stored, target)
    except Obstacle as obstacle:
        request.allow_fallback(obstacle)
        if isinstance(obstacle, MissingComponent):
            _warn_once(str(obstacle))
        return Choice("xla", str(obstacle))


def _choose_cuda(request: Request, product: Product, stored: Contraction, target: Target) -> Choice:
    card = _hopper_card(target)
    launcher.require()
    nvrtc.version()
    problem = product.arranged(stored)
    named = request.implementation == "cuda"
    if problem is None:
        return Choice("cuda" if named else "xla", "an empty product needs no kernel")

    if named:
        reason = "asked for by name"
    elif target.partitioned:
        raise Obstacle("outside shard_map, the kernel would gather its operands on every device")
    elif request.config is not None:
        reason = "a config was given"
    elif slower := planner.why_xla_is_faster(problem, card):
        raise Obstacle(slower)
    else:
        reason = "measured level with XLA, or ahead, on products like this"
    config = request.config or planner.choose_config(problem, card)
    return Choice("cuda", reason + _copies(problem), problem, hopper_tiling.with_stages(config))


def _hopper_card(target: Target) -> Card:
    if target.platform != "cuda":
        raise Obstacle(f"the platform is {target.platform}, and the kernel needs an NVIDIA GPU")
    if target.card is None:
        raise Obstacle(
            'there is no one kind of GPU to compile for; name one with options(arch="sm_90a")'
        )
    if target.card.compute_capability != HOPPER:
        raise Obstacle(f"the card is {target.card.arch}, and the kernel needs Hopper (sm_90a)")
    return target.card


def _copies(problem: Arrangement) -> str:
    lhs, rhs = (problem.b, problem.a) if problem.swapped else (problem.a, problem.b)
    stacks = {"the left operand": lhs, "the right operand": rhs, "the result": problem.c}
    return "".join(
        f"; {name} is copied to {'transpose it' if stack.transposed else 'align its rows'}"
        for name, stack in stacks.items()
        if stack.copied
    )


@functools.cache
def _warn_once(fault: str) -> None:
    warnings.warn(f"{fault}. Until then, jax_gpumem's ops run on XLA.", stacklevel=2)
