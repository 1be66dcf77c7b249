"""Meshes: of four CPU devices for XLA, and of the GPUs that there are for the kernels."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_gpumem as gm
from tests.helpers import (
    F32,
    assert_same,
    integers,
    launches_in,
    lower_for_hopper,
    needs_cuda_tools,
    on_cpu,
)

A, B = integers((32, 32), F32, seed=1), integers((32, 64), F32, seed=2)
# The partitions of the left operand, the right operand and the result.
LAYOUTS = {
    "data": (P("x", None), P(None, None), P("x", None)),
    "column": (P(None, None), P(None, "x"), P(None, "x")),
    "row": (P(None, "x"), P("x", None), P(None, None)),
}
each_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def make_mesh(axis_type, implementation="xla"):
    devices = jax.devices("cpu") if implementation == "xla" else jax.devices()
    devices = devices[: 4 if len(devices) >= 4 else 1]
    return jax.make_mesh((len(devices),), ("x",), (axis_type,), devices=devices)


def place(mesh, layout):
    return [jax.device_put(x, NamedSharding(mesh, p)) for x, p in zip((A, B), layout, strict=False)]


def with_gradients(mm):
    def run(a, b):
        out, pull_back = jax.vjp(mm, a, b)
        return out, pull_back(jnp.sign(out))

    return run


def under_shard_map(mm, mesh, layout, **keywords):
    def local(a, b):
        return lax.psum(mm(a, b), "x") if layout[1][0] else mm(a, b)

    return jax.shard_map(local, mesh=mesh, in_specs=layout[:2], out_specs=layout[2], **keywords)


@each_layout
@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map(implementation, layout, check_vma):
    mesh = make_mesh(AxisType.Auto, implementation)
    mm = functools.partial(gm.matmul, implementation=implementation)
    run = jax.jit(with_gradients(under_shard_map(mm, mesh, layout, check_vma=check_vma)))
    assert_same(run(*place(mesh, layout)), on_cpu(with_gradients(jnp.matmul), A, B))


@each_layout
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_jit_over_a_mesh(implementation, layout, axis_type):
    mesh = make_mesh(axis_type, implementation)
    out_sharding = layout[2] if axis_type == AxisType.Explicit else None
    expected = on_cpu(with_gradients(jnp.matmul), A, B)
    with jax.set_mesh(mesh):
        ours = functools.partial(
            gm.matmul, out_sharding=out_sharding, implementation=implementation
        )
        theirs = functools.partial(jnp.matmul, out_sharding=out_sharding)
        args = place(mesh, layout)
        assert_same(jax.jit(with_gradients(ours))(*args), expected)
        types = [jax.make_jaxpr(with_gradients(mm))(*args).out_avals for mm in (ours, theirs)]
    assert types[0] == types[1]


@pytest.mark.parametrize(
    "fn",
    [
        lambda ops, a, b: ops.einsum("mk,kn->nm", a, b, out_sharding=P(None, "x")),
        lambda ops, a, b: ops.einsum("mk,kn,jn->mj", a, b, b, out_sharding=P("x", None)),
        lambda ops, a, b: jax.vmap(lambda row: ops.matmul(row, b, out_sharding=P(None)))(a),
        lambda ops, a, b: jax.grad(lambda b: ops.matmul(a, b).sum())(
            jax.sharding.reshard(b, P(reduced={"x"}))
        ),
    ],
    ids=["transposed", "three operands", "vmap", "unreduced gradient"],
)
def test_explicit_shardings_follow_jax(fn):
    mesh = make_mesh(AxisType.Explicit)
    with jax.set_mesh(mesh):
        args = place(mesh, LAYOUTS["data"])
        results = [jax.jit(functools.partial(fn, ops))(*args) for ops in (gm, jnp)]
        assert jax.typeof(results[0]) == jax.typeof(results[1])
        assert_same(*(jax.sharding.reshard(result, P()) for result in results))


@needs_cuda_tools
@each_layout
def test_shard_map_launches_on_local_blocks(layout):
    mesh = make_mesh(AxisType.Auto)
    mm = functools.partial(gm.matmul, config=gm.GemmConfig())
    text = lower_for_hopper(with_gradients(under_shard_map(mm, mesh, layout)), *place(mesh, layout))
    assert launches_in(text) == 3
    assert "dot_general" not in text


@needs_cuda_tools
def test_named_kernel_reaches_every_product_of_a_sharded_einsum():
    def chain(a, b):
        return gm.einsum("mk,kn,jn->mj", a, b, b, out_sharding=P("x"), implementation="cuda")

    mesh = make_mesh(AxisType.Explicit)
    with jax.set_mesh(mesh):
        text = lower_for_hopper(chain, *place(mesh, LAYOUTS["data"]))
    # JAX makes the axes Auto for such a chain.
    assert text.count("@CustomSPMDPartitioning") == 2
    assert "dot_general" not in text
