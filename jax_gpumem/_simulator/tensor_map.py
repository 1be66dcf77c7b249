"""Tensor maps, as 128 bytes that a kernel can copy and edit, and the elements that they select.

The encoding is the simulator's own. Every list is innermost first, as in a kernel.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from jax_gpumem._simulator import memory, rounding
from jax_gpumem._simulator.dtypes import DTYPES, unsigned
from jax_gpumem._simulator.faults import Fault, lacking
from jax_gpumem._simulator.regions import CHUNK, Region
from jax_gpumem._simulator.warp import Warp

SIZE, ALIGNMENT = 128, 64
# These two are in the order of `tensormap.replace`'s codes.
ELEMENT_TYPES = "u8 u16 u32 s32 u64 s64 f16 f32 f32 f64 bf16 tf32 tf32".split()  # noqa: SIM905
SWIZZLES = 0, 32, 64, 128
_MARK = b"gpumemTM"
_FIELDS = [
    ("mark", "S8"),
    ("address", "u8"),
    ("strides", "u8", 4),
    ("sizes", "u4", 5),
    ("box", "u2", 5),
    ("steps", "u1", 5),
    *((name, "u1") for name in ("last_axis", "element", "swizzle", "nan_fill", "is_im2col")),
    ("lower_corner", "i2", 3),
    ("upper_corner", "i2", 3),
]
RECORD = np.dtype([*_FIELDS, ("unused", f"V{SIZE - np.dtype(_FIELDS).itemsize}")])
# Repeated, this is a NaN in every float type that a map can have.
_NAN_BITS = 0x7FF7_7FF7_7FF7_7FF7


@dataclasses.dataclass(frozen=True, kw_only=True)
class TensorMap:
    address: int
    type: str
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes, for all but the innermost axis."""
    box: tuple[int, ...]
    """For im2col, the channels and the pixels."""
    steps: tuple[int, ...]
    swizzle: int
    nan_fill: bool
    corners: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    """For im2col, the lower and the upper."""

    def encode(self) -> bytes:
        self._check()
        record: Any = np.zeros((), RECORD)
        record["mark"], record["address"] = _MARK, self.address
        record["last_axis"], record["nan_fill"] = len(self.sizes) - 1, self.nan_fill
        record["element"] = ELEMENT_TYPES.index(self.type)
        record["swizzle"], record["is_im2col"] = SWIZZLES.index(self.swizzle), bool(self.corners)
        lists = {name: getattr(self, name) for name in ("strides", "sizes", "box", "steps")}
        lists |= zip(("lower_corner", "upper_corner"), self.corners or (), strict=False)
        for name, values in lists.items():
            record[name][: len(values)] = values
        return record.tobytes()

    @classmethod
    @functools.lru_cache(256)
    def decode(cls, data: bytes) -> Self:
        (record,) = np.frombuffer(data, RECORD)
        if record["mark"] != _MARK:
            raise Fault("there is no tensor map at that address")
        rank = int(record["last_axis"]) + 1

        def first(name: str, count: int) -> tuple[int, ...]:
            return tuple(record[name][:count].tolist())

        corners = first("lower_corner", rank - 2), first("upper_corner", rank - 2)
        decoded = cls(
            address=int(record["address"]),
            type=ELEMENT_TYPES[record["element"]],
            sizes=first("sizes", rank),
            strides=first("strides", rank - 1),
            box=first("box", 2 if record["is_im2col"] else rank),
            steps=first("steps", rank),
            swizzle=SWIZZLES[record["swizzle"]],
            nan_fill=bool(record["nan_fill"]),
            corners=corners if record["is_im2col"] else None,
        )
        decoded._check()
        return decoded

    def _check(self) -> None:
        """The driver's rules."""
        row_bytes, limits = self.box[0] * self.dtype.itemsize, (256, 1024 if self.corners else 256)
        rules = {
            "an address and strides that are multiples of 16": not any(
                x % CHUNK for x in (self.address, *self.strides)
            ),
            "a box with sides of 1 to 256": all(
                1 <= side <= limits[axis > 0] for axis, side in enumerate(self.box)
            ),
            "rows that are a multiple of 16 bytes": row_bytes % CHUNK == 0,
            "rows that fit in its swizzle": row_bytes <= (self.swizzle or row_bytes),
            "steps of 1 to 8": all(1 <= step <= 8 for step in self.steps),
            "corners that fit in 16 bits together": all(
                -self._offset_limit <= 2 * x < self._offset_limit
                for corner in self.corners or ()
                for x in corner
            ),
            "corners that leave a pixel": all(self._window_starts()),
        }
        for rule, holds in rules.items():
            if not holds:
                raise Fault(f"a tensor map needs {rule}, but is {self}")

    @property
    def dtype(self) -> np.dtype:
        return DTYPES[self.type]

    @property
    def tile_shape(self) -> tuple[int, ...]:
        """Of a box in shared memory, outermost first. The innermost axis takes no steps."""
        steps = (1, 1) if self.corners else (1, *self.steps[1:])
        return tuple(-(-side // step) for side, step in zip(self.box, steps, strict=True))[::-1]

    @property
    def tile_bytes(self) -> int:
        return math.prod(self.tile_shape) * self.dtype.itemsize

    def chunks(self, offset: int, size: int) -> np.ndarray:
        """The rows of 16 bytes that a tile fills, in order, from that offset in shared memory."""
        if self.box[0] * self.dtype.itemsize < self.swizzle:
            raise lacking("boxes whose rows are narrower than their swizzle")
        return _tile_chunks(offset, size, self.swizzle)

    def load(self, warp: Warp, start: Sequence[int]) -> np.ndarray:
        """The box from `start` on, as bits."""
        _, part, inside = self.overlap(warp, start)
        tile = self._filled()
        tile[inside] = self._as_loaded(part)
        return tile

    def overlap(
        self, warp: Warp, start: Sequence[int]
    ) -> tuple[Region, np.ndarray, tuple[slice, ...]]:
        """The part of the array that a box covers, as a view of bits, and that part of the tile."""
        self._check_start(start, is_im2col=False)
        steps = (1, *self.steps[1:])
        inside, firsts = [], []
        for at, size, step, side in zip(
            start, self.sizes, steps, self.tile_shape[::-1], strict=True
        ):
            skipped = min(max(-(at // step), 0), side)
            inside.append(slice(skipped, max(min(-((at - size) // step), side), skipped)))
            firsts.append(at + skipped * step)
        counts = [x.stop - x.start for x in inside]
        return *self._view(warp, firsts, counts, steps), tuple(inside[::-1])

    def load_im2col(self, warp: Warp, start: Sequence[int], offsets: Sequence[int]) -> np.ndarray:
        """Pixels by channels. It walks the windows from `start` on, and reads one tap of each."""
        self._check_start(start, is_im2col=True)
        (channel, *place, image), sides = start, self._window_starts()
        if not all(x in side for x, side in zip(place, sides, strict=True)):
            raise Fault(f"an im2col load starts at {list(start)}, outside its corners")
        if max(offsets) >= self._offset_limit:
            raise Fault(f"an im2col load has the offsets {list(offsets)}, which are too large")
        windows = []
        for _ in range(self.box[1]):
            windows.append((*place, image))
            for axis, side in enumerate(sides):
                place[axis] += self.steps[1 + axis]
                if place[axis] < side.stop:
                    break
                place[axis] = side.start
            else:
                image += 1
        pixels = np.add(windows, [*offsets, 0])
        inside = ((pixels >= 0) & (pixels < self.sizes[1:])).all(axis=1)
        rank = len(self.sizes)
        _, array = self._view(warp, [0] * rank, self.sizes, [1] * rank)
        part = array[..., max(channel, 0) : max(channel + self.box[0], 0)][*pixels[inside].T[::-1]]
        tile, skipped = self._filled(), max(-channel, 0)
        tile[inside, skipped : skipped + part.shape[1]] = self._as_loaded(part)
        return tile

    @property
    def _offset_limit(self) -> int:
        """An im2col map's spatial axes share 16 bits."""
        return 2 ** (16 // (len(self.sizes) - 2))

    def _window_starts(self) -> list[range]:
        """For each spatial axis of an im2col map, the places where a window may start."""
        axes = zip(self.sizes[1:], *self.corners or ((), ()), strict=False)
        return [range(lower, size + upper) for size, lower, upper in axes]

    def _check_start(self, start: Sequence[int], *, is_im2col: bool) -> None:
        if is_im2col != bool(self.corners):
            raise Fault("im2col instructions and im2col tensor maps go only with each other")
        if len(start) != len(self.sizes):
            raise Fault(f"a tensor map of rank {len(self.sizes)} gets {len(start)} coordinates")
        if start[0] * self.dtype.itemsize % CHUNK:
            raise Fault(f"a box is misaligned: its rows must start at 16 bytes, not {list(start)}")

    def _view(
        self, warp: Warp, firsts: Sequence[int], counts: Sequence[int], steps: Sequence[int]
    ) -> tuple[Region, np.ndarray]:
        bits, strides = unsigned(self.dtype), (self.dtype.itemsize, *self.strides)
        region = memory.region_at(warp, "global", self.address)
        if 0 in counts:
            return region, np.empty(counts[::-1], bits)
        address = self.address + sum(x * y for x, y in zip(firsts, strides, strict=True))
        jumps = [x * y for x, y in zip(steps, strides, strict=True)]
        size = bits.itemsize + sum((x - 1) * y for x, y in zip(counts, jumps, strict=True))
        region, offset = memory.span(warp, "global", address, size, 1)
        return region, np.ndarray(counts[::-1], bits, region.data.data, offset, jumps[::-1])

    def _filled(self) -> np.ndarray:
        fill = _NAN_BITS % 256**self.dtype.itemsize if self.nan_fill else 0
        return np.full(self.tile_shape, fill, unsigned(self.dtype))

    def _as_loaded(self, bits: np.ndarray) -> np.ndarray:
        if self.type != "tf32":
            return bits
        values = bits.view(np.float32).astype(np.float64)
        return rounding.narrowing("tf32", "rn")(values).view(np.uint32)


def swizzled(chunks: np.ndarray, swizzle: int) -> np.ndarray:
    """Where rows of 16 bytes lie, under a swizzle of that many bytes."""
    return chunks ^ (chunks >> 3 & max(swizzle // CHUNK - 1, 0))


@functools.lru_cache(1024)
def _tile_chunks(offset: int, size: int, swizzle: int) -> np.ndarray:
    return swizzled(np.arange(offset // CHUNK, (offset + size) // CHUNK), swizzle)
