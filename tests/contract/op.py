"""One row of the table of ops. Its inputs are so small that each result is exact."""

import dataclasses
from collections.abc import Callable, Collection
from functools import partial

import jax.numpy as jnp

import jax_gpumem as gm
from tests.contract.transformations import BASIC, DERIVATIVES, Program
from tests.helpers import BF16, integers

SMOOTH = (*BASIC, *DERIVATIVES)
LINEAR = (*SMOOTH, "linear_transpose")


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    name: str
    inputs: tuple
    call: Callable
    """It takes the inputs, and `implementation` by keyword."""
    reference: Callable
    transformations: Collection[str] = SMOOTH
    implementations: tuple = ("xla", "cuda")
    """Add None if "xla" never binds the op's own primitive, as it does not for fused ops."""
    differentiable: tuple[int, ...] | None = None
    """The positions of the inputs that have derivatives, if not those of all the floats."""
    unit: int = 1
    """The size of the tangents and cotangents for which it is exact."""
    tolerance: float = 0
    replaces: str = "dot_general|ragged_dot|convolution"
    """A pattern for the operations of XLA's that must be absent where a kernel is named."""

    def program(self, function, devices):
        floats = [i for i, x in enumerate(self.inputs) if jnp.issubdtype(x.dtype, jnp.floating)]
        differentiable = floats if self.differentiable is None else self.differentiable
        return Program(function, self.inputs, tuple(differentiable), devices, self.unit)


def signs(*shapes, dtype=BF16):
    return tuple(integers(shape, dtype, seed, bound=1) for seed, shape in enumerate(shapes))


def both(ours, theirs, *arguments, **keywords):
    """A call and its reference, with the same further arguments."""
    return (
        lambda *xs, f=f, **named: f(*xs, *arguments, **keywords, **named) for f in (ours, theirs)
    )


def written(formula, theirs):
    """A call and its reference, from a function of `ops` and the inputs."""

    def call(*xs, implementation):
        with gm.options(implementation=implementation):
            return formula(gm, *xs)

    return call, partial(formula, theirs)


WITH_PALLAS = "xla", "cuda", "pallas"
FUSED = "xla", None, "cuda"
