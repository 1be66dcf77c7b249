"""TMA's im2col mode. Every list is innermost first, as in a kernel."""

import numpy as np

from tests.simulator.machine import Fault


def _box(tensor_map, array):
    """For each spatial axis, the places where a pixel's window may start."""
    axes = zip(array.shape[-2:0:-1], tensor_map.lower_corner, tensor_map.upper_corner, strict=True)
    return [range(lower, size + upper) for size, lower, upper in axes]


def _field_values(array):
    return 2 ** (16 // (array.ndim - 2))


def check(tensor_map, array):
    """The driver's rules, and the one swizzle that the simulator has."""
    half, corners = _field_values(array) // 2, tensor_map.lower_corner + tensor_map.upper_corner
    if not (
        tensor_map.axes == tuple(reversed(range(array.ndim)))
        and array.shape[-1] * array.itemsize % 16 == 0
        and tensor_map.channels * array.itemsize == tensor_map.swizzle_bytes == 128
        and tensor_map.pixels <= 1024
        and max(tensor_map.steps) <= 8
        and all(-half <= corner < half for corner in corners)
        and all(_box(tensor_map, array))
    ):
        raise Fault(f"{tensor_map} cannot describe an array of shape {array.shape}")


def load(tensor_map, array, coords, offsets):
    """Pixels by channels. It walks the box from `coords` on, and reads at `offsets` from there."""
    (channel, *place, image), box = coords, _box(tensor_map, array)
    if not all(x in side for x, side in zip(place, box, strict=True)):
        raise Fault(f"an im2col load starts at {coords}, outside its corners")
    if min(channel, image) < 0 or channel * array.itemsize % 16:
        raise Fault(f"an im2col load starts at {coords}")
    if max(offsets) >= _field_values(array):
        raise Fault(f"an im2col load has the offsets {offsets}")
    tile = np.zeros((tensor_map.pixels, tensor_map.channels), array.dtype)
    for row in tile:
        pixel = image, *(x + offset for x, offset in zip(place[::-1], offsets[::-1], strict=True))
        if all(0 <= x < size for x, size in zip(pixel, array.shape, strict=False)):
            values = array[pixel][channel : channel + len(row)]
            row[: len(values)] = values
        for axis, side in enumerate(box):
            place[axis] += tensor_map.steps[1 + axis]
            if place[axis] in side:
                break
            place[axis] = side.start
        else:
            image += 1
    return tile
