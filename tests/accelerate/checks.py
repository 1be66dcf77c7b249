"""Compares a function with its accelerated form, and counts our ops in that."""

import collections

import jax
import jax.numpy as jnp
import numpy as np

import jax_gpumem as gm
from jax_gpumem._core.calls import bodies_in
from tests.helpers import F32

# Or XLA's roundings would depend on what it happens to fuse.
EXACT = {"xla_allow_excess_precision": False}
if jax.__version_info__ < (0, 12):
    EXACT["xla_cpu_experimental_ynn_fusion_type"] = ""


def normal(*shape, dtype=F32, seed=0):
    return (np.random.default_rng([seed, *shape]).normal(size=shape) / 2).astype(dtype)


X, W, V, BIAS = normal(8, 16), normal(16, 16), normal(16, 16, seed=1), normal(16)
EXPERTS, SIZES = normal(3, 16, 16), np.array([3, 0, 5], np.int32)


def layer(x, w):
    return jnp.tanh(x @ w)


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for body in bodies_in(equation.params):
            yield from equations(body)


def ours_in(jaxpr):
    """How often each of our primitives occurs. A fused one is a "gate" if it has two products."""
    found = collections.Counter()
    for equation in equations(jaxpr):
        package, _, name = equation.primitive.name.partition("_")
        if package == "gpumem" and name == "fused_dot":
            found["fused" if equation.params["epilogue"].products == 1 else "gate"] += 1
        elif package == "gpumem":
            found[name] += 1
    return dict(found)


def ours(fn, *args, **kwargs):
    return ours_in(jax.jit(fn).trace(*args, **kwargs).jaxpr)


def assert_close(actual, expected, tolerance=1e-5):
    """The tolerance is a share of each array's largest element."""

    def check(x, y):
        assert jax.typeof(x) == jax.typeof(y)
        x, y = (np.asarray(z).astype(np.complex128) for z in (x, y))
        scale = np.abs(y[np.isfinite(y)]).max(initial=0)
        np.testing.assert_allclose(x, y, rtol=0, atol=tolerance * scale)

    jax.tree.map(check, actual, expected)


def compare(fn, *args, under=lambda fn: fn, tolerance=1e-5):
    """Checks `under(accelerate(fn))` against `under(fn)`, and returns our ops in it."""
    fast = jax.jit(under(gm.accelerate(fn)))
    assert_close(*side_by_side(fast, under(fn), *args), tolerance)
    return ours_in(fast.trace(*args).jaxpr)


def side_by_side(first, second, *args):
    """In one program, so that XLA compiles only once what the two have in common."""
    return jax.jit(lambda *args: (first(*args), second(*args)), compiler_options=EXACT)(*args)


def gradient(fn):
    """The value of a loss, and its gradient by each argument that is a float."""

    def loss(*args):
        return sum(jnp.sin(x.astype(F32)).sum() for x in jax.tree.leaves(fn(*args)))

    def function(*args):
        floats = [i for i, x in enumerate(args) if jnp.issubdtype(x.dtype, jnp.floating)]
        return jax.value_and_grad(loss, floats)(*args)

    return function


def mapped(axes):
    """`vmap` over two copies, one negated, of the arguments that have an axis."""

    def under(fn):
        def function(*arguments):
            pairs = zip(arguments, axes, strict=True)
            copies = (x if i is None else jnp.stack([x, -x], i) for x, i in pairs)
            return jax.vmap(fn, axes)(*copies)

        return function

    return under


def decisions(fn, *args):
    with gm.options(arch="sm_90a"):
        return gm.explain(gm.accelerate(fn), *args)
