"""What the ops share that merge a dense product and its neighbours into one launch."""

import contextlib
import functools

from jax_gpumem._card import HOPPER, Card
from jax_gpumem._core.choice import Function
from jax_gpumem._core.op import Site
from jax_gpumem._errors import Obstacle, UnsupportedError
from jax_gpumem._gemm.op import GemmOp
from jax_gpumem._ops.dense.op import DENSE


class MergedOp[Problem](GemmOp[Problem]):
    """One Hopper kernel where that is chosen, and otherwise the op's `checked_steps`."""

    as_jax_op = staticmethod(DENSE.as_jax_op)

    def check_while_tracing(self, site: Site) -> None:
        """Whatever keeps the steps from one launch leaves each to its own choice."""

    def expansion_at(self, site: Site) -> Function | None:
        with contextlib.suppress(UnsupportedError):
            if not site.target.partitioned and self.choose(site).implementation == "cuda":
                return None
        assert self.checked_steps is not None
        return functools.partial(self.checked_steps, request=site.request, **site.params)

    def signature(self, site: Site) -> str:
        return DENSE.signature(site)

    def admit(self, site: Site, card: Card) -> None:
        if card.compute_capability != HOPPER:
            raise Obstacle(f"the card is {card.arch}, and the kernel needs Hopper (sm_90a)")
