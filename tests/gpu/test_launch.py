"""The launcher against the real driver, with kernels other than the GEMM."""

import dataclasses

import jax
import numpy as np
import pytest
from jax.experimental import serialize_executable

import jax_gpumem as gm
from jax_gpumem._cuda import compiler
from jax_gpumem._cuda.launch import Dimension, Launch, Pointer, TiledTensorMap, uint32
from tests.helpers import assert_same, exact_einsum, integers, spec

pytestmark = pytest.mark.gpu

SOURCE = """
#include "gpumem/cluster.cuh"
#include "gpumem/fence.cuh"
#include "gpumem/bulk_group.cuh"
#include "gpumem/tensor_copy.cuh"
using namespace gpumem;

extern "C" __global__ void reverse(int* data, int* workspace, int size, int offset) {
  workspace[threadIdx.x] = data[threadIdx.x];
  __syncthreads();
  data[threadIdx.x] = workspace[size - 1 - threadIdx.x] + offset;
}

extern "C" __global__ void ranks(int* out) { out[blockIdx.x] = block_rank_in_cluster(); }

// Each CTA moves one 8 x 16 box, from index blockIdx.x of one tensor's third axis to the other's.
extern "C" __global__ void move_boxes(const __grid_constant__ TensorMap from,
                                      const __grid_constant__ TensorMap to) {
  struct Shared {
    int box[8][16];
    Mbarrier arrived;
  };
  Shared& shared = *external_memory<Shared>();
  const i32 coords[] = {0, 0, static_cast<i32>(blockIdx.x)};
  shared.arrived.init(1);
  fence_async_view_proxy();
  shared.arrived.arrive_and_expect_bytes(sizeof(shared.box));
  cp_async_bulk_tensor_shared_cluster_global<CacheEviction::EVICT_FIRST>(
      shared.box, from, shared.arrived, coords);
  shared.arrived.wait(0);
  cp_async_bulk_tensor_global_shared_cta<CacheEviction::EVICT_LAST>(shared.box, to, coords);
  cp_async_bulk_commit_group();
  cp_async_bulk_wait_group_read<0>();
}
"""


def launch_of(kernel, *parameters, grid=1, block=1, **keywords):
    return Launch(
        cubin=compiler.compile_cached("launch_tests", SOURCE, "sm_90a").cubin,
        kernel=kernel,
        parameters=parameters,
        grid=(grid, 1, 1),
        block=(block, 1, 1),
        **keywords,
    )


def test_aliasing_workspace_and_scalars():
    launch = launch_of("reverse", Pointer(1), Pointer(2), Dimension(0, 0), uint32(7), block=100)
    data = jax.numpy.arange(100, dtype=np.int32)
    (result,) = jax.jit(lambda x: launch([x], [x], workspace_bytes=400, aliases={0: 0}))(data)
    assert_same(result, np.arange(100, dtype=np.int32)[::-1] + 7)
    assert_same(data, np.arange(100, dtype=np.int32))


@pytest.mark.parametrize("graphs", ["", "FUSION,CUSTOM_CALL,WHILE,CONDITIONAL"])
def test_kernels_are_prepared_in_loops_branches_graphs_and_deserialised_programs(graphs):
    """Each call asks for an amount of shared memory of its own, so none prepares for another."""

    def reverse(place, x):
        parameters = Pointer(1), Pointer(2), Dimension(0, 0), uint32(1)
        launch = launch_of("reverse", *parameters, block=100, shared_bytes=place + 4 * bool(graphs))
        return launch([x], [x], workspace_bytes=400, aliases={0: 0})[0]

    def program(x):
        x = jax.lax.fori_loop(0, 3, lambda _, x: reverse(2, x), reverse(1, x))
        return jax.lax.cond(x[0] == 4, lambda x: reverse(3, x), lambda x: -x, x)

    data = np.arange(100, dtype=np.int32)
    options = {"xla_gpu_enable_command_buffer": graphs, "xla_gpu_graph_min_graph_size": 1}
    compiled = jax.jit(program).lower(data).compile(options)
    loaded = serialize_executable.deserialize_and_load(
        *serialize_executable.serialize(compiled), execution_devices=jax.devices()[:1]
    )
    for run in [loaded] * 3 + [compiled] * 3:
        assert_same(run(data), data[::-1] + 5)


@pytest.mark.parametrize("size", [1, 4, 16])
def test_clusters(size):
    launch = launch_of("ranks", Pointer(0), grid=32, cluster=(size, 1, 1))
    assert_same(launch([], [spec(32, dtype=np.int32)])[0], np.arange(32, dtype=np.int32) % size)


def test_tensor_maps_take_axes_in_any_order_with_large_shared_memory():
    maps = TiledTensorMap(0, (2, 0, 1), (16, 8, 1)), TiledTensorMap(1, (2, 1, 0), (16, 8, 1))
    launch = launch_of("move_boxes", *maps, grid=5, shared_bytes=200_000)
    data = np.arange(8 * 5 * 16, dtype=np.int32).reshape(8, 5, 16)
    assert_same(launch([data], [spec(5, 8, 16, dtype=np.int32)])[0], data.transpose(1, 0, 2))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"kernel": "absent"}, "cuLibraryGetKernel failed with CUDA_ERROR_NOT_FOUND"),
        ({"shared_bytes": 300_000}, "300000 bytes of dynamic shared memory .* can have 232448"),
        ({"block": (2048, 1, 1)}, "2048 threads, but its registers and .* allow 1024"),
        ({"cubin": b"not a cubin" * 10}, "cuLibrary(LoadData|GetKernel) failed with CUDA_ERROR"),
        ({"parameters": ()}, "cuLaunchKernelEx failed with CUDA_ERROR_INVALID_VALUE"),
        ({"parameters": (Pointer(0),) * 2}, "takes 1 parameters, but was given 2"),
        ({"parameters": (uint32(0),)}, "parameter 0 takes 8 bytes, but was given 4"),
    ],
)
def test_an_error_names_the_call_and_the_process_goes_on(fault, message):
    launch, results = launch_of("ranks", Pointer(0)), [spec(1, dtype=np.int32)]
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        jax.block_until_ready(dataclasses.replace(launch, **fault)([], results))
    assert_same(launch([], results)[0], np.zeros(1, np.int32))


def a_result_of_512_gib():
    column = integers((2**19, 8))
    return gm.matmul(column, column.T, implementation="cuda")


def a_workspace_of_512_gib():
    launch = launch_of("reverse", Pointer(1), Pointer(2), Dimension(0, 0), uint32(0), block=100)
    data = np.arange(100, dtype=np.int32)
    return launch([data], [data], workspace_bytes=2**39, aliases={0: 0})


@pytest.mark.parametrize("too_large", [a_result_of_512_gib, a_workspace_of_512_gib])
def test_running_out_of_memory_is_an_error_and_the_process_goes_on(too_large):
    a, b = integers((264, 136), seed=1), integers((136, 200), seed=2)
    earlier = gm.matmul(a, b, implementation="cuda")
    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED"):
        jax.block_until_ready(too_large())
    later = gm.matmul(b.T, a.T, implementation="cuda")
    exact = exact_einsum("mk,kn->mn", a, b).astype(a.dtype)
    assert_same((earlier, later), (exact, exact.T))
