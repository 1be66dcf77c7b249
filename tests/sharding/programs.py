"""Sharded uses of the ops. Several go into one program, which is quicker to compile."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_gpumem as gm
from tests.helpers import assert_same, on_cpu

AUTO, EXPLICIT = (AxisType.Auto,) * 2, (AxisType.Explicit,) * 2
MIXED = AxisType.Explicit, AxisType.Auto
BOTH = "x", "y"


class Layout(NamedTuple):
    lhs: P
    rhs: P
    out: P
    parts: tuple[int, int, int]
    """Into how many M, K and N are each cut."""


LAYOUTS = {
    "data": Layout(P(BOTH), P(), P(BOTH), (4, 1, 1)),
    "column": Layout(P(), P(None, BOTH), P(None, BOTH), (1, 1, 4)),
    "row": Layout(P(None, BOTH), P(BOTH), P(), (1, 4, 1)),
    "FSDP": Layout(P(BOTH), P(BOTH), P(BOTH), (4, 1, 1)),
    "FSDP, column": Layout(P("x"), P("x", "y"), P("x", "y"), (2, 1, 2)),
    "FSDP, row": Layout(P("x", "y"), P("y", "x"), P("x"), (2, 2, 1)),
    "row, scattered": Layout(P("x", "y"), P("y"), P(BOTH), (2, 2, 1)),
}


def mesh_of(types, devices=None):
    return Mesh(np.reshape(devices or jax.devices("cpu")[:4], (2, 2)), BOTH, types)


def typed(spec):
    """As an `out_sharding`: the part that is Explicit in the current mesh, if any axis is."""
    if not (explicit := jax.sharding.get_abstract_mesh().explicit_axes):
        return None
    entries = (x if isinstance(x, tuple) else (x,) for x in spec)
    return P(*(tuple(x for x in axes if x in explicit) or None for axes in entries))


class Case(NamedTuple):
    function: Callable[..., Any]
    arrays: Sequence[Any]
    specs: Sequence[P]
    out: P
    differentiated: int = 0
    """How many of the first arrays."""

    def run(self, arrays):
        count = self.differentiated
        if not count:
            return (self.function(*arrays),)
        out, pull_back = jax.vjp(lambda *xs: self.function(*xs, *arrays[count:]), *arrays[:count])
        return out, *pull_back(jnp.sign(out))


def program(cases, mesh, implementation):
    specs = ((x.out, *x.specs[: x.differentiated]) for x in cases)
    shardings = [tuple(NamedSharding(mesh, spec) for spec in own) for own in specs]
    return jax.jit(functools.partial(_run_all, cases, implementation), out_shardings=shardings)


def arguments(cases, mesh, place=jax.device_put):
    pairs = (zip(x.arrays, x.specs, strict=True) for x in cases)
    return [[place(array, NamedSharding(mesh, spec)) for array, spec in own] for own in pairs]


def check_values(cases, types, implementation="cuda", **options):
    """Against XLA on one device."""
    expected = on_cpu(functools.partial(_run_all, cases, "xla"), [x.arrays for x in cases])
    with jax.set_mesh(mesh := mesh_of(types)), gm.options(**options):
        assert_same(program(cases, mesh, implementation)(arguments(cases, mesh)), expected)


def _run_all(cases, implementation, arrays):
    with gm.options(implementation=implementation):
        return [case.run(own) for case, own in zip(cases, arrays, strict=True)]


def matmul(layout, x, w):
    def function(x, w):
        return gm.matmul(x, w, out_sharding=typed(layout.out))

    return Case(function, (x, w), layout[:2], layout.out, differentiated=2)


def dense_layer(layout, x, w, bias):
    def function(x, w, bias):
        epilogue = lambda sums: jax.nn.relu(sums + bias)  # noqa: E731
        return gm.fused_matmul(x, w, epilogue, out_sharding=typed(layout.out))

    specs = (*layout[:2], P(*layout.out[1:]))
    return Case(function, (x, w, bias), specs, layout.out, differentiated=3)


def gate(layout, x, w_gate, w_up):
    def function(*arrays):
        return gm.gated_matmul(*arrays, activation=jax.nn.relu, out_sharding=typed(layout.out))

    specs = layout.lhs, layout.rhs, layout.rhs
    return Case(function, (x, w_gate, w_up), specs, layout.out, differentiated=3)
