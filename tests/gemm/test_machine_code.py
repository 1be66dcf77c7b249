"""The machine code of the kernels beside Hopper's default."""

import re

import pytest

from tests.cuda_tools import compile_with_nvcc, descriptors_moved, disassembled, sass_in
from tests.gemm_kernels import compiled, planned
from tests.helpers import BF16, F16, F32, needs_cuda_tools

pytestmark = [needs_cuda_tools, pytest.mark.slow]

ONE = {"cluster_m": 1}
MMA_SYNC = ONE | {"mma_sync": True}
BATCHED = "xymk,yzkn->xyzmn"


def kernel(text, arch="sm_90a", n=256, **fields):
    return planned(text, arch=arch, sizes={"n": n, "k": 4096} | dict.fromkeys("xyz", 2), **fields)


def sass_of(gemm, folder):
    result = compiled(gemm)
    assert result.log == ""  # ptxas reports serialised wgmma only here.
    return disassembled(result.cubin, folder).sass


# Those with the fewest registers to spare.
HOPPER = {
    "widest": ({"tile_n": 320, "result": F32}, ("HGMMA.64x192x16", "HGMMA.64x128x16")),
    "part of a panel": ({"tile_m": 256, "tile_n": 160}, ("HGMMA.64x160x16",)),
    "ping-pong": ({"tile_n": 192, "ping_pong": True}, ("HGMMA.64x192x16", "USETMAXREG")),
    "odd rows": ({"n": 257, "direct_store": True}, ("STG.E.U16",)),
    "odd float32 rows": ({"n": 257, "direct_store": True, "result": F32}, ("STG.E ",)),
    "stream-K": (
        {"stream_k": 2, "result": F32, "text": "km,kn->mn"},
        ("ATOMG.E.ADD.64.STRONG.GPU", "MEMBAR.ALL.GPU"),
    ),
    "split": ({"cluster_k": 2}, ("HGMMA.64x256x16", "MULTICAST", "UCGABAR_WAIT", "LD.E.128")),
    "swapped": (ONE | {"tile_m": 8}, ("HGMMA.64x8x16",)),
}


@pytest.mark.parametrize(("fields", "instructions"), HOPPER.values(), ids=HOPPER)
def test_hopper_s_variants_keep_wgmma_in_flight_and_spill_nothing(fields, instructions, tmp_path):
    sass = sass_of(kernel(**{"text": BATCHED} | fields), tmp_path)
    assert len(re.findall(r"HGMMA.*gsb0", sass)) == 1
    assert [x for x in instructions if x not in sass] == []


@pytest.mark.parametrize("fields", [{}, {"tile_n": 128, "ping_pong": True, "stream_k": 2}], ids=str)
def test_descriptors_stay_in_uniform_registers(fields, tmp_path):
    assert descriptors_moved(sass_of(kernel("km,kn->mn", **fields), tmp_path)) == 0


@pytest.mark.parametrize("fields", [{"tile_n": 128, "ping_pong": True}, {"cluster_n": 2}], ids=str)
def test_each_fine_height_has_a_main_loop_that_moves_and_spills_nothing(fields, tmp_path):
    sass = sass_of(kernel(BATCHED, tile_m=168, **fields), tmp_path)
    assert sorted(map(int, re.findall(r"HGMMA.64x(\d+)x16.*gsb0", sass))) == [*range(136, 200, 8)]
    assert descriptors_moved(sass) == 0
    assert len(re.findall(r"\bMOV\b", sass)) < 96  # A copy of the sums would take 192.


@pytest.mark.parametrize(
    "fields", [{"tile_n": 160}, {"tile_n": 128, "cluster_n": 2} | ONE], ids=str
)
def test_stream_k_in_ping_pong_spills_at_most_a_tile_s_place(fields, tmp_path):
    result = compiled(kernel(BATCHED, ping_pong=True, stream_k=2, **fields))
    (usage,), sass = result.usage.values(), sass_in(result.cubin, tmp_path)
    main_loop = sass[sass.index("HGMMA") : sass.index("WARPGROUP.DEPBAR")]
    assert (result.log, re.findall("STL|LDL", main_loop), main_loop.count("gsb0 ;")) == ("", [], 1)
    assert len(re.findall(r"HGMMA.*gsb0", sass)) == 1
    assert usage.spill_store_bytes <= 32
    assert "CCTL.IVALL" in sass


@pytest.mark.parametrize(
    ("m", "n", "hinted"), [(64, 8192, "b"), (8192, 64, "a"), (8192, 8192, "c")]
)
def test_the_hint_is_on_the_largest_array_alone(m, n, hinted):
    gemm = planned(
        "mk,nk->mn", arch="sm_90a", sizes={"m": m, "n": n}, eviction_hint=True, cluster_m=1
    )
    copies = re.findall(r"cp\.async\.bulk\.tensor\S*", compiled(gemm).ptx)
    loads = [x for x in copies if "mbarrier" in x]
    found = {"a": loads[::2], "b": loads[1::2], "c": [x for x in copies if "bulk_group" in x]}
    hints = {name: {"cache_hint" in x for x in copies} for name, copies in found.items()}
    assert hints == {name: {name == hinted} for name in "abc"}


@pytest.mark.parametrize(
    ("arch", "text", "dtype", "tile_n", "mma"),
    [
        ("sm_80", BATCHED, BF16, 256, "HMMA.16816.F32.BF16"),
        ("sm_86", "mk,nk->mn", F32, 128, "HMMA.1688.F32.TF32"),
        ("sm_89", "km,kn->mn", F16, 128, "HMMA.16816.F32 "),
        ("sm_120a", "km,nk->mn", BF16, 128, "HMMA.16816.F32.BF16"),
    ],
)
def test_the_kernel_for_older_cards(arch, text, dtype, tile_n, mma, tmp_path):
    sass = sass_of(kernel(text, arch, dtype=dtype, tile_n=tile_n, **MMA_SYNC), tmp_path)
    assert sass.count(mma) == 4 * 32
    assert [x for x in ("LDGSTS.E.BYPASS", "LDSM", "STG.E.128") if x not in sass] == []


@pytest.mark.parametrize(
    ("arch", "fields"), [("sm_80", MMA_SYNC), ("sm_90a", ONE | {"tile_m": 16})]
)
def test_nvcc_compiles_them_too(arch, fields, tmp_path):
    gemm = kernel("mk,kn->mn", arch, **fields)
    assert gemm.name.encode() in compile_with_nvcc(gemm.source(), arch, tmp_path)
