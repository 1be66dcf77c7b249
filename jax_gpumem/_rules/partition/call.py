"""One use of a primitive, as a function of shards."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive

from jax_gpumem._rules import lowering
from jax_gpumem._rules.choice import Choice
from jax_gpumem._rules.lowering import Site
from jax_gpumem._rules.memory_order import memory_order
from jax_gpumem._rules.partition.factors import Factors, describers
from jax_gpumem._rules.partition.layout import Layout
from jax_gpumem._rules.partition.shard import Rehearsal, Shard
from jax_gpumem._rules.request import Request


@dataclasses.dataclass(frozen=True)
class Call:
    """It holds nothing of the module or the thread that it came from, and may outlive both.

    Its operands cross into the shards as they lie in memory, and are transposed again there, where
    the kernel's lowering can see through that.
    """

    request: Request
    whole: Layout
    """Its factors take the operands in their memory orders."""
    orders: Sequence[tuple[int, ...]]

    @classmethod
    def at(cls, primitive: Primitive, site: Site) -> Self:
        factors = describers[primitive](*site.operands, **site.params)
        orders = [
            memory_order(site.values[x.source], tuple(range(len(x.labels))))
            for x in factors.operands
        ]
        stored = [
            x._replace(labels=[x.labels[axis] for axis in order])
            for x, order in zip(factors.operands, orders, strict=True)
        ]
        sizes = factors.sizes(site.operands, site.results)
        whole = Layout(dataclasses.replace(factors, operands=stored), sizes, mesh={}, split={})
        # Inside, the lowering may no longer be shown the devices.
        card = site.request.card if site.request.interpret else site.target.card
        return cls(dataclasses.replace(site.request, card=card), whole, orders)

    @property
    def factors(self) -> Factors:
        return self.whole.factors

    def on(self, mesh: Mapping[str, int]) -> Layout:
        return dataclasses.replace(self.whole, mesh=dict(mesh))

    def with_xla_s_freedom(self) -> Self:
        """For where it is too late to leave the whole op to XLA."""
        if self.request.implementation is not None:
            return self
        granules = {**self.factors.granules, **dict.fromkeys(self.factors.finer_in_xla, 1)}
        factors = dataclasses.replace(self.factors, granules=granules)
        return dataclasses.replace(self, whole=dataclasses.replace(self.whole, factors=factors))

    def stored(self, *operands: jax.Array) -> list[jax.Array]:
        """From the primitive's operands."""
        sources = (operands[x.source] for x in self.factors.operands)
        return list(map(lax.transpose, sources, self.orders))

    def run(self, layout: Layout, *stored: jax.Array) -> tuple[jax.Array, ...]:
        shard = Shard(layout)
        operands = (
            lax.transpose(shard.with_padding_zeroed(array, x.labels), np.argsort(order).tolist())
            for array, x, order in zip(stored, self.factors.operands, self.orders, strict=True)
        )
        return tuple(jax.tree.leaves(self.factors.local(shard, self.request, *operands)))

    def rehearse(self, site: Site, layout: Layout) -> tuple[Site, Choice]:
        """The op that each device would run, and the choice that its lowering would make."""
        layout = dataclasses.replace(layout, scattered={})
        shards = []
        for x, order in zip(self.factors.operands, self.orders, strict=True):
            shape = list(site.operands[x.source].shape)
            for axis, label in zip(order, x.labels, strict=True):
                shape[axis] = -(-shape[axis] // layout.count(layout.axes(label)))
            shards.append(ShapedArray(tuple(shape), site.operands[x.source].dtype))
        local = functools.partial(self.factors.local, Rehearsal(layout), self.request)
        jaxpr = jax.make_jaxpr(local)(*shards).jaxpr
        op: Any = next(x for x in jaxpr.eqns if x.primitive in lowering.choosers)

        sources = (site.values[x.source] for x in self.factors.operands)
        values: Any = dict(zip(map(id, jaxpr.invars), sources, strict=True))
        params = dict(op.params)
        local_site = Site(
            params.pop("request"),
            dataclasses.replace(site.target, partitioned=False),
            [x.aval for x in op.invars],
            [x.aval for x in op.outvars],
            [values.get(id(x)) for x in op.invars],
            params,
        )
        choice = lowering.choosers[op.primitive](local_site)
        if "epilogue" in site.params and "epilogue" not in params:
            reason = f"XLA runs the epilogue, because devices share the sum; {choice.reason}"
            choice = dataclasses.replace(choice, reason=reason)
        return local_site, choice
