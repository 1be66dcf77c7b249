"""The kernel's machine code, read without a GPU."""

import re

import numpy as np
import pytest

import jax_gpumem as gm
from jax_gpumem._card import HOPPER, Card
from jax_gpumem._core.contraction import Contraction
from jax_gpumem._cuda import compiler, nvrtc
from jax_gpumem._gemm.arrangement import arrange
from jax_gpumem._gemm.cuda import plan
from tests.cuda_tools import compile_with_nvcc, disassembled
from tests.helpers import BF16, F16, F32, ORDERS, TILES, needs_cuda_tools, subscripts

pytestmark = needs_cuda_tools


def source_for(text, dtype=BF16, result=BF16, **fields):
    labels = (tuple(map(ord, letters)) for letters in re.split(",|->", text))
    problem = arrange(
        Contraction(*labels), dict.fromkeys(map(ord, text), 64), np.dtype(dtype), np.dtype(result)
    )
    return plan(problem, gm.GemmConfig(**fields), Card(HOPPER)).source()


@pytest.fixture
def disassemble(tmp_path):
    """Returns the SASS, having checked what every variant of the kernel must satisfy."""

    def run(source):
        cubin, _, log, *_ = compiler.compile_uncached("gemm", source, "sm_90a")
        # ptxas reports serialised wgmma, and an ignored setmaxnreg, only here.
        assert log == ""
        sass, usage = disassembled(cubin, tmp_path)
        # Serialised, each HGMMA would close a group of its own; ours close one per stage.
        assert len(re.findall(r"HGMMA.*gsb0", sass)) == 1 < sass.count("HGMMA")
        assert "WARPGROUP.DEPBAR.LE gsb0, 0x1" in sass
        if "USETMAXREG" in sass:
            # Launched with fewer, the consumers would wait for their registers for ever.
            assert "REG:168 " in usage
        return sass

    return run


@pytest.mark.slow
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("dtype", "suffix"), [(BF16, r"\.BF16"), (F16, "")])
def test_sixteen_bit_storage_orders(disassemble, order, dtype, suffix):
    sass = disassemble(source_for(subscripts(order), dtype, dtype))
    transposes = (".tnspA" if order[0] == "T" else "") + (".tnspB" if order[1] == "N" else "")
    assert re.findall(rf"HGMMA\.64x256x16\.F32{suffix} \w+, gdesc\[\w+\]([\w.]*)", sass) == (
        [transposes] * 4
    )
    for instruction in ("UTMALDG.2D.MULTICAST", "UTMASTG.2D", "STSM", "USETMAXREG"):
        assert instruction in sass


def test_float32_uses_tf32(disassemble):
    sass = disassemble(source_for("mk,nk->mn", F32, F32))
    assert "HGMMA.64x256x8.F32.TF32" in sass
    assert "UTMALDG.2D.MULTICAST" in sass


@pytest.mark.slow
@pytest.mark.parametrize(("tile_m", "tile_n"), TILES)
@pytest.mark.parametrize("result", [BF16, F32])
def test_every_tile_fits_its_registers_with_three_batch_axes(disassemble, tile_m, tile_n, result):
    fields = {"tile_m": tile_m, "tile_n": tile_n, "cluster_n": 2}
    sass = disassemble(source_for("xymk,yzkn->xyzmn", BF16, result, **fields))
    assert f"HGMMA.64x{tile_n}x16" in sass
    assert "UTMALDG.4D.MULTICAST" in sass
    assert "UTMASTG.5D" in sass


def test_no_cluster_means_no_multicast_and_no_cache_hint(disassemble):
    loads = re.findall(r"UTMALDG.*;", disassemble(source_for("mk,kn->mn", cluster_m=1)))
    assert len(loads) == 2 * 5  # For whole tiles, and for those at the edge.
    assert not [load for load in loads if "MULTICAST" in load or "desc" in load]


def test_every_staged_chunk_is_fenced_before_its_store(disassemble):
    """A missing fence would corrupt a result only now and then."""
    steps = re.findall(r"STSM|FENCE.VIEW.ASYNC|UTMASTG", disassemble(source_for("mk,kn->mn")))
    stores = [i for i, step in enumerate(steps) if step == "UTMASTG"]
    assert stores
    assert all(steps[i - 2 : i] == ["STSM", "FENCE.VIEW.ASYNC"] for i in stores)


def test_the_barrier_timeout_is_compiled_in_only_on_request(monkeypatch, tmp_path):
    source, report = source_for("mk,kn->mn"), b"timed out waiting for parity"
    assert report not in compiler.compile_uncached("gemm", source, "sm_90a").cubin
    compile_with_nvcc(f"#define GPUMEM_BARRIER_TIMEOUT_MS 100\n{source}", "sm_90a", tmp_path)
    monkeypatch.setenv("JAX_GPUMEM_BARRIER_TIMEOUT_MS", "100")
    compiled = compiler.compile_uncached("gemm", source, "sm_90a")
    assert report in compiled.cubin
    assert b"gemm/dense_operands.cuh" in compiled.cubin
    assert "setmaxnreg" not in compiled.log


@pytest.mark.parametrize("constant", ["kSharedBytes", "kThreads", "kBoxRowsA", "kBoxRowsB"])
def test_the_kernel_refuses_a_launch_that_disagrees_with_it(constant):
    source = source_for("mk,kn->mn").replace(f"{constant} = ", f"{constant} = 0U - 32 + ")
    with pytest.raises(nvrtc.CompileError, match="with the wrong sizes"):
        compiler.compile_uncached("gemm", source, "sm_90a")


def test_nvcc_compiles_the_kernel_too(tmp_path):
    cubin = compile_with_nvcc(source_for("mk,kn->mn"), "sm_90a", tmp_path)
    assert b"gpumem_gemm_bf16_bf16_nn_128x256_2x1" in cubin
