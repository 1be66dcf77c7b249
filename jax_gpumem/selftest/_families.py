"""The checks, in families that each get a process. Small integers make every element exact."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jax_gpumem as gm
from jax_gpumem._card import AMPERE, HOPPER, Card
from jax_gpumem._gemm.config import GemmConfig
from jax_gpumem._options import Implementation


class WrongValues(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Family:
    implementation: Implementation
    check: Callable[[], None]
    runs_on: Callable[[Card], bool] = lambda card: card.has_tma_gemm

    def run(self) -> None:
        with gm.options(implementation=self.implementation):
            self.check()


def _is_blackwell(card: Card) -> bool:
    return card.has_tmem


def _is_hopper(card: Card) -> bool:
    return card.compute_capability == HOPPER


def _is_ampere_or_later(card: Card) -> bool:
    return card.compute_capability >= AMPERE


def _integers(shape: tuple[int, ...], dtype: str, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).integers(-3, 4, shape, np.int8).astype(jnp.dtype(dtype))


def _compare(case: str, actual: jax.Array, expected: np.ndarray) -> None:
    values, expected = np.asarray(actual), expected.astype(actual.dtype)
    wrong = np.argwhere(values != expected)
    if len(wrong):
        first, last = (tuple(place.tolist()) for place in (wrong[0], wrong[-1]))
        raise WrongValues(
            f"{case}: {len(wrong)} of {values.size} elements are wrong, from {first} to {last}."
            f" The first is {values[first]}, and should be {expected[first]}."
        )


def _product(text: str, dtype: str, config: GemmConfig | None = None, **sizes: int) -> None:
    """By default each CTA gets several tiles, the ring wraps, and every edge is ragged."""
    sizes = {"m": 3592, "n": 3592, "k": 584} | sizes
    shapes = (tuple(sizes[x] for x in letters) for letters in text.split("->")[0].split(","))
    a, b = (_integers(shape, dtype, seed) for seed, shape in enumerate(shapes))
    case = f"{dtype} {text} with {sizes}"
    print(case, flush=True)  # After a hang or a crash, the report shows this.
    exact = np.einsum(text, a.astype(np.float32), b.astype(np.float32), optimize=True)
    _compare(case, gm.einsum(text, a, b, config=config), exact)


def _each_order(config: GemmConfig) -> None:
    _product("mk,kn->mn", "bfloat16", config)
    _product("km,nk->mn", "float16", config)


def _gemm(**fields: int) -> Callable[[], None]:
    return functools.partial(_each_order, GemmConfig(**fields))  # type: ignore[arg-type]


def _other_shapes() -> None:
    _product("mk,kn->mn", "bfloat16", m=130, n=1001, k=77)
    _product("bmk,kn->bmn", "bfloat16", b=3, m=1, n=6, k=8)
    _product("bmk,bkn->mbn", "float16", b=70, m=136, n=264, k=72)


def _split_k(config: GemmConfig) -> None:
    _product("mk,kn->mn", "bfloat16", config, m=45, n=1001, k=4104)
    _product("km,nk->mn", "float16", config, m=264, n=264, k=4104)


def _split(**fields: int) -> Callable[[], None]:
    return functools.partial(_split_k, GemmConfig(cluster_m=1, **fields))  # type: ignore[arg-type]


def _odd_rows() -> None:
    _product("mk,kn->mn", "bfloat16", GemmConfig(direct_store=True), n=3593)


def _epilogues() -> None:
    x, gate = _integers((1800, 328), "bfloat16"), _integers((328, 3592), "bfloat16", 1)
    up, residual = gate[::-1].copy(), _integers((len(x), gate.shape[1]), "bfloat16", 2)
    first, second = (x.astype(np.float32) @ w.astype(np.float32) for w in (gate, up))
    bias = residual[0]
    fused = gm.fused_matmul(x, gate, lambda acc: jax.nn.relu(acc + bias) + residual)
    _compare("fused_matmul", fused, np.maximum(first + bias, 0) + residual)
    gated = gm.gated_matmul(x, gate, up, activation=jax.nn.relu)
    _compare("gated_matmul", gated, np.maximum(first, 0) * second)


def _ragged(config: GemmConfig | None = None, gathers: bool = False, rows: int = 9000) -> None:
    """Some of the 40 groups are empty, they end anywhere, and the last rows are in none."""
    random = np.random.default_rng(0)
    sizes = random.multinomial(rows - 50, random.dirichlet([0.2] * 40)).astype(np.int32)
    shapes = (rows, 328), (len(sizes), 328, 520), (rows, 520)
    x, w, g = (_integers(shape, "bfloat16", seed) for seed, shape in enumerate(shapes))
    indices = random.integers(-9, rows + 9, rows, np.int32) if gathers else np.arange(rows)
    picked = x[indices % rows].astype(np.float32) * (indices == indices % rows)[:, None]
    y, dx, dw = (np.zeros(array.shape, np.float32) for array in (g, x, w))
    for group, end in enumerate(np.cumsum(sizes)):
        own, weights = slice(end - sizes[group], end), w[group].astype(np.float32)
        y[own], dx[own], dw[group] = (
            picked[own] @ weights,
            g[own] @ weights.T,
            picked[own].T @ g[own],
        )

    def product(x: jax.Array, w: jax.Array) -> jax.Array:
        return gm.ragged_dot(x, w, sizes, lhs_indices=indices if gathers else None, config=config)

    found, pull_back = jax.vjp(product, x, w)
    _compare("ragged_dot", found, y)
    found_dx, found_dw = pull_back(g)
    _compare("its weight gradient", found_dw, dw)
    if not gathers:  # A gather's gradient is a sum of rounded rows.
        _compare("its input gradient", found_dx, dx)


def _convolution(config: GemmConfig | None = None, stride: int = 1) -> None:
    """Tiles span images, and the last block of channels is partly empty."""
    shapes = (45, 26, 30, 72), (3, 3, 72, 136), (45, 26 // stride, 30 // stride, 136)
    x, w, g = (_integers(shape, "bfloat16", seed) for seed, shape in enumerate(shapes))
    padded = np.pad(x.astype(np.float32), [(0, 0), (1, 1), (1, 1), (0, 0)])
    y, dx, dw = (np.zeros(array.shape, np.float32) for array in (g, padded, w))
    for i, j in np.ndindex(3, 3):
        seen = np.s_[:, i : i + 26 : stride, j : j + 30 : stride]
        y += padded[seen] @ w[i, j].astype(np.float32)
        dx[seen] += g @ w[i, j].astype(np.float32).T
        dw[i, j] = np.tensordot(padded[seen], g.astype(np.float32), ((0, 1, 2), (0, 1, 2)))

    def convolve(x: jax.Array, w: jax.Array) -> jax.Array:
        numbers, strides = ("NHWC", "HWIO", "NHWC"), (stride, stride)
        return gm.conv_general_dilated(
            x, w, strides, [(1, 1)] * 2, dimension_numbers=numbers, config=config
        )

    found, pull_back = jax.vjp(convolve, x, w)
    _compare("conv_general_dilated", found, y)
    found_dx, found_dw = pull_back(g)
    _compare("its input gradient", found_dx, dx[:, 1:-1, 1:-1])
    _compare("its weight gradient", found_dw, dw)


def _fp8(by_blocks: bool) -> None:
    """Scales are powers of two. Each row reaches e4m3's largest value in each block."""
    x, w = (_integers((3592, 640), "float32", seed) for seed in (0, 1))
    x[:, ::128] = w[:, ::128] = 3.5
    factors = 2.0 ** (_integers((len(x), 5 if by_blocks else 1), "float32", 2) // 2)
    x *= factors.repeat(640 // factors.shape[1], axis=1)
    a, a_scales = gm.quantize(x, (1, 128 if by_blocks else None))
    b, b_scales = gm.quantize(w, (128, 128) if by_blocks else (None, None))
    _compare("quantize", a_scales, factors / 128)
    _compare("scaled_matmul", gm.scaled_matmul(a, b, a_scales, b_scales), x @ w.T)


def _permutations() -> None:
    x = _integers((6, 264, 520), "bfloat16")
    _compare("copy", gm.copy(x.ravel()[1:]), x.ravel()[1:])
    for axes in ((0, 2, 1), (1, 0, 2)):
        _compare(f"transpose {axes}", gm.transpose(x, axes), x.transpose(axes))


def _indexing() -> None:
    rows = _integers((5000, 128), "float32")
    indices = np.random.default_rng(0).integers(0, 50, len(rows), np.int32)
    sums = np.zeros((50, 128), np.float32)
    np.add.at(sums, indices, rows)
    _compare("take", gm.take(rows, indices, axis=0), rows[indices])
    _compare("segment_sum", gm.segment_sum(rows, indices, len(sums)), sums)
    _compare("scatter_reduce", gm.scatter_reduce(sums, indices, rows, "add"), 2 * sums)


# The simplest come first, so that a report shows which feature is at fault.
FAMILIES = {
    "cuda-permute": Family("cuda", _permutations),
    "cuda-indexing": Family("cuda", _indexing),
    "cuda-gemm-mma-sync": Family(
        "cuda", _gemm(tile_n=128, cluster_m=1, mma_sync=True), _is_ampere_or_later
    ),
    "cuda-gemm-mma-sync-split": Family(
        "cuda", _split(tile_m=16, tile_n=128, split_k=5, mma_sync=True), _is_ampere_or_later
    ),
    "cuda-gemm-one-cta": Family("cuda", _gemm(cluster_m=1, static_schedule=True)),
    "cuda-gemm-two-ctas": Family("cuda", _gemm(static_schedule=True)),
    "cuda-gemm-one-cta-dynamic": Family("cuda", _gemm(cluster_m=1), _is_blackwell),
    "cuda-gemm-two-ctas-dynamic": Family("cuda", _gemm(), _is_blackwell),
    "cuda-gemm-eight-ctas": Family("cuda", _gemm(cluster_m=4, cluster_n=2)),
    "cuda-gemm-k-groups": Family("cuda", _gemm(k_group_size=2)),
    "cuda-gemm-tf32": Family(
        "cuda", functools.partial(_product, "mk,nk->mn", "float32"), _is_ampere_or_later
    ),
    "cuda-gemm-other-shapes": Family("cuda", _other_shapes, _is_ampere_or_later),
    "cuda-gemm-odd-rows": Family("cuda", _odd_rows),
    "cuda-gemm-wide-tile": Family("cuda", _gemm(tile_n=320, eviction_hint=True), _is_hopper),
    "cuda-gemm-part-panel": Family("cuda", _gemm(tile_m=256, tile_n=160), _is_hopper),
    "cuda-gemm-ping-pong": Family("cuda", _gemm(tile_n=128, ping_pong=True), _is_hopper),
    "cuda-gemm-split": Family("cuda", _split(tile_n=128, cluster_k=4, split_k=2), _is_hopper),
    "cuda-gemm-swapped": Family("cuda", _split(tile_m=16, tile_n=128, cluster_k=3), _is_hopper),
    "cuda-epilogues": Family("cuda", _epilogues, _is_ampere_or_later),
    "cuda-ragged-one-cta": Family("cuda", functools.partial(_ragged, GemmConfig(cluster_m=1))),
    "cuda-ragged-two-ctas": Family("cuda", functools.partial(_ragged, GemmConfig())),
    "cuda-ragged-gather": Family("cuda", functools.partial(_ragged, gathers=True)),
    "cuda-fp8": Family("cuda", functools.partial(_fp8, by_blocks=False)),
    "cuda-fp8-blocks": Family("cuda", functools.partial(_fp8, by_blocks=True), _is_hopper),
    "cuda-conv": Family("cuda", _convolution, _is_hopper),
    "cuda-conv-multicast": Family(
        "cuda", functools.partial(_convolution, GemmConfig(tile_n=128, cluster_n=2), 2), _is_hopper
    ),
    "pallas-permute": Family("pallas", _permutations),
    "pallas-gemm-one-cta": Family("pallas", _gemm(cluster_m=1)),
    "pallas-gemm-two-ctas": Family("pallas", _gemm()),
    "pallas-gemm-other-shapes": Family("pallas", _other_shapes),
    "pallas-epilogues": Family("pallas", _epilogues),
    "pallas-ragged": Family("pallas", _ragged),
}
