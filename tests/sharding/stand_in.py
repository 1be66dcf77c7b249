"""Runs the partitioned path on CPU devices, with XLA's op in the place of each local kernel.

The simulator and the interpreter are host callbacks, which XLA's partitioner cannot hold.
"""

import dataclasses

from jax_gpumem._card import HOPPER, Card
from jax_gpumem._core import lowering
from tests.simulator.in_jax import pretend_to_have


def stand_in_for_kernels(monkeypatch):
    """Returns a list, which gains the shapes of the operands of each kernel that is lowered."""
    launched, lower = [], lowering.whole

    def lower_with_stand_in(site):
        lowered = lower(site)
        if lowered.choice.implementation == "xla":
            return lowered
        request = dataclasses.replace(site.request, implementation="xla")
        in_xla = lower(dataclasses.replace(site, request=request)).rule

        def rule(ctx, *values):
            launched.append([x.shape for x in site.operands])
            return in_xla(ctx, *values)

        return lowered._replace(rule=rule)

    pretend_to_have(monkeypatch, Card(HOPPER))
    monkeypatch.setattr(lowering, "whole", lower_with_stand_in)
    return launched
