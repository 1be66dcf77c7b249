"""Each op under each transformation, against JAX's own."""

import functools
import itertools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_gpumem as gm
from tests.helpers import F32, assert_same, integers, launches_in, lower_for_hopper, on_cpu
from tests.movement.data import indices_around, reduced_at

JAX = types.SimpleNamespace(
    copy=jnp.copy,
    transpose=jnp.transpose,
    take=jnp.take,
    segment_sum=jax.ops.segment_sum,
    scatter_reduce=lambda x, i, u, op: getattr(x.at[i], op)(u),
)

# Functions of a table [6, 4], indices [6] and rows [6, 4].
OPS = {
    "copy": lambda ops, x, i, u: ops.copy(x),
    "transpose": lambda ops, x, i, u: ops.transpose(x.reshape(3, 2, 4), (2, 0, 1)),
    "take": lambda ops, x, i, u: ops.take(x, i, 0, fill_value=5),
    "take columns": lambda ops, x, i, u: ops.take(x, i.reshape(2, 3), 1, mode="wrap"),
    "segment_sum": lambda ops, x, i, u: ops.segment_sum(u, i, 5),
    "scatter add": lambda ops, x, i, u: ops.scatter_reduce(x, i, u, "add"),
    "scatter max": lambda ops, x, i, u: ops.scatter_reduce(x, i % 6, u, "max"),
}
each_op = pytest.mark.parametrize("name", OPS)


def pair(name, implementation):
    ours = {
        op: functools.partial(getattr(gm, op), implementation=implementation) for op in vars(JAX)
    }
    return (functools.partial(OPS[name], ops) for ops in (types.SimpleNamespace(**ours), JAX))


def arguments(*batch):
    table, rows = (integers((*batch, 6, 4), F32, seed, bound=2) for seed in range(2))
    return table, indices_around(6, (*batch, 6)), rows


def assert_close(actual, expected):
    """Three values that tie each get a third."""
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, atol=1e-5, strict=True), actual, expected
    )


def check(transform, name, implementation, args):
    ours, theirs = map(transform, pair(name, implementation))
    assert_close(jax.jit(ours)(*args), on_cpu(theirs, *args))


def gradient(f):
    return jax.grad(lambda x, i, u: (f(x, i, u) ** 2).sum(), (0, 2))


TRANSFORMS = {
    "grad": gradient,
    "jvp": lambda f: lambda x, i, u: jax.jvp(lambda x, u: f(x, i, u), (x, u), (u, x)),
    "grad of rows alone": lambda f: jax.grad(lambda *args: f(*args).sum(), 2),
    "grad of grad": lambda f: gradient(lambda *args: sum(gradient(f)(*args))),
    "hessian": lambda f: jax.hessian(lambda *args: (f(*args) ** 2).sum()),
    "remat in scan": lambda f: gradient(
        lambda x, i, u: jax.lax.map(lambda x: jax.checkpoint(f)(x, i, u), jnp.stack([x, u]))
    ),
}


@pytest.mark.slow
@each_op
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_derivatives(implementation, name, transform):
    check(TRANSFORMS[transform], name, implementation, arguments())


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["copy", "transpose"])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_batched_derivatives_on_pallas(name, transform):
    check(lambda f: jax.vmap(TRANSFORMS[transform](f)), name, "pallas", arguments(3))


@each_op
def test_vmap_over_each_choice_of_arguments(implementation, name):
    choices = [
        axes
        for axes in itertools.product((2, None), (0, None), (1, None))
        if any(axis is not None for axis in axes)
    ]

    def every_vmap(f):
        def run(*args):
            def placed(axes):
                return (
                    x[0] if a is None else jnp.moveaxis(x, 0, a)
                    for x, a in zip(args, axes, strict=True)
                )

            return [jax.vmap(f, axes)(*placed(axes)) for axes in choices]

        return run

    check(every_vmap, name, implementation, arguments(3))


@pytest.mark.slow
@each_op
@pytest.mark.parametrize("inner", [(0, 0, 0), (0, None, 0), (None, 0, None)], ids=str)
def test_gradient_of_nested_vmaps(implementation, name, inner):
    args = [x if axis == 0 else x[:, 0] for x, axis in zip(arguments(2, 3), inner, strict=True)]
    check(lambda f: gradient(jax.vmap(jax.vmap(f, inner))), name, implementation, args)
    args[1] = args[1][0]
    check(lambda f: jax.vmap(jax.vmap(f, inner), (0, None, 0)), name, implementation, args)


@pytest.mark.parametrize("op", ["and", "or", "xor"])
def test_bitwise_reductions_under_vmap_and_beside_a_gradient(implementation, op):
    tables, indices, rows = (x.astype(np.int32) for x in arguments(3))
    f = jax.vmap(functools.partial(gm.scatter_reduce, op=op, implementation=implementation))
    expected = np.stack([reduced_at(*args, op) for args in zip(tables, indices, rows, strict=True)])
    loss = jax.grad(lambda w, x: (w * f(x, indices, rows)).sum(), (0, 1), allow_int=True)
    assert_same(loss(np.ones(tables.shape, F32), tables)[0], expected.astype(F32))


@each_op
@pytest.mark.parametrize("specs", [(P(), P("d"), P("d")), (P("d"), P(), P())], ids=str)
def test_gradient_under_shard_map(implementation, name, specs):
    def sharded(f):
        mesh = jax.sharding.Mesh(jax.devices()[:2], "d")
        return gradient(jax.shard_map(f, mesh=mesh, in_specs=specs, out_specs=P("d")))

    copies = len(jax.devices()[:2])
    args = [
        np.concatenate(x) if spec else x[0]
        for x, spec in zip(arguments(copies), specs, strict=True)
    ]
    ours, theirs = (jax.jit(sharded(f)) for f in pair(name, implementation))
    assert_close(ours(*args), theirs(*args))


@pytest.mark.slow
@each_op
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("batch_spec", [P(), P("d")], ids=str)
def test_a_batch_on_a_mesh(name, kind, batch_spec):
    mesh = jax.make_mesh((2,), ("d",), (kind,), devices=jax.devices("cpu")[:2])
    ours, theirs = (jax.vmap(gradient(f)) for f in pair(name, None))
    expected = on_cpu(theirs, *arguments(4))
    with jax.set_mesh(mesh):
        assert_close(jax.jit(ours)(*jax.device_put(arguments(4), batch_spec)), expected)


@each_op
def test_a_named_kernel_runs_the_gradient_too(name):
    ours, _ = pair(name, "cuda")
    text = lower_for_hopper(gradient(ours), *arguments())
    assert launches_in(text) >= 2
    assert not [op for op in ("gather", "scatter", "transpose") if f"stablehlo.{op}" in text]
