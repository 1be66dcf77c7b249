"""Moves between registers, and conversions of addresses."""

import numpy as np

from jax_gpumem._simulator import addresses
from jax_gpumem._simulator.decoding import Instruction, Run, instruction
from jax_gpumem._simulator.dtypes import DTYPES, bits_type, packed, unpacked
from jax_gpumem._simulator.ptx import Register
from jax_gpumem._simulator.special_registers import CLOCKS
from jax_gpumem._simulator.warp import Waiting, Warp


@instruction("mov")
def _move(op: Instruction) -> Run:
    type_, (to, source) = op.type(), op.operands
    if isinstance(to, list) or isinstance(source, list):
        return _repack(op, type_)
    write, read = op.target(to, type_), op.source(source, type_)
    if source in CLOCKS:

        def read_clock(warp: Warp) -> Waiting:
            yield from warp.poll()
            write(warp, read(warp))

        return read_clock
    if not isinstance(register := op.find(source), Register):
        return lambda warp: write(warp, read(warp))
    target = op.register(to)

    def copy(warp: Warp) -> None:
        if register in warp.registers or not warp.registers.forward(register, target):
            write(warp, read(warp))

    return copy


def _repack(op: Instruction, type_: str) -> Run:
    (to, source), whole = op.operands, DTYPES[type_]
    part = bits_type(whole.itemsize // len(source if isinstance(source, list) else to))
    if isinstance(source, list):
        write, reads = op.target(to, type_), op.sources(source, part)
        return lambda warp: write(warp, packed([read(warp) for read in reads], whole))
    writes, read = op.targets(to, part), op.source(source, type_)

    def unpack(warp: Warp) -> None:
        for write, values in zip(writes, unpacked(read(warp), DTYPES[part]).T, strict=True):
            write(warp, values)

    return unpack


@instruction("cvta")
def _convert_address(op: Instruction) -> Run:
    is_to_space, space, type_ = op.has("to"), op.space(), op.need("u64")
    if space not in ("shared", "shared::cluster"):
        return op.elementwise(lambda x: x, type_)
    window = np.uint64(addresses.SHARED_WINDOW)
    return op.elementwise((lambda x: x - window) if is_to_space else lambda x: x + window, type_)


@instruction("isspacep")
def _is_in_space(op: Instruction) -> Run:
    space = op.space()
    write, read = op.target(op.operands[0], "pred"), op.source(op.operands[1], "u64")

    def holds(warp: Warp, address: int) -> bool:
        window = address >> addresses.WINDOW_SHIFT
        if window == addresses.SHARED:
            is_own = addresses.rank_at(address) == warp.cta.rank
            return space == "shared::cluster" or (space == "shared" and is_own)
        region = warp.stack if window == addresses.LOCAL else warp.gpu.region_in(window)
        return region is not None and (space, region.space) in ((space, space), ("global", "param"))

    return lambda warp: write(warp, np.array([holds(warp, x) for x in read(warp).tolist()]))


@instruction("mapa")
def _map_address(op: Instruction) -> Run:
    op.space()

    def mapped(address: np.ndarray, rank: np.ndarray) -> np.ndarray:
        return address ^ (address ^ rank << addresses.RANK_SHIFT) & addresses.RANK_BITS

    type_ = op.type()
    return op.elementwise(mapped, type_, type_, "u32")


@instruction("getctarank")
def _rank_of_address(op: Instruction) -> Run:
    op.space()
    op.type()
    return op.elementwise(lambda address: address >> addresses.RANK_SHIFT, "u32")
