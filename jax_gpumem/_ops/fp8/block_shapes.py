"""Which fp8 values share a scale, from what the caller says or from the scales' shape."""

from collections.abc import Sequence

import numpy as np
from jax.core import max_dim

from jax_gpumem._core.arguments import static_integer
from jax_gpumem._ops.fp8.scaling import BLOCK, Block, block_sizes

# Rows and columns. None stands for a whole axis.
BlockShape = Sequence[int | None]
Shape = tuple[int, ...]


def block_of(op: str, name: str, block_shape: BlockShape, shape: Shape) -> Block:
    """Checks the argument `name`, and cuts it to values of `shape`."""
    is_listed = isinstance(block_shape, tuple | list) or np.ndim(block_shape) == 1  # type: ignore[arg-type]
    if not is_listed or len(block_shape) != 2:
        raise ValueError(f"{op}'s {name} needs two sizes, rows and columns; got {block_shape!r}")

    def checked(given: int | None, extent: int) -> int:
        if given is None:
            return max_dim(extent, 1)
        size = static_integer(op, f"each size in {name} that is not None", given)
        if size < 1:
            raise ValueError(f"{op} needs each size in {name} to be at least 1; got {size}")
        if not isinstance(extent, int) and size not in (1, BLOCK):
            raise ValueError(
                f"{op}'s {name} takes 1, {BLOCK} or None for a symbolic axis; got {size}"
            )
        return size

    return Block.within(shape, *map(checked, block_shape, shape[-2:]))


def block_of_scales(
    op: str, side: str, values: Shape, scales: Shape, block_shape: BlockShape | None
) -> Block:
    """Raises unless the shapes, and `block_shape` if there is one, leave exactly one reading."""
    keyword = f"{side}_block_shape"
    these_scales = f"{op}'s {side}_scales of shape {scales}"
    misfit = f"{these_scales} do not fit {side} of shape {values}"
    *batch, down, across = (1,) * (len(values) - len(scales)) + scales
    is_vector = len(scales) == 1 and scales != (1,)  # It could be meant for either axis.
    if (
        is_vector
        or len(scales) > len(values)
        or any(count not in (1, extent) for count, extent in zip(batch, values, strict=False))
    ):
        raise ValueError(
            f"{misfit}. Give a scalar, or [..., rows, columns] with batch axes that broadcast to"
            f" those of {side}"
        )

    if block_shape is not None:
        block = block_of(op, keyword, block_shape, values)
        counts = block.counts(values)[-2:]
        axes = zip((down, across), counts, values[-2:], strict=True)
        if any(given != count and not given == extent == 0 for given, count, extent in axes):
            raise ValueError(
                f"{misfit} with {keyword}={block_shape}, which needs {counts} in the last two axes"
            )
        return block

    rows, columns = map(block_sizes, values[-2:], (down, across))
    readings = [Block(x, y) for x in rows for y in columns]
    if not readings:
        raise ValueError(
            f"{misfit}. Each count must be that of blocks of {BLOCK} or divide its axis, unless"
            f" {keyword} gives the blocks"
        )
    if len(readings) > 1:
        raise ValueError(
            f"{these_scales} fit {side} of shape {values} in more than one way. Say which with "
            + " or ".join(f"{keyword}={tuple(x)}" for x in readings)
        )
    return readings[0]
