"""Says whether a kernel is sure to keep up with XLA, from predicted times alone.

XLA's own time is unknown, so the kernel is set against the best that XLA was seen to do on an
H100, scaled by the card's rates.
"""

import math

import numpy as np

from jax_gpumem._card import Card
from jax_gpumem._core.contraction import nominal
from jax_gpumem._core.rates import Source, rates_of
from jax_gpumem._errors import Obstacle
from jax_gpumem._gemm import budget, cost
from jax_gpumem._gemm.arrangement import Arrangement
from jax_gpumem._gemm.config import GemmConfig

# Times are in microseconds. Below this, there is nothing to gain for a compilation.
_MIN_TIME = 8
# What the cost model gives an endless product, for each operation on 16-bit operands in one SM.
_FLOP = 1 / 6.2e6
# The kernel may take this many times as long as a perfect one.
MARGIN = 1.1
# Or this many, where XLA adds up parts of K through memory and a second kernel.
_SPLIT_MARGIN = 1.2
# The same holds for stream-K from this time on. At half of it, XLA was 25% ahead on an H100.
_MIN_STREAM_K_TIME = 60
# With unaligned 16-bit rows, XLA multiplies at least this many times slower than a perfect kernel.
# Each operand adds to that, by the bytes to which its rows are aligned.
_UNALIGNED_SLOWDOWN, _OPERAND_SLOWDOWN = 1.6, {2: 0.9, 4: 0.9, 8: 0.3, 16: 0}
_MIN_UNALIGNED_K = 256
# XLA was ahead on some unaligned weights of 8 MB, and behind on most from 45 MB.
_MIN_UNALIGNED_BYTES = 32e6
# Where the weights' rows have an even length, XLA was behind only up to this M.
_MAX_ROWS_BY_EVEN_WEIGHTS = 16
# The time to read a byte and write it again.
_COPY_BYTE = 2 / 2.5e6
# XLA multiplies a vector by a matrix of fewer elements than this as a plain sum. If that runs
# down the columns, it takes this long for each byte, as measured on an H200.
_MAX_SUMMED_ELEMENTS, _COLUMN_SUM_BYTE = 10**7, 1e-6
# The side of XLA's usual tile.
_XLA_TILE = 128


def why_it_keeps_up(
    problem: Arrangement,
    config: GemmConfig,
    card: Card,
    fused: bool,
    plain_dtype: np.dtype | None,
) -> str:
    """Gives the reason to run the kernel by default, or raises an `Obstacle` if XLA may be faster.

    `plain_dtype` is that of the product in the caller's own code, if `accelerate` took it.
    """
    if problem.is_symbolic:
        raise Obstacle("the shapes are symbolic, so the faster of the two is not known")
    if problem.has_unaligned_weights:
        return _why_unaligned_weights_win(problem, config, card)
    (kernel,) = cost.predicted(problem, cost.Table([config], card), card)
    ours, perfect = kernel + copying_time(problem, card), perfect_time(problem, card)
    epilogue = fused * _separate_epilogue(problem, card, plain_dtype)
    allowed = max(MARGIN * perfect, perfect_time(problem, card, _slowdown(problem))) + epilogue
    column_sums = _column_sums(problem)
    check_worth_compiling(allowed := max(allowed, column_sums))
    if not (fused or column_sums) and min(problem.m.size, problem.n.size) == 1:
        raise Obstacle("XLA multiplies a vector at the speed of memory")
    # With an epilogue, XLA adds up its parts of K in a kernel that is counted already.
    if not fused:
        allowed = max(allowed, _margin(problem, config, card) * perfect)
    if not cost.Workload.of(problem).is_result_aligned and problem.k.size < _MIN_UNALIGNED_K:
        raise Obstacle("K is too short to hide the stores of unaligned rows")
    if ours <= allowed + (plain_dtype is not None) * _regrouping(problem, card):
        if rates_of(card).source is Source.FITTED:
            return "measured level with XLA, or ahead, on products like this"
        return "estimated to be level with XLA, or ahead"
    if problem.a.copied or problem.b.copied:
        raise Obstacle("the product would not repay copying an operand first")
    share = f"{perfect / ours:.0%} of the card"
    raise Obstacle(f"the kernel's tiles would use only {share}, so XLA may be faster")


def _why_unaligned_weights_win(problem: Arrangement, config: GemmConfig, card: Card) -> str:
    ctas = budget.blocks(problem, config) * config.split_k
    is_large = problem.b.nbytes >= _MIN_UNALIGNED_BYTES and problem.k.size >= _MIN_UNALIGNED_K
    if not is_large or ctas < card.sm_count:
        raise Obstacle("the weights' rows are unaligned, and XLA is as fast unless they are large")
    if problem.n.size % 2 == 0 and problem.m.size * problem.batch_size > _MAX_ROWS_BY_EVEN_WEIGHTS:
        raise Obstacle(
            "the weights' rows are unaligned, but XLA reads those of even length as fast"
        )
    return "it reads the weights' unaligned rows in place, at nearly the speed of memory"


def check_worth_compiling(microseconds: float) -> None:
    if microseconds < _MIN_TIME:
        raise Obstacle("there is nothing to gain on products this small")


def copy_time(nbytes: float, card: Card) -> float:
    """That of a launch which reads so many bytes and writes them again."""
    return cost.LAUNCH + nbytes * _COPY_BYTE / rates_of(card).memory


def copying_time(problem: Arrangement, card: Card) -> float:
    copies = (stack for stack in (problem.a, problem.b, problem.c) if stack.copied)
    return sum(copy_time(stack.nbytes, card) for stack in copies)


def _separate_epilogue(problem: Arrangement, card: Card, plain_dtype: np.dtype | None) -> float:
    """The time of XLA's own epilogue, which rereads the product in `plain_dtype` or float32."""
    itemsize = 4 if plain_dtype is None else plain_dtype.itemsize
    elements = problem.c.nbytes / problem.c.dtype.itemsize
    return copy_time(itemsize * elements, card)


def _column_sums(problem: Arrangement) -> float:
    """XLA's time, if it would multiply a vector by adding up a matrix's columns. Otherwise 0."""
    matrix = problem.b
    is_vector = problem.m.size == 1 and not problem.batch and matrix.dtype.itemsize == 2
    is_summed = is_vector and math.prod(matrix.shape) < _MAX_SUMMED_ELEMENTS
    if not is_summed or problem.is_k_major(matrix) or matrix.copied:
        return 0
    return cost.LAUNCH + matrix.nbytes * _COLUMN_SUM_BYTE


def _margin(problem: Arrangement, config: GemmConfig, card: Card) -> float:
    """Where one row of tiles leaves half the card idle, both split K.

    Where we need stream-K, XLA's tiles cannot fill their waves either.
    """
    if config.stream_k > 1 and perfect_time(problem, card) > _MIN_STREAM_K_TIME:
        return _SPLIT_MARGIN
    tiles = math.ceil(problem.n.size / _XLA_TILE) * problem.batch_size
    is_thin = problem.m.size <= _XLA_TILE and 2 * tiles <= card.sm_count
    adds_in_clusters = config.cluster_k > 1 and config.split_k == 1
    return (
        _SPLIT_MARGIN if is_thin and adds_in_clusters and problem.b.dtype.itemsize == 2 else MARGIN
    )


def _regrouping(problem: Arrangement, card: Card) -> float:
    """The time of a copy that XLA needs too: of the smaller operand, if its axes do not merge."""
    stack = min(problem.a, problem.b, key=lambda x: x.nbytes)
    is_regrouped = stack.transposed and stack.dtype.itemsize == 2 and len(problem.k.labels) > 1
    return is_regrouped * copy_time(stack.nbytes, card)


def _slowdown(problem: Arrangement) -> float:
    if problem.a.dtype.itemsize != 2 or not problem.has_unaligned_rows:
        return 1
    alignments = (math.gcd(2 * x.unpadded_shape[-1], 16) for x in (problem.a, problem.b))
    return _UNALIGNED_SLOWDOWN + sum(_OPERAND_SLOWDOWN[x] for x in alignments)


def perfect_time(problem: Arrangement, card: Card, slowdown: float = 1) -> float:
    work, m, rates = cost.Workload.of(problem), nominal(problem.m.size), rates_of(card)
    flops = m * work.n * work.k * work.batch * work.operand_itemsize
    memory = float(work.reading_time(m) + work.writing_time(m)) / rates.memory
    return cost.LAUNCH + max(slowdown * flops * _FLOP / card.sm_count / rates.arithmetic, memory)
