"""What the choice of a fused kernel needs of each kind of product: dense, ragged and fp8."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_gpumem._card import Card
from jax_gpumem._contraction import Labels
from jax_gpumem._cuda import gemm as cuda_gemm
from jax_gpumem._gemm import support
from jax_gpumem._gemm.arrangement import Arrangement
from jax_gpumem._gemm.config import GemmConfig
from jax_gpumem._gemm.fusion import Fusion
from jax_gpumem._gemm.product import FusedKernel, run_fused
from jax_gpumem._options import Implementation
from jax_gpumem._rules import fp8, ragged
from jax_gpumem._rules.choice import Choice, check_measured
from jax_gpumem._rules.dot import xla_dot
from jax_gpumem._rules.dot_choice import (
    admit_with_tma,
    choose_dot,
    describe_copies,
    stored_product,
    why_by_default,
)
from jax_gpumem._rules.lowering import Site


class Planned(NamedTuple):
    run: Callable[..., list[jax.Array]]
    """Takes `lhs`, and lists of the `rhs`, the routing, and the operands with their labels."""
    config: GemmConfig
    copies: str


@dataclasses.dataclass(frozen=True)
class Dense:
    site: Site
    """That of one product alone."""

    @property
    def result_labels(self) -> Labels:
        return self.site.params["contraction"].out

    def admit(self, card: Card) -> None:
        if self.site.request.implementation == "pallas":
            support.check_card(card)
        support.check_card_for_cuda_gemm(card)
        if self.site.request.implementation is None:
            check_measured(card)

    def choose_alone(self) -> Choice:
        return choose_dot(xla_dot, self.site)

    def arranged(
        self, implementation: Implementation, dtype: np.dtype, apart: Sequence[Labels]
    ) -> Arrangement | None:
        problem = stored_product(self.site).arranged(implementation, dtype, apart)
        return problem.with_result_unpadded() if problem and implementation == "cuda" else problem

    def plan(
        self, implementation: Implementation, problem: Arrangement, fusion: Fusion, card: Card
    ) -> Planned:
        request, (out,) = self.site.request, self.site.results
        kernel: FusedKernel
        if implementation == "cuda":
            gemm = cuda_gemm.plan(problem, request.config, card, fusion)
            kernel, config = functools.partial(cuda_gemm.run_fused, gemm), gemm.config
        else:
            from jax_gpumem.pallas import _gemm as pallas  # Late: Pallas is slow to import.

            config = pallas.plan(problem, request.config, card, request.interpret, fusion)
            kernel = functools.partial(pallas.fused_gemm, problem, config, fusion)

        def run(lhs: jax.Array, rhs: Any, _routing: Any, operands: Any) -> list[jax.Array]:
            contraction = self.site.params["contraction"]
            return run_fused(kernel, problem, contraction, lhs, rhs, operands, out.shape)

        return Planned(run, config, describe_copies(problem))

    def why_by_default(self, problem: Arrangement, config: GemmConfig, card: Card) -> str:
        return why_by_default(self.site.request, problem, config, card, fused=True)


@dataclasses.dataclass(frozen=True)
class Ragged:
    site: Site

    @property
    def result_labels(self) -> Labels:
        return tuple(map(ord, self.site.params["form"].letters()[-1]))

    def admit(self, card: Card) -> None:
        admit_with_tma(self.site, card)

    def choose_alone(self) -> Choice:
        return ragged.choice.choose_ragged(self.site)

    def arranged(
        self, implementation: Implementation, dtype: np.dtype, _apart: Sequence[Labels]
    ) -> Arrangement | None:
        return ragged.choice.product_at(self.site).arranged(implementation, dtype)

    def plan(
        self, implementation: Implementation, problem: Any, fusion: Fusion, card: Card
    ) -> Planned:
        kernel = ragged.choice.plan_kernel(self.site, implementation, problem, card, fusion)
        return Planned(kernel.run, kernel.config, kernel.copies)

    def why_by_default(self, problem: Any, config: GemmConfig, card: Card) -> str:
        return ragged.choice.why_the_default_runs(self.site, problem, config, card)


@dataclasses.dataclass(frozen=True)
class Scaled:
    site: Site

    @property
    def result_labels(self) -> Labels:
        return fp8.choice.product_at(self.site).contraction.out

    def admit(self, card: Card) -> None:
        admit_with_tma(self.site, card)

    def choose_alone(self) -> Choice:
        return fp8.choice.choose_scaled(self.site)

    def arranged(
        self, implementation: Implementation, dtype: np.dtype, _apart: Sequence[Labels]
    ) -> Arrangement | None:
        return fp8.choice.arranged(self.site, implementation, dtype)

    def plan(self, _: Implementation, problem: Arrangement, fusion: Fusion, card: Card) -> Planned:
        gemm = fp8.choice.plan_kernel(self.site, problem, card, fusion)
        run = functools.partial(fp8.choice.product_at(self.site).run, gemm)
        return Planned(run, gemm.config, describe_copies(problem))

    def why_by_default(self, problem: Arrangement, config: GemmConfig, card: Card) -> str:
        return fp8.choice.why_the_default_runs(self.site, problem, config, card, fused=True)


Kind = Dense | Ragged | Scaled


def kind_of(site: Site) -> Kind:
    if "scaling" in site.params:
        return Scaled(site)
    return Ragged(site) if "form" in site.params else Dense(site)
