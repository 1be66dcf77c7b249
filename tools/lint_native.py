"""Runs clang-format and clang-tidy on the C++ and CUDA sources."""

import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
from header_dirs import header_dirs

from jax_gpumem import GemmConfig
from jax_gpumem._card import Card
from jax_gpumem._core.contraction import Contraction, Side
from jax_gpumem._epilogue.extraction import extract
from jax_gpumem._gemm.arrangement import arrange
from jax_gpumem._gemm.cuda import plan
from jax_gpumem._gemm.cuda.finish_parts import FinishParts
from jax_gpumem._gemm.fusion import Fusion, operand_stack
from jax_gpumem._ops.conv import arrangement as conv_arrangement
from jax_gpumem._ops.conv.cuda import HopperConv
from jax_gpumem._ops.conv.primitive import Convolution
from jax_gpumem._ops.fp8 import cuda as scaled
from jax_gpumem._ops.fp8.planner import Scales
from jax_gpumem._ops.ragged import cuda as ragged
from jax_gpumem._ops.ragged import planner as ragged_planner
from jax_gpumem._ops.ragged.forms import Form

ROOT = Path(__file__).resolve().parents[1]
TOOLS = Path(sys.executable).parent
INSTANCES = """
namespace gpumem::kernels {
using Rows = SortedRows<ReduceOp::MIN, BFloat16, float, 8, 32, 128>;
template struct Copy<Mover<16, 256, 2>>;
template struct Permute<Mover<2, 256, 8>, 3>;
template struct Take<Mover<16, 256, 2>, int>;
template class Transpose<u16, 128, 8, 8, 2, 256>;
template struct FindSegments<u16, 128>;
template struct FoldNodes<Rows, u32>;
template struct FoldSegments<Rows, true>;
template struct SumParts<BFloat16, 4, 128>;
template struct QuantizeTiles<BFloat16, Dtype::E4M3, Sharing::ROW_OF_TILE, true, false>;
template struct QuantizeRows<float, Dtype::E5M2, true, 256>;
template class BulkScatter<ReduceOp::ADD, Dtype::F32, float, int, 16400>;
}
template class gpumem::CopierChunkStore<gpumem::Dtype::BF16, 2>;
"""


# Each GEMM, and each of its schedules.
KERNELS = (
    ("sm_90a", GemmConfig()),
    ("sm_90a", GemmConfig(tile_n=128, ping_pong=True)),
    ("sm_90a", GemmConfig(tile_m=16, cluster_k=2)),
    ("sm_90a", GemmConfig(cluster_m=1, mma_sync=True)),
    ("sm_100a", GemmConfig()),
)


def convolutions(card: Card) -> list[HopperConv]:
    """One for each im2col loader."""
    array = jax.core.ShapedArray((8, 8, 8, 8), jnp.bfloat16)
    traced = jax.make_jaxpr(lambda x: jax.lax.conv(x, x, (1, 1), "SAME"))(array)
    convolution, arrays = Convolution.of(traced.eqns[-1].params), dict.fromkeys(Side, array)
    problems = (conv_arrangement.arrange(convolution, x, arrays) for x in (Side.OUT, Side.RHS))
    return [HopperConv(x, GemmConfig(cluster_n=2, stages=3), card) for x in problems if x]


def kernel_source(arch: str) -> str:
    """Templates are only checked in full when something instantiates them."""
    batched = Contraction((0, 1, 2), (0, 2, 3), (0, 1, 3))
    dtype = jnp.dtype(jnp.bfloat16)
    problem = arrange(batched, dict.fromkeys(range(4), 256), dtype, dtype)
    card = Card.from_arch(arch)

    def fusion(products: int) -> Fusion:
        jaxpr = jax.make_jaxpr(lambda *xs: sum(xs))(*jnp.zeros(products), *jnp.zeros(2, dtype))
        operands = problem.c, operand_stack(problem, (3,), dtype)
        return Fusion(extract(jaxpr, products).expression, operands)

    gemms = [plan(problem, config, card) for x, config in KERNELS if x == arch]
    gemms.append(plan(problem, GemmConfig(stages=3), card, fusion(2)))
    gemms.append(FinishParts.after(plan(problem, GemmConfig(), card, fusion(1))))
    for form, gathered in (Form.ROWS, Side.LHS), (Form.DEPTH, None):
        sizes = dict.fromkeys("grtkmn", 256)
        grouped = ragged_planner.arrange(form, sizes, dtype, dtype, gathered=gathered)
        gemms.append(ragged.plan(grouped, GemmConfig(), card))
    if not card.has_tmem:
        gemms += convolutions(card)
        fp8 = arrange(batched, dict.fromkeys(range(4), 256), jnp.dtype(jnp.float8_e4m3fn), dtype)
        scales = Scales((256, 256, 2), 1), Scales((256, 2, 2), 128)
        gemms.append(scaled.plan(fp8, scales, GemmConfig(), card))
    source = "".join(
        re.sub(r"\b(Config|Kernel)\b", rf"\g<1>{i}", gemm.source()) for i, gemm in enumerate(gemms)
    )
    headers = (*ROOT.glob("ffi/include/gpumem/*.cuh"), *ROOT.glob("ffi/kernels/**/*.cuh"))
    includes = "".join(f'#include "{header}"\n' for header in sorted(headers))
    return f"// NOLINTBEGIN\n{includes}{source}{INSTANCES}// NOLINTEND\n"


def main() -> int:
    sources = [
        path
        for folder in ("ffi", "tests")
        for path in sorted((ROOT / folder).rglob("*"))
        if path.suffix in (".cc", ".h", ".cu", ".cuh")
    ]
    xla, cuda = header_dirs()
    tidy = [TOOLS / "clang-tidy", "--quiet", f"--config-file={ROOT / '.clang-tidy'}"]
    folders = [f"-I{ROOT / 'ffi' / folder}" for folder in ("include", "kernels", "launcher")]
    host = ["-std=c++20", *folders, f"-isystem{xla}", f"-isystem{cuda}"]
    with tempfile.TemporaryDirectory() as scratch:
        # clang's CUDA wrapper includes this header, which is in a wheel that we do not need.
        Path(scratch, "curand_mtgp32_kernel.h").touch()
        kernels = {arch: Path(scratch, f"{arch}.cu") for arch in ("sm_90a", "sm_100a")}
        for arch, path in kernels.items():
            path.write_text(kernel_source(arch), encoding="utf-8")
        device = [
            *("-std=c++20", "-xcuda", "--cuda-device-only", "-nocudalib"),
            *(f"--cuda-path={cuda.parent}", f"-isystem{scratch}", "-Wno-unknown-cuda-version"),
            *folders,
        ]
        commands = [
            [TOOLS / "clang-format", "--dry-run", "--Werror", *sources],
            *([*tidy, path, "--", *device, f"--cuda-gpu-arch={x}"] for x, path in kernels.items()),
            *([*tidy, path, "--", *host] for path in sources if path.suffix == ".cc"),
        ]
        with ThreadPoolExecutor(2) as pool:
            return int(any(list(pool.map(subprocess.call, commands))))


if __name__ == "__main__":
    sys.exit(main())
