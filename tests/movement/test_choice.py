"""Errors, and which implementation runs."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_gpumem as gm
from tests.helpers import (
    BF16,
    F32,
    assert_same,
    launches_in,
    lower_for_hopper,
    needs_cuda_tools,
    on_cpu,
    spec,
)

X, IDS = np.ones((4, 8), F32), np.arange(4, dtype=np.int32)
CALLS = {
    "copy": lambda x, i, **kw: gm.copy(x, **kw),
    "transpose": lambda x, i, **kw: gm.transpose(x, **kw),
    "take": lambda x, i, **kw: gm.take(x, i, 0, **kw),
    "segment_sum": lambda x, i, **kw: gm.segment_sum(x, i, 3, **kw),
    "scatter_reduce": lambda x, i, **kw: gm.scatter_reduce(x, i, x, "add", **kw),
}
each_op = pytest.mark.parametrize("op", CALLS)


def named(op, implementation="cuda"):
    return functools.partial(CALLS[op], implementation=implementation)


@pytest.mark.parametrize(
    ("ours", "theirs", "args"),
    [
        (gm.copy, jnp.copy, ([1, 2],)),
        (gm.copy, jnp.copy, (X, "F")),
        (gm.transpose, jnp.transpose, (X, (0, 0))),
        (gm.transpose, jnp.transpose, (X, (0, 2))),
        (gm.transpose, jnp.transpose, (X, (0,))),
        (gm.take, jnp.take, (X, IDS, 2)),
        (gm.take, jnp.take, (X, [0, 1])),
        (gm.take, jnp.take, (X, X)),
        (gm.take, jnp.take, (X, IDS, 0, None, "raise")),
        (gm.take, jnp.take, (X, IDS, 0, None, "nearest")),
        (gm.take, jnp.take, (X, IDS, 0, 1)),
        (gm.take, jnp.take, (X[:0], IDS, 0)),
        (gm.segment_sum, jax.ops.segment_sum, (X, IDS[:3], 3)),
        (gm.segment_sum, jax.ops.segment_sum, (X, IDS, -1)),
        (gm.segment_sum, jax.ops.segment_sum, (X > 0, IDS, 3)),
        (gm.segment_sum, jax.ops.segment_sum, ([0, 1, 2, 3], IDS, 3)),
    ],
)
def test_errors_are_jax_s(ours, theirs, args):
    with pytest.raises((TypeError, ValueError, IndexError, NotImplementedError)) as expected:
        theirs(*args)
    with pytest.raises(expected.type, match=re.escape(str(expected.value)[:25])):
        ours(*args)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: gm.scatter_reduce(X, IDS, X, "mul"), ValueError, "op must be one of .* got 'mul'"),
        (lambda: gm.scatter_reduce(X, IDS, X, "xor"), TypeError, "booleans; got float32"),
        (lambda: gm.scatter_reduce(X, IDS > 0, X, "add"), TypeError, "integers for indices; got b"),
        (lambda: gm.scatter_reduce(X, [0], X, "add"), TypeError, "array for indices; got list"),
        (
            lambda: gm.scatter_reduce(X, IDS, X.T, "add"),
            ValueError,
            r"must broadcast to .*\(4, 8\); got \(8, 4\)",
        ),
        (lambda: gm.segment_sum(X, X[:, 0], 3), TypeError, "integers for segment_ids; got float32"),
        (lambda: jax.jit(gm.segment_sum)(X, IDS), jax.errors.ConcretizationTypeError, "num_segm"),
        (lambda: gm.copy(X, implementation="tma"), ValueError, "implementation must be"),
    ],
)
def test_our_own_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


@each_op
def test_a_named_kernel_never_falls_back(op):
    with pytest.raises(gm.UnsupportedError, match=f"{op} cannot run .* the platform is cpu"):
        on_cpu(named(op), X, IDS)
    cause = "the platform is cpu" if op in ("copy", "transpose") else "no Pallas kernel"
    with pytest.raises(gm.UnsupportedError, match=cause):
        on_cpu(named(op, "pallas"), X, IDS)


@needs_cuda_tools
@each_op
def test_explain_and_export(op):
    with gm.options(arch="sm_90a"):
        (entry,) = gm.explain(named(op), X, IDS)
        exported = jax.export.export(
            jax.jit(named(op)), platforms=["cuda"], disabled_checks=gm.EXPORT_DISABLED_CHECKS
        )(X, IDS)
    assert (entry.op, entry.implementation) == (op, "cuda")
    assert launches_in(exported.mlir_module()) >= 1


@needs_cuda_tools
@pytest.mark.parametrize(
    ("op", "shape", "dtype", "implementation", "reason"),
    [
        ("copy", (2**14, 2**14), BF16, "xla", "can fuse"),
        ("transpose", (2**14, 2**14), BF16, "cuda", "measured"),
        ("transpose", (15000, 17004), BF16, "cuda", "measured"),
        ("transpose", (2**14, 2**14 + 1), BF16, "xla", "multiple of 8 bytes"),
        ("transpose", (2**10, 2**10), BF16, "xla", "below 256 MiB"),
        ("take", (2**20, 128), BF16, "cuda", "measured"),
        ("take", (2**20, 1001), BF16, "xla", "aligned"),
        ("take", (2**10, 128), BF16, "xla", "below 64 MiB"),
        ("segment_sum", (4, 3), F32, "cuda", "from run to run"),
        ("segment_sum", (4, 128), np.int32, "xla", "below 64 MiB"),
        ("segment_sum", (2**20, 128), np.int32, "cuda", "measured"),
        ("scatter_reduce", (4, 8), BF16, "cuda", "from run to run"),
        ("scatter_reduce", (2**20, 128), F32, "xla", "skewed"),
        ("scatter_reduce", (2**20, 128), np.int32, "cuda", "measured"),
    ],
)
def test_the_default(op, shape, dtype, implementation, reason):
    with gm.options(arch="sm_90a"):
        (entry,) = gm.explain(CALLS[op], spec(*shape, dtype=dtype), spec(shape[0], dtype=np.int32))
    assert entry.implementation == implementation
    assert reason in entry.reason


@needs_cuda_tools
def test_the_default_hands_a_sharded_sum_to_xla_s_partitioner():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "d")
    x, ids = jax.device_put((X, IDS), jax.NamedSharding(mesh, P("d")))
    assert "@CustomSPMDPartitioning" in lower_for_hopper(CALLS["segment_sum"], x, ids)


@needs_cuda_tools
@pytest.mark.parametrize(
    ("op", "dtype", "width", "remark"),
    [
        ("add", F32, 8, "it uses bulk reductions"),
        ("xor", np.uint8, 16, "it uses bulk reductions"),
        ("add", F32, 7, "rows are not a multiple of 16 bytes"),
        ("add", BF16, 8, "would round each partial sum"),
        ("max", F32, 8, "compares floats as JAX does"),
        ("min", np.int16, 8, "narrow integers"),
    ],
)
def test_explain_says_how_a_scatter_runs(op, dtype, width, remark):
    x = spec(4, width, dtype=dtype)
    with gm.options(arch="sm_90a", implementation="cuda"):
        (entry,) = gm.explain(functools.partial(gm.scatter_reduce, op=op), x, IDS, x)
    assert remark in entry.reason


@each_op
def test_symbolic_shapes_are_left_to_xla(op):
    (n,) = jax.export.symbolic_shape("n")
    types = spec(n, 8, dtype=F32), spec(n, dtype=np.int32)
    assert_same(jax.export.export(jax.jit(CALLS[op]))(*types).call(X, IDS), CALLS[op](X, IDS))
    with pytest.raises(gm.UnsupportedError, match="is symbolic"):
        jax.eval_shape(named(op), *types)


@pytest.mark.parametrize("op", ["copy", "transpose", "take"])
def test_elements_that_are_not_bytes_are_left_to_xla(op):
    theirs = {"copy": jnp.copy, "transpose": jnp.transpose, "take": lambda x: x[IDS]}[op]
    nibbles, keys = (
        jnp.arange(8).reshape(4, 2).astype(jnp.int4),
        jax.random.split(jax.random.key(0), (4, 2)),
    )
    for x in (nibbles, keys):
        assert (CALLS[op](x, IDS) == theirs(x)).all()
        with pytest.raises(gm.UnsupportedError, match="not plain whole bytes"):
            named(op)(x, IDS)


def test_what_the_reductions_refuse_while_tracing():
    with pytest.raises(gm.UnsupportedError, match='no "add" for float8_e4m3fn'):
        jax.eval_shape(named("segment_sum"), spec(4, 8, dtype=jnp.float8_e4m3fn), IDS)
    with pytest.raises(gm.UnsupportedError, match="2147483648 indices"):
        jax.eval_shape(named("segment_sum"), spec(2**31), spec(2**31, dtype=np.int32))


def test_explicit_shardings_follow_jax():
    with jax.set_mesh(jax.make_mesh((2,), ("d",), devices=jax.devices("cpu")[:2])):
        x, ids = jax.device_put((X.astype(BF16), IDS), P("d"))
        result = gm.segment_sum(x, ids, 4, out_sharding=P("d"))
        assert result.sharding.spec == P("d", None)
        assert_same(result, X.astype(BF16))
        assert gm.transpose(x).sharding.spec == P(None, "d")
        with pytest.raises(gm.UnsupportedError, match="only XLA implements this out_sharding"):
            gm.segment_sum(x, ids, 4, out_sharding=P(unreduced={"d"}), implementation="cuda")


def test_buckets_of_a_symbolic_size():
    (n,) = jax.export.symbolic_shape("n")
    f = jax.jit(functools.partial(gm.segment_sum, num_segments=3, bucket_size=3))
    exported = jax.export.export(f)(spec(n, 8, dtype=F32), spec(n, dtype=np.int32))
    assert_same(exported.call(X, IDS), X[:3])


@each_op
def test_numpy_arguments_with_jit_disabled(op):
    expected = CALLS[op](X, IDS)
    with jax.disable_jit():
        assert_same(CALLS[op](X, IDS), expected)
        assert gm.scatter_reduce(IDS, 1, 5, "add")[1] == gm.take(6, 0)


def test_weak_types_are_jax_s():
    weak = jnp.broadcast_to(2.0, (4, 8))
    theirs = jnp.copy(weak), weak.T, jnp.take(weak, IDS, 0), jax.ops.segment_sum(weak, IDS, 3)
    for op, expected in zip(CALLS, (*theirs, weak.at[IDS].add(weak)), strict=True):
        assert jax.typeof(CALLS[op](weak, IDS)) == jax.typeof(expected)


@needs_cuda_tools
def test_narrow_indices_can_be_clipped_to_an_axis_past_2_to_the_31(x64):
    take = functools.partial(gm.take, mode="clip", implementation="cuda")
    assert launches_in(lower_for_hopper(take, spec(2**32), IDS)) == 1
