"""What a product must provide to take an epilogue. The fused primitive carries this record."""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_gpumem._card import Card
from jax_gpumem._core.contraction import Labels
from jax_gpumem._core.kernel_op import Plan
from jax_gpumem._core.op import Site
from jax_gpumem._gemm.arrangement import Arrangement
from jax_gpumem._gemm.config import GemmConfig
from jax_gpumem._gemm.fusion import Fusion
from jax_gpumem._gemm.op import GemmOp
from jax_gpumem._options import Implementation


class ProductKernel(NamedTuple):
    run: Callable[..., list[jax.Array]]
    """Takes `lhs`, and lists of the `rhs`, the routing, and the epilogue's labelled operands."""
    problem: Arrangement
    """As the kernel takes it, which may spare a copy."""
    config: GemmConfig
    notes: str


class ProductOp[Problem: Arrangement](GemmOp[Problem]):
    """Its operands are `lhs`, `rhs` and then the *routing*, such as group sizes or scales.

    The `local` function of its `axes` takes the keyword `bind`, through which an epilogue is added.
    """

    @abc.abstractmethod
    def problem(
        self,
        site: Site,
        implementation: Implementation,
        stored_as: np.dtype | None = None,
        apart: Sequence[Labels] = (),
    ) -> Problem | None:
        """An epilogue's results are `stored_as` a dtype. Its operands have the axes `apart`."""

    @abc.abstractmethod
    def kernel(
        self,
        site: Site,
        implementation: Implementation,
        problem: Problem,
        card: Card,
        fusion: Fusion | None,
    ) -> ProductKernel: ...

    @abc.abstractmethod
    def why_default(
        self, site: Site, problem: Problem, config: GemmConfig, card: Card, fused: bool
    ) -> str:
        """As in `Plan`."""

    @abc.abstractmethod
    def result_labels(self, site: Site) -> Labels: ...

    @abc.abstractmethod
    def routing_count(self, params: dict[str, Any]) -> int: ...

    def plan(
        self, site: Site, implementation: Implementation, problem: Problem, card: Card
    ) -> Plan:
        kernel = self.kernel(site, implementation, problem, card, None)

        def function(lhs: jax.Array, rhs: jax.Array, *routing: jax.Array) -> jax.Array:
            return kernel.run(lhs, [rhs], routing, ())[0]

        planned: Any = kernel.problem
        why = functools.partial(self.why_default, site, planned, kernel.config, card, fused=False)
        return Plan(function, why, kernel.config, kernel.notes)

    def admit_fused(self, site: Site, card: Card) -> None:
        self.admit(site, card)

    def routing_among[T](self, arguments: Sequence[T], params: dict[str, Any]) -> Sequence[T]:
        return arguments[len(arguments) - self.routing_count(params) :]

    def multiply_each(
        self, lhs: jax.Array, rhs: Sequence[jax.Array], routing: Sequence[jax.Array], **params: Any
    ) -> list[jax.Array]:
        return [self.primitive.bind(lhs, x, *routing, **params) for x in rhs]

    def check_tangents(self, *tangents: Any, **params: Any) -> None:
        """Raises if one is given for an operand by which the product has no derivative."""

    def batcher(self, params: dict[str, Any]) -> Callable[..., Any] | None:
        """How `vmap` gives the product another axis, or None if it needs a launch for each slice.

        It takes JAX's axis data, the operands and their mapped axes. It returns new operands and
        parameters, for a result with the mapped axis first, or else raises an `Obstacle`. There
        may be several `rhs`.
        """
        return None

    def fused_names(self, params: dict[str, Any]) -> tuple[str, str] | None:
        """Its names with an epilogue and with a gate, if `accelerate` may add those."""
        return None
