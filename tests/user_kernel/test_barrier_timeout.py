import re

import pytest

import jax_gpumem as gm
from tests.helpers import F32, needs_cuda_tools, run_python, spec

SOURCE = """\
#include "gpumem/mbarrier.cuh"
__global__ void stuck(int*) {
  __shared__ gpumem::Mbarrier barriers[2];
  for (auto& barrier : barriers) barrier.init(1);
  barriers[0].arrive();
  barriers[0].wait(0);
  barriers[1].wait(0);
}
"""


PARTS = """
#include "gpumem/load_ab.cuh"
#include "gpumem/pipeline.cuh"
#include "gpumem/tcgen05_main_loop.cuh"
#include "gpumem/tile_store.cuh"
#include "gpumem/tmem_epilogue.cuh"
#include "gpumem/tmem_pipeline.cuh"
#include "gpumem/turns.cuh"
#include "gpumem/wgmma_main_loop.cuh"
using namespace gpumem;
using Alone = ClusterGrid<1, 1>;
using Tile = OperandTile<Dtype::BF16, Major::K, 128>;
using Ring = Pipeline<2, 1, Alone>;
using Sums = TmemPipeline<2, 64, Alone>;
using Store = TmaChunkStore<Dtype::F32, 1, 0>;
struct Shared {
  OperandStage<Tile, Tile> stages[2];
  Store::Staging staging;
  Ring ring;
  Turns turns;
  Sums sums;
};

__global__ void f(const TensorMap* map, float* out) {
  Shared& shared = *external_memory<Shared>();
  Ring::Producer producer(shared.ring);
  Ring::Consumer consumer(shared.ring);
  const TmaTileLoader<Operand::A, Tile, Alone, 0> a(*map);
  const TmaTileLoader<Operand::B, Tile, Alone, 0> b(*map);
"""
WAITS = [
    "producer.acquire()",
    "producer.drain()",
    "consumer.acquire()",
    "Turns::Player(shared.turns, 0).wait()",
    "load_AB(producer, shared.stages, a, b, WorkTile{}, 0)",
    "WgmmaAccumulator<8> d[1]; wgmma_main_loop(consumer, shared.stages, 0, 1, d, [] {})",
]
BLACKWELL_WAITS = [
    "TmemAddress d = Sums::Producer(shared.sums, TmemAddress{0}).acquire()",
    "tcgen05_main_loop(consumer, shared.stages, 1, d)",
    "Sums::Consumer sums(shared.sums, d); Store store(*map, 8, 8, shared.staging);"
    " tmem_epilogue(sums, store, WorkTile{})",
]


@needs_cuda_tools
@pytest.mark.filterwarnings("ignore:(?s)NVRTC.*wgmma.mma_async instructions are serial")
@pytest.mark.parametrize(("arch", "waits"), [("sm_90a", WAITS), ("sm_100a", BLACKWELL_WAITS)])
def test_a_wait_within_the_library_is_reported_at_its_caller(launch_of, monkeypatch, arch, waits):
    monkeypatch.setenv("JAX_GPUMEM_BARRIER_TIMEOUT_MS", "50")
    lines = dict(enumerate(waits, 77001))
    calls = "".join(f'#line {line} "mine.cu"\n{wait};\n' for line, wait in lines.items())
    shape = {"out_shape": spec(1, dtype=F32), "grid": 1, "block": 128}
    kernel = gm.cuda_kernel(f"{PARTS}{calls}}}", shared_bytes="sizeof(Shared)", **shape)
    compiled = launch_of(kernel, spec(32, dtype=F32), arch=arch).compiled
    assert re.findall(rb"\w+\.cuh?\0", compiled.cubin) == [b"mine.cu\0"]
    assert [
        wait for line, wait in lines.items() if not re.search(rf"\b{line}\b", compiled.ptx)
    ] == []


@pytest.mark.gpu
def test_a_hang_becomes_an_error_that_names_the_wait(tmp_path):
    (tmp_path / "stuck.cu").write_text(SOURCE)
    # In a process of its own, because stopping a kernel destroys the CUDA context.
    printed = run_python(
        f"""
        import ctypes, os, jax, numpy as np, jax_gpumem as gm
        os.dup2(1, 2)
        out = np.zeros(1, np.int32)
        try:
            gm.cuda_kernel({str(tmp_path / "stuck.cu")!r}, out_shape=out, grid=1, block=1)().item()
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            print(error, flush=True)
        ctypes.CDLL(None).fflush(None)
        os._exit(0)
        """,
        JAX_GPUMEM_BARRIER_TIMEOUT_MS=50,
    )
    assert "CUDA_ERROR_ASSERT" in printed
    assert re.search(r"stuck.cu:7: block \(0, 0, 0\), .* parity 0 of the barrier at", printed)
