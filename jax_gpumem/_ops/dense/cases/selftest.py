"""The self-test's checks of dense products."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_gpumem as gm
from jax_gpumem._card import Card
from jax_gpumem._cases.selftest import Check, Comparisons, integers, is_ampere_or_later, is_hopper


def _is_blackwell(card: Card) -> bool:
    return card.has_tmem


def _product(
    text: str, dtype: str, config: gm.GemmConfig | None = None, **sizes: int
) -> Comparisons:
    """By default each CTA gets several tiles, reuses its stages, and meets partial tiles."""
    sizes = {"m": 3592, "n": 3592, "k": 584} | sizes
    shapes = (tuple(sizes[x] for x in letters) for letters in text.split("->")[0].split(","))
    a, b = (integers(shape, dtype, seed) for seed, shape in enumerate(shapes))
    case = f"{dtype} {text} with {sizes}"
    print(case, flush=True)  # After a hang or a crash, the report shows this.
    exact = np.einsum(text, a.astype(np.float32), b.astype(np.float32), optimize=True)
    yield case, gm.einsum(text, a, b, config=config), exact


def _each_order(config: gm.GemmConfig) -> Comparisons:
    yield from _product("mk,kn->mn", "bfloat16", config)
    yield from _product("km,nk->mn", "float16", config)


def _gemm(**fields: int) -> Callable[[], Comparisons]:
    return partial(_each_order, gm.GemmConfig(**fields))  # type: ignore[arg-type]


def _other_shapes() -> Comparisons:
    yield from _product("mk,kn->mn", "bfloat16", m=130, n=1001, k=77)
    yield from _product("bmk,kn->bmn", "bfloat16", b=3, m=1, n=6, k=8)
    yield from _product("bmk,bkn->mbn", "float16", b=70, m=136, n=264, k=72)


def _split_k(config: gm.GemmConfig) -> Comparisons:
    yield from _product("mk,kn->mn", "bfloat16", config, m=45, n=1001, k=4104)
    yield from _product("km,nk->mn", "float16", config, m=264, n=264, k=4104)


def _split(**fields: int) -> Callable[[], Comparisons]:
    return partial(_split_k, gm.GemmConfig(cluster_m=1, **fields))  # type: ignore[arg-type]


def _stream_k() -> Comparisons:
    """Whole waves and a part of one; then a few tiles, with over 64 parts and over 8."""
    yield from _each_order(gm.GemmConfig(stream_k=4))
    ping_pong = gm.GemmConfig(tile_n=128, cluster_m=1, ping_pong=True, stream_k=128)
    yield from _product("mk,nk->mn", "bfloat16", ping_pong, m=1600, n=3080, k=776)
    # Later launches inherit the workspace, as the earlier ones left it.
    for size in 120, 264, 120:
        yield from _product("km,kn->mn", "bfloat16", ping_pong, m=size, n=size, k=40001)


def _odd_rows() -> Comparisons:
    yield from _product("mk,kn->mn", "bfloat16", gm.GemmConfig(direct_store=True), n=3593)


def _unaligned_weights() -> Comparisons:
    yield from _product("mk,kn->mn", "bfloat16", m=5, n=50257, k=328)
    yield from _product("bmk,bkn->bmn", "float16", b=3, m=70, n=1002, k=1099)


def _epilogues() -> Comparisons:
    x, gate = integers((1800, 328), "bfloat16"), integers((328, 3592), "bfloat16", 1)
    up, residual = gate[::-1].copy(), integers((len(x), gate.shape[1]), "bfloat16", 2)
    first, second = (x.astype(np.float32) @ w.astype(np.float32) for w in (gate, up))
    bias = residual[0]
    fused = gm.fused_matmul(x, gate, lambda acc: jax.nn.relu(acc + bias) + residual)
    yield "fused_matmul", fused, np.maximum(first + bias, 0) + residual
    gated = gm.gated_matmul(x, gate, up, activation=jax.nn.relu)
    yield "gated_matmul", gated, np.maximum(first, 0) * second


def _few_rows() -> Comparisons:
    """The split kernel with several weights: as a gate, and for sibling products."""
    weights = [integers((2056, n), "bfloat16", n) for n in (2056, 520, 200)]
    for rows in 1, 29:
        x = integers((rows, 2056), "bfloat16")
        exact = [x.astype(np.float32) @ w.astype(np.float32) for w in weights]
        gated = gm.gated_matmul(x, weights[1], -weights[1], activation=jnp.sign)
        yield f"a gate of {rows} rows", gated, -abs(exact[1])
        project = gm.accelerate(lambda x, weights: [jnp.dot(x, w) for w in weights])
        labels = (f"{rows} rows by {w.shape}" for w in weights)
        yield from zip(labels, project(x, weights), exact, strict=True)


def _rotary() -> Comparisons:
    """Two sections of heads with tables of their own, and a third that stays as it is."""
    x, w = integers((3, 600, 328), "bfloat16"), integers((328, 1216), "bfloat16", 1)
    tables = integers((4, 600, 1, 32), "float32", 2)

    def rotated(xp: Any, y: Any, cos: Any, sin: Any) -> Any:
        low, high = xp.split(y.reshape(3, 600, -1, 64), 2, -1)
        return xp.concatenate([low * cos - high * sin, high * cos + low * sin], -1).astype(y.dtype)

    def sections(xp: Any, y: Any, *tables: Any) -> list[Any]:
        q, k, v = xp.split(y, [832, 1024], -1)
        return [rotated(xp, q, *tables[:2]), rotated(xp, k, *tables[2:]), v]

    exact = sections(np, (x.astype(np.float32) @ w.astype(np.float32)).astype(x.dtype), *tables)
    for where, skip in ("in the epilogue", ()), ("in place", "dot_general"):
        found = gm.accelerate(lambda: sections(jnp, jnp.dot(x, w), *tables), skip=skip)()
        labels = (f"{name}, {where}" for name in ("queries", "keys", "values"))
        yield from zip(labels, found, exact, strict=True)


def _reductions() -> Comparisons:
    x, w = integers((1800, 328), "bfloat16"), integers((328, 3592), "bfloat16", 1)
    labels = np.arange(len(x))[:, None] * 7 % w.shape[1]

    def epilogue(xp: Any, y: Any) -> list[Any]:
        return [y, y.sum(0), y.sum(1), y.max(0), y.argmax(1), xp.take_along_axis(y, labels, 1)]

    found = gm.fused_matmul(x, w, partial(epilogue, jnp), preferred_element_type=np.float32)
    exact = epilogue(np, x.astype(np.float32) @ w.astype(np.float32))
    names = "matrix", "column sums", "row sums", "column maxima", "argmax", "pick"
    yield from zip(names, found, exact, strict=True)


RANK = 20
CHECKS = [
    Check(
        "cuda", "gemm-mma-sync", _gemm(tile_n=128, cluster_m=1, mma_sync=True), is_ampere_or_later
    ),
    Check(
        "cuda",
        "gemm-mma-sync-split",
        _split(tile_m=16, tile_n=128, split_k=5, mma_sync=True),
        is_ampere_or_later,
    ),
    Check("cuda", "gemm-one-cta", _gemm(cluster_m=1, static_schedule=True)),
    Check("cuda", "gemm-two-ctas", _gemm(static_schedule=True)),
    Check("cuda", "gemm-one-cta-dynamic", _gemm(cluster_m=1), _is_blackwell),
    Check("cuda", "gemm-two-ctas-dynamic", _gemm(), _is_blackwell),
    Check("cuda", "gemm-eight-ctas", _gemm(cluster_m=4, cluster_n=2)),
    Check("cuda", "gemm-k-groups", _gemm(k_group_size=2)),
    Check("cuda", "gemm-narrow", _split(tile_m=32, tile_n=128), _is_blackwell),
    Check("cuda", "gemm-tf32", partial(_product, "mk,nk->mn", "float32"), is_ampere_or_later),
    Check("cuda", "gemm-other-shapes", _other_shapes, is_ampere_or_later),
    Check("cuda", "gemm-odd-rows", _odd_rows),
    Check("cuda", "gemm-unaligned-weights", _unaligned_weights, is_ampere_or_later),
    Check("cuda", "gemm-wide-tile", _gemm(tile_n=320, eviction_hint=True), is_hopper),
    Check("cuda", "gemm-part-panel", _gemm(tile_m=256, tile_n=160), is_hopper),
    Check("cuda", "gemm-ping-pong", _gemm(tile_n=128, ping_pong=True), is_hopper),
    Check("cuda", "gemm-fine-tile", _gemm(tile_n=208), is_hopper),
    Check("cuda", "gemm-fine-height", _gemm(tile_m=168, tile_n=128, cluster_n=2), is_hopper),
    Check("cuda", "gemm-stream-k", _stream_k, is_hopper),
    Check("cuda", "gemm-split", _split(tile_n=128, cluster_k=4, split_k=2)),
    Check("cuda", "gemm-swapped", _split(tile_m=16, tile_n=128, cluster_k=3)),
    Check("cuda", "epilogues", _epilogues, is_ampere_or_later),
    Check("cuda", "few-rows", _few_rows, is_hopper),
    Check("cuda", "rotary", _rotary, is_hopper),
    Check("cuda", "reductions", _reductions, is_hopper),
    Check("pallas", "gemm-one-cta", _gemm(cluster_m=1)),
    Check("pallas", "gemm-two-ctas", _gemm()),
    Check("pallas", "gemm-other-shapes", _other_shapes),
    Check("pallas", "epilogues", _epilogues),
]
