"""The benchmark's rows."""

import itertools
import random

from jax_gpumem.bench._case import Case
from jax_gpumem.bench._conv import Conv
from jax_gpumem.bench._experts import Experts
from jax_gpumem.bench._fp8 import Quantize, Scaled
from jax_gpumem.bench._fused import Fused, Gated, Mlp
from jax_gpumem.bench._movements import Copy, Gather, ScatterAdd, SegmentSum, Transpose
from jax_gpumem.bench._products import Product
from jax_gpumem.bench._ragged import Ragged

RANDOM = "random"
LARGEST_RANDOM = 16384


def random_products(count: int, seed: int, smallest: int = 1) -> tuple[Product, ...]:
    """Each dimension is log-uniform from `smallest` up, and the storage orders take turns."""
    draw = random.Random(seed).random  # The one method whose sequence Python promises to keep.

    def size() -> int:
        return round(smallest * (LARGEST_RANDOM / smallest) ** draw())

    return tuple(
        Product(size(), size(), size(), order)
        for order in itertools.islice(itertools.cycle(("NN", "NT", "TN", "TT")), count)
    )


FAMILIES: dict[str, tuple[Case, ...]] = {
    "large": (
        Product(2048, 2048, 2048),
        Product(4096, 4096, 4096),
        Product(8192, 8192, 8192),
        Product(8192, 6144, 4096),
        Product(8192, 4096, 14336),
        Product(8192, 4096, 14336, "NT"),
        Product(4096, 14336, 8192, "TN"),
        Product(16384, 3072, 768),
        Product(4096, 4096, 4096, "NT", "float32"),
    ),
    "awkward": (
        Product(1024, 1024, 1024),
        Product(3000, 5000, 7000),
        Product(2176, 2176, 8192),
        Product(8192, 50257, 768),
        Product(4095, 4097, 4099),
        Product(256, 256, 65536),
        Product(1024, 1024, 128, batch=64),
    ),
    "decode": (
        Product(1, 14336, 4096),
        Product(16, 14336, 4096),
        Product(16, 4096, 14336),
        Product(32, 4096, 4096),
        Product(64, 6144, 4096),
        Product(128, 4096, 14336),
    ),
    "fused": (
        Fused("fused bias_gelu", 16384, 3072, 768),
        Fused("fused relu2", 8192, 8192, 2048),
        Fused("fused bias_silu_residual", 16384, 4096, 1024),
        Gated("gated", 8192, 14336, 4096),
        Gated("gated", 16384, 3072, 1024),
    ),
    "mlp": (Mlp("mlp gelu", 16384, 3072, 768), Mlp("mlp swiglu", 8192, 14336, 4096)),
    "ragged": (
        Ragged(8, 16384, 14336, 4096),
        Ragged(128, 65536, 1536, 2048),
        Ragged(128, 512, 1536, 2048),
        Ragged(32, 32768, 2048, 2048, backward=True),
    ),
    "experts": (Experts(128, 8, 8192, 768, 2048),),
    "fp8": (
        Scaled("tensor", 8192, 8192, 8192),
        Scaled("block", 4096, 7168, 16384),
        Scaled("block", 4096, 7168, 2048),
        Scaled("block", 64, 7168, 16384),
    ),
    "quantize": (Quantize(1, 128, 16384, 7168), Quantize(128, 128, 7168, 16384)),
    "conv": (
        Conv(128, (56, 56), 64, 64),
        Conv(128, (28, 28), 128, 128),
        Conv(128, (14, 14), 256, 256),
        Conv(16, (64, 64), 320, 320),
        Conv(128, (56, 56), 128, 128, stride=2),
    ),
    RANDOM: random_products(100, seed=0),
    "memory": (
        Copy(512),
        Transpose((16384, 16384), (1, 0)),
        Transpose((16384, 16384), (1, 0), "int8"),
        Transpose((16, 4096, 32, 128), (0, 2, 1, 3)),
        Gather(65536, 131072, 4096),
        Gather(1048576, 4194304, 128),
        SegmentSum(65536, 8192, 2048),
        SegmentSum(1048576, 131072, 128, "float32"),
    ),
}


def parse(text: str) -> Case:
    """Reads a case's name."""
    plain = " ".join(text.lower().replace("\N{MULTIPLICATION SIGN}", "x").split())
    movements = Copy, Transpose, Gather, SegmentSum, ScatterAdd
    for kind in (Product, Fused, Gated, Mlp, Ragged, Experts, Scaled, Quantize, Conv, *movements):
        if case := kind.parse(plain):
            return case
    raise ValueError(
        f"{text!r} is not of the form '[NN|NT|TN|TT] [bfloat16|float16|float32] [Bx]MxNxK',"
        " 'fused bias_gelu|relu2|bias_silu_residual MxNxK', 'gated MxNxK', 'mlp gelu|swiglu MxNxK',"
        " 'ragged [fwd+bwd] G<groups> MxNxK', 'experts G<experts> top<chosen> MxNxK',"
        " 'fp8 tensor|rows|block MxNxK', 'quantize RxC of MxK',"
        " 'conv Bx[Dx][Hx]W <in>-><out> k<window> s<stride>',"
        " 'copy N MiB', 'transpose [DTYPE] (SHAPE) (AXES)', 'gather [DTYPE] [sorted|equal] M of"
        " NxW' or 'segment_sum|scatter_add [DTYPE] [sorted|equal] MxW into N'"
    )
