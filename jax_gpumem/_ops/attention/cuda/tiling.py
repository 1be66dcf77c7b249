"""How each of the kernels cuts an attention into tiles and steps, and what room that takes."""

import dataclasses
import enum
import math

from jax_gpumem._card import Card
from jax_gpumem._ops.attention.problem import Problem

WARPGROUP_ROWS = 64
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
    """Warpgroups, each with 64 rows."""
    columns: int
    """The tokens in a step."""
    rows_in_registers: bool = False
    tile_stages: int = 1
    buffers: int = 8
    """The most that the two streamed arrays have between them, if shared memory allows."""
    ping_pong: bool = False
    is_dynamic: bool = False
    """Whether CTAs take tiles from a counter."""
    ctas_per_sm: int = 1
    is_tight: bool = False
    """Whether two consumers need every register that the producer can spare."""
    # Only for decoding:
    tile_heads: int = 1
    packed_tokens: int = 0
    parts: int = 1
    """The CTAs that share a tile's keys."""

    @property
    def tile_tokens(self) -> int:
        return self.packed_tokens or self.consumers * WARPGROUP_ROWS

    @property
    def threads(self) -> int:
        # Registers move between whole warpgroups, and one consumer has enough without that.
        return 128 * self.consumers + (128 if self.consumers > 1 else 32)

    @property
    def producer_registers(self) -> int:
        return 32 if self.consumers == 3 else 24 if self.is_tight else 40

    @property
    def consumer_registers(self) -> int:
        """Where registers move. The CTA starts with the most that each of its threads can have."""
        warpgroups = self.consumers + 1
        total = 512 // warpgroups // 8 * 8 * warpgroups
        return (total - self.producer_registers) // self.consumers

    def lines(self, problem: Problem) -> int:
        heads = problem.key_heads if self.kind.keys_are_rows else problem.heads // self.tile_heads
        return problem.batch * heads

    def tiles_per_line(self, problem: Problem) -> int:
        tokens = problem.keys if self.kind.keys_are_rows else problem.queries
        return math.ceil(tokens / self.tile_tokens)

    def tiles(self, problem: Problem) -> int:
        return self.lines(problem) * self.tiles_per_line(problem)

    def stages(self, problem: Problem, card: Card) -> tuple[int, int]:
        """Of the first streamed array and of the second."""
        # Each further CTA on an SM takes a kilobyte for the system.
        room = (card.shared_bytes + _KIB) // self.ctas_per_sm - _KIB
        for buffers in range(self.buffers, 2, -1):
            stages = buffers - buffers // 2, buffers // 2
            if self.shared_bytes(problem, stages) <= room:
                return stages
        return 1, 1

    def shared_bytes(self, problem: Problem, stages: tuple[int, int]) -> int:
        row_bytes = 2 * round_up(problem.head_size, PANEL_FEATURES)
        rows = self.tile_stages * self.kind.tile_arrays * self.consumers * WARPGROUP_ROWS
        if self.kind is Pass.FORWARD:
            extra = 32
        elif self.kind is Pass.DECODE:
            extra = (
                self.tile_heads * self.tile_tokens * 4 * (problem.head_size + self.parts + 2) + 32
            )
        elif self.kind is Pass.QUERIES:
            extra = self.tile_stages * self.tile_tokens * STATISTICS_BYTES
        else:
            extra = stages[0] * self.columns * STATISTICS_BYTES
        barriers = _KIB
        return (rows + sum(stages) * self.columns) * row_bytes + barriers + round_up(extra, _KIB)


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step
