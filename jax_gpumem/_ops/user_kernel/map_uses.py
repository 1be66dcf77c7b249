"""What a kernel does with each of its tensor maps, and whether a given map suits that."""

import dataclasses
import math
import re
from collections.abc import Iterator

import numpy as np

from jax_gpumem._cuda.launch import TiledTensorMap
from jax_gpumem._ops.user_kernel.kernel_body import Instruction, KernelBody
from jax_gpumem._ops.user_kernel.tensor_map import Recipe, tile_of

# These belong to gpumem/detail/expect_map.cuh.
HEADER, FLAG = "expect_map.cuh", "-DGPUMEM_CHECK_TENSOR_MAPS"
_MARKER = "gpumem.expect_map"
_FLOATS = {"bfloat16", "float16", "float32", "float8_e4m3fn", "float8_e5m2"}

TMA_OPCODE = re.compile(r"cp\.(?:reduce\.)?async\.bulk\.(?:prefetch\.)?tensor\.(\d)d")
_MAP_OPERAND = re.compile(r"\[\s*(%\w+)\s*,")


@dataclasses.dataclass(frozen=True)
class Tile:
    """The box that a loader or store needs: `rows` rows that are as wide as the swizzle."""

    float_name: str
    element_bytes: int
    rows: int
    swizzle_bytes: int


@dataclasses.dataclass(frozen=True)
class Use:
    taker: str
    rank: int
    is_im2col: bool = False
    writes: bool = False
    tile: Tile | None = None
    """An instruction does not show this."""

    def unmet_need(self, recipe: Recipe, dtype: np.dtype) -> str | None:
        """Completes "..., which needs", unless the map will do."""
        if len(recipe.axes) != self.rank:
            return f"rank {self.rank}, and it has rank {len(recipe.axes)}"
        if isinstance(recipe, TiledTensorMap) == self.is_im2col:
            return "a TensorMap.im2col" if self.is_im2col else "a box, and it is an im2col map"
        if (tile := self.tile) is None:
            return None
        if dtype.itemsize != tile.element_bytes:
            return f"{tile.element_bytes}-byte elements, and it has {dtype}"
        if dtype.name != tile.float_name and {dtype.name, tile.float_name} <= _FLOATS:
            return f"{tile.float_name}, or its bits as integers, and it has {dtype}"
        if recipe.swizzle_bytes != tile.swizzle_bytes:
            return f"swizzle={tile.swizzle_bytes}, and it has swizzle={recipe.swizzle_bytes}"
        # A box may take its rows from several matrices: they land one after another all the same.
        width, *others = tile_of(recipe)
        needed = tile.rows, tile.swizzle_bytes // tile.element_bytes
        if (math.prod(others), width) != needed:
            box = (1,) * (self.rank - 2) + needed
            return f"a box of {box}, and it has {(*reversed(others), width)}"
        return None


def uses_in(body: KernelBody) -> Iterator[tuple[int, str, Use]]:
    """Each use of a map, after its place in the body and the register with the map's address."""
    for place, instruction in enumerate(body.instructions):
        if found := _marked(instruction) or _copied(instruction):
            yield place, *found


def _marked(instruction: Instruction) -> tuple[str, Use] | None:
    if instruction.opcode != _MARKER:
        return None
    register, taker, float_name, *numbers = instruction.operands.split(", ")
    element_bytes, rank, rows, swizzle_bytes = map(int, numbers)
    tile = Tile(float_name, element_bytes, rows, swizzle_bytes)
    return register, Use(f"a {taker}", rank, tile=tile)


def _copied(instruction: Instruction) -> tuple[str, Use] | None:
    opcode = instruction.opcode
    if not (
        (tma := TMA_OPCODE.match(opcode)) and (map_ := _MAP_OPERAND.search(instruction.operands))
    ):
        return None
    return map_[1], Use(tma[0], int(tma[1]), ".im2col" in opcode, ".global.shared" in opcode)
