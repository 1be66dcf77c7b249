"""The simulator as JAX sees it. The contract suite runs each op and transformation in it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_gpumem as gm
from jax_gpumem._cuda import compiler
from jax_gpumem._cuda.launch import Dimension, Launch, Pointer
from tests.helpers import assert_same, integers, launches_in, needs_cuda_tools, on_cpu

pytestmark = needs_cuda_tools

COPY = """__global__ void copy(const void* from, void* to) {
  static_cast<char*>(to)[threadIdx.x] = static_cast<const char*>(from)[threadIdx.x];
}"""
X = np.arange(32, dtype=np.float32).reshape(4, 8)


def copy(x, out=None, size=None):
    return gm.cuda_kernel(COPY, out_shape=out or x, grid=1, block=size or x.nbytes)(x)


def test_interpreted_and_real_programs_are_cached_apart():
    def launches(function, interpret):
        with gm.options(arch="sm_90a", interpret=interpret):
            traced = function.trace(X)
        # The options at tracing count, and not those at lowering.
        with gm.options(interpret=not interpret):
            lowered = traced.lower(lowering_platforms=None if interpret else ("cuda",))
        return launches_in(lowered.as_text())

    for function in (jax.jit(copy), jax.jit(lambda x: gm.copy(x, implementation="cuda"))):
        assert [launches(function, x) for x in (False, True, False)] == [1, 0, 1]
        with gm.options(interpret=True):
            assert_same(on_cpu(function, X), X)
        with pytest.raises(gm.UnsupportedError, match=r"GPU or options\(interpret=True\)"):
            on_cpu(function, X)


def test_an_op_that_names_no_implementation_is_not_interpreted(interpreted):
    a = integers((8, 8))
    (default,), (named,) = (
        gm.explain(lambda a, x=x: gm.matmul(a, a, implementation=x), a) for x in (None, "cuda")
    )
    assert "interpreted" not in default.reason
    assert "interpreted" in named.reason


@pytest.mark.parametrize(("arch", "number"), [(None, 900), ("sm_80", 800)])
def test_arch_picks_the_card(arch, number):
    source = "__global__ void f(int* out) { *out = __CUDA_ARCH__; }"
    with gm.options(arch=arch, interpret=True):
        assert gm.cuda_kernel(source, out_shape=np.int32([0]), grid=1, block=1)() == number


@pytest.mark.parametrize("dtype", [np.float64, np.uint64, np.complex128])
def test_64_bits_survive_when_only_this_thread_enables_them(interpreted, dtype):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "d")
    x = (np.arange(4) + 2**40 + 1).astype(dtype)
    with jax.enable_x64(True):
        assert_same(
            jax.jit(jax.shard_map(copy, mesh=mesh, in_specs=P("d"), out_specs=P("d")))(x), x
        )


def test_a_sharded_operand_is_gathered(interpreted):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "d")
    assert_same(jax.jit(copy)(jax.device_put(X, jax.NamedSharding(mesh, P("d")))), X)


def test_narrow_elements_are_packed_as_on_a_card(interpreted):
    nibbles, packed = np.array([1, -2, 3, 7], jnp.int4), np.uint8([0xE1, 0x73])
    assert_same(copy(nibbles, jax.typeof(packed), size=2), packed)
    assert_same(copy(packed, jax.typeof(nibbles), size=2), nibbles)


def test_a_workspace_and_a_dimension(interpreted):
    source = """extern "C" __global__ void f(const float* x, int rows, float* out, float* scratch) {
      scratch[threadIdx.x] = rows * x[threadIdx.x];
      __syncthreads();
      out[threadIdx.x] = scratch[31 - threadIdx.x];
    }"""
    compiled = compiler.compile_cached("f", source, "sm_90a")
    launch = Launch(
        cubin=compiled.cubin,
        compiled=compiled,
        kernel="f",
        parameters=(Pointer(0), Dimension(0, 0), Pointer(1), Pointer(2)),
        grid=(1, 1, 1),
        block=(32, 1, 1),
    )
    like = jax.ShapeDtypeStruct(X.shape, X.dtype)
    assert_same(jax.jit(lambda x: launch([x], [like], workspace_bytes=128))(X), [4 * X[::-1, ::-1]])
