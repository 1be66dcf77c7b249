"""The record of the op that routes rows. XLA runs it, as a gather that it can fuse."""

from typing import Any

from jax_gpumem._core.define import define
from jax_gpumem._core.op import Op
from jax_gpumem._ops.ragged.routing.primitive import in_xla, route_p
from jax_gpumem._ops.ragged.routing.rewrite import REWRITES


class _Route(Op):
    primitive = route_p
    expansion = checked_steps = staticmethod(in_xla)
    rewrites = REWRITES

    def is_a_gather(self, params: dict[str, Any]) -> bool:
        return not params["adds"]


define(_Route())
