"""mma.sync and wgmma, with the layouts of the PTX manual."""

import numpy as np

from tests.simulator.arithmetic import TYPES, bits, read, to_tf32
from tests.simulator.copies import swizzled, watch
from tests.simulator.machine import RANK_SHIFT, instruction


def _as_multiplied(values):
    return (to_tf32(values, 0) if values.itemsize == 4 else values).astype(np.float64)


def _accumulate(warp, results, product, addends):
    """Each 8 columns take four registers: two columns of a row, then the same 8 rows down."""
    fragments = product.reshape(2, 8, -1, 4, 2).transpose(2, 0, 4, 1, 3).reshape(-1, 32)
    if addends:
        fragments += np.stack([warp[x] for x in addends]).astype(np.uint32).view(np.float32)
    for name, values in zip(results, bits(fragments.astype(np.float32)), strict=True):
        warp[name] = values


@instruction("mma.sync", convergent=True)
def _mma_sync(warp, opcode, results, a, b, addends):
    def quarter(name):
        """Eight rows by 16 bytes of K."""
        return _as_multiplied(read(warp, name, "b32").view(TYPES[opcode[-2]]).reshape(8, -1))

    left = np.block([[quarter(a[0]), quarter(a[2])], [quarter(a[1]), quarter(a[3])]])
    _accumulate(warp, results, left @ np.hstack([quarter(x) for x in b]).T, addends)


def _described(warp, descriptor, dtype, rows, transposed):
    """`rows` of the matrix that a descriptor describes, by 32 bytes of K."""
    assert descriptor >> 46 == 1 << 16, "the simulator has only the 128-byte swizzle"
    start, leading, stride = ((descriptor >> bit & 0x3FFF) << 4 for bit in (0, 16, 32))
    mn, k = rows[:, None], np.arange(32 // dtype.itemsize)
    if transposed:
        offsets = mn // 64 * leading + mn % 64 * 2 + k // 8 * stride + k % 8 * 128
    else:
        offsets = mn // 8 * stride + mn % 8 * 128 + k * dtype.itemsize
    addresses = swizzled(start + offsets) + (warp.cta.rank << RANK_SHIFT)
    memory, indices = warp.cluster.locate("shared", addresses, dtype.itemsize)
    return _as_multiplied(watch(warp, "wgmma", memory, indices).view(dtype)[..., 0])


@instruction("wgmma.mma_async", convergent=True)
def _wgmma(warp, opcode, results, a, b, accumulate, _a_sign, _b_sign, a_is_mn=0, b_is_mn=0):
    a_type, b_type = (TYPES[name] for name in opcode[-2:])
    width = int(opcode[4].removeprefix("m64n").partition("k")[0])
    left = _described(warp, warp.scalar(a), a_type, warp.index % 4 * 16 + np.arange(16), a_is_mn)
    right = _described(warp, warp.scalar(b), b_type, np.arange(width), b_is_mn)
    _accumulate(warp, results, left @ right.T, results if warp.scalar(accumulate) else ())
