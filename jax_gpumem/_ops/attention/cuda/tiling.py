"""How each of the kernels cuts an attention into tiles and steps, and what room that takes."""

import dataclasses
import enum
import math

from jax_gpumem._card import Card
from jax_gpumem._gemm.budget import WGMMA_ROWS
from jax_gpumem._integers import round_up
from jax_gpumem._ops.attention.problem import Problem

PANEL_FEATURES = 64
STEP_ALIGNMENT = 16
# Three floats for each query.
STATISTICS_BYTES = 12
_KIB = 1024


class Pass(enum.Enum):
    """What one launch makes."""

    FORWARD = "forward"
    DECODE = "decode"
    QUERIES = "dq"
    KEYS_AND_VALUES = "dkv"
    KEYS = "dk"
    VALUES = "dv"

    @property
    def keys_are_rows(self) -> bool:
        return self in (Pass.KEYS_AND_VALUES, Pass.KEYS, Pass.VALUES)

    @property
    def tile_arrays(self) -> int:
        return 1 if self in (Pass.FORWARD, Pass.DECODE, Pass.VALUES) else 2


@dataclasses.dataclass(frozen=True)
class Tiling:
    kind: Pass
    consumers: int
    """One or two warpgroups, each with 64 rows."""
    columns: int
    """The tokens in a step."""
    tile_stages: int = 1
    buffers: int = 8
    """The most that the two streamed arrays have between them, if shared memory allows."""
    staged: tuple[int, ...] = ()
    """The scoring's operands whose blocks come through shared memory."""
    is_dynamic: bool = False
    """Whether CTAs take tiles from a counter."""
    ctas_per_sm: int = 1
    is_tight: bool = False
    """Whether two consumers need every register that the producer can spare."""
    overlaps: bool = False
    """In the backward pass, whether a step starts before the last one's products have finished."""
    has_all_keys: bool = False
    """For dQ, whether its one step also gives the dots that would otherwise need the result."""
    # For few queries:
    tile_heads: int = 1
    packed_tokens: int = 0
    box_tokens: int = 0
    """If given, a step loads only those runs of this many keys that are visible."""
    parts: int = 1
    """The CTAs that share a tile's keys."""
    is_persistent: bool = True
    """If false, each tile has CTAs of its own, which the card starts as others end."""

    @property
    def tile_tokens(self) -> int:
        return self.packed_tokens or self.consumers * WGMMA_ROWS

    @property
    def threads(self) -> int:
        # Registers move between whole warpgroups, and one consumer has enough without that.
        return 128 * self.consumers + (128 if self.consumers > 1 else 32)

    @property
    def producer_registers(self) -> int:
        return 24 if self.is_tight else 40

    @property
    def consumer_registers(self) -> int:
        """For two consumers. A CTA of three warpgroups starts with 168 for each thread."""
        return (3 * 168 - self.producer_registers) // 2

    def lines(self, problem: Problem) -> int:
        heads = problem.key_heads if self.kind.keys_are_rows else problem.heads // self.tile_heads
        return problem.batch * heads

    def tiles_per_line(self, problem: Problem) -> int:
        tokens = problem.keys if self.kind.keys_are_rows else problem.queries
        return math.ceil(tokens / self.tile_tokens)

    def tiles(self, problem: Problem) -> int:
        return self.lines(problem) * self.tiles_per_line(problem)

    def fits(self, problem: Problem, card: Card) -> bool:
        return self.shared_bytes(problem, (2, 2)) <= self._room(card)

    def stages(self, problem: Problem, card: Card) -> tuple[int, int]:
        """Of the first streamed array and of the second."""
        options = ((n - n // 2, n // 2) for n in range(self.buffers, 3, -1))
        return next(x for x in options if self.shared_bytes(problem, x) <= self._room(card))

    def shared_bytes(self, problem: Problem, stages: tuple[int, int]) -> int:
        """At least the size of the kernel's `Shared`, which checks that."""
        rows = self.tile_stages * self.kind.tile_arrays * self.consumers * WGMMA_ROWS
        tokens = (
            (rows + sum(stages) * self.columns) * 2 * round_up(problem.head_size, PANEL_FEATURES)
        )
        scores = self.tile_tokens * self.columns
        staged = sum(
            round_up(scores * problem.operands[i].dtype.itemsize, _KIB) for i in self.staged
        )
        barriers = _KIB
        return (
            tokens
            + stages[0] * staged
            + barriers
            + round_up(self._own_bytes(problem, stages), _KIB)
        )

    def _own_bytes(self, problem: Problem, stages: tuple[int, int]) -> int:
        """What this kind of kernel has beside its stages."""
        if self.kind is Pass.FORWARD:
            return 4
        if self.kind is Pass.DECODE:
            return self.tile_heads * self.tile_tokens * 4 * (problem.head_size + self.parts + 2)
        if self.kind is Pass.QUERIES:
            return self.tile_stages * self.tile_tokens * STATISTICS_BYTES
        return stages[0] * self.columns * STATISTICS_BYTES

    def _room(self, card: Card) -> int:
        # Each further CTA on an SM takes a kilobyte for the system.
        return (card.shared_bytes + _KIB) // self.ctas_per_sm - _KIB
