"""The choice of implementation, as far as it is the same for every op."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Literal

import jax

from jax_gpumem._card import HOPPER, Card
from jax_gpumem._cuda import launcher, versions
from jax_gpumem._errors import MissingComponent, Obstacle
from jax_gpumem._gemm.config import GemmConfig
from jax_gpumem._options import Implementation, Options, exactly
from jax_gpumem._rules.request import Request
from jax_gpumem._rules.target import Target

BY_NAME = "asked for by name"
# Takes a primitive's operands, and returns its results.
Function = Callable[..., jax.Array | list[jax.Array]]


@dataclasses.dataclass(frozen=True)
class Choice:
    implementation: Implementation
    reason: str
    function: Function
    """Nothing is compiled until it is traced."""
    config: GemmConfig | None = None
    keeps_types: bool = False
    """Whether `function` launches its kernels only through primitives, which see to shardings."""


# Plans a kernel for a card, or raises an `Obstacle` to leave the op to XLA.
KernelChooser = Callable[[Literal["cuda", "pallas"], Card], Choice]


def choose(
    request: Request,
    target: Target,
    xla: Function,
    admit: Callable[[Card], None],
    choose_kernel: KernelChooser,
) -> Choice:
    """`admit` raises an `Obstacle` for a card on which no kernel is to be considered."""
    if request.implementation == "xla":
        return Choice("xla", BY_NAME, xla)
    try:
        card = _card(request, target)
        admit(card)
        choice = _choose_kernel(request, card, choose_kernel)
    except Obstacle as obstacle:
        request.allow_fallback(obstacle)
        return Choice("xla", str(obstacle), xla)

    def for_this_card(*operands: jax.Array) -> jax.Array | list[jax.Array]:
        with exactly(Options(card, request.interpret)):
            return choice.function(*operands)

    reason = choice.reason + ("; it is interpreted on the CPU" if request.interpret else "")
    return dataclasses.replace(choice, function=for_this_card, reason=reason)


def _card(request: Request, target: Target) -> Card:
    if request.interpret:
        return request.card or Card(HOPPER)
    if request.implementation == "pallas" and target.platform != "cuda":
        raise Obstacle(
            f"the platform is {target.platform}, and the kernel needs an NVIDIA GPU or"
            " options(interpret=True)"
        )
    return card_to_compile_for(target)


def _choose_kernel(request: Request, card: Card, choose_kernel: KernelChooser) -> Choice:
    if request.implementation == "pallas":
        return choose_kernel("pallas", card)
    try:
        require_components(card)
    except MissingComponent as missing:
        request.allow_fallback(missing)
        _warn_once(str(missing))
        try:
            return dataclasses.replace(choose_kernel("pallas", card), reason=str(missing))
        except Obstacle as obstacle:
            raise Obstacle(f"{missing}. As for Pallas, {obstacle}") from None
    return choose_kernel("cuda", card)


def card_to_compile_for(target: Target) -> Card:
    if target.platform != "cuda":
        raise Obstacle(f"the platform is {target.platform}, and the kernel needs an NVIDIA GPU")
    if target.card is None:
        raise Obstacle(
            'there is no one kind of GPU to compile for; name one with options(arch="sm_90a")'
        )
    return target.card


def require_components(card: Card | None = None) -> None:
    """Raises `MissingComponent` unless CUDA kernels can run on `card`, by default the first."""
    launcher.require()
    versions.require_for(card or Card.present())


def check_measured(card: Card, way_out: str = "by name") -> None:
    if card.compute_capability != HOPPER:
        raise Obstacle(
            f"the kernels have never run on {card.arch}, so they are chosen only {way_out}"
        )


@functools.cache
def _warn_once(fault: str) -> None:
    warnings.warn(f"{fault}. Until then, jax_gpumem's ops run on Pallas or XLA.", stacklevel=2)
