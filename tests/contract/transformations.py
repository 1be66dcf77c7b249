"""The table of transformations. Each takes a `Program` and gives another."""

import dataclasses
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_gpumem as gm
from tests.helpers import F32, integers


@dataclasses.dataclass(frozen=True)
class Program:
    function: Callable
    inputs: tuple
    differentiable: tuple[int, ...]
    """The positions of the inputs that have derivatives."""
    devices: list
    unit: int = 1
    """Each tangent and cotangent is this, its negative or zero."""
    is_eager: bool = False

    def replace(self, function, inputs=None, **changes):
        inputs = self.inputs if inputs is None else tuple(inputs)
        return dataclasses.replace(self, function=function, inputs=inputs, **changes)

    def draw(self, arrays):
        """A new input in the shape of each array."""
        seeds = itertools.count(len(self.inputs))
        return [
            integers(x.shape, x.dtype, next(seeds), 1) * x.dtype.type(self.unit) for x in arrays
        ]

    def results(self):
        return jax.tree.leaves(jax.eval_shape(self.function, *self.inputs))

    def of(self, positions, inputs):
        """The function, with all its inputs fixed but those at `positions`."""

        def function(*free):
            given = dict(zip(positions, free, strict=True))
            return self.function(*(given.get(i, x) for i, x in enumerate(inputs)))

        return function


def stacked(x, axis=0, count=2):
    """Its slices differ, but have the same elements, so indices and group sizes stay valid."""
    return np.stack([np.roll(x, i) for i in range(count)], axis)


def eager(p):
    return p.replace(p.function, is_eager=True)


def jvp(p):
    count, moving = len(p.inputs), p.differentiable

    def function(*xs):
        return jax.jvp(p.of(moving, xs[:count]), tuple(xs[i] for i in moving), xs[count:])

    return p.replace(function, [*p.inputs, *p.draw(p.inputs[i] for i in moving)])


def grad(p):
    """The results and the gradients. The cotangents are inputs, with derivatives of their own."""
    if not p.differentiable:
        return p
    count, cotangents = len(p.inputs), p.draw(p.results())

    def loss(*xs):
        results = p.function(*xs[:count])
        terms = zip(jax.tree.leaves(results), xs[count:], strict=True)
        return sum((y * g).astype(F32).sum() for y, g in terms), results

    return p.replace(
        jax.grad(loss, p.differentiable, has_aux=True),
        [*p.inputs, *cotangents],
        differentiable=(*p.differentiable, *range(count, count + len(cotangents))),
    )


def only_the_last_moves(p):
    """The tangents of the others are then symbolic zeros."""
    return p.replace(p.function, differentiable=p.differentiable[-1:])


def hessian(p):
    def loss(*xs):
        results = p.function(*xs)
        return (results**2).astype(F32).sum(), results

    return p.replace(jax.hessian(loss, has_aux=True))


def jacfwd(p):
    return p.replace(jax.jacfwd(p.function, p.differentiable))


def linear_transpose(p):
    """In the first input."""

    def function(*xs):
        *inputs, cotangent = xs
        return p.function(*inputs), jax.linear_transpose(p.of([0], inputs), xs[0])(cotangent)

    return p.replace(function, [*p.inputs, *p.draw(p.results())])


def vmap(p, positions, axis=0, count=2):
    """Over the inputs at `positions`, each along `axis` or as near to it as its rank allows."""
    axes = [min(axis, x.ndim) if i in positions else None for i, x in enumerate(p.inputs)]
    inputs = (x if a is None else stacked(x, a, count) for x, a in zip(p.inputs, axes, strict=True))
    return p.replace(jax.vmap(p.function, axes), inputs)


def together(programs):
    """One program that runs them all."""
    ends = [0, *itertools.accumulate(len(p.inputs) for p in programs)]

    def function(*xs):
        return [p.function(*xs[ends[i] : ends[i + 1]]) for i, p in enumerate(programs)]

    inputs = [x for p in programs for x in p.inputs]
    return programs[0].replace(function, inputs, differentiable=())


def everything(p):
    return range(len(p.inputs))


def last(p):
    return everything(p)[-1:]


def vmap_of_none(p):
    def function(*xs):
        return jax.vmap(lambda _: p.function(*xs))(jnp.arange(2))

    return p.replace(function)


def scan(p):
    """The first input is carried, the last is scanned over, and any others are constants."""

    def function(first, *others):
        def step(carry, sliced):
            return jnp.flip(carry), p.function(carry, *others[:-1], *sliced)

        return lax.scan(step, first, others[-1:], length=2)[1]

    first, *others = p.inputs
    return p.replace(function, [first, *others[:-1], *map(stacked, others[-1:])])


def checkpoint(p):
    """The gradient of `abs` needs the results again."""
    return p.replace(jax.checkpoint(lambda *xs: jax.tree.map(jnp.abs, p.function(*xs))))


def cond(p):
    def function(*xs):
        return lax.cond(xs[0].ravel()[0] > 0, p.function, lambda *xs: -p.function(*xs), *xs)

    return p.replace(function)


def shard_map(p, positions):
    """Each device has its own value of the inputs at `positions`, and all share the others."""

    def local(*xs):
        results = p.function(*(x[0] if i in positions else x for i, x in enumerate(xs)))
        return jax.tree.map(lambda y: y[None], results)

    specs = tuple(jax.P("x") if i in positions else jax.P() for i in everything(p))
    mesh = jax.sharding.Mesh(p.devices, "x")
    inputs = vmap(p, positions, count=mesh.size).inputs
    return p.replace(jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=jax.P("x")), inputs)


def export(p):
    def function(*xs):
        platform = "cpu" if p.devices[0].platform == "cpu" else "cuda"
        module = jax.export.export(
            jax.jit(p.function), platforms=[platform], disabled_checks=gm.EXPORT_DISABLED_CHECKS
        )(*p.inputs)
        return jax.export.deserialize(module.serialize()).call(*xs)

    return p.replace(function)


def whole_numbers(p):
    return [i for i, x in enumerate(p.inputs) if jnp.issubdtype(x.dtype, jnp.integer)]


# Every op promises these. Where it has derivatives, `grad` has them checked too.
BASIC = {
    "eager": eager,
    "jit": lambda p: p,
    "vmap of each input": lambda p: together([vmap(p, [i], i + 1) for i in everything(p)]),
    "vmap of all inputs": lambda p: vmap(grad(p), everything(grad(p)), axis=9),
    "scan": lambda p: grad(scan(p)),
    "checkpoint": lambda p: grad(checkpoint(p)),
    "shard_map": lambda p: grad(shard_map(p, [0])),
    "export": lambda p: export(grad(p)),
}
DERIVATIVES = {
    "jvp": jvp,
    "grad": grad,
    "eager grad": lambda p: eager(grad(p)),
    "second order": lambda p: grad(grad(p)),
    "grad of vmap": lambda p: grad(vmap(p, last(p))),
}
# These cost more, or suit only some ops, so an op asks for them by name.
FURTHER = {
    "linear_transpose": linear_transpose,
    "hessian": hessian,
    "cond": cond,
    "grad of the last input": lambda p: grad(only_the_last_moves(p)),
    "jacfwd of the last input": lambda p: jacfwd(only_the_last_moves(p)),
    "second order under checkpoint": lambda p: grad(grad(checkpoint(p))),
    "checkpoint in scan": lambda p: grad(scan(checkpoint(p))),
    "shard_map of the other inputs": lambda p: grad(shard_map(p, everything(p)[1:])),
    "shard_map of all inputs": lambda p: grad(shard_map(p, everything(p))),
    "vmap of no input": vmap_of_none,
    "vmap of the whole numbers": lambda p: vmap(p, whole_numbers(p)),
    "vmap of all inputs but one": lambda p: together(
        [vmap(p, {*everything(p)} - {i}, i) for i in everything(p)]
    ),
    "vmap of grad": lambda p: together([vmap(grad(p), [i], 2) for i in everything(p)]),
    "vmap of grad, over the other inputs": lambda p: vmap(grad(p), everything(p)[1:]),
    "nested vmap": lambda p: vmap(vmap(p, [0]), last(p), count=3),
}
TRANSFORMATIONS = BASIC | DERIVATIVES | FURTHER
TRANSFORMATIONS |= {
    f"eager {name}": lambda p, transform=transform: eager(transform(p))
    for name, transform in TRANSFORMATIONS.items()
    if "eager" not in name
}
