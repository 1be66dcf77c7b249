"""What a `GemmConfig` asks of a card: CTAs, threads, registers and memory."""

import dataclasses
import math

from jax_gpumem._card import MAX_SHARED_BYTES, Card
from jax_gpumem._core.contraction import nominal
from jax_gpumem._gemm.arrangement import Arrangement
from jax_gpumem._gemm.config import GemmConfig
from jax_gpumem._integers import round_up

# A stage holds this much of K, one swizzled row, whatever the dtype.
ROW_BYTES = 128
# An MN-major tile is loaded in panels of this many elements.
PANEL = 64
CHUNK_ROWS = 16
STAGING_BUFFERS = 2
TMEM_LANES = 128
WGMMA_ROWS = 64
# Fine heights are multiples of this. Those within each 64 rows share a cubin.
HEIGHT_STEP = 8
# Their buffers are half as large. With three, there is room for five stages of 192 x 128.
FINE_STAGING_BUFFERS = 3
MAX_WORKSPACE_BYTES = 32 * 2**20

_WARP_THREADS, _WARPGROUP_THREADS = 32, 128
# There are two barriers per stage, and together they are padded to the tiles' alignment.
_BARRIER_BYTES = 1024
_MAX_DEFAULT_STAGES = 8
# With no more stages than this, several small CTAs share an SM and hide each other's barriers.
_MAX_DEFAULT_MMA_SYNC_STAGES = 4
_STAGES_FOR_FULL_BANDWIDTH = 4
# Of a consumer's 232 registers, those that addresses and counters leave for the result.
_RESULT_REGISTERS = 192
# In the split and mma.sync kernels, no producer hands its registers over to the consumers.
_PLAIN_RESULT_REGISTERS = 128
# Stream-K keeps its place among the parts of tiles in registers too.
_STREAM_K_RESULT_REGISTERS = 160
# If more registers hold a finished tile, the compiler's copies of float32 chunks spill.
_MAX_HELD_REGISTERS = 64
_REGISTERS_PER_CHUNK = 16
_CHUNKS_AHEAD = 2
_WORST_ORDER = (False, False)  # Neither operand is K-major.


def is_split(config: GemmConfig) -> bool:
    """Whether it takes the card's split kernel rather than the persistent one."""
    narrow = min(config.tile_m, config.tile_n) < WGMMA_ROWS
    return not config.mma_sync and (narrow or config.cluster_k * config.split_k > 1)


def is_persistent(config: GemmConfig) -> bool:
    """Whether it takes a kernel whose CTAs each compute several tiles."""
    return not config.mma_sync and not is_split(config)


def has_fine_height(config: GemmConfig) -> bool:
    return config.tile_m.bit_count() > 1


def tallest_sibling(config: GemmConfig) -> int:
    """The height that its cubin has room for."""
    return round_up(config.tile_m, 8 * HEIGHT_STEP) if has_fine_height(config) else config.tile_m


def swaps_operands(config: GemmConfig) -> bool:
    """Whether the tensor cores compute the tile's transpose."""
    return not config.mma_sync and (config.tile_m < WGMMA_ROWS or has_fine_height(config))


def cluster_size(config: GemmConfig) -> int:
    return config.cluster_m * config.cluster_n * config.cluster_k


def cta_group(config: GemmConfig, card: Card | None) -> int:
    """The CTAs that share each MMA, and divide the right operand's tile between them."""
    return 2 if card is not None and card.has_tmem and config.cluster_m > 1 else 1


def blocks(problem: Arrangement, config: GemmConfig) -> int:
    """Counts the result's blocks. A block is a cluster's `cluster_m` by `cluster_n` tiles."""
    rows = math.ceil(nominal(problem.m.size) / (config.tile_m * config.cluster_m))
    columns = math.ceil(nominal(problem.n.size) / (config.tile_n * config.cluster_n))
    return rows * columns * problem.batch_size


def k_blocks(problem: Arrangement) -> float:
    return nominal(problem.k.size) * problem.a.dtype.itemsize / ROW_BYTES


def steps(problem: Arrangement, config: GemmConfig) -> int:
    """How many stages of the pipeline a tile's K fills."""
    return math.ceil(k_blocks(problem) / config.k_group_size)


def with_k_parts_cut(config: GemmConfig, problem: Arrangement) -> GemmConfig:
    """Reduces the split of K, so that no part is empty and the sums fit `MAX_WORKSPACE_BYTES`."""
    most_parts = steps(problem, config)
    cluster_k = min(config.cluster_k, most_parts)
    affordable = MAX_WORKSPACE_BYTES // (4 * math.prod(problem.c.unpadded_shape))
    split_k = max(1, min(config.split_k, most_parts // cluster_k, affordable))
    stream_k = min(config.stream_k, most_parts)
    return dataclasses.replace(config, cluster_k=cluster_k, split_k=split_k, stream_k=stream_k)


def consumers(config: GemmConfig) -> int:
    """The number of warpgroups that run wgmma."""
    rows = config.tile_n if swaps_operands(config) else config.tile_m
    return 1 if rows == WGMMA_ROWS and not config.ping_pong else 2


def threads(config: GemmConfig) -> int:
    if config.mma_sync:
        # A warp takes 64 columns and 16 to 64 rows. Four warps use all of an SM's tensor cores.
        along_n = config.tile_n // 64
        along_m = max(config.tile_m // 64, min(config.tile_m // 16, 4 // along_n))
        return along_m * along_n * _WARP_THREADS
    producer = _WARP_THREADS if is_split(config) else _WARPGROUP_THREADS
    return consumers(config) * _WARPGROUP_THREADS + producer


def accumulator_registers(config: GemmConfig) -> int:
    """The accumulators per thread. For mma.sync, it assumes the most warps that a CTA can have."""
    warpgroups = 2 if config.mma_sync else 1 if config.ping_pong else consumers(config)
    return tallest_sibling(config) * config.tile_n // (warpgroups * _WARPGROUP_THREADS)


def most_accumulator_registers(config: GemmConfig) -> int:
    if config.stream_k > 1:
        return _STREAM_K_RESULT_REGISTERS
    return _PLAIN_RESULT_REGISTERS if config.mma_sync or is_split(config) else _RESULT_REGISTERS


def held_chunks(config: GemmConfig, result_itemsize: int, by_tma: bool) -> int:
    """How many chunks of a finished tile fit in registers beside the next tile's accumulators."""
    if config.ping_pong:
        return 0  # The other warpgroup hides the stores.
    accumulators = accumulator_registers(config)
    result = accumulators * result_itemsize // 4
    # A direct store's addresses take registers too, and only float32 leaves none to spare.
    room = _RESULT_REGISTERS - (0 if by_tma or result_itemsize == 2 else 2 * _REGISTERS_PER_CHUNK)
    # These stores need the most addresses, which would spill beside stream-K's own.
    if config.stream_k > 1 and (result_itemsize > 2 or not by_tma or config.tile_m > 128):
        room -= 3 * _REGISTERS_PER_CHUNK
    return max(0, min(result, room - accumulators, _MAX_HELD_REGISTERS)) // _REGISTERS_PER_CHUNK


def loaded_rows(extent: int, k_major: bool) -> int:
    """The rows of a stage that a tile of this extent takes."""
    return extent if k_major else round_up(extent, PANEL)


def shared_bytes(config: GemmConfig, card: Card, k_major: tuple[bool, bool]) -> int:
    """The kernel's dynamic shared memory. `k_major` says if K is contiguous in each operand."""
    assert config.stages is not None
    stages = config.stages * _stage_bytes(config, card, k_major)
    if not is_split(config):
        return stages + _fixed_bytes(config)
    # The partial sums take the stages' place.
    pitch = config.tile_n + (4 if swaps_operands(config) else 8)
    return round_up(max(stages, config.tile_m * pitch * 4), 1024) + _BARRIER_BYTES


def matrix_buffer_bytes(config: GemmConfig, card: Card, matrices: int) -> int:
    """The shared memory for this many epilogue operands that arrive by TMA."""
    warps = 4 if card.has_tmem else 4 * consumers(config)
    return matrices and warps * _CHUNKS_AHEAD * matrices * CHUNK_ROWS * ROW_BYTES + _BARRIER_BYTES


def reserved_shared_bytes(config: GemmConfig, card: Card | None) -> int:
    """The most shared memory that the config takes, for any product.

    A split kernel has no staging, but becomes the persistent one where K is too short to split.
    """
    assert config.stages is not None
    return config.stages * _stage_bytes(config, card, _WORST_ORDER) + _fixed_bytes(config)


def pipeline_bytes(config: GemmConfig, card: Card | None) -> int:
    """The least shared memory that the stages and their barriers take."""
    assert config.stages is not None
    return config.stages * _stage_bytes(config, card, (True, True)) + _BARRIER_BYTES


def available_shared_bytes(config: GemmConfig, card: Card | None) -> int:
    return card.shared_bytes if card is not None and config.mma_sync else MAX_SHARED_BYTES


def most_stages(config: GemmConfig, card: Card | None) -> int:
    room = available_shared_bytes(config, card) - _fixed_bytes(config)
    return room // _stage_bytes(config, card, _WORST_ORDER)


def stages_in_half_an_sm(config: GemmConfig) -> int:
    """The most stages with which two split CTAs share an SM. CUDA takes a kilobyte for each."""
    room = (MAX_SHARED_BYTES - 1024) // 2 - _BARRIER_BYTES
    return room // _stage_bytes(config, None, _WORST_ORDER)


def with_stages(config: GemmConfig, card: Card | None = None) -> GemmConfig:
    """Fills in `stages` if it is None."""
    if config.stages is not None:
        return config
    enough = _MAX_DEFAULT_MMA_SYNC_STAGES if config.mma_sync else _MAX_DEFAULT_STAGES
    if is_split(config) and stages_in_half_an_sm(config) >= _STAGES_FOR_FULL_BANDWIDTH:
        # Large clusters leave gaps, and a cluster that found no room would make a second wave.
        enough = min(enough, stages_in_half_an_sm(config))
    return dataclasses.replace(config, stages=min(most_stages(config, card), enough))


def _stage_bytes(config: GemmConfig, card: Card | None, k_major: tuple[bool, bool]) -> int:
    extents = (tallest_sibling(config), config.tile_n // cta_group(config, card))
    return config.k_group_size * sum(map(loaded_rows, extents, k_major)) * ROW_BYTES


def _fixed_bytes(config: GemmConfig) -> int:
    if config.mma_sync:
        return 0  # Its staging takes the stages' place.
    consumer_warps = consumers(config) * 4
    is_fine = has_fine_height(config)
    rows = FINE_STAGING_BUFFERS * HEIGHT_STEP if is_fine else STAGING_BUFFERS * CHUNK_ROWS
    return consumer_warps * rows * ROW_BYTES + _BARRIER_BYTES
